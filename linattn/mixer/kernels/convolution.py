"""The short causal convolution and its SiLU in Triton, over packed sequences. Tensors are [tokens, channels].

A thread takes a few channels through BT tokens, with their weights and latest inputs in registers. So it loads each
once, and sums the weights' gradients without another thread.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import apply, on_device, torch_operator
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import device_function, kernel

_CONV_TOKENS, _CONV_CHANNELS, _CONV_STEP_CHANNELS = 32, 128, 256


class ConvolutionInputs(NamedTuple):
    """See `convolve_torch`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None
    owners: Tensor
    offsets: Tensor


@device_function
def _load_channels(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x, mask, 0).to(tl.float32)


@device_function
def _begin_convolution(
    p: tl.tuple, start: tl.tensor, o_c: tl.tensor, m_c: tl.tensor, C: tl.constexpr, W: tl.constexpr
) -> Any:
    """The weights by lag, the bias, and the W - 1 inputs before token `start`, the latest first."""
    taps = ()  # type: Any
    window = ()  # type: Any
    for lag in tl.static_range(W):
        taps += (_load_channels(p.weight + o_c * W + (W - 1 - lag), m_c),)
        if lag > 0:
            window += (_load_channels(p.x + (start - lag) * C + o_c, m_c & (start >= lag)),)
    return taps, tl.zeros_like(taps[0]) if p.bias is None else _load_channels(p.bias + o_c, m_c), window


@device_function
def _convolve_token(
    p: tl.tuple, taps: tl.tuple, b_sum: tl.tensor, window: tl.tuple, i_t: tl.tensor, exists: tl.tensor,
    o_c: tl.tensor, m_c: tl.tensor, C: tl.constexpr, W: tl.constexpr,
) -> Any:  # fmt: skip
    """The sum before the SiLU, its inputs by lag, and how many tokens of its sequence precede this one in x."""
    i_sequence = tl.load(p.owners + i_t, exists, 0).to(tl.int64)
    index = tl.where(exists, i_t - tl.load(p.offsets + i_sequence), 0).to(tl.int32)
    inputs = (_load_channels(p.x + i_t * C + o_c, m_c & exists),)  # type: Any
    for lag in tl.static_range(1, W):
        b_earlier = tl.zeros_like(b_sum)
        if p.history is not None:
            i_row = (i_sequence + 1) * (W - 1) + index - lag
            b_earlier = _load_channels(p.history + i_row * C + o_c, m_c & exists & (index < lag))
        inputs += (tl.where(index >= lag, window[lag - 1], b_earlier),)
    for lag in tl.static_range(W):
        b_sum += taps[lag] * inputs[lag]
    return b_sum, inputs, index


