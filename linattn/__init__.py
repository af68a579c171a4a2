"""Everything an exported model runs. The files beside this one are copied into an export byte for byte."""

from .exact import exact_attention
from .gated import gated_attention
from .loglinear import LogLinearState, loglinear_attention

__all__ = ["LogLinearState", "exact_attention", "gated_attention", "loglinear_attention"]
