"""The decoding step on a ragged cache, in Triton. Budgets are read from a table, so layers share the kernels.

One kernel attends to the held tokens. The step of exact/kernels/decode.py then merges that with its sinks and window,
and a last kernel reselects at the end of a block.
"""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, on_device, padded
from linconvert.linattn.common.kernels import LOG2E, device_function, kernel, read_state
from linconvert.linattn.exact.kernels.decode import LOWEST_RANK, fills_gpu, launch_step, rotate_back
from linconvert.linattn.exact.kernels.forward import cap_scores
from linconvert.linattn.exact.kernels.select import load_rank
from linconvert.linattn.exact.types import DecodeConstants, DecodeTensors, ExactCache, Tokens
from linconvert.linattn.ragged.kernels.quantize import (
    QUANTIZED_ROWS,
    load_center,
    load_codes,
    load_dequantized,
    load_halves,
    store_codes,
    store_halves,
    unpacking_tile,
)
from linconvert.linattn.ragged.types import Quantization, RaggedCache, budgets_on, hadamard_order
from linconvert.linattn.rotary.kernels import rope_pairs

_HELD_SPLITS = 16
"""The programs among which a head's tokens are split, unless the batch alone fills the GPU several times."""
_SMALLEST_SCALE = tl.constexpr(1e-20)
"""A value that equals the center has a scale of 0, whose exponent would make the softmax overflow."""
RANKED = 4096
"""The candidates that a program ranks at a time."""


