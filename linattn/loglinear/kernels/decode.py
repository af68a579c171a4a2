"""The decode kernel of log-linear attention: one token per sequence, on states that are updated in place by slot."""

import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel, load_tile, store_tile
from linconvert.linattn.loglinear.kernels.config import precision_for
from linconvert.linattn.loglinear.kernels.tiles import level_of, lowest_bit, occupied_levels

_STEP_ELEMENTS = 4096
"""How much of a level's matrix one program takes."""


def loglinear_step_triton(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, z: Tensor | None,
    o: Tensor, denom: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int,
) -> None:  # fmt: skip
    slot_count, heads, levels, key_size, value_size = state.shape
    key_tile = padded(key_size)
    value_tile = min(padded(value_size), max(16, _STEP_ELEMENTS // key_tile))
    read = [x.contiguous() for x in (q, k, v, g, scales, slots, positions)]
    strides = state.stride(0), 0 if z is None else z.stride(0)
    sizes = q.shape[1], k.shape[1], v.shape[1], heads, o.shape[1], key_size, value_size, levels, block
    tiles = padded(o.shape[1] // heads), padded(levels), key_tile, value_tile
    with on_device(q):
        loglinear_step_kernel[(len(q) * heads * cdiv(value_size, value_tile),)](
            *read, state, z, o, denom, scale, slot_count, *strides, *sizes, *tiles, precision_for(q),
            num_warps=4, num_stages=3,
        )  # fmt: skip


@device_function
def _merge_low_levels(
    p_state: tl.tensor, m_state: tl.tensor, floor: tl.tensor, keep: tl.tensor, STRIDE: tl.constexpr
) -> None:
    """Moves the levels below `floor` into it. Without `keep`, it clears them and that level instead."""
    b_merged = tl.zeros(p_state.shape, tl.float32)
    for level in tl.range(floor + 1, num_stages=1):
        b_merged += tl.load(p_state + level * STRIDE, mask=m_state & keep, other=0.0)
        tl.store(p_state + level * STRIDE, tl.where(level == floor, b_merged, 0.0), mask=m_state)
    tl.debug_barrier()


@kernel("slot_count")
def loglinear_step_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, scales: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    state: tl.tensor, z: tl.tensor, o: tl.tensor, denom: tl.tensor,
    scale: tl.tensor, slot_count: tl.tensor, state_stride: tl.tensor, z_stride: tl.tensor,
    HQ: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, H: tl.constexpr, HO: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr,
    BG: tl.constexpr, BL: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program updates BV columns of the occupied levels of one sequence and head. The first also updates z."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_sequence = (tl.program_id(0) // (TILES * H)).to(tl.int64)
    o_l, o_k, o_v = tl.arange(0, BL), tl.arange(0, BK), i_tile * BV + tl.arange(0, BV)
    o_out, m_out, m_k = i_head * (HO // H) + tl.arange(0, BG), tl.arange(0, BG) < HO // H, o_k < K
    i_slot, position = tl.load(slots + i_sequence).to(tl.int64), tl.load(positions + i_sequence).to(tl.int64)
    live = (i_slot >= 0) & (i_slot < slot_count)

    b_q = load_tile(q + i_sequence * (HQ * K), o_out // (HO // HQ), m_out, K, o_k, K).to(tl.float32)
    b_k = tl.load(k + (i_sequence * HK + i_head // (H // HK)) * K + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_v = tl.load(v + (i_sequence * HV + i_head // (H // HV)) * V + o_v, mask=o_v < V, other=0.0).to(tl.float32)
    decay = tl.exp(tl.load(g + i_sequence * H + i_head).to(tl.float32))
    scales += i_sequence * (HO * L)
    floor = level_of((position // BLOCK) ^ (tl.maximum(position - 1, 0) // BLOCK), L)

    if denom is not None:  # noqa: SIM102  (decided when compiling, and the next one when running)
        if i_tile == 0:
            z += i_slot * z_stride + i_head * (L * K)
            m_l, o_level = (o_l < L) & live, o_l[:, None]
            b_z = load_tile(z, o_l, m_l & (position != 0), K, o_k, K)
            b_merged = tl.sum(tl.where(o_level <= floor, b_z, 0.0), 0, keep_dims=True)
            b_z = tl.where(o_level > floor, b_z, tl.where(o_level == floor, b_merged, 0.0)) * decay
            b_z += tl.where(o_level == 0, b_k[None, :], 0.0)
            tl.debug_barrier()
            store_tile(z, o_l, m_l, K, o_k, K, b_z)
            b_read = tl.dot(b_q, tl.trans(b_z), input_precision=PRECISION)
            b_denom = tl.sum(b_read * load_tile(scales, o_out, m_out, L, o_l, L).to(tl.float32), 1) * scale
            tl.store(denom + i_sequence * HO + o_out, tl.where(live, b_denom, 0.0), mask=m_out)

    p_state = state + i_slot * state_stride + i_head * (L * K * V) + (o_k[:, None] * V + o_v[None, :])
    m_state = m_k[:, None] & (o_v < V)[None, :]
    if live & ((floor > 0) | (position == 0)):
        _merge_low_levels(p_state, m_state, tl.where(position == 0, L - 1, floor), position != 0, K * V)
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
    store_tile(o + i_sequence * (HO * V), o_out, m_out, V, o_v, V, b_o * scale)
