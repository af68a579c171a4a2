"""Gated linear attention: the public calls, their argument checks, and the choice of path."""

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, opaque, use_triton
from linconvert.linattn.common.checks import check_indices, check_qkv, check_state, count_sequences, follow_autocast
from linconvert.linattn.gated.eager import gated_step_torch, gated_torch
from linconvert.linattn.gated.types import SCHEDULES, Inputs, Outputs

if HAS_TRITON:
    from linconvert.linattn.gated.kernels.autograd import gated_triton
    from linconvert.linattn.gated.kernels.decode import gated_step_triton

LARGEST_HEAD = 256
"""The kernels hold a whole row of a head at once."""


def gated_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    schedule: str = "auto",
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """S_t = (a_t b_t^T) * S_(t-1) + k_t v_t^T and o_t = scale * S_t^T q_t.

    a_t = exp(g_t + g_gamma + gk_t) and b_t = exp(gv_t). Decays are logarithms, at most 0, and an absent one is 0.
    Of any two head counts one divides the other, and heads repeat as in `repeat_interleave`. H = max(Hk, Hv).

    Args:
        q, k, v: [B, T, Hq, K], [B, T, Hk, K] and [B, T, Hv, V].
        g, gk, gv, g_gamma: [B, T, H], [B, T, H, K], [B, T, H, V] and [H].
        scale: K ** -0.5 by default.
        initial_state: [sequences, H, K, V] in float32.
        cu_seqlens: [sequences + 1] offsets, from 0 to T, of sequences packed along time. B must be 1.
        schedule: "fused", "split", "parallel" or "auto": how the kernels share out a sequence.
        backend: "triton", "torch" or "auto".

    Returns:
        o [B, T, max(Hq, H), V], and the final state if `output_final_state`, else None.
    """
    inputs = Inputs(q, k, v, g, gk, gv, g_gamma, initial_state, None)
    outputs = _run_gated(inputs, cu_seqlens, scale, False, output_final_state, schedule, backend)
    return outputs.o, outputs.state


def gated_attention_with_mass(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    gk: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_mass: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    schedule: str = "auto",
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """`gated_attention`, and the same sum with v replaced by 1.

    Returns o, the mass [B, T, Hout] in float32, the final state, and the mass's final state [sequences, H, K].
    """
    inputs = Inputs(q, k, v, g, gk, None, g_gamma, initial_state, initial_mass)
    o, mass, state, mass_state = _run_gated(inputs, cu_seqlens, scale, True, output_final_state, schedule, backend)
    assert mass is not None
    return o, mass, state, mass_state


def gated_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    state: Tensor,
    *,
    slots: Tensor,
    positions: Tensor | None = None,
    mass: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """One token of `gated_attention` for each of N rows, without gradients. Tensors are [N, heads, dim].

    Row n updates `state[slots[n]]` [H, K, V] and `mass[slots[n]]` [H, K] in place; no two rows share a slot.
    A row with a negative slot touches nothing and gives 0. Where `positions` is 0, the slot's content is ignored.
    Returns o [N, Hout, V] and, with `mass`, the mass [N, Hout] in float32.
    The kernel needs no host synchronisation, so it can be captured in a CUDA graph. The torch path reads the slots.
    """
    x, heads = _checked_gated(Inputs(q, k, v, g, gk, gv, g_gamma, state, mass), ("rows",))
    shape = (*state.shape[:1], heads, q.shape[-1], v.shape[-1])
    check_state("state", state, shape, "slots, heads, K, V", q)
    check_state("mass", mass, shape[:-1], "slots, heads, K", q)
    check_indices("slots", slots, q.shape[0], q)
    check_indices("positions", positions, q.shape[0], q)
    if mass is not None and gv is not None:
        raise ValueError("mass cannot be combined with gv: it has no value channels to decay")
    return _decode_gated(x, slots, positions, _scale(scale, q), _use_triton(backend, x))


def _run_gated(
    x: Inputs,
    cu_seqlens: Tensor | None,
    scale: float | None,
    with_mass: bool,
    with_state: bool,
    schedule: str,
    backend: str,
) -> Outputs:
    x, heads = _checked_gated(x, ("batch", "time"))
    shape = (count_sequences(cu_seqlens, x.q), heads, x.q.shape[-1], x.v.shape[-1])
    check_state("initial_state", x.state, shape, "sequences, heads, K, V", x.q)
    check_state("initial_mass", x.mass, shape[:-1], "sequences, heads, K", x.q)
    if schedule not in SCHEDULES:
        raise ValueError(f'schedule must be "auto", "fused", "split" or "parallel", not {schedule!r}')
    if schedule == "fused" and (x.gk is not None or x.gv is not None):
        raise ValueError('schedule="fused" takes g and g_gamma, but not gk or gv: use "split", "parallel" or "auto"')
    if _use_triton(backend, x):
        return gated_triton(x, cu_seqlens, _scale(scale, x.q), with_mass, bool(with_state), schedule)
    return gated_torch(x, cu_seqlens, _scale(scale, x.q), with_mass, with_state)


def _checked_gated(x: Inputs, leading: tuple[str, ...]) -> tuple[Inputs, int]:
    """The inputs in autocast's dtype, and the state's head count."""
    if all(isinstance(tensor, Tensor) for tensor in (x.q, x.k, x.v)):
        q, k, v = follow_autocast(x.q, x.k, x.v)
        x = Inputs(q, k, v, x.g, x.gk, x.gv, x.g_gamma, x.state, x.mass)
    heads = check_qkv(x.q, x.k, x.v, leading).state
    x.check_decays(heads, ", ".join(leading))
    return x, heads


def _use_triton(backend: str, x: Inputs) -> bool:
    size = max(x.q.shape[-1], x.v.shape[-1])
    if backend == "triton" and size > LARGEST_HEAD:
        raise ValueError(f'backend="triton" takes q, k and v with head sizes up to {LARGEST_HEAD}, not {size}')
    return use_triton(backend, x.q.device, x.q.dtype) and size <= LARGEST_HEAD


def _scale(scale: float | None, q: Tensor) -> float:
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number, not a tensor: to learn a scale, multiply q by it")
    return float(q.shape[-1] ** -0.5 if scale is None else scale)


def _decode_gated(
    x: Inputs, slots: Tensor, positions: Tensor | None, scale: float, triton: bool
) -> tuple[Tensor, Tensor | None]:
    assert x.state is not None
    o = x.v.new_empty(x.q.shape[0], x.heads.out, x.v.shape[-1])
    mass = None if x.mass is None else x.mass.new_empty(o.shape[:2])
    with torch.no_grad():
        _gated_step(
            x.q, x.k, x.v, x.g, x.gk, x.gv, x.g_gamma, x.state, x.mass, o, mass, slots, positions, scale, triton
        )
    return o, mass


@opaque("state", "mass_state", "o", "mass")
def _gated_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    gk: Tensor | None,
    gv: Tensor | None,
    g_gamma: Tensor | None,
    state: Tensor,
    mass_state: Tensor | None,
    o: Tensor,
    mass: Tensor | None,
    slots: Tensor,
    positions: Tensor | None,
    scale: float,
    triton: bool,
) -> None:
    x = Inputs(q, k, v, g, gk, gv, g_gamma, state, mass_state)
    (gated_step_triton if triton else gated_step_torch)(x, o, mass, slots, positions, scale)
