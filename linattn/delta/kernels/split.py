"""Scans the segments of a long sequence side by side, where whole sequences would leave most of the GPU idle.

A segment maps the state before it to S'^T = S^T T + B, and the gradient after it to dS^T = dS'^T T^T + dB. A first scan
from zeros gives each segment's sum B or dB, and from the identity without values its transition T. Joining those in
turn gives the state, or gradient, from which the usual scan of each segment then starts.
"""

import triton.language as tl

from linconvert.linattn.common.kernels import bounds, first_segment, kernel
from linconvert.linattn.delta.kernels.backward import scan_reverse
from linconvert.linattn.delta.kernels.forward import scan_forward
from linconvert.linattn.delta.kernels.tiles import delta_segment, load_outer_state, store_outer_state


@kernel("sequences", "length", "span")
def delta_sums_kernel(
    k: tl.tensor, v: tl.tensor, matrices: tl.tensor, factors: tl.tensor, sums: tl.tensor, transitions: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, span: tl.tensor,
    BV: tl.constexpr, STAGES: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes BV rows of one segment's B or T [BK, BK]. T's rows count as value channels beyond the last."""
    VALUES: tl.constexpr = (S.V + BV - 1) // BV * BV
    TILES: tl.constexpr = (VALUES + S.BK) // BV
    o_v, i_state = tl.program_id(0) % TILES * BV + tl.arange(0, BV), tl.program_id(0) // TILES
    o_row, o_k = (o_v - VALUES)[:, None], tl.arange(0, S.BK)[None, :]
    segment = delta_segment(cu_seqlens, i_state // S.H, sequences, length, span, S)
    b_state = scan_forward(
        None, k, v, matrices, factors, (o_row == o_k).to(tl.float32), None, None, None, segment, i_state % S.H, 0, o_v,
        STAGES, S,
    )  # fmt: skip
    store_outer_state(sums, i_state, o_v, b_state, S)
    tl.store(transitions + i_state.to(tl.int64) * (S.BK * S.BK) + (o_row * S.BK + o_k), b_state, mask=o_row >= 0)


@kernel("sequences", "length", "span")
def delta_gradient_sums_kernel(
    q: tl.tensor, k: tl.tensor, do: tl.tensor, matrices: tl.tensor, factors: tl.tensor, sums: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, span: tl.tensor,
    BV: tl.constexpr, STAGES: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes BV rows of one segment's dB."""
    TILES: tl.constexpr = (S.V + BV - 1) // BV
    o_v, i_state = tl.program_id(0) % TILES * BV + tl.arange(0, BV), tl.program_id(0) // TILES
    segment = delta_segment(cu_seqlens, i_state // S.H, sequences, length, span, S)
    b_d_state = scan_reverse(
        q, k, do, matrices, factors, load_outer_state(None, i_state, o_v, S), None, None, segment, i_state % S.H, o_v,
        STAGES, S,
    )  # fmt: skip
    store_outer_state(sums, i_state, o_v, b_d_state, S)


@kernel("length", "span")
def delta_join_kernel(
    initial: tl.tensor, sums: tl.tensor, transitions: tl.tensor, starts: tl.tensor, final: tl.tensor,
    cu_seqlens: tl.tensor, length: tl.tensor, span: tl.tensor, BV: tl.constexpr, REVERSE: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program carries BV value channels through one sequence's segments. `initial` and `final` may be None."""
    TILES: tl.constexpr = (S.V + BV - 1) // BV
    o_v, i_state = tl.program_id(0) % TILES * BV + tl.arange(0, BV), tl.program_id(0) // TILES
    _, tokens = bounds(cu_seqlens, i_state // S.H, length)
    first, count = first_segment(cu_seqlens, i_state // S.H, length, span), tl.cdiv(tokens, span)
    o_k = tl.arange(0, S.BK)
    o_transition = o_k[:, None] + o_k[None, :] * S.BK if REVERSE else o_k[:, None] * S.BK + o_k[None, :]
    b_state = load_outer_state(initial, i_state, o_v, S)
    for step in tl.range(count, num_stages=1):
        entry = (first + (count - 1 - step if REVERSE else step)) * S.H + i_state % S.H
        store_outer_state(starts, entry, o_v, b_state, S)
        b_transition = tl.load(transitions + entry * (S.BK * S.BK) + o_transition)
        # Without decay T is near the identity, and a rounded product would round the whole state in every segment.
        b_state = tl.dot(b_state, b_transition, load_outer_state(sums, entry, o_v, S), input_precision="tf32x3")
    if final is not None:
        store_outer_state(final, i_state, o_v, b_state, S)
