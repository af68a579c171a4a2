"""Log-Linear Attention: public calls, checks and the choice of backend."""

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, MAX_HEAD_SIZE, torch_operator, use_triton
from linconvert.linattn.common.checks import (
    check_indices,
    check_qkv,
    check_slots_contiguous,
    check_state,
    check_tensor,
    count_sequences,
    follow_autocast,
    require_tensors,
    resolve_scale,
    state_dtype,
)
from linconvert.linattn.loglinear.eager import TORCH_OPS, loglinear_step_torch
from linconvert.linattn.loglinear.types import Continuation, LogLinearState, Sequences

if HAS_TRITON:
    from linconvert.linattn.loglinear.kernels.decode import loglinear_step_triton
    from linconvert.linattn.loglinear.kernels.launch import TRITON_OPS, loglinear_inference

__all__ = ["LogLinearState", "loglinear_attention", "loglinear_attention_with_mass", "loglinear_step"]


def loglinear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    *,
    scale: float | None = 1.0,
    block: int = 1,
    initial_state: LogLinearState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, LogLinearState | None]:
    """o_t = scale * sum over s <= t of level_scales[t, level(t, s)] * exp(g_(s+1) + ... + g_t) * (q_t . k_s) * v_s.

    level(t, s) = min(L - 1, bit_length((t // block) xor (s // block))), with positions counted in each sequence.
    Of any two head counts one divides the other, and heads repeat as in `repeat_interleave`. H = max(Hk, Hv).

    Args:
        q, k, v: [B, T, Hq, K], [B, T, Hk, K] and [B, T, Hv, V].
        g: [B, T, H], log decays, at most 0.
        level_scales: [B, T, max(Hq, H), L].
        scale: None means K ** -0.5.
        block: how many consecutive tokens share level 0.
        initial_state: what an earlier call with the same `block` returned. Each sequence goes on from its position.
        cu_seqlens: [sequences + 1] offsets, from 0 to T, of sequences packed along time. B must be 1.
        backend: "triton", "torch" or "auto".

    Returns:
        o [B, T, max(Hq, H), V], and the final state if `output_final_state`, else None.
    """
    o, _, state = _run_loglinear(
        q, k, v, g, level_scales, scale, block, initial_state, output_final_state, cu_seqlens, backend, False
    )
    return o, state


def loglinear_attention_with_mass(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    *,
    scale: float | None = 1.0,
    block: int = 1,
    initial_state: LogLinearState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, LogLinearState | None]:
    """`loglinear_attention` with its normalizer ("mass"): the same sum with v replaced by 1.

    Returns o, which is not divided, the denominator [B, T, Hout] in float32, and the final state. Both the initial and
    the final state hold the normalizer, in `mass`.
    """
    o, denom, state = _run_loglinear(
        q, k, v, g, level_scales, scale, block, initial_state, output_final_state, cu_seqlens, backend, True
    )
    assert denom is not None
    return o, denom, state


