"""Quantisation of keys and values in Triton. types.py describes the format."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel, load_tile, store_tile
from linconvert.linattn.ragged.types import SMALLEST_STEP, Codes, Quantization, hadamard_order
from linconvert.linattn.rotary.kernels import rope_halves

_SMALLEST_STEP = tl.constexpr(SMALLEST_STEP)
QUANTIZED_ROWS = 32
"""Vectors at a time. With 64, a narrow head would meet the miscompilation in docs/development.md."""


@device_function
def _hadamard_rows(o_row: tl.tensor, D: tl.constexpr, ORDER: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Of S, and zeros beyond half a head. An entry's sign is the parity of the bits that its row and column share."""
    o_p = tl.arange(0, o_row.shape[0])
    b_bits = o_row[:, None] & o_p[None, :] & (ORDER - 1)
    b_bits ^= b_bits >> 4
    b_bits ^= b_bits >> 2
    b_sign = 1 - 2 * ((b_bits ^ (b_bits >> 1)) & 1)
    m_block = (o_row[:, None] // ORDER == o_p[None, :] // ORDER) & (o_row < D // 2)[:, None]
    return tl.where(m_block, b_sign, 0).to(tl.float32).to(dtype)


@device_function
def unpacking_tile(D: tl.constexpr, ORDER: tl.constexpr, BP: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """S for the codes of `load_codes`: the middle two of every four rows change places."""
    o_p = tl.arange(0, BP)
    return _hadamard_rows(o_p - o_p % 4 + o_p % 2 * 2 + o_p % 4 // 2, D, ORDER, dtype)


@device_function
def load_halves(
    x: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, N: tl.constexpr, D: tl.constexpr, BP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of rows of x [rows, D], where RoPE rotates N pairs."""
    o_a, o_b, m_p = rope_halves(N, D, BP)
    p_x, m_x = x + o_row[:, None] * D, m_row[:, None] & m_p[None, :]
    return tl.load(p_x + o_a[None, :], m_x, 0), tl.load(p_x + o_b[None, :], m_x, 0)


@device_function
def store_halves(
    x: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, stride: tl.constexpr, b_a: tl.tensor, b_b: tl.tensor,
    N: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    o_a, o_b, m_p = rope_halves(N, D, b_a.shape[1])
    p_x, m_x = x + o_row[:, None] * stride, m_row[:, None] & m_p[None, :]
    tl.store(p_x + o_a[None, :], b_a.to(x.dtype.element_ty), m_x)
    tl.store(p_x + o_b[None, :], b_b.to(x.dtype.element_ty), m_x)


@device_function
def load_center(center: tl.tensor, N: tl.constexpr, D: tl.constexpr, BP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    o_a, o_b, m_p = rope_halves(N, D, BP)
    return tl.load(center + o_a, m_p, 0), tl.load(center + o_b, m_p, 0)


@device_function
def store_codes(
    codes: tl.tensor, scales: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, halves: tl.tuple, center: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, BITS: tl.constexpr, ORDER: tl.constexpr,
) -> None:  # fmt: skip
    """Quantises vectors around `center` [D], and writes them to rows of codes [rows, bytes] and scales [rows]."""
    BP: tl.constexpr = halves[0].shape[1]
    TOP: tl.constexpr = (1 << BITS) - 1
    o_p = tl.arange(0, BP)
    b_s = _hadamard_rows(o_p, D, ORDER, halves[0].dtype)
    b_center_a, b_center_b = load_center(center, N, D, BP)
    # The center is transformed apart, since x - center would be rounded on its way into the product.
    b_a = tl.dot(halves[0], b_s, input_precision="ieee") - tl.sum(b_center_a[:, None] * b_s, 0)[None, :]
    b_b = tl.dot(halves[1], b_s, input_precision="ieee") - tl.sum(b_center_b[:, None] * b_s, 0)[None, :]
    b_step = tl.maximum(tl.max(tl.maximum(tl.abs(b_a), tl.abs(b_b)), 1) * (2 / TOP), _SMALLEST_STEP)
    b_low = tl.clamp(b_a / b_step[:, None] + (TOP + 1) / 2, 0, TOP).to(tl.int32)
    b_high = tl.clamp(b_b / b_step[:, None] + (TOP + 1) / 2, 0, TOP).to(tl.int32)
    if BITS == 4:
        store_tile(codes, o_row, m_row, D // 2, o_p, D // 2, b_low | (b_high << 4))
    else:
        store_tile(codes, o_row, m_row, D, o_p, D // 2, b_low)
        store_tile(codes + D // 2, o_row, m_row, D, o_p, D // 2, b_high)
    b_along = tl.maximum(tl.sum(b_a * (b_low - TOP / 2) + b_b * (b_high - TOP / 2), 1), _SMALLEST_STEP)
    tl.store(scales + o_row, tl.sum(b_a * b_a + b_b * b_b, 1) / b_along / ORDER, m_row)


@device_function
def _load_words(
    codes: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, STRIDE: tl.constexpr, BYTES: tl.constexpr, BP: tl.constexpr
) -> tl.tensor:
    """[rows, BP / 4] int32: the first BYTES of rows that lie STRIDE apart."""
    if BYTES % 4 == 0:
        words = codes.to(tl.pointer_type(tl.int32))
        b_words = load_tile(words, o_row, m_row, STRIDE // 4, tl.arange(0, BP // 4), BYTES // 4)
    else:
        b_bytes = load_tile(codes, o_row, m_row, STRIDE, tl.arange(0, BP), BYTES).to(tl.int32)
        b_words = tl.sum(b_bytes.reshape(o_row.shape[0], BP // 4, 4) << (8 * tl.arange(0, 4))[None, None, :], 2)
    return b_words


@device_function
def _unpack_two(b_words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """[..., 2]: the codes at bit SHIFT of a word's two halves, less the zero point.

    Converting an integer is slow. So each code becomes the mantissa of the float16 512, whose last bit counts halves.
    """
    TOP: tl.constexpr = (1 << BITS) - 1
    b_two = ((b_words >> (SHIFT - 1) if SHIFT else b_words << 1) & (2 * TOP * 0x10001)) | 0x60006000
    return tl.join(b_two.to(tl.int16), (b_two >> 16).to(tl.int16)).to(tl.float16, bitcast=True) - (512 + TOP / 2)


@device_function
def _unpack(b_words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The codes at bit SHIFT of every byte, in the order 0, 2, 1, 3 within a word, in which registers hold them."""
    b_codes = tl.join(_unpack_two(b_words, SHIFT, BITS), _unpack_two(b_words, SHIFT + 8, BITS))
    return b_codes.permute(0, 1, 3, 2).reshape(b_words.shape[0], 4 * b_words.shape[1])


@device_function
def load_codes(
    codes: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, D: tl.constexpr, BITS: tl.constexpr, BP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each half's codes less the zero point, exactly, in float16. Their order is that of `unpacking_tile`'s rows."""
    b_words = _load_words(codes, o_row, m_row, D * BITS // 8, D // 2, BP)
    if BITS == 4:
        b_high = _unpack(b_words, 4, BITS)
    else:
        b_high = _unpack(_load_words(codes + D // 2, o_row, m_row, D, D // 2, BP), 0, BITS)
    return _unpack(b_words, 0, BITS), b_high


@device_function
def load_dequantized(
    codes: tl.tensor, scales: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, centers: tl.tuple, b_s: tl.tensor,
    D: tl.constexpr, BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The inverse of `store_codes`: two halves in float32. `b_s` is `unpacking_tile` in float16."""
    b_low, b_high = load_codes(codes, o_row, m_row, D, BITS, b_s.shape[0])
    b_scale = tl.load(scales + o_row, m_row, 0)[:, None]
    return (
        tl.dot(b_low, b_s) * b_scale + centers[0][None, :],
        tl.dot(b_high, b_s) * b_scale + centers[1][None, :],
    )


@kernel("rows")
def quantize_kernel(
    keys: tl.tensor, values: tl.tensor, center: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, D: tl.constexpr, BITS: tl.constexpr, ORDER: tl.constexpr,
    BT: tl.constexpr, BP: tl.constexpr,
) -> None:  # fmt: skip
    o_t, i_h = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.program_id(1)
    o_row, m_row = o_t * H + i_h, o_t < rows
    for side in tl.static_range(2):
        halves = load_halves(values if side else keys, o_row, m_row, N, D, BP)
        store_codes(codes, scales, 2 * o_row + side, m_row, halves, center + (2 * i_h + side) * D, N, D, BITS, ORDER)


def prefill_rows(keys: Tensor) -> int:
    """The vectors of a program. Each builds its Hadamard matrix anew, so it takes more where that is safe."""
    return 64 if padded(keys.shape[-1] // 2) == 64 and keys.element_size() == 2 else QUANTIZED_ROWS


def launch_quantize(keys: Tensor, values: Tensor, quantization: Quantization) -> Codes:
    """The codes of keys and values [rows, H, D]."""
    rows, heads, size = keys.shape
    codes = keys.new_empty(rows, heads, 2, size * quantization.bits // 8, dtype=torch.uint8)
    stored = Codes(codes, keys.new_empty(rows, heads, 2, dtype=torch.float32))
    with on_device(keys):
        quantize_kernel[cdiv(rows, prefill_rows(keys)), heads](
            keys.contiguous(), values.contiguous(), quantization.center, *stored, rows, H=heads, N=quantization.pairs,
            D=size, BITS=quantization.bits, ORDER=hadamard_order(size), BT=prefill_rows(keys), BP=padded(size // 2),
        )  # fmt: skip
    return stored
