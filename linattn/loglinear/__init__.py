"""Log-linear attention: the public calls, their argument checks, and the choice of path."""

from contextlib import nullcontext

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, opaque, use_triton
from linconvert.linattn.common.checks import (
    check_indices,
    check_qkv,
    check_state,
    check_tensor,
    count_sequences,
    follow_autocast,
    state_dtype,
)
from linconvert.linattn.loglinear.eager import TORCH_SUMS, loglinear_step_torch
from linconvert.linattn.loglinear.types import Continuation, LogLinearState, Sequences

if HAS_TRITON:
    from linconvert.linattn.loglinear.kernels.decode import loglinear_step_triton
    from linconvert.linattn.loglinear.kernels.launch import TRITON_SUMS, infer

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
    """`loglinear_attention`, and the same sum with v replaced by 1.

    Returns o, the mass [B, T, Hout] in float32, and the final state. Both states include the mass's.
    """
    o, mass, state = _run_loglinear(
        q, k, v, g, level_scales, scale, block, initial_state, output_final_state, cu_seqlens, backend, True
    )
    assert mass is not None
    return o, mass, state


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
    """One token of `loglinear_attention` for each of N rows, without gradients. Tensors are [N, heads, dim].

    Row n, whose token stands at `positions[n]`, updates `state[slots[n]]` [H, L, K, V] and `mass[slots[n]]` [H, L, K]
    in place; no two rows share a slot. A row with a negative slot touches nothing and gives 0. At position 0 the slot's
    content is ignored. Returns o [N, Hout, V] and, with `mass`, the mass [N, Hout] in float32.
    """
    q, k, v, scale = _checked_loglinear(q, k, v, g, level_scales, scale, block, ("rows",))
    _require(state=state, slots=slots, positions=positions)
    shape = (*state.shape[:1], g.shape[-1], level_scales.shape[-1], q.shape[-1], v.shape[-1])
    check_state("state", state, shape, "slots, heads, levels, K, V", q)
    check_state("mass", mass, shape[:-1], "slots, heads, levels, K", q)
    check_indices("slots", slots, q.shape[0], q)
    check_indices("positions", positions, q.shape[0], q)
    # The kernel holds all of K at once, which beyond 256 not every card has room for.
    triton = use_triton(backend, q.device, q.dtype) and (backend == "triton" or q.shape[-1] <= 256)
    with torch.no_grad():
        return _decode_loglinear(q, k, v, g, level_scales, state, mass, slots, positions, scale, block, triton)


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
    with_mass: bool,
) -> tuple[Tensor, Tensor | None, LogLinearState | None]:
    q, k, v, scale = _checked_loglinear(q, k, v, g, scales, scale, block, ("batch", "time"))
    (rows, length), levels, number = q.shape[:2], scales.shape[-1], count_sequences(cu_seqlens, q)
    if state is not None:
        state = _checked_state(state, (number, g.shape[-1], levels, q.shape[-1], v.shape[-1]), q, with_mass)
    if number == 0:
        return _empty_batch(q, k, v, g, scales, with_mass, with_state)
    sequences = Sequences(number, rows * length, cu_seqlens, None if state is None else state.position)
    # Without a token there is nothing to launch.
    sums = TRITON_SUMS if use_triton(backend, q.device, q.dtype) and rows * length > 0 else TORCH_SUMS

    if sums is TRITON_SUMS and (state is not None or with_state) and not _traced(q, k, v, g, scales, state=state):
        return infer(q, k, v, g, scales, sequences, scale, block, with_mass, state, with_state)
    o, mass = sums.attend(q, k, v, g, scales, sequences, scale, block, with_mass)
    if state is None and not with_state:
        return o, mass, None
    continuation = Continuation(sums, g.flatten(0, 1).to(state_dtype(q)), sequences, state, block, levels)
    if state is not None:
        recalled = continuation.recalled(q.flatten(0, 1), scales.flatten(0, 1), scale)
        o = (o + recalled[0].view(o.shape)).to(o.dtype)
        mass = None if mass is None else mass + recalled[1].view(mass.shape)
    return o, mass, continuation.final_state(k.flatten(0, 1), v.flatten(0, 1), with_mass) if with_state else None