def loglinear_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    state: Tensor,
    *,
    slots: Tensor,
    positions: Tensor,
    mass: Tensor | None = None,
    scale: float | None = 1.0,
    block: int = 1,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Decodes one token of `loglinear_attention` for each of N sequences, without gradients.

    Tensors are [N, heads, dim]. Sequence n, whose token stands at `positions[n]`, updates `state[slots[n]]`
    [H, L, K, V] and the normalizer `mass[slots[n]]` [H, L, K] in place; no two share a slot. One with a negative slot
    touches nothing and gives 0. At position 0 the slot's content is ignored.

    Returns:
        o [N, Hout, V] and, with `mass`, the denominator [N, Hout] in float32.
    """
    q, k, v, scale = _checked_loglinear(q, k, v, g, level_scales, scale, block, ("sequences",))
    require_tensors(state=state, slots=slots, positions=positions)
    shape = (*state.shape[:1], g.shape[-1], level_scales.shape[-1], q.shape[-1], v.shape[-1])
    check_state("state", state, shape, "slots, heads, levels, K, V", q)
    check_state("mass", mass, shape[:-1], "slots, heads, levels, K", q)
    check_indices("slots", slots, q.shape[0], q)
    check_indices("positions", positions, q.shape[0], q)
    with torch.no_grad():
        return decode_loglinear(q, k, v, g, level_scales, state, mass, slots, positions, scale, block, backend)


def _run_loglinear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scales: Tensor,
    scale: float | None,
    block: int,
    state: LogLinearState | None,
    with_state: bool,
    cu_seqlens: Tensor | None,
    backend: str,
    with_z: bool,
) -> tuple[Tensor, Tensor | None, LogLinearState | None]:
    q, k, v, scale = _checked_loglinear(q, k, v, g, scales, scale, block, ("batch", "time"))
    (batch_size, length, _, _), levels, number = q.shape, scales.shape[-1], count_sequences(cu_seqlens, q)
    if state is not None:
        state = _checked_state(state, (number, g.shape[-1], levels, q.shape[-1], v.shape[-1]), q, with_z)
    if number == 0:
        return _empty_batch(q, k, v, g, scales, with_z, with_state)
    sequences = Sequences(number, batch_size * length, cu_seqlens, None if state is None else state.position)
    # Without a token there is nothing to launch.
    ops = TRITON_OPS if use_triton(backend, q.device, q.dtype) and batch_size * length > 0 else TORCH_OPS

    if ops is not TORCH_OPS and (state is not None or with_state) and not _traced(q, k, v, g, scales, state=state):
        return loglinear_inference(q, k, v, g, scales, sequences, scale, block, with_z, state, with_state)
    o, denom = ops.attend(q, k, v, g, scales, sequences, scale, block, with_z)
    if state is None and not with_state:
        return o, denom, None
    continuation = Continuation(ops, g.flatten(0, 1).to(state_dtype(q)), sequences, state, block, levels)
    if state is not None:
        read = continuation.read(q.flatten(0, 1), scales.flatten(0, 1), scale)
        o = (o + read[0].view(o.shape)).to(o.dtype)
        denom = None if denom is None else denom + read[1].view(denom.shape)
    return o, denom, continuation.final_state(k.flatten(0, 1), v.flatten(0, 1), with_z) if with_state else None


def _traced(*inputs: Tensor, state: LogLinearState | None) -> bool:
    """Whether autograd or torch.compile has to follow the call."""
    tensors = (*inputs, state.levels, state.mass) if state else inputs
    wanted = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return wanted or torch.compiler.is_compiling()


def _empty_batch(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, with_z: bool, with_state: bool
) -> tuple[Tensor, Tensor | None, LogLinearState | None]:
    # Tied to the inputs, so that a backward pass finds them.
    zero = q.sum() + k.sum() + v.sum() + g.sum() + scales.sum()
    o = zero.to(q.dtype).expand(*scales.shape[:3], v.shape[3])
    levels = zero.to(state_dtype(q)).expand(0, g.shape[2], scales.shape[3], q.shape[3], v.shape[3])
    state = LogLinearState(levels, q.new_empty(0, dtype=torch.int64), levels[..., 0] if with_z else None)
    return o, o[..., 0].to(levels.dtype) if with_z else None, state if with_state else None


def _checked_loglinear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scales: Tensor,
    scale: float | None,
    block: int,
    leading: tuple[str, ...],
) -> tuple[Tensor, Tensor, Tensor, float]:
    """q, k and v in autocast's dtype, and the scale as a number."""
    require_tensors(q=q, k=k, v=v, g=g, level_scales=scales)
    q, k, v = follow_autocast(q, k, v)
    heads, size, names = check_qkv(q, k, v, leading), tuple(q.shape)[:-2], ", ".join(leading)
    check_tensor("g", g, (*size, heads.state), f"{names}, max(k heads, v heads)", q)
    levels = max(scales.shape[-1], 1) if scales.ndim else 1
    check_tensor("level_scales", scales, (*size, heads.out, levels), f"{names}, output heads, levels", q)
    if not isinstance(block, int) or not 1 <= block <= 1 << 24:
        raise ValueError(f"block must be an integer from 1 to {1 << 24}, not {block!r}")
    return q, k, v, resolve_scale(scale, q)


def _checked_state(state: LogLinearState, shape: tuple[int, ...], q: Tensor, with_z: bool) -> LogLinearState:
    """The state with int64 positions, and with its normalizer only if it is wanted."""
    # Not isinstance: each export has its own copy of the class.
    if not all(hasattr(state, field) for field in ("levels", "position", "mass")):
        raise TypeError(f"initial_state must be a LogLinearState, not {type(state).__name__}")
    require_tensors(**{"initial_state.levels": state.levels, "initial_state.position": state.position})
    check_state("initial_state.levels", state.levels, shape, "sequences, heads, levels, K, V", q)
    check_state("initial_state.mass", state.mass, shape[:-1], "sequences, heads, levels, K", q)
    check_indices("initial_state.position", state.position, shape[0], q)
    if with_z and state.mass is None:
        raise ValueError("initial_state has no mass: take it from loglinear_attention_with_mass")
    if q.is_cpu and not torch.compiler.is_compiling() and bool((state.position < 0).any()):
        raise ValueError("initial_state.position must not be negative")
    return LogLinearState(state.levels, state.position.long().contiguous(), state.mass if with_z else None)


def decode_loglinear(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, z: Tensor | None,
    slots: Tensor, positions: Tensor, scale: float, block: int, backend: str,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`loglinear_step` without its checks, for a caller that has made the arguments and turned gradients off."""
    # The kernel holds all of K at once, which beyond this size not every GPU has room for.
    triton = use_triton(backend, q.device, q.dtype) and (backend == "triton" or q.shape[-1] <= MAX_HEAD_SIZE)
    o = v.new_empty(*scales.shape[:2], v.shape[-1])
    denom = None if z is None else state.new_empty(o.shape[:2])
    _loglinear_step(q, k, v, g, scales, state, z, o, denom, slots, positions, scale, block, triton)
    return o, denom


@torch_operator(mutates=("state", "z", "o", "denom"))
def _loglinear_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, z: Tensor | None,
    o: Tensor, denom: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int, triton: bool,
) -> None:  # fmt: skip
    check_slots_contiguous(state=state, mass=z)
    if triton:
        loglinear_step_triton(q, k, v, g, scales, state, z, o, denom, slots, positions, scale, block)
    else:
        loglinear_step_torch(q, k, v, g, scales, state, z, o, denom, slots, positions, scale, block)
