"""The hybrid mixer's decoding step as one operator, whose independent kernels overlap in a CUDA graph.

For a few sequences each kernel takes only microseconds, so the step lasts as long as its longest chain:

    held tokens, window, gates, retention score   ->  slide  ->  reselect
    evicted token -> features -> state            ->           merge
"""

import json
from functools import cache
from typing import NamedTuple

from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, on_device, torch_operator
from linconvert.linattn.common.streams import Branches
from linconvert.linattn.exact import decode_constants
from linconvert.linattn.exact.types import ExactCache, Tokens
from linconvert.linattn.memory import Memory
from linconvert.linattn.mixer.state import StateOperands, state_step
from linconvert.linattn.ragged.types import Quantization, RaggedCache
from linconvert.linattn.spec import Spec

if HAS_TRITON:
    from linconvert.linattn.exact.kernels.decode import launch_attend_cached, launch_evicted, launch_slide
    from linconvert.linattn.mixer.kernels.features import launch_features
    from linconvert.linattn.mixer.kernels.gates import FEW_TOKENS, launch_gates, launch_priority
    from linconvert.linattn.mixer.kernels.merge import launch_merge
    from linconvert.linattn.ragged.kernels.decode import launch_attend_held, launch_reselect


class StepWeights(NamedTuple):
    """The mixer's parameters, as its modules hold them."""

    gates: list[Tensor]
    priority: list[Tensor]
    query_features: list[Tensor]
    key_features: list[Tensor]
    merge: list[Tensor]
    center: Tensor | None


@cache
def _spec_of(settings: str) -> Spec:
    return Spec.from_dict(json.loads(settings))


def launch_mixer_step(
    x: Tensor, q: Tensor, k: Tensor, v: Tensor, memory: Memory, slots: Tensor, positions: Tensor,
    weights: StepWeights, settings: str, min_decay: float,
) -> Tensor:  # fmt: skip
    """`Mixer.step` with held tokens and a state that has a scalar decay."""
    return _mixer_step(x, q, k, v, list(memory.tensors().values()), slots, positions, *weights, settings, min_decay)


@torch_operator(lambda x, q, *_: q.new_empty(q.shape), mutates=("cached",))
def _mixer_step(
    x: Tensor, q: Tensor, k: Tensor, v: Tensor, cached: list[Tensor], slots: Tensor, positions: Tensor,
    gates: list[Tensor], priority: list[Tensor], query_features: list[Tensor], key_features: list[Tensor],
    merge: list[Tensor], center: Tensor | None, settings: str, min_decay: float,
) -> Tensor:  # fmt: skip
    spec, memory = _spec_of(settings), Memory(*cached)
    c, levels = decode_constants(spec, spec.layers[0], q.device), spec.levels * (spec.kind == "loglinear")
    near, ragged = ExactCache(*cached[:5]), RaggedCache(*cached[7:]) if spec.is_ragged(0) else None
    quantization = None if center is None else Quantization(spec.hold_bits, len(c.steps), center)
    q, k, v, slots, positions = (y.contiguous() for y in (q, k, v, slots, positions))

    def features(y: Tensor, weights: list[Tensor], beta: Tensor | None) -> Tensor:
        return launch_features(y, weights[0].flatten(0, 1), weights[1].flatten(0, 1), beta)

    def read_state() -> tuple[Tensor, Tensor]:
        keys, values, token_gates = evicted.join()
        g, beta = token_gates.unbind(-1)
        keys, scales = features(keys, key_features, beta), gating.join()[2] if levels else None
        return state_step(
            StateOperands(queries.join(), keys, values, g, None, scales), memory, slots, positions, spec.block, "triton"
        )

    with on_device(q), Branches(q, enabled=len(q) <= FEW_TOKENS) as branches:
        evicted = branches.start(lambda: launch_evicted(k, slots, positions, near))
        queries = branches.start(lambda: features(q, query_features, None))
        gating = branches.start(lambda: launch_gates(x, gates[0], gates[1], positions, spec, levels, min_decay))
        scoring = branches.start(lambda: launch_priority(x, priority, positions, spec.priority_slope))
        linear = branches.start(read_state)
        window = branches.start(lambda: launch_attend_cached(q, slots, positions, near, c))
        held = ragged and launch_attend_held(q, slots, positions, near, ragged, spec.holds(0), quantization, c)

        evicted.join()  # The new token takes its entry.
        (token_gates, merge_gate, _), scores = gating.join(), scoring.join()
        new = Tokens(k, v, token_gates, scores, positions)
        o, lse = launch_slide(q, new, slots, near, c, window.join(), held)
        if ragged:
            holds, pairs = spec.holds(0), len(c.steps)
            branches.start(lambda: launch_reselect(scores, slots, positions, near, ragged, holds, quantization, pairs))
        coefficients, query_weight = (w.flatten(0, 1) for w in merge)
        return launch_merge(q, o, *linear.join(), lse, merge_gate, coefficients, query_weight, positions, spec)
