"""Lowers the learning rate of weights whose inputs are unusually large.

Adam moves each weight by about the rate, so a step changes an output in proportion to the inputs. Those differ by
orders of magnitude between teachers: Pythia's last layers have queries of 200 and attention logits of 70,000, and steps
at SmolLM2's rates wreck them.
"""

import math
from typing import NamedTuple

from torch import Tensor

from linconvert.distill.student import Student
from linconvert.linattn.spec import Spec

TOKENS = 256
_SINKS = 4  # The first tokens are attention sinks, and unlike the rest.


class Sizes(NamedTuple):
    """Root mean squares in one attention layer of the teacher, each for the head where it is largest."""

    inputs: float
    """Of the layer's input, times its width."""
    heads: float
    """Of queries or keys."""
    leverage: float
    """What a step of the query and key projections does to a logit."""


USUAL = Sizes(inputs=256, heads=3, leverage=1.5)
"""A little above SmolLM2-135M's, on which the rates were chosen."""


def measure_damping(student: Student, ids: Tensor, streamed: bool) -> dict[str, float]:
    """A factor on the rate of each trainable weight, from the teacher's pass over `ids` [1, T]."""
    with student.weights.filled(student.embeddings):
        hidden = student.embed(ids.to(student.device))
    damping: dict[str, float] = {}
    kwargs = student.block_kwargs(hidden)
    for layer, block in enumerate(student.blocks):
        student.weights.fill(block)
        with student.as_teacher(layer) as seen:
            hidden = block(hidden, **kwargs)
        if streamed:
            student.weights.free(block)
        x, q, k, _ = (tensor[0, _SINKS:].float() for tensor in seen)
        factors = Sizes(*map(_factor, _sizes(x, q, k, student.spec, layer), USUAL))
        damping |= {name: _choose(name, factors, student) for name in student.trainable([layer])}
    return damping


def _sizes(x: Tensor, q: Tensor, k: Tensor, spec: Spec, layer: int) -> Sizes:
    size = float(x.square().mean().sqrt())
    heads = max(float(y.square().mean((0, 2)).sqrt().max()) for y in (q, k))
    return Sizes(size * spec.hidden_size, heads, size * heads * spec.layers[layer].scale * spec.head_size**0.5)


def _factor(size: float, usual: float) -> float:
    """usual / size, at most 1. Powers of two leave the optimiser few groups."""
    return 2.0 ** -round(math.log2(size / usual)) if usual < size < math.inf else 1.0


def _choose(name: str, factors: Sizes, student: Student) -> float:
    _, in_mixer, own_name = name.partition(".mixer.")
    if in_mixer:
        damped_by = student.method.parameter_group(own_name).damped_by
        return getattr(factors, damped_by) if damped_by else 1.0
    # Values and outputs do not reach the logits. A needs no damping of its own, since it acts through B.
    harmless = ("v_proj", student.family.projections[-1])
    projection, is_b, _ = name.partition(".lora_B.")
    return factors.leverage if is_b and not projection.endswith(harmless) else 1.0
