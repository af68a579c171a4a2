"""Fused prefill kernels of a ragged cache: the keys and values that attention reads, and the writing of held tokens."""

import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel, load_tile, store_tile
from linconvert.linattn.exact.types import BlockTables, Tokens
from linconvert.linattn.ragged.kernels.quantize import (
    load_center,
    load_dequantized,
    load_halves,
    prefill_rows,
    store_halves,
    unpacking_tile,
)
from linconvert.linattn.ragged.types import Budgets, Codes, Quantization, RaggedCache, hadamard_order
from linconvert.linattn.rotary.kernels import device_cos_sin, rope_pairs, rotated

_HELD_ENTRIES = 16


@kernel("rows")
def near_and_far_kernel(
    keys: tl.tensor, values: tl.tensor, position: tl.tensor, center: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    both_keys: tl.tensor, both_values: tl.tensor, far_keys: tl.tensor, steps: tl.tensor, rope_scale: tl.tensor,
    rows: tl.tensor, ROW_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, SINKS: tl.constexpr,
    H: tl.constexpr, N: tl.constexpr, D: tl.constexpr, BITS: tl.constexpr, ORDER: tl.constexpr,
    BT: tl.constexpr, BP: tl.constexpr,
) -> None:  # fmt: skip
    """The two strides are those of `position`, which heads may share."""
    i_h, o_t = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64) * BT + tl.arange(0, BT)
    o_row, m_row, b_s = o_t * H + i_h, o_t < rows, unpacking_tile(D, ORDER, BP, tl.float16)
    b_position = tl.load(position + o_t * ROW_STRIDE + i_h * HEAD_STRIDE, m_row, 0)
    _, _, _, b_step, b_rope_scale = rope_pairs(steps, rope_scale, N, D, BP)
    b_cos, b_sin = device_cos_sin(b_position, b_step)
    b_cos, b_sin = b_cos * b_rope_scale[None, :], b_sin * b_rope_scale[None, :]
    for side in tl.static_range(2):
        b_a, b_b = load_halves(values if side else keys, o_row, m_row, N, D, BP)
        centers = load_center(center + (2 * i_h + side) * D, N, D, BP)
        b_far_a, b_far_b = load_dequantized(codes, scales, 2 * o_row + side, m_row, centers, b_s, D, BITS)
        m_rounded = (b_position >= SINKS)[:, None]
        b_far_a, b_far_b = tl.where(m_rounded, b_far_a, b_a), tl.where(m_rounded, b_far_b, b_b)
        if side == 0:
            if far_keys is not None:
                store_halves(far_keys, o_row, m_row, D, b_far_a, b_far_b, N, D)
            b_a, b_b = rotated(b_a, b_b, b_cos, b_sin)
            b_far_a, b_far_b = rotated(b_far_a, b_far_b, b_cos, b_sin)
        both = both_values if side else both_keys
        store_halves(both, o_row, m_row, D, b_a, b_b, N, D)
        store_halves(both, o_row + rows.to(tl.int64) * H, m_row, D, b_far_a, b_far_b, N, D)


def launch_near_and_far(
    keys: Tensor, values: Tensor, position: Tensor, stored: Codes, quantization: Quantization,
    sinks: int, steps: Tensor, rope_scale: float, with_unrotated: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """`near_and_far` in Triton, from contiguous codes."""
    rows, heads, size = keys.shape
    both_keys, both_values = (keys.new_empty(2 * rows, heads, size) for _ in range(2))
    far_keys = keys.new_empty(keys.shape) if with_unrotated else None
    with on_device(keys):
        near_and_far_kernel[(cdiv(rows, prefill_rows(keys)) * heads,)](
            keys.contiguous(), values.contiguous(), position, quantization.center, *stored,
            both_keys, both_values, far_keys, steps, float(rope_scale), rows, *position.stride(), SINKS=sinks,
            H=heads, N=quantization.pairs, D=size, BITS=quantization.bits, ORDER=hadamard_order(size),
            BT=prefill_rows(keys), BP=padded(size // 2),
        )  # fmt: skip
    return both_keys, both_values, far_keys


@kernel("hold", "s_scales", "s_priority", "s_position")
def write_ragged_kernel(
    new_codes: tl.tensor, new_scales: tl.tensor, new_priority: tl.tensor, new_position: tl.tensor,
    held: tl.tensor, ring: tl.tensor, block_offsets: tl.tensor, slots: tl.tensor, bounds: tl.tensor, hold: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, priority: tl.tensor, position: tl.tensor, window_priority: tl.tensor,
    s_codes: tl.tensor, s_scales: tl.tensor, s_priority: tl.tensor, s_position: tl.tensor, s_window: tl.tensor,
    ROW_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    WIDTH: tl.constexpr, QUANTIZED: tl.constexpr, BE: tl.constexpr, BW: tl.constexpr,
) -> None:  # fmt: skip
    """WIDTH counts the elements of a token's key and value together."""
    i_n, i_h = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H
    slot, o_e = tl.load(slots + i_n), tl.program_id(1) * BE + tl.arange(0, BE)
    b_row = tl.load(ring + i_n * W + o_e, o_e < W, -1)
    b_priority = tl.load(new_priority + b_row * H + i_h, b_row >= 0, 0)
    tl.store(window_priority + slot * s_window + i_h * W + o_e, b_priority, b_row >= 0)

    last = tl.load(block_offsets + i_n + 1) - 1
    b_row = tl.load(held + (last * H + i_h) * hold + o_e, o_e < hold, -1)
    m_e, o_from, o_to = b_row >= 0, b_row * H + i_h, tl.load(bounds + i_h) + o_e
    o_w, o_two = tl.arange(0, BW), tl.arange(0, 2)
    store_tile(
        codes + slot * s_codes, o_to, m_e, WIDTH, o_w, WIDTH, load_tile(new_codes, o_from, m_e, WIDTH, o_w, WIDTH)
    )
    if QUANTIZED:
        store_tile(scales + slot * s_scales, o_to, m_e, 2, o_two, 2, load_tile(new_scales, o_from, m_e, 2, o_two, 2))
    tl.store(priority + slot * s_priority + o_to, tl.load(new_priority + o_from, m_e, 0), m_e)
    b_position = tl.load(new_position + b_row * ROW_STRIDE + i_h * HEAD_STRIDE, m_e, 0)
    tl.store(position + slot * s_position + o_to, b_position, m_e)


def launch_write_ragged(
    ragged: RaggedCache, window_priority: Tensor, slots: Tensor, tables: BlockTables, held: Tensor, budgets: Budgets,
    tokens: Tokens, stored: Codes,
) -> None:  # fmt: skip
    """`write_ragged_cache` in Triton."""
    (_, heads, hold), ring, width = held.shape, tables.rows_to_cache[1], 2 * stored.codes.shape[-1]
    written = *ragged, window_priority
    with on_device(held):
        write_ragged_kernel[len(ring) * heads, cdiv(max(hold, tables.window), _HELD_ENTRIES)](
            *(x.contiguous() for x in (*stored, tokens.priority)), tokens.position,
            *(x.contiguous() for x in (held, ring, tables.block_offsets, slots)), budgets.bounds, hold,
            *written, *(x.stride(0) for x in written), *tokens.position.stride(), H=heads, W=tables.window,
            WIDTH=width, QUANTIZED=stored.scales.shape[-1] > 0, BE=_HELD_ENTRIES, BW=padded(width),
        )  # fmt: skip
