"""The decorators and device functions that all kernels share."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl


def _mend_interpreter() -> None:
    """Works around two faults of Triton's interpreter. Compiled kernels have neither."""
    interpreter: Any = import_module("triton.runtime.interpreter")
    patch, splat = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat

    # Triton 3.6 turns a loop's bound into an integer in a way that NumPy 2.4 refuses.
    def patch_index_too(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # A comparison of scalars broadcasts as integers, which Triton 3.9 then refuses as a mask.
    def splat_booleans_too(builder: Any, shape: Any, x: Any) -> Any:
        return splat(builder, shape, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x)

    if triton.__version__.startswith("3.6"):
        interpreter._patch_lang_tensor = patch_index_too
    interpreter.InterpreterBuilder.create_splat = splat_booleans_too


if triton.knobs.runtime.interpret:
    _mend_interpreter()


LOG2E = tl.constexpr(1.4426950408889634)

NVIDIA = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)
"""Whether kernels may use PTX."""


def device_function(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


class Kernel:
    """A Triton kernel, launched as `kernel[grid](...)`, with the options that every launch shares."""

    def __init__(self, function: Callable[..., Any], varying: tuple[str, ...]) -> None:
        self.jitted = triton.jit(function, do_not_specialize=varying)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        # Speed and rounding were measured with fused multiply-adds, which Triton 3.10 no longer makes by default.
        return partial(self.jitted.run, grid=grid, warmup=False, enable_fp_fusion=True)


def kernel(*varying: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Decorates a kernel, which is compiled once for all values of its `varying` integer arguments."""
    return lambda function: Kernel(function, varying)


@device_function
def uniform(x: tl.tensor, PTX: tl.constexpr = NVIDIA) -> tl.tensor:
    """A reduction's float32 result, marked as equal in all lanes. A branch on it then keeps the uniform registers."""
    if PTX:
        x = tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.float32, False, 1)
    return x


@device_function
def locate(cu_seqlens: tl.tensor, segment: tl.tensor, sequences: tl.tensor, length: tl.tensor, span: tl.tensor) -> Any:
    """A segment's sequence, and its index within that sequence (see common/chunks.py). `cu_seqlens` may be None."""
    if cu_seqlens is None:
        segments = tl.maximum(tl.cdiv(length, span), 1)
        sequence = segment // segments
        index = segment % segments
    else:
        sequence = segment * 0
        beyond = sequence + sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(cu_seqlens + middle) // span + middle <= segment
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
        index = segment - first_segment(cu_seqlens, sequence, length, span)
    return sequence, tl.maximum(index, 0).to(tl.int32)


@device_function
def bounds(cu_seqlens: tl.tensor, sequence: tl.tensor, length: tl.tensor) -> Any:
    """A sequence's first token, counted through the batch (int64), and its length (int32)."""
    if cu_seqlens is None:
        start = sequence.to(tl.int64) * length
        end = start + length
    else:
        # The host never sees these offsets, so wrong ones must not lead outside the tensors.
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence).to(tl.int64), 0), length)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1).to(tl.int64), start), length)
    return start, (end - start).to(tl.int32)


@device_function
def first_segment(cu_seqlens: tl.tensor, sequence: tl.tensor, length: tl.tensor, span: tl.tensor) -> tl.tensor:
    """The number of a sequence's first segment (int64)."""
    if cu_seqlens is None:
        segment = sequence.to(tl.int64) * tl.maximum(tl.cdiv(length, span), 1)
    else:
        start, _ = bounds(cu_seqlens, sequence, length)
        segment = start // span + sequence
    return segment


@device_function
def load_tile(
    base: tl.tensor, o_row: tl.tensor, m_row: tl.tensor, stride: tl.tensor, o_column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """base[o_row * stride + o_column], and 0 outside `m_row` or from column WIDTH on."""
    mask = m_row[:, None] & (o_column < WIDTH)[None, :]
    return tl.load(base + (o_row[:, None] * stride + o_column[None, :]), mask=mask, other=0.0)


@device_function
def store_tile(
    base: tl.tensor,
    o_row: tl.tensor,
    m_row: tl.tensor,
    stride: tl.tensor,
    o_column: tl.tensor,
    WIDTH: tl.constexpr,
    b_tile: tl.tensor,
) -> None:
    """The inverse of `load_tile`, rounding to the tensor's dtype."""
    mask = m_row[:, None] & (o_column < WIDTH)[None, :]
    tl.store(base + (o_row[:, None] * stride + o_column[None, :]), b_tile.to(base.dtype.element_ty), mask=mask)


@device_function
def read_state(b_q: tl.tensor, b_state: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """b_q @ b_state in b_q's dtype, for a float32 state."""
    if b_q.dtype == tl.float16:
        # A state sums many tokens and can outgrow float16, so it is brought into range first.
        shrink = tl.maximum(tl.max(tl.abs(b_state)) / 32768.0, 1.0)
        b_out = tl.dot(b_q, (b_state * (1.0 / shrink)).to(tl.float16)) * shrink
    else:
        b_out = tl.dot(b_q, b_state.to(b_q.dtype), input_precision=PRECISION)
    return b_out


@device_function
def tanh(b_x: tl.tensor) -> tl.tensor:
    b_x2 = b_x * b_x
    # Near 0 the exponential form cancels, and a cap would multiply its error.
    b_series = b_x * (1 + b_x2 * (-1 / 3 + b_x2 * (2 / 15 + b_x2 * (-17 / 315 + b_x2 * (62 / 2835)))))
    return tl.where(b_x2 < 0.1, b_series, 2 / (1 + tl.exp2(tl.minimum(-2 * LOG2E * b_x, 64.0))) - 1)


@device_function
def head_at(
    x: tl.tensor, token: tl.tensor, head: tl.tensor, AMONG: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Where x [T, HEADS, WIDTH] has this token's row for one of AMONG heads."""
    return x + (token * HEADS + head // (AMONG // HEADS)) * WIDTH


@device_function
def clamp_decay(b_g: tl.tensor) -> tl.tensor:
    """Forgets as completely as any stronger decay, and keeps -inf out of the sums."""
    return tl.where(b_g < -80.0, -80.0, b_g).to(b_g.dtype)


@device_function
def is_forgotten(b_g: tl.tensor) -> tl.tensor:
    """Whether a summed log decay is beyond 2^-48. That leaves nothing that 16 bits could show, even of a huge token."""
    return b_g < -33.3


@device_function
def decay_gradient(b_net: tl.tensor, b_beyond: tl.tensor, b_across: tl.tensor, FLOAT32: tl.constexpr) -> tl.tensor:
    """dg[r] = sum(net[t], t >= r) + sum(beyond[s], s < r) + across, for tiles [C] or [C, D].

    net is q . dq minus the intra-chunk part of k . dk, beyond is the inter-chunk part of k . dk, and across covers the
    (key, query) pairs that span the whole chunk.
    """
    # The last token's b_beyond has passed no decay in this chunk, and can dwarf all that it is subtracted from.
    b_step = b_beyond.to(tl.float64 if FLOAT32 else tl.float32) - b_net
    return (tl.cumsum(b_step, 0) - b_step).to(tl.float32) + (tl.sum(b_net, 0) + b_across)
