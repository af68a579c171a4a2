"""The short causal convolution and its SiLU in Triton, over packed sequences. Tensors are [tokens, channels]."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import apply, on_device, torch_operator
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel, load_tile, store_tile

_CONV_TOKENS, _CONV_CHANNELS, _CONV_STEP_CHANNELS = 32, 128, 256


@device_function
def load_lagged(
    x: tl.tensor, history: tl.tensor, b_sequence: tl.tensor, b_index: tl.tensor, o_t: tl.tensor, m_t: tl.tensor,
    o_c: tl.tensor, LAG: tl.constexpr, C: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs LAG tokens earlier. `b_index` counts from the sequence's first token here; `history` precedes it."""
    b_x = load_tile(x, o_t - LAG, m_t & (b_index >= LAG), C, o_c, C).to(tl.float32)
    if history is not None:
        o_row = (b_sequence + 1) * (W - 1) + b_index - LAG
        b_x += load_tile(history, o_row, m_t & (b_index < LAG), C, o_c, C).to(tl.float32)
    return b_x


@kernel("tokens")
def convolution_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, history: tl.tensor, owners: tl.tensor, offsets: tl.tensor,
    y: tl.tensor, d_sum: tl.tensor, d_weights: tl.tensor, tokens: tl.tensor, first: tl.tensor,
    SIZE: tl.constexpr, C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y [tokens, SIZE] for the channels from `first` on.

    Given `d_sum`, it reads y's gradient from `y` instead. It then writes the gradient of the sum before the SiLU, and
    this tile's part of the weights' and the bias's to d_weights [tiles, W + 1, C].
    """
    i_t = tl.program_id(0).to(tl.int64)
    o_t, o_y = i_t * BT + tl.arange(0, BT), tl.program_id(1) * BC + tl.arange(0, BC)
    m_t, m_c, o_c = o_t < tokens, o_y < SIZE, first + o_y
    b_sequence = tl.load(owners + o_t, m_t, 0)
    b_index = o_t - tl.load(offsets + b_sequence)

    b_sum = tl.zeros([BT, BC], tl.float32)
    if bias is not None:
        b_sum += tl.load(bias + o_c, m_c, 0).to(tl.float32)[None, :]
    for lag in tl.static_range(W):
        b_w = tl.load(weight + o_c * W + (W - 1 - lag), m_c, 0).to(tl.float32)
        b_sum += b_w[None, :] * load_lagged(x, history, b_sequence, b_index, o_t, m_t, o_c, lag, C, W)
    b_sigmoid = tl.sigmoid(b_sum)

    if d_sum is None:
        store_tile(y, o_t, m_t, SIZE, o_y, SIZE, b_sum * b_sigmoid)
    else:
        b_d = load_tile(y, o_t, m_t, SIZE, o_y, SIZE).to(tl.float32) * b_sigmoid * (1 + b_sum * (1 - b_sigmoid))
        store_tile(d_sum + first, o_t, m_t, C, o_y, SIZE, b_d)
        d_weights += i_t * (W + 1) * C
        for lag in tl.static_range(W):
            b_x = load_lagged(x, history, b_sequence, b_index, o_t, m_t, o_c, lag, C, W)
            tl.store(d_weights + (W - 1 - lag) * C + o_c, tl.sum(b_d * b_x, 0), m_c)
        tl.store(d_weights + W * C + o_c, tl.sum(b_d, 0), m_c)


@kernel("tokens")
def convolution_dx_kernel(
    d_sum: tl.tensor, weight: tl.tensor, owners: tl.tensor, offsets: tl.tensor, dx: tl.tensor, tokens: tl.tensor,
    C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """The transposed convolution: a token's gradient comes from itself and the next W - 1 of its sequence."""
    o_t, o_c = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.program_id(1) * BC + tl.arange(0, BC)
    m_t = o_t < tokens
    b_end = tl.load(offsets + tl.load(owners + o_t, m_t, 0) + 1)
    b_dx = tl.zeros([BT, BC], tl.float32)
    for lag in tl.static_range(W):
        b_w = tl.load(weight + o_c * W + (W - 1 - lag), o_c < C, 0).to(tl.float32)
        b_dx += b_w[None, :] * load_tile(d_sum, o_t + lag, m_t & (o_t + lag < b_end), C, o_c, C).to(tl.float32)
    store_tile(dx, o_t, m_t, C, o_c, C, b_dx)


