"""One token of log-linear attention per row, on states that are addressed by slot and updated in place."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import operator
from .loglinear_layout import level_between
from .loglinear_state import occupied, raised
from .ops_arguments import repeat_heads
from .ops_card import padded
from .ops_chunks import cdiv
from .ops_device import device_function, kernel

try:
    import triton.language as tl
except ImportError:
    tl = None


def step_torch(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    slots: Tensor, positions: Tensor, scale: float, block: int,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    (heads, levels), dtype, slots, positions = state.shape[1:3], state.dtype, slots.long(), positions.long()
    queries = repeat_heads(q, scales.shape[1]).to(dtype).unsqueeze(2) * (scale * scales.to(dtype)).unsqueeze(-1)
    queries = queries.flatten(2).unflatten(1, (heads, -1))
    k, v = (repeat_heads(x, heads).to(dtype) for x in (k, v))
    empty = ~occupied(positions, block, levels)[:, None, :, None, None]
    floor = level_between(positions, (positions - 1).clamp(min=0), block, levels)
    decay = g.to(dtype).exp()[..., None, None, None]
    # Shapes cannot depend on the slots, so a skipped row repeats a live row's write, or with none rewrites slot 0.
    live = slots >= 0
    rows = torch.where(live, torch.arange(len(slots), device=slots.device), live.int().argmax() if len(slots) else 0)
    places = slots.clamp_min(0)[rows]

    def advance(states: Tensor, values: Tensor) -> Tensor:
        old = states.index_select(0, places)
        new = raised(old.masked_fill(empty, 0), floor).mul_(decay)
        new[:, :, 0] += k.unsqueeze(-1) * values
        states.index_put_((places,), torch.where(live.any(), new.index_select(0, rows), old))
        return (queries @ new.flatten(2, 3)).flatten(1, 2).masked_fill(~live.view(-1, 1, 1), 0)

    with torch.autocast(q.device.type, enabled=False):
        o = advance(state, v.unsqueeze(2))
        mass = None if mass_state is None else advance(mass_state.unsqueeze(-1), v.new_ones(1)).squeeze(-1)
    return o.to(q.dtype), mass


def step_triton(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    slots: Tensor, positions: Tensor, scale: float, block: int,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    o = v.new_empty(*scales.shape[:2], v.shape[-1])
    mass = None if mass_state is None else o.new_empty(o.shape[:2], dtype=torch.float32)
    launch = _step_operator if torch.compiler.is_compiling() else _loglinear_step
    launch(q, k, v, g, scales, state, mass_state, o, mass, slots, positions, scale, block)
    return o, mass


def _loglinear_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    o: Tensor, mass: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int,
) -> None:  # fmt: skip
    for name, states in (("state", state), ("mass", mass_state)):
        if states is not None and not states[:1].is_contiguous():
            raise ValueError(f"{name} must be contiguous within each slot, but its strides are {states.stride()}")
    slot_count, heads, levels, key_size, value_size = state.shape
    level_tile, key_tile = max(2, 1 << (levels - 1).bit_length()), padded(key_size)
    value_tile = min(padded(value_size), max(4, 16384 // (level_tile * key_tile)))
    read = [x.contiguous() for x in (q, k, v, g, scales, slots, positions)]
    strides = state.stride(0), 0 if mass_state is None else mass_state.stride(0)
    sizes = q.shape[1], k.shape[1], v.shape[1], heads, o.shape[1], key_size, value_size, levels, block
    with torch.cuda.device_of(q):
        _step_kernel[(len(q) * heads * cdiv(value_size, value_tile),)](
            *read, state, mass_state, o, mass, scale, slot_count, *strides, *sizes, level_tile, key_tile, value_tile,
            num_warps=8,
        )  # fmt: skip


_step_operator = operator(mutates=("state", "mass_state", "o", "mass"))(_loglinear_step)


@device_function
def _advanced(
    b_old: tl.tensor, b_token: tl.tensor, o_level: tl.tensor, floor: tl.tensor, decay: tl.tensor
) -> tl.tensor:
    """The levels (axis 0) after one more token: those below `floor` join it, all decay, and the token enters level 0."""
    b_merged = tl.sum(tl.where(o_level <= floor, b_old, 0.0), 0, keep_dims=True)
    b_new = tl.where(o_level > floor, b_old, tl.where(o_level == floor, b_merged, 0.0)) * decay
    return b_new + tl.where(o_level == 0, b_token, 0.0)


@kernel("slot_count")
def _step_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, scales: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    state: tl.tensor, mass_state: tl.tensor, o: tl.tensor, mass: tl.tensor,
    scale: tl.tensor, slot_count: tl.tensor, state_stride: tl.tensor, mass_stride: tl.tensor,
    HQ: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, H: tl.constexpr, HO: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr,
    BL: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """A program updates BV columns of every level of one row and head. The first of them also updates the mass."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_row = (tl.program_id(0) // (TILES * H)).to(tl.int64)
    o_l, o_k, o_v = tl.arange(0, BL), tl.arange(0, BK), i_tile * BV + tl.arange(0, BV)
    m_l, m_k, m_v = o_l < L, o_k < K, o_v < V
    i_slot, position = tl.load(slots + i_row).to(tl.int64), tl.load(positions + i_row).to(tl.int64)
    live = (i_slot >= 0) & (i_slot < slot_count)

    # As `occupied` and `level_between` compute them. Empty levels are neither read nor, unless they change, written.
    last, o_shift = tl.maximum(position - 1, 0) // BLOCK, tl.minimum(o_l, 63)
    b_bits = (last * 2 + 1) >> o_shift
    m_read = (tl.where(o_l == L - 1, b_bits, b_bits & 1) != 0) & m_l & live & (position > 0)
    floor = tl.sum((((last ^ (position // BLOCK)) >> o_shift != 0) & (o_l < L - 1)).to(tl.int32))
    m_write = (m_read | (o_l <= floor) | (position == 0)) & m_l & live

    b_k = tl.load(k + (i_row * HK + i_head // (H // HK)) * K + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_v = tl.load(v + (i_row * HV + i_head // (H // HV)) * V + o_v, mask=m_v, other=0.0).to(tl.float32)
    decay = tl.exp(tl.load(g + i_row * H + i_head).to(tl.float32))
    o_rows = (i_head * L + o_l[:, None]) * K + o_k[None, :]
    p_state = state + i_slot * state_stride + (o_rows[:, :, None] * V + o_v[None, None, :])
    m_state = m_k[None, :, None] & m_v[None, None, :]
    b_state = tl.load(p_state, mask=m_read[:, None, None] & m_state, other=0.0)
    b_state = _advanced(b_state, b_k[None, :, None] * b_v[None, None, :], o_l[:, None, None], floor, decay)
    if mass is not None:
        p_mass, m_mass = mass_state + i_slot * mass_stride + o_rows, m_k[None, :] & (i_tile == 0)
        b_mass = tl.load(p_mass, mask=m_read[:, None] & m_mass, other=0.0)
        b_mass = _advanced(b_mass, b_k[None, :], o_l[:, None], floor, decay)
    # Several threads may read one element, and all of them must have it before it is overwritten.
    tl.debug_barrier()
    tl.store(p_state, b_state, mask=m_write[:, None, None] & m_state)
    if mass is not None:
        tl.store(p_mass, b_mass, mask=m_write[:, None] & m_mass)

    for i_member in range(HO // H):
        i_out = i_head * (HO // H) + i_member
        b_q = tl.load(q + (i_row * HQ + i_out // (HO // HQ)) * K + o_k, mask=m_k, other=0.0).to(tl.float32) * scale
        b_scales = tl.load(scales + (i_row * HO + i_out) * L + o_l, mask=m_l, other=0.0).to(tl.float32)
        b_o = tl.sum(tl.sum(b_state * b_scales[:, None, None], 0) * b_q[:, None], 0)
        tl.store(o + (i_row * HO + i_out) * V + o_v, tl.where(live, b_o, 0.0).to(o.dtype.element_ty), mask=m_v)
        if mass is not None:
            total = tl.sum(b_mass * b_scales[:, None] * b_q[None, :])
            tl.store(mass + i_row * HO + i_out, tl.where(live, total, 0.0), mask=i_tile == 0)