@device_function
def _locate_head(
    i_nh: tl.tensor, slots: tl.tensor, positions: tl.tensor, bounds: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's slot and position, and the first entry and budget of one of its heads."""
    i_n, p_bound = i_nh // H, bounds + i_nh % H
    first = tl.load(p_bound)
    budget = (tl.load(p_bound + 1) - first).to(tl.int32)
    return tl.load(slots + i_n).to(tl.int64), tl.load(positions + i_n).to(tl.int32), first, budget


@kernel("sliding_window", "max_age", "s_scales", "s_position")
def ragged_attend_kernel(
    q: tl.tensor, positions: tl.tensor, slots: tl.tensor, bounds: tl.tensor, center: tl.tensor, by_size: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, position: tl.tensor,
    s_codes: tl.tensor, s_scales: tl.tensor, s_position: tl.tensor, parts: tl.tensor,
    steps: tl.tensor, rope_scale: tl.tensor, scale: tl.tensor, sliding_window: tl.tensor, max_age: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, N: tl.constexpr, SINKS: tl.constexpr, W: tl.constexpr,
    BITS: tl.constexpr, ORDER: tl.constexpr, BP: tl.constexpr,
    G: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr, BG: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to one split of a head's held tokens, and writes `parts` as `step_attend_kernel` does.

    Tokens are the rows of every tile and the few queries its columns, so that keys go from one product to the next in
    registers. The largest heads start first, or the GPU would wait for the last of them.
    """
    i_nh, i_split = tl.program_id(0).to(tl.int64) * H + tl.load(by_size + tl.program_id(2)), tl.program_id(1)
    slot, t, first, budget = _locate_head(i_nh, slots, positions, bounds, H)
    start = t - t % W
    used = tl.where(slot >= 0, tl.minimum(budget, tl.maximum(start - SINKS, 0)), 0)
    span = tl.cdiv(used, tl.num_programs(1) * BK) * BK
    codes += slot * s_codes + first * (2 * (D if BITS > 4 else D // 2))
    position += slot * s_position + first

    dtype: tl.constexpr = q.dtype.element_ty
    summed: tl.constexpr = tl.float16 if BITS < 16 and dtype != tl.float32 else dtype
    o_g = tl.arange(0, BG)
    _, _, _, b_step, b_rope_scale = rope_pairs(steps, rope_scale, N, D, BP)
    b_qa, b_qb = load_halves(q, i_nh * G + o_g, o_g < G, N, D, BP)
    b_gain = (b_rope_scale * b_rope_scale)[None, :]
    b_qa, b_qb = tl.trans((b_qa * b_gain).to(dtype)), tl.trans((b_qb * b_gain).to(dtype))
    if BITS < 16:
        scales += slot * s_scales + 2 * first
        center += i_nh % H * 2 * D
        b_signs, key_centers = unpacking_tile(D, ORDER, BP, tl.float16), load_center(center, N, D, BP)
    b_oa, b_ob = tl.zeros([BP, BG], tl.float32), tl.zeros([BP, BG], tl.float32)
    b_max, b_sums = tl.full([BG], -1e30, tl.float32), tl.zeros([BK, BG], tl.float32)
    for i_c in range(i_split * span, tl.minimum((i_split + 1) * span, used), BK):
        o_c = i_c + tl.arange(0, BK)
        m_used = o_c < used
        b_position = tl.load(position + o_c, m_used, 0)
        if BITS < 16:
            b_ka, b_kb = load_dequantized(codes, scales, 2 * o_c, m_used, key_centers, b_signs, D, BITS)
            # Values are summed as codes, and their sum is dequantised.
            b_va, b_vb = load_codes(codes, 2 * o_c + 1, m_used, D, BITS, BP)
            b_scale = tl.maximum(tl.load(scales + 2 * o_c + 1, m_used, 0), _SMALLEST_SCALE)[:, None]
        else:
            b_ka, b_kb = load_halves(codes, 2 * o_c, m_used, N, D, BP)
            b_va, b_vb = load_halves(codes, 2 * o_c + 1, m_used, N, D, BP)
            b_scale = tl.full([BK, 1], 1, tl.float32)
        if N > 0:
            b_ka, b_kb = rotate_back((b_ka, b_kb), t - tl.maximum(b_position, start - max_age), b_step)
        b_dot = tl.dot(b_ka.to(dtype), b_qa, input_precision=PRECISION)
        b_s = cap_scores(tl.dot(b_kb.to(dtype), b_qb, b_dot, input_precision=PRECISION), scale, SOFTCAP)[0]
        m_seen = m_used & (t - b_position >= W) & (t - b_position < sliding_window)
        b_s = tl.where(m_seen[:, None], b_s * (scale * LOG2E), float("-inf"))
        # With the scales' exponents in the running max, the weights b_p * b_scale stay within float16.
        b_new_max = tl.maximum(b_max, tl.max(b_s + ((b_scale.to(tl.int32, bitcast=True) >> 23) - 127), 0))
        b_p, b_rescale = tl.exp2(b_s - b_new_max[None, :]), tl.exp2(b_max - b_new_max)[None, :]
        b_max, b_sums, b_weights = b_new_max, b_sums * b_rescale + b_p, (b_p * b_scale).to(summed)
        b_oa = tl.dot(tl.trans(b_va.to(summed)), b_weights, b_oa * b_rescale, input_precision=PRECISION)
        b_ob = tl.dot(tl.trans(b_vb.to(summed)), b_weights, b_ob * b_rescale, input_precision=PRECISION)
    b_sum = tl.sum(b_sums, 0)
    if BITS < 16:
        b_center_a, b_center_b = load_center(center + D, N, D, BP)
        b_signs = tl.trans(unpacking_tile(D, ORDER, BP, summed))
        b_oa = read_state(b_signs, b_oa, PRECISION) + b_center_a[:, None] * b_sum[None, :]
        b_ob = read_state(b_signs, b_ob, PRECISION) + b_center_b[:, None] * b_sum[None, :]
    o_part = (i_split * tl.num_programs(0) * H + i_nh) * G + o_g
    store_halves(parts, o_part, o_g < G, D + 16, tl.trans(b_oa), tl.trans(b_ob), N, D)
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
    slot, t, first, budget = _locate_head(i_nh, slots, positions, bounds, H)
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

    # A rank that `budget` candidates reach, bit by bit from the sign down, until no more than those do. The whole step
    # waits for this search, so the first tile stays in registers. One tile for any budget takes minutes to compile.
    b_first = _candidate_ranks(priority, position, window_priority, tl.arange(0, BS), budget, start, SINKS, W)[0]
    threshold, bit, reaching = tl.full([], LOWEST_RANK, tl.int64), tl.full([], 63, tl.int64), start + W - SINKS
    while (bit >= 0) & (reaching > budget):
        trial = threshold ^ (tl.full([], 1, tl.int64) << bit)
        above = tl.sum((b_first >= trial).to(tl.int32))
        for i_s in range(BS, budget + W, BS):
            o_s = i_s + tl.arange(0, BS)
            b_rank, m_held = _candidate_ranks(priority, position, window_priority, o_s, budget, start, SINKS, W)
            above += tl.sum((b_rank >= trial).to(tl.int32))
        threshold, reaching = tl.where(above >= budget, trial, threshold), tl.where(above >= budget, above, reaching)
        bit -= 1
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
        o_free = placed + tl.cumsum(m_in.to(tl.int32)) - 1
        m_in &= o_free < found  # A repeated position ties with itself, which makes more winners than entries.
        o_to = tl.load(free + o_free, m_in, 0)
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


def _ragged_shape(cache: ExactCache, quantization: Quantization | None, pairs: int) -> dict[str, int]:
    (_, heads, _, size), (sinks, _, window) = cache.keys.shape, cache.sizes
    shape = {"H": heads, "D": size, "N": pairs, "SINKS": sinks, "W": window, "BP": padded(size // 2)}
    return shape | {"BITS": quantization.bits if quantization else 16, "ORDER": hadamard_order(size)}


def launch_attend_held(
    q: Tensor, slots: Tensor, positions: Tensor, cache: ExactCache, ragged: RaggedCache,
    holds: tuple[int, ...], quantization: Quantization | None, c: DecodeConstants,
) -> Tensor:  # fmt: skip
    """The `parts` of `ragged_attend_kernel`. This and the next launcher take contiguous tensors."""
    (batch_size, query_heads, size), heads, budgets = q.shape, len(holds), budgets_on(holds, q.device)
    group, splits = query_heads // heads, 1 if fills_gpu(batch_size * heads, q) else _HELD_SPLITS
    # Up to a head size of 32, a half has 16 columns: see `QUANTIZED_ROWS`.
    tile = min(64 if size > 32 else QUANTIZED_ROWS, 16_384 // (padded(size) * q.element_size()))
    parts = q.new_empty(splits, batch_size, query_heads, size + 16, dtype=torch.float32)
    read = ragged.codes, ragged.scales, ragged.position
    ragged_attend_kernel[batch_size, splits, heads](
        q, positions, slots, budgets.bounds, quantization and quantization.center, budgets.by_size,
        *read, *(x.stride(0) for x in read), parts, c.steps, float(c.rope_scale), float(c.scale),
        c.sliding_window, c.max_age, **_ragged_shape(cache, quantization, len(c.steps)),
        G=group, SOFTCAP=c.softcap, PRECISION=dot_precision(), BG=max(8, 1 << (group - 1).bit_length()), BK=tile,
        num_stages=3 if quantization else 2,
    )  # fmt: skip
    return parts


def launch_reselect(
    priority: Tensor, slots: Tensor, positions: Tensor, cache: ExactCache, ragged: RaggedCache,
    holds: tuple[int, ...], quantization: Quantization | None, pairs: int,
) -> None:  # fmt: skip
    """Runs after the window has taken the new tokens, whose retention scores are `priority` [N, H]."""
    free = priority.new_empty(*priority.shape, cache.sizes[2], dtype=torch.int32)
    written = cache.keys, cache.values, cache.priority
    ragged_reselect_kernel[(priority.numel(),)](
        priority, positions, slots, budgets_on(holds, slots.device).bounds, quantization and quantization.center,
        free, *written, *(x.stride(0) for x in written), *ragged, *(x.stride(0) for x in ragged),
        **_ragged_shape(cache, quantization, pairs), BS=RANKED, BT=QUANTIZED_ROWS, num_warps=8, num_stages=1,
    )  # fmt: skip


def launch_ragged_step(
    q: Tensor, new: Tokens, slots: Tensor, cache: ExactCache, ragged: RaggedCache,
    holds: tuple[int, ...], quantization: Quantization | None, c: DecodeConstants,
) -> DecodeTensors:  # fmt: skip
    """`ragged_step` in Triton."""
    q, priority, positions, slots = (x.contiguous() for x in (q, new.priority, new.position, slots))
    with on_device(q):
        parts = launch_attend_held(q, slots, positions, cache, ragged, holds, quantization, c)
        results = launch_step(q, new, slots, cache, c, parts)
        launch_reselect(priority, slots, positions, cache, ragged, holds, quantization, len(c.steps))
    return results