@kernel()
def convolution_step_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, cache: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    y: tl.tensor, slot_stride: tl.tensor, C: tl.constexpr, W: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """One token of each sequence. Its slot of `cache` [slots, W - 1, C] is shifted by one token."""
    i_n, o_c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BC + tl.arange(0, BC)
    i_slot, m_c = tl.load(slots + i_n).to(tl.int64), o_c < C
    m_write = m_c & (i_slot >= 0)
    m_read = m_write & (tl.load(positions + i_n) > 0)
    cache += i_slot * slot_stride + o_c

    b_sum = tl.zeros([BC], tl.float32)
    if bias is not None:
        b_sum += tl.load(bias + o_c, m_c, 0).to(tl.float32)
    for tap in tl.static_range(W):
        if tap < W - 1:
            b_x = tl.load(cache + tap * C, m_read, 0).to(tl.float32)
        else:
            b_x = tl.load(x + i_n * C + o_c, m_c, 0).to(tl.float32)
        b_sum += b_x * tl.load(weight + o_c * W + tap, m_c, 0).to(tl.float32)
        if tap > 0:
            # Every thread must have read the entry that is now overwritten.
            tl.debug_barrier()
            tl.store(cache + (tap - 1) * C, b_x.to(cache.dtype.element_ty), m_write)
    tl.store(y + i_n * C + o_c, (b_sum * tl.sigmoid(b_sum)).to(y.dtype.element_ty), m_c)


def _launch_convolution(inputs: tuple[Any, ...], parts: list[Tensor], gradients: tuple[Any, Any]) -> None:
    """One launch for each of the `parts`, so that each is a contiguous tensor."""
    x, weight, first = inputs[0], inputs[1], 0
    with on_device(x):
        for part in parts:
            convolution_kernel[(cdiv(len(x), _CONV_TOKENS), cdiv(part.shape[1], _CONV_CHANNELS))](
                *inputs, part, *gradients, len(x), first,
                SIZE=part.shape[1], C=x.shape[1], W=weight.shape[2], BT=_CONV_TOKENS, BC=_CONV_CHANNELS, num_warps=8,
            )  # fmt: skip
            first += part.shape[1]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], x: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *others)
        parts = [x.new_empty(len(x), size) for size in sizes]
        _launch_convolution((x, *others), parts, (None, None))
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, _, owners, offsets = inputs = ctx.saved_tensors
        (tokens, channels), width, tiles = x.shape, weight.shape[2], cdiv(len(x), _CONV_TOKENS)
        d_sum, dx = torch.empty_like(x), torch.empty_like(x)
        d_weights = x.new_empty(tiles, width + 1, channels, dtype=torch.float32)
        _launch_convolution(inputs, [d.contiguous() for d in d_parts], (d_sum, d_weights))
        with on_device(x):
            # Without `maxnreg`, ptxas settles for 48 registers on sm80, and spills.
            convolution_dx_kernel[(tiles, cdiv(channels, _CONV_CHANNELS))](
                d_sum, weight, owners, offsets, dx, tokens,
                C=channels, W=width, BT=_CONV_TOKENS, BC=_CONV_CHANNELS, num_warps=8, maxnreg=128,
            )  # fmt: skip
        d_weights = d_weights.sum(0)
        return None, dx, d_weights[:width].T.unsqueeze(1), None if bias is None else d_weights[width], None, None, None


def convolve_triton(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, owners: Tensor, offsets: Tensor,
    sizes: tuple[int, ...],
) -> tuple[Tensor, ...]:  # fmt: skip
    """See `convolve_torch`."""
    tensors = x.contiguous(), weight.contiguous(), bias, history, owners, offsets.contiguous()
    parts: tuple[Tensor, ...] = apply(_Convolution, sizes, *tensors)
    return parts


@torch_operator(mutates=("cache", "y"))
def convolution_step_triton(
    x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor, slots: Tensor, positions: Tensor, y: Tensor
) -> None:
    """See `convolution_step_torch`."""
    with on_device(x):
        convolution_step_kernel[(len(x), cdiv(x.shape[1], _CONV_STEP_CHANNELS))](
            x.contiguous(), weight.contiguous(), bias, cache, slots.contiguous(), positions.contiguous(), y,
            cache.stride(0), C=x.shape[1], W=weight.shape[2], BC=_CONV_STEP_CHANNELS,
        )  # fmt: skip
