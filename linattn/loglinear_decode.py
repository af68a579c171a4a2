"""One token of log-linear attention per row, on states that are addressed by slot and updated in place."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from .backend import on_card, operator
from .ops_arguments import repeat_heads
from .ops_card import padded
from .ops_chunks import cdiv
from .ops_device import device_function, kernel

try:
    import triton.language as tl
except ImportError:
    tl = None


def step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    slots: Tensor, positions: Tensor, scale: float, block: int, triton: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    o = v.new_empty(*scales.shape[:2], v.shape[-1])
    mass = None if mass_state is None else state.new_empty(o.shape[:2])
    launch = _step_operator if torch.compiler.is_compiling() else _loglinear_step
    launch(q, k, v, g, scales, state, mass_state, o, mass, slots, positions, scale, block, triton)
    return o, mass


def _loglinear_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    o: Tensor, mass: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int, triton: bool,
) -> None:  # fmt: skip
    for name, states in (("state", state), ("mass", mass_state)):
        if states is not None and not states.is_contiguous() and not states[:1].is_contiguous():
            raise ValueError(f"{name} must be contiguous within each slot, but its strides are {states.stride()}")
    if triton:
        _launch(q, k, v, g, scales, state, mass_state, o, mass, slots, positions, scale, block)
    else:
        device = q.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            _walk_rows(q, k, v, g, scales, state, mass_state, o, mass, slots, positions, scale, block)


def _make_room(levels: Tensor, decay: Tensor, position: int, block: int) -> Tensor:
    """Brings `levels` [H, L, X] to how the token at `position` sees them, in place. Returns level 0."""
    if position == 0:
        levels.zero_()
    elif position % block == 0:
        number = position // block
        floor = min((number ^ (number - 1)).bit_length(), levels.shape[1] - 1)
        levels[:, floor] = levels[:, : floor + 1].sum(1)
        levels[:, :floor] = 0
    return levels.mul_(decay).select(1, 0)


def _walk_rows(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    o: Tensor, mass: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int,
) -> None:  # fmt: skip
    """The kernel's twin. On a CPU the number of calls is what costs, so it reads the slots and works in place."""
    (slot_count, heads, levels, key_size, value_size), rows, dtype = state.shape, q.shape[0], state.dtype
    scales = scales.to(dtype) if scale == 1 else scales.to(dtype) * scale
    queries = repeat_heads(q, o.shape[1]).unsqueeze(2) * scales.unsqueeze(3)
    queries = queries.reshape(rows, heads, o.shape[1] // heads, levels * key_size).to(dtype)
    k, v, decay = repeat_heads(k, heads), repeat_heads(v, heads), g.to(dtype).exp().view(rows, heads, 1, 1)
    for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        if not 0 <= slot < slot_count:
            o[row] = 0
            if mass is not None:
                mass[row] = 0
            continue
        query, key, kept, matrices = queries[row], k[row], decay[row], state[slot].view(heads, levels, -1)
        newest = _make_room(matrices, kept, position, block).view(heads, key_size, value_size)
        newest.addcmul_(key.unsqueeze(2), v[row].unsqueeze(1))
        o[row] = torch.bmm(query, matrices.view(heads, -1, value_size)).view(-1, value_size)
        if mass_state is not None and mass is not None:
            vectors = mass_state[slot]
            _make_room(vectors, kept, position, block).add_(key)
            mass[row] = torch.bmm(query, vectors.view(heads, -1, 1)).view(-1)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, mass_state: Tensor | None,
    o: Tensor, mass: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int,
) -> None:  # fmt: skip
    slot_count, heads, levels, key_size, value_size = state.shape
    level_tile, key_tile = max(2, 1 << (levels - 1).bit_length()), padded(key_size)
    value_tile = min(padded(value_size), max(4, 16384 // (level_tile * key_tile)))
    read = [x.contiguous() for x in (q, k, v, g, scales, slots, positions)]
    strides = state.stride(0), 0 if mass_state is None else mass_state.stride(0)
    sizes = q.shape[1], k.shape[1], v.shape[1], heads, o.shape[1], key_size, value_size, levels, block
    with on_card(q):
        _step_kernel[(len(q) * heads * cdiv(value_size, value_tile),)](
            *read, state, mass_state, o, mass, scale, slot_count, *strides, *sizes, level_tile, key_tile, value_tile,
            num_warps=8,
        )  # fmt: skip


_step_operator = operator(mutates=("state", "mass_state", "o", "mass"))(_loglinear_step)


@device_function
def _advanced(
    b_old: tl.tensor, b_token: tl.tensor, o_level: tl.tensor, floor: tl.tensor, decay: tl.tensor
) -> tl.tensor:
    """The levels (axis 0) after a token: those below `floor` join it, all decay, and the token enters level 0."""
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

    # Level l > 0 holds tokens if bit l - 1 of the last block's number is set; the last level, if any higher one is.
    # The others are zero, and are neither read nor, unless they change, written.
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
