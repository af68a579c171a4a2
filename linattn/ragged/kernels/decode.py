"""The decoding step on a ragged cache, in Triton. Budgets are read from a table, so layers share the kernels.

One kernel attends to the held tokens. The step of exact/kernels/decode.py then merges that with its sinks and window,
and a last kernel reselects at the end of a block.
"""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, gpu_of, on_device, padded
from linconvert.linattn.common.kernels import device_function, kernel
from linconvert.linattn.exact.kernels.decode import LOWEST_RANK, launch_step, scores_at_distance
from linconvert.linattn.exact.kernels.forward import online_softmax
from linconvert.linattn.exact.kernels.select import load_rank
from linconvert.linattn.exact.types import DecodeConstants, DecodeTensors, ExactCache, Tokens
from linconvert.linattn.ragged.kernels.quantize import (
    QUANTIZED_ROWS,
    hadamard_tile,
    load_center,
    load_codes,
    load_dequantized,
    load_halves,
    store_codes,
    store_halves,
)
from linconvert.linattn.ragged.types import Quantization, RaggedCache, budgets_on, hadamard_order
from linconvert.linattn.rotary.kernels import rope_pairs

_HELD_SPLITS = 16
"""The programs among which a head's tokens are split, unless the batch alone fills the GPU several times."""
RANKED = 1024
"""The candidates that a program ranks at a time."""


