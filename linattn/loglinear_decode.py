"""One token of log-linear attention per row, on states that are addressed by slot and updated in place."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from .backend import on_card, opaque
from .loglinear_device import level_of, lowest_bit, occupied_levels
from .loglinear_plan import precision_for
from .ops_arguments import repeat_heads
from .ops_card import padded
from .ops_chunks import cdiv
from .ops_device import device_function, kernel, load_tile, store_tile

try:
    import triton.language as tl
except ImportError:
    tl = None

_TILE = 4096, 4, 3
"""The elements of a level that a program takes, its warps and its stages."""


def step(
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
    key_tile, (elements, warps, stages) = padded(key_size), _TILE
    value_tile = min(padded(value_size), max(16, elements // key_tile))
    read = [x.contiguous() for x in (q, k, v, g, scales, slots, positions)]
    strides = state.stride(0), 0 if mass_state is None else mass_state.stride(0)
    sizes = q.shape[1], k.shape[1], v.shape[1], heads, o.shape[1], key_size, value_size, levels, block
    tiles = padded(o.shape[1] // heads), padded(levels), key_tile, value_tile
    with on_card(q):
        _step_kernel[(len(q) * heads * cdiv(value_size, value_tile),)](
            *read, state, mass_state, o, mass, scale, slot_count, *strides, *sizes, *tiles, precision_for(q),
            num_warps=warps, num_stages=stages,
        )  # fmt: skip


@device_function
def _raise_levels(
    p_state: tl.tensor, m_state: tl.tensor, floor: tl.tensor, kept: tl.tensor, STRIDE: tl.constexpr
) -> None:
    """Moves the levels below `floor` into it. Unless they are `kept`, it clears them and that level instead."""
    b_merged = tl.zeros(p_state.shape, tl.float32)
    for level in tl.range(floor + 1, num_stages=1):
        b_merged += tl.load(p_state + level * STRIDE, mask=m_state & kept, other=0.0)
        tl.store(p_state + level * STRIDE, tl.where(level == floor, b_merged, 0.0), mask=m_state)
    tl.debug_barrier()


@kernel("slot_count")
def _step_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, scales: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    state: tl.tensor, mass_state: tl.tensor, o: tl.tensor, mass: tl.tensor,
    scale: tl.tensor, slot_count: tl.tensor, state_stride: tl.tensor, mass_stride: tl.tensor,
    HQ: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, H: tl.constexpr, HO: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr,
    BG: tl.constexpr, BL: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program updates BV columns of the occupied levels of one row and head. The first one also updates the mass."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_row = (tl.program_id(0) // (TILES * H)).to(tl.int64)
    o_l, o_k, o_v = tl.arange(0, BL), tl.arange(0, BK), i_tile * BV + tl.arange(0, BV)
    o_out, m_out, m_k = i_head * (HO // H) + tl.arange(0, BG), tl.arange(0, BG) < HO // H, o_k < K
    i_slot, position = tl.load(slots + i_row).to(tl.int64), tl.load(positions + i_row).to(tl.int64)
    live = (i_slot >= 0) & (i_slot < slot_count)

    b_q = load_tile(q + i_row * (HQ * K), o_out // (HO // HQ), m_out, K, o_k, K).to(tl.float32)
    b_k = tl.load(k + (i_row * HK + i_head // (H // HK)) * K + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_v = tl.load(v + (i_row * HV + i_head // (H // HV)) * V + o_v, mask=o_v < V, other=0.0).to(tl.float32)
    decay = tl.exp(tl.load(g + i_row * H + i_head).to(tl.float32))
    scales += i_row * (HO * L)
    floor = level_of((position // BLOCK) ^ (tl.maximum(position - 1, 0) // BLOCK), L)

    if mass is not None:  # noqa: SIM102  (decided when compiling, and the next one when running)
        if i_tile == 0:
            mass_state += i_slot * mass_stride + i_head * (L * K)
            m_l, o_level = (o_l < L) & live, o_l[:, None]
            b_mass = load_tile(mass_state, o_l, m_l & (position != 0), K, o_k, K)
            b_merged = tl.sum(tl.where(o_level <= floor, b_mass, 0.0), 0, keep_dims=True)
            b_mass = tl.where(o_level > floor, b_mass, tl.where(o_level == floor, b_merged, 0.0)) * decay
            b_mass += tl.where(o_level == 0, b_k[None, :], 0.0)
            tl.debug_barrier()
            store_tile(mass_state, o_l, m_l, K, o_k, K, b_mass)
            b_read = tl.dot(b_q, tl.trans(b_mass), input_precision=PRECISION)
            b_total = tl.sum(b_read * load_tile(scales, o_out, m_out, L, o_l, L).to(tl.float32), 1) * scale
            tl.store(mass + i_row * HO + o_out, tl.where(live, b_total, 0.0), mask=m_out)

    p_state = state + i_slot * state_stride + i_head * (L * K * V) + (o_k[:, None] * V + o_v[None, :])
    m_state = m_k[:, None] & (o_v < V)[None, :]
    if live & ((floor > 0) | (position == 0)):
        _raise_levels(p_state, m_state, tl.where(position == 0, L - 1, floor), position != 0, K * V)
    levels, count = occupied_levels(tl.maximum(position, 0) // BLOCK, L)
    b_o = tl.zeros([BG, BV], tl.float32)
    # A barrier would stop this loop being pipelined, and none is needed: each element has a single reader.
    for _ in range(tl.where(live, count, 0)):
        level = lowest_bit(levels)
        b_scale = tl.load(scales + o_out * L + level, mask=m_out, other=0.0).to(tl.float32)
        b_state = tl.load(p_state + level * (K * V), mask=m_state, other=0.0) * decay
        b_state += tl.where(level == 0, b_k[:, None] * b_v[None, :], 0.0)
        tl.store(p_state + level * (K * V), b_state, mask=m_state)
        b_o += b_scale[:, None] * tl.dot(b_q, b_state, input_precision=PRECISION)
        levels &= levels - 1
    store_tile(o + i_row * (HO * V), o_out, m_out, V, o_v, V, b_o * scale)
