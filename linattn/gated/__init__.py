"""Gated linear attention (GLA, and with a scalar decay Mamba-2): public calls, checks and the choice of backend."""

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, torch_operator, use_triton_for_heads
from linconvert.linattn.common.checks import (
    check_indices,
    check_qkv,
    check_state,
    count_sequences,
    follow_autocast,
    require_tensors,
    resolve_scale,
)
from linconvert.linattn.gated.eager import gated_step_torch, gated_torch
from linconvert.linattn.gated.types import SCHEDULES, Inputs, Outputs

if HAS_TRITON:
    from linconvert.linattn.gated.kernels.decode import gated_step_triton
    from linconvert.linattn.gated.kernels.launch import gated_triton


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
        schedule: "fused", "split", "parallel" or "auto": how the kernels divide a sequence among programs.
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
    """`gated_attention` with its normalizer ("mass"): z_t = a_t * z_(t-1) + k_t, read as scale * q_t . z_t.

    `initial_mass` is the initial z, [sequences, H, K]. Returns o, which is not divided, the denominator [B, T, Hout]
    in float32, the final state and the final z.
    """
    inputs = Inputs(q, k, v, g, gk, None, g_gamma, initial_state, initial_mass)
    o, denom, state, z = _run_gated(inputs, cu_seqlens, scale, True, output_final_state, schedule, backend)
    assert denom is not None
    return o, denom, state, z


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
    """Decodes one token of `gated_attention` for each of N sequences, without gradients. Tensors are [N, heads, dim].

    Sequence n updates `state[slots[n]]` [H, K, V] and the normalizer `mass[slots[n]]` [H, K] in place; no two share a
    slot. One with a negative slot touches nothing and gives 0. Where `positions` is 0, the slot's content is ignored.
    The kernel needs no host synchronisation, so it can be captured in a CUDA graph. The torch path reads the slots.

    Returns:
        o [N, Hout, V] and, with `mass`, the denominator [N, Hout] in float32.
    """
    x, heads = _checked_gated(Inputs(q, k, v, g, gk, gv, g_gamma, state, mass), ("sequences",))
    shape = (*state.shape[:1], heads, q.shape[-1], v.shape[-1])
    check_state("state", state, shape, "slots, heads, K, V", q)
    check_state("mass", mass, shape[:-1], "slots, heads, K", q)
    check_indices("slots", slots, q.shape[0], q)
    check_indices("positions", positions, q.shape[0], q)
    if mass is not None and gv is not None:
        raise ValueError("mass cannot be combined with gv: it has no value channels to decay")
    with torch.no_grad():
        return decode_gated(x, slots, positions, resolve_scale(scale, q), backend)


def _run_gated(
    x: Inputs,
    cu_seqlens: Tensor | None,
    scale: float | None,
    with_z: bool,
    with_state: bool,
    schedule: str,
    backend: str,
) -> Outputs:
    x, heads = _checked_gated(x, ("batch", "time"))
    shape = (count_sequences(cu_seqlens, x.q), heads, x.q.shape[-1], x.v.shape[-1])
    check_state("initial_state", x.state, shape, "sequences, heads, K, V", x.q)
    check_state("initial_mass", x.z, shape[:-1], "sequences, heads, K", x.q)
    if schedule not in SCHEDULES:
        raise ValueError(f'schedule must be "auto", "fused", "split" or "parallel", not {schedule!r}')
    if schedule == "fused" and (x.gk is not None or x.gv is not None):
        raise ValueError('schedule="fused" takes g and g_gamma, but not gk or gv: use "split", "parallel" or "auto"')
    if use_triton_for_heads(backend, x.q, x.v):
        return gated_triton(x, cu_seqlens, resolve_scale(scale, x.q), with_z, bool(with_state), schedule)
    return gated_torch(x, cu_seqlens, resolve_scale(scale, x.q), with_z, with_state)


def _checked_gated(x: Inputs, leading: tuple[str, ...]) -> tuple[Inputs, int]:
    """The inputs in autocast's dtype, and the state's head count."""
    require_tensors(q=x.q, k=x.k, v=x.v)
    q, k, v = follow_autocast(x.q, x.k, x.v)
    if q is not x.q or k is not x.k or v is not x.v:
        x = Inputs(q, k, v, x.g, x.gk, x.gv, x.g_gamma, x.state, x.z)
    heads = check_qkv(q, k, v, leading).state
    x.check_decays(heads, ", ".join(leading))
    return x, heads


def decode_gated(
    x: Inputs, slots: Tensor, positions: Tensor | None, scale: float, backend: str
) -> tuple[Tensor, Tensor | None]:
    """`gated_step` without its checks, for a caller that has made the arguments and turned gradients off."""
    assert x.state is not None
    triton, shape = use_triton_for_heads(backend, x.q, x.v), (x.q.shape[0], x.heads.out)
    o, denom = x.v.new_empty(*shape, x.v.shape[-1]), None if x.z is None else x.z.new_empty(shape)
    _gated_step(x.q, x.k, x.v, x.g, x.gk, x.gv, x.g_gamma, x.state, x.z, o, denom, slots, positions, scale, triton)
    return o, denom


@torch_operator(mutates=("state", "z", "o", "denom"))
def _gated_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    gk: Tensor | None,
    gv: Tensor | None,
    g_gamma: Tensor | None,
    state: Tensor,
    z: Tensor | None,
    o: Tensor,
    denom: Tensor | None,
    slots: Tensor,
    positions: Tensor | None,
    scale: float,
    triton: bool,
) -> None:
    x = Inputs(q, k, v, g, gk, gv, g_gamma, state, z)
    (gated_step_triton if triton else gated_step_torch)(x, o, denom, slots, positions, scale)