@kernel("tokens")
def convolution_kernel(
    p: tl.tuple, y: tl.tensor, tokens: tl.tensor, first: tl.tensor,
    SIZE: tl.constexpr, C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y [tokens, SIZE] for the channels from `first` on. `p` is `ConvolutionInputs`."""
    start, o_y = tl.program_id(0).to(tl.int64) * BT, tl.program_id(1) * BC + tl.arange(0, BC)
    m_c, o_c = o_y < SIZE, first + o_y
    taps, b_bias, window = _begin_convolution(p, start, o_c, m_c, C, W)
    for step in tl.range(BT, num_stages=4):
        i_t = start + step
        b_sum, inputs, _index = _convolve_token(p, taps, b_bias, window, i_t, i_t < tokens, o_c, m_c, C, W)
        tl.store(y + i_t * SIZE + o_y, (b_sum * tl.sigmoid(b_sum)).to(y.dtype.element_ty), m_c & (i_t < tokens))
        window = inputs[: W - 1]


@kernel("tokens")
def convolution_backward_kernel(
    p: tl.tuple, dy: tl.tensor, dx: tl.tensor, d_weights: tl.tensor, tokens: tl.tensor, first: tl.tensor,
    SIZE: tl.constexpr, C: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dx, and these tokens' part of the weights' and the bias's gradients to d_weights [tiles, W + 1, C].

    A token's dx is complete W - 1 steps after its own, so a program goes that far into the next one's tokens.
    """
    i_tile, o_y = tl.program_id(0).to(tl.int64), tl.program_id(1) * BC + tl.arange(0, BC)
    start, m_c, o_c = i_tile * BT, o_y < SIZE, first + o_y
    taps, b_bias, window = _begin_convolution(p, start, o_c, m_c, C, W)
    b_d_bias = tl.zeros_like(b_bias)
    d_taps = ()  # type: Any
    for _ in tl.static_range(W):
        d_taps += (b_d_bias,)
    pending = d_taps[1:]
    for step in tl.range(BT + W - 1, num_stages=4):
        i_t = start + step
        b_sum, inputs, index = _convolve_token(p, taps, b_bias, window, i_t, i_t < tokens, o_c, m_c, C, W)
        b_sigmoid = tl.sigmoid(b_sum)
        b_d = _load_channels(dy + i_t * SIZE + o_y, m_c & (i_t < tokens)) * b_sigmoid * (1 + b_sum * (1 - b_sigmoid))
        b_own = tl.where(step < BT, b_d, 0.0)
        b_d_bias += b_own
        d_inputs = (b_d * taps[0],)  # type: Any
        summed = (d_taps[0] + b_own * inputs[0],)  # type: Any
        for lag in tl.static_range(1, W):
            d_inputs += (pending[lag - 1] + tl.where(index >= lag, b_d * taps[lag], 0.0),)
            summed += (d_taps[lag] + b_own * inputs[lag],)
        i_done = i_t - (W - 1)
        m_done = m_c & (i_done >= start) & (i_done < tokens)
        tl.store(dx + i_done * C + o_c, d_inputs[W - 1].to(dx.dtype.element_ty), m_done)
        window, pending, d_taps = inputs[: W - 1], d_inputs[: W - 1], summed

    d_weights += i_tile * (W + 1) * C + o_c
    for lag in tl.static_range(W):
        tl.store(d_weights + (W - 1 - lag) * C, d_taps[lag], m_c)
    tl.store(d_weights + W * C, b_d_bias, m_c)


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
        b_sum += _load_channels(bias + o_c, m_c)
    for tap in tl.static_range(W):
        b_x = _load_channels(cache + tap * C, m_read) if tap < W - 1 else _load_channels(x + i_n * C + o_c, m_c)
        b_sum += b_x * _load_channels(weight + o_c * W + tap, m_c)
        if tap > 0:
            # Every thread must have read the entry that is now overwritten.
            tl.debug_barrier()
            tl.store(cache + (tap - 1) * C, b_x.to(cache.dtype.element_ty), m_write)
    tl.store(y + i_n * C + o_c, (b_sum * tl.sigmoid(b_sum)).to(y.dtype.element_ty), m_c)


def _launch_convolution(function: Any, inputs: ConvolutionInputs, parts: list[Tensor], *gradients: Tensor) -> None:
    """One launch for each of the `parts`, so that each is a contiguous tensor."""
    x, weight, first = inputs.x, inputs.weight, 0
    with on_device(x):
        for part in parts:
            function[(cdiv(len(x), _CONV_TOKENS), cdiv(part.shape[1], _CONV_CHANNELS))](
                inputs, part, *gradients, len(x), first,
                SIZE=part.shape[1], C=x.shape[1], W=weight.shape[2], BT=_CONV_TOKENS, BC=_CONV_CHANNELS, num_warps=1,
            )  # fmt: skip
            first += part.shape[1]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], x: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *others)
        parts = [x.new_empty(len(x), size) for size in sizes]
        _launch_convolution(convolution_kernel, ConvolutionInputs._make((x, *others)), parts)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, *_ = inputs = ConvolutionInputs._make(ctx.saved_tensors)
        width, dx = weight.shape[2], torch.empty_like(x)
        d_weights = x.new_empty(cdiv(len(x), _CONV_TOKENS), width + 1, x.shape[1], dtype=torch.float32)
        _launch_convolution(convolution_backward_kernel, inputs, [d.contiguous() for d in d_parts], dx, d_weights)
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
