"""Everything an exported model runs. It imports only torch, transformers and, where installed, triton."""

from linconvert.linattn.delta import delta_attention
from linconvert.linattn.exact import exact_attention
from linconvert.linattn.gated import gated_attention
from linconvert.linattn.loglinear import LogLinearState, loglinear_attention

__all__ = ["LogLinearState", "delta_attention", "exact_attention", "gated_attention", "loglinear_attention"]
