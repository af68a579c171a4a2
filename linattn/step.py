"""The exact part for one token of each slot: slide the window, attend, and renew the held tokens."""

import torch
from torch import Tensor

from .backend import operator, use_triton
from .exact_view import UNLIMITED
from .memory import Memory
from .rotary import phase_steps
from .spec import Layer, Spec
from .step_torch import Constants, Stepped, Stored, step_torch
from .tokens import Tokens


def _exact_step(
    q: Tensor, k: Tensor, v: Tensor, new_gates: Tensor, new_priority: Tensor, positions: Tensor, slots: Tensor,
    keys: Tensor, values: Tensor, gates: Tensor, priority: Tensor, position: Tensor,
    steps: Tensor, gain: float, scale: float, softcap: float, reach: int, max_age: int, triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    new, stored = Tokens(k, v, new_gates, new_priority, positions), Stored(keys, values, gates, priority, position)
    constants = Constants(steps, gain, scale, softcap, reach, max_age)
    if triton:
        from .step_kernels import launch_step

        return launch_step(q, new, slots, stored, constants)
    return step_torch(q, new, slots, stored, constants)


_step_operator = operator(mutates=Stored._fields)(_exact_step)


@_step_operator.register_fake  # type: ignore[untyped-decorator]
def _(q: Tensor, k: Tensor, v: Tensor, new_gates: Tensor, *_: object) -> Stepped:
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return q.new_empty(q.shape), lse, k.new_empty(k.shape), v.new_empty(v.shape), new_gates.new_empty(new_gates.shape)


def exact_step(q: Tensor, new: Tokens, memory: Memory, slots: Tensor, spec: Spec, own: Layer, backend: str) -> Stepped:
    """The output [N, Hq, D] and log-sum-exp [N, Hq], and the key, value and gates of the token that leaves the window.

    `new.position` is [N]. Where no token leaves, those three are zero; where the slot is negative, all five are.
    """
    rotation = spec.rotations[own.rotation]
    # Dispatching an operator costs as much as a small step, and only the compiler needs it.
    step = _step_operator if torch.compiler.is_compiling() else _exact_step
    result: Stepped = step(
        q, *new, slots, memory.keys, memory.values, memory.gates, memory.priority, memory.position,
        phase_steps(rotation.frequencies, q.device), rotation.gain, own.scale, own.softcap or 0.0,
        own.reach or UNLIMITED, spec.max_age, use_triton(backend, q.device, q.dtype),
    )  # fmt: skip
    return result
