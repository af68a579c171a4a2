"""The teacher's passes before training, which set each weight's preconditioner and start the mixers that need it.

Damping lowers the learning rate of weights whose inputs are unusually large. Adam moves each weight by about the rate,
so a step changes an output in proportion to the inputs. Those differ by orders of magnitude between teachers: Pythia's
last layers have queries of 200 and attention logits of 70,000, and steps at SmolLM2's rates wreck them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from linconvert.data.sampler import Sampler
from linconvert.distill.parallel import Processes
from linconvert.distill.plan import TrainingPlan
from linconvert.distill.student import Student
from linconvert.linattn.spec import Spec
from linconvert.methods.base import Preconditioner, TeacherSample

_DAMPING_TOKENS, _CALIBRATION_LENGTH = 256, 2048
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


def damp(student: Student, sampler: Sampler, plan: TrainingPlan) -> dict[str, Preconditioner]:
    """A preconditioner for every weight that may train. A resumed run sees the same text, and finds the same."""
    preconditioners: dict[str, Preconditioner] = {}
    ids, _ = sampler.batch(0, plan.schedule.longest, 1)
    for layer, sample in _teacher_samples(student, ids[:, :_DAMPING_TOKENS], plan.streamed):
        factors = Sizes(*map(_factor, _sizes(sample, student.spec, layer), USUAL))
        preconditioners |= {name: Preconditioner(_damping(name, factors, student)) for name in student.added([layer])}
    return preconditioners


def calibrate(
    student: Student, sampler: Sampler, plan: TrainingPlan, processes: Processes
) -> dict[str, Preconditioner]:
    """Lets the method fit its mixers to the teacher's activations. Returns the preconditioners that it sets itself."""
    preconditioners: dict[str, Preconditioner] = {}
    length = min(_CALIBRATION_LENGTH, plan.schedule.longest)
    if not (count := student.method.calibration_sequences(student.spec, plan.schedule.longest // length)):
        return preconditioners
    ids, _ = sampler.batch(0, length, count)
    for layer, sample in _teacher_samples(student, ids, plan.streamed):
        if (mixer := student.attentions[layer].mixer) is not None:
            found = student.method.calibrate(mixer.to(student.device), sample)
            # Replicas never exchange their weights again, so they must agree to the last bit.
            weights, found = processes.from_main((mixer.cpu().state_dict(), _on_host(found)))
            mixer.load_state_dict(weights)
            prefix = f"{student.family.attention_path(layer)}.mixer."
            preconditioners |= {prefix + name: preconditioner for name, preconditioner in found.items()}
    return preconditioners


def _teacher_samples(student: Student, ids: Tensor, streamed: bool) -> Iterator[tuple[int, TeacherSample]]:
    """Each layer's sample for `ids` [B, T], in turn."""
    with student.weights.filled(student.embeddings):
        hidden = student.embed(ids.to(student.device))
    kwargs = student.block_kwargs(hidden)
    for layer, block in enumerate(student.blocks):
        student.weights.fill(block)
        hidden, sample = student.run_teacher(layer, hidden, kwargs)
        if streamed:
            student.weights.free(block)
        yield layer, sample


def _on_host(found: dict[str, Preconditioner]) -> dict[str, Preconditioner]:
    """Weights that share a whitening matrix go on sharing it."""
    matrices = {matrix: matrix.cpu() for matrix in {p.whitening for p in found.values()} if matrix is not None}
    return {
        name: p if p.whitening is None else p._replace(whitening=matrices[p.whitening]) for name, p in found.items()
    }


def _sizes(sample: TeacherSample, spec: Spec, layer: int) -> Sizes:
    x, q, k = (tensor[0, _SINKS:].float() for tensor in (sample.x, sample.q, sample.k))
    size = float(x.square().mean().sqrt())
    heads = max(float(y.square().mean((0, 2)).sqrt().max()) for y in (q, k))
    return Sizes(size * spec.hidden_size, heads, size * heads * spec.layers[layer].scale * spec.head_size**0.5)


def _factor(size: float, usual: float) -> float:
    """usual / size, at most 1. Powers of two leave the optimiser few groups."""
    return 2.0 ** -round(math.log2(size / usual)) if usual < size < math.inf else 1.0


def _damping(name: str, factors: Sizes, student: Student) -> float:
    _, in_mixer, own_name = name.partition(".mixer.")
    if in_mixer:
        damped_by = student.method.parameter_group(own_name).damped_by
        return getattr(factors, damped_by) if damped_by else 1.0
    # Only queries and keys reach the logits. A needs no damping of its own, since it acts through B.
    harmless = ("v_proj", student.family.projections[-1])
    projection, is_b, _ = name.partition(".lora_B.")
    return factors.leverage if is_b and student.in_attention(name) and not projection.endswith(harmless) else 1.0