@device_function
def _locate_head(
    slots: tl.tensor, positions: tl.tensor, bounds: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's slot and position, and its head's first entry and budget."""
    i_n, p_bound = tl.program_id(0) // H, bounds + tl.program_id(0) % H
    first = tl.load(p_bound)
    budget = (tl.load(p_bound + 1) - first).to(tl.int32)
    return tl.load(slots + i_n).to(tl.int64), tl.load(positions + i_n).to(tl.int32), first, budget


@kernel("sliding_window", "max_age", "s_scales", "s_position")
def ragged_attend_kernel(
    q: tl.tensor, positions: tl.tensor, slots: tl.tensor, bounds: tl.tensor, center: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, position: tl.tensor,
    s_codes: tl.tensor, s_scales: tl.tensor, s_position: tl.tensor, parts: tl.tensor,
    steps: tl.tensor, rope_scale: tl.tensor, scale: tl.tensor, sliding_window: tl.tensor, max_age: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, N: tl.constexpr, SINKS: tl.constexpr, W: tl.constexpr,
    BITS: tl.constexpr, ORDER: tl.constexpr, BP: tl.constexpr,
    G: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr, BG: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to one split of a head's held tokens, and writes `parts` as `step_attend_kernel` does."""
    i_nh, i_split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, t, first, budget = _locate_head(slots, positions, bounds, H)
    start = t - t % W
    used = tl.where(slot >= 0, tl.minimum(budget, tl.maximum(start - SINKS, 0)), 0)
    span = tl.cdiv(used, tl.num_programs(1) * BK) * BK
    codes += slot * s_codes + first * (2 * (D if BITS > 4 else D // 2))
    position += slot * s_position + first

    o_g = tl.arange(0, BG)
    _, _, _, b_step, b_rope_scale = rope_pairs(steps, rope_scale, N, D, BP)
    queries = load_halves(q, i_nh * G + o_g, o_g < G, N, D, BP)
    dtype: tl.constexpr = q.dtype.element_ty
    if BITS < 16:
        scales += slot * s_scales + 2 * first
        center += i_nh % H * 2 * D
        b_signs = hadamard_tile(D, ORDER, BP, tl.float16 if dtype == tl.float32 else dtype)
        key_centers = load_center(center, N, D, BP)
    b_oa, b_ob = tl.zeros([BG, BP], tl.float32), tl.zeros([BG, BP], tl.float32)
    b_max, b_sum = tl.full([BG], -1e30, tl.float32), tl.zeros([BG], tl.float32)
    for i_c in range(i_split * span, tl.minimum((i_split + 1) * span, used), BK):
        o_c = i_c + tl.arange(0, BK)
        m_used = o_c < used
        b_position = tl.load(position + o_c, m_used, 0)
        if BITS < 16:
            keys = load_dequantized(codes, scales, 2 * o_c, m_used, key_centers, b_signs, D, BITS)
            # Values are summed as codes, and their sum is dequantised.
            b_va, b_vb = load_codes(codes, 2 * o_c + 1, m_used, D, BITS, BP)
            b_scale = tl.load(scales + 2 * o_c + 1, m_used, 0)[:, None]
            b_va, b_vb = b_va * b_scale, b_vb * b_scale
        else:
            keys = load_halves(codes, 2 * o_c, m_used, N, D, BP)
            b_va, b_vb = load_halves(codes, 2 * o_c + 1, m_used, N, D, BP)
        b_distance = t - tl.maximum(b_position, start - max_age)
        b_s = scores_at_distance(queries, keys, b_distance, b_step, b_rope_scale, scale, N, SOFTCAP, PRECISION)
        m_seen = m_used & (t - b_position >= W) & (t - b_position < sliding_window)
        b_s = tl.where(m_seen[None, :], b_s, float("-inf"))
        b_oa = online_softmax(b_s, b_va.to(dtype), b_oa, b_max, b_sum, scale, PRECISION)[0]
        b_ob, b_max, b_sum = online_softmax(b_s, b_vb.to(dtype), b_ob, b_max, b_sum, scale, PRECISION)
    if BITS < 16:
        b_center_a, b_center_b = load_center(center + D, N, D, BP)
        # The mean, since the sum could outgrow float16.
        b_total, b_signs = tl.maximum(b_sum, 1.0)[:, None], b_signs.to(dtype)
        b_oa = tl.dot((b_oa / b_total).to(dtype), b_signs, input_precision=PRECISION) + b_center_a[None, :]
        b_ob = tl.dot((b_ob / b_total).to(dtype), b_signs, input_precision=PRECISION) + b_center_b[None, :]
        b_oa, b_ob = b_oa * b_sum[:, None], b_ob * b_sum[:, None]
    o_part = (i_split * tl.num_programs(0) + i_nh) * G + o_g
    store_halves(parts, o_part, o_g < G, D + 16, b_oa, b_ob, N, D)
    tl.store(parts + o_part * (D + 16) + D, b_max, o_g < G)
    tl.store(parts + o_part * (D + 16) + D + 1, b_sum, o_g < G)


@device_function
def _candidate_ranks(
    priority: tl.tensor, position: tl.tensor, window_priority: tl.tensor, o_s: tl.tensor, budget: tl.tensor,
    start: tl.tensor, SINKS: tl.constexpr, W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The ranks of candidates `o_s`: a head's entries, then the block at `start`. Also which are entries in use."""
    m_held = (o_s < budget) & (o_s < start - SINKS)
    b_position = tl.where(o_s < budget, tl.load(position + o_s, m_held, 0), start + o_s - budget)
    m_block = (o_s >= budget) & (o_s < budget + W) & (b_position >= SINKS)
    b_held = load_rank(priority + o_s, b_position, m_held)
    return tl.maximum(b_held, load_rank(window_priority + o_s - budget, b_position, m_block)), m_held


@kernel("s_scales", "s_priority", "s_position")
def ragged_reselect_kernel(
    new_priority: tl.tensor, positions: tl.tensor, slots: tl.tensor, bounds: tl.tensor, center: tl.tensor,
    free: tl.tensor, keys: tl.tensor, values: tl.tensor, window_priority: tl.tensor,
    s_keys: tl.tensor, s_values: tl.tensor, s_window_priority: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, priority: tl.tensor, position: tl.tensor,
    s_codes: tl.tensor, s_scales: tl.tensor, s_priority: tl.tensor, s_position: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, N: tl.constexpr, SINKS: tl.constexpr, W: tl.constexpr,
    BITS: tl.constexpr, ORDER: tl.constexpr, BP: tl.constexpr, BS: tl.constexpr, BT: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the new token's retention score. If it ends a block, that block's winners replace the losers.

    `free` [N, H, W] is scratch space for the losers' entries.
    """
    i_nh = tl.program_id(0).to(tl.int64)
    slot, t, first, budget = _locate_head(slots, positions, bounds, H)
    i_h, start = i_nh % H, t - t % W
    window_priority += slot * s_window_priority + i_h * W
    tl.store(window_priority + t % W, tl.load(new_priority + i_nh), slot >= 0)
    if (slot < 0) | (t % W != W - 1):
        return
    tl.debug_barrier()
    keys += slot * s_keys + (i_h * (SINKS + W) + SINKS) * D
    values += slot * s_values + (i_h * (SINKS + W) + SINKS) * D
    codes += slot * s_codes + first * (2 * (D if BITS > 4 else D // 2))
    priority += slot * s_priority + first
    position += slot * s_position + first
    free += i_nh * W

    # The budget-th best rank, bit by bit from the sign down. One tile for any budget would take minutes to compile.
    threshold = tl.full([], LOWEST_RANK, tl.int64)
    for bit in range(64):
        trial, b_above = threshold ^ (tl.full([], 1, tl.int64) << (63 - bit)), tl.zeros([BS], tl.int32)
        for i_s in range(0, budget + W, BS):
            o_s = i_s + tl.arange(0, BS)
            b_rank, m_held = _candidate_ranks(priority, position, window_priority, o_s, budget, start, SINKS, W)
            b_above += (b_rank >= trial).to(tl.int32)
        threshold = tl.where(tl.sum(b_above) >= budget, trial, threshold)
    found = 0
    for i_s in range(0, budget, BS):
        o_s = i_s + tl.arange(0, BS)
        b_rank, m_held = _candidate_ranks(priority, position, window_priority, o_s, budget, start, SINKS, W)
        m_free = (o_s < budget) & ((b_rank < threshold) | ~m_held)
        o_free = found + tl.cumsum(m_free.to(tl.int32)) - 1
        tl.store(free + o_free, o_s, m_free & (o_free < W))
        found += tl.sum(m_free.to(tl.int32))
    tl.debug_barrier()

    placed = 0
    for i_w in range(0, W, BT):
        o_w = i_w + tl.arange(0, BT)
        m_in = (o_w < W) & (start + o_w >= SINKS)
        m_in &= load_rank(window_priority + o_w, start + o_w, m_in) >= threshold
        o_to = tl.load(free + placed + tl.cumsum(m_in.to(tl.int32)) - 1, m_in, 0)
        placed += tl.sum(m_in.to(tl.int32))
        tl.store(priority + o_to, tl.load(window_priority + o_w, m_in, 0), m_in)
        tl.store(position + o_to, start + o_w, m_in)
        for side in tl.static_range(2):
            halves = load_halves(values if side else keys, o_w, m_in, N, D, BP)
            if BITS < 16:
                p_scales, p_center = scales + slot * s_scales + 2 * first, center + (2 * i_h + side) * D
                store_codes(codes, p_scales, 2 * o_to + side, m_in, halves, p_center, N, D, BITS, ORDER)
            else:
                store_halves(codes, 2 * o_to + side, m_in, D, halves[0], halves[1], N, D)


def launch_ragged_step(
    q: Tensor, new: Tokens, slots: Tensor, cache: ExactCache, ragged: RaggedCache,
    holds: tuple[int, ...], quantization: Quantization | None, c: DecodeConstants,
) -> DecodeTensors:  # fmt: skip
    """`ragged_step` in Triton."""
    q, priority, positions, slots = (x.contiguous() for x in (q, new.priority, new.position, slots))
    (batch_size, heads, size), (sinks, _, window) = new.keys.shape, cache.sizes
    bits, center = (16, None) if quantization is None else (quantization.bits, quantization.center)
    shared = positions, slots, budgets_on(holds, q.device).bounds, center
    shape = {"H": heads, "D": size, "N": len(c.steps), "SINKS": sinks, "W": window}
    shape |= {"BITS": bits, "ORDER": hadamard_order(size), "BP": padded(size // 2)}
    group, splits = q.shape[1] // heads, _HELD_SPLITS if batch_size * heads < 4 * gpu_of(q).processors else 1
    # Dequantised tiles of 64 rows spill registers.
    tile = min(64 if quantization is None else QUANTIZED_ROWS, 16_384 // (padded(size) * q.element_size()))
    parts = q.new_empty(splits, *q.shape[:2], size + 16, dtype=torch.float32)
    read, written = (ragged.codes, ragged.scales, ragged.position), (cache.keys, cache.values, cache.priority)
    free = q.new_empty(batch_size, heads, window, dtype=torch.int32)
    with on_device(q):
        ragged_attend_kernel[batch_size * heads, splits](
            q, *shared, *read, *(x.stride(0) for x in read), parts,
            c.steps, float(c.rope_scale), float(c.scale), c.sliding_window, c.max_age, **shape,
            G=group, SOFTCAP=c.softcap, PRECISION=dot_precision(), BG=padded(group), BK=tile, num_stages=2,
        )  # fmt: skip
        results = launch_step(q, new, slots, cache, c, parts)
        ragged_reselect_kernel[(batch_size * heads,)](
            priority, *shared, free, *written, *(x.stride(0) for x in written),
            *ragged, *(x.stride(0) for x in ragged), **shape, BS=RANKED, BT=QUANTIZED_ROWS, num_stages=1,
        )  # fmt: skip
    return results