def _traced(*inputs: Tensor, state: LogLinearState | None) -> bool:
    """Whether autograd or torch.compile has to follow the call."""
    tensors = (*inputs, state.levels, state.mass) if state else inputs
    wanted = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return wanted or torch.compiler.is_compiling()


def _empty_batch(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, with_mass: bool, with_state: bool
) -> tuple[Tensor, Tensor | None, LogLinearState | None]:
    # Tied to the inputs, so that a backward pass finds them.
    zero = q.sum() + k.sum() + v.sum() + g.sum() + scales.sum()
    o = zero.to(q.dtype).expand(*scales.shape[:3], v.shape[3])
    levels = zero.to(state_dtype(q)).expand(0, g.shape[2], scales.shape[3], q.shape[3], v.shape[3])
    state = LogLinearState(levels, q.new_empty(0, dtype=torch.int64), levels[..., 0] if with_mass else None)
    return o, o[..., 0].to(levels.dtype) if with_mass else None, state if with_state else None


def _require(**tensors: object) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")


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
    _require(q=q, k=k, v=v, g=g, level_scales=scales)
    q, k, v = follow_autocast(q, k, v)
    heads, size, names = check_qkv(q, k, v, leading), q.shape[:-2], ", ".join(leading)
    check_tensor("g", g, (*size, heads.state), f"{names}, max(k heads, v heads)", q)
    levels = max(scales.shape[-1], 1) if scales.ndim else 1
    check_tensor("level_scales", scales, (*size, heads.out, levels), f"{names}, output heads, levels", q)
    if not isinstance(block, int) or not 1 <= block <= 1 << 24:
        raise ValueError(f"block must be an integer from 1 to {1 << 24}, not {block!r}")
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number, not a tensor: to learn a scale, multiply q by it")
    return q, k, v, float(q.shape[-1] ** -0.5 if scale is None else scale)


def _checked_state(state: LogLinearState, shape: tuple[int, ...], q: Tensor, with_mass: bool) -> LogLinearState:
    """The state with int64 positions, and with a mass only if it is wanted."""
    # Not isinstance: each export has its own copy of the class.
    if not all(hasattr(state, field) for field in ("levels", "position", "mass")):
        raise TypeError(f"initial_state must be a LogLinearState, not {type(state).__name__}")
    _require(**{"initial_state.levels": state.levels, "initial_state.position": state.position})
    check_state("initial_state.levels", state.levels, shape, "sequences, heads, levels, K, V", q)
    check_state("initial_state.mass", state.mass, shape[:-1], "sequences, heads, levels, K", q)
    check_indices("initial_state.position", state.position, shape[0], q)
    if with_mass and state.mass is None:
        raise ValueError("initial_state has no mass: take it from loglinear_attention_with_mass")
    if q.is_cpu and not torch.compiler.is_compiling() and bool((state.position < 0).any()):
        raise ValueError("initial_state.position must not be negative")
    return LogLinearState(state.levels, state.position.long().contiguous(), state.mass if with_mass else None)


def _decode_loglinear(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    slots: Tensor, positions: Tensor, scale: float, block: int, triton: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    o = v.new_empty(*scales.shape[:2], v.shape[-1])
    mass = None if mass_state is None else state.new_empty(o.shape[:2])
    _loglinear_step(q, k, v, g, scales, state, mass_state, o, mass, slots, positions, scale, block, triton)
    return o, mass


@opaque("state", "mass_state", "o", "mass")
def _loglinear_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    o: Tensor, mass: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int, triton: bool,
) -> None:  # fmt: skip
    for name, states in (("state", state), ("mass", mass_state)):
        if states is not None and not states.is_contiguous() and not states[:1].is_contiguous():
            raise ValueError(f"{name} must be contiguous within each slot, but its strides are {states.stride()}")
    if triton:
        loglinear_step_triton(q, k, v, g, scales, state, mass_state, o, mass, slots, positions, scale, block)
    else:
        device = q.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            loglinear_step_torch(q, k, v, g, scales, state, mass_state, o, mass, slots, positions, scale, block)
