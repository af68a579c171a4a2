"""Which split a program of the chunk scan has, and the state that it starts from. `S` is a `Scan` (config.py).

Each split has a slot for a state. The scan of sums fills it with what the split before adds, and `totals` with that
split's decays. The first slot gets the initial state. "Before" and "first" follow the scan's direction.

A split starts from the decayed sum of the slots up to its own. With few splits, each program adds them up itself, which
saves a launch. With more, `reduce_splits_kernel` does so in place.
"""

from typing import Any, NamedTuple

import triton.language as tl

from linconvert.linattn.common.kernels import bounds, device_function, first_segment, kernel, locate
from linconvert.linattn.gated.kernels.tiles import load_states


class SplitAt(NamedTuple):
    """One split of one head."""

    head: tl.tensor
    """Among `Scan.heads`."""
    initial: tl.tensor
    """Where its initial state is, or -1."""
    unreduced: tl.tensor
    """How many slots before that one must be added to it."""
    final: tl.tensor
    """Where its final state goes, or -1."""
    chunk: tl.tensor
    """The first chunk, counted through the batch."""
    token: tl.tensor
    tokens: tl.tensor


@device_function
def split_at(number: tl.tensor, layout: tl.tuple, S: tl.constexpr) -> SplitAt:
    """`number` counts splits and heads. Packed sequences have spare splits, which get no tokens and no final state."""
    cu_seqlens, sequences, length, span, reduced = layout
    i_split, i_head = number // S.heads, number % S.heads
    i_sequence, index = locate(cu_seqlens, i_split, sequences, length, span)
    start, tokens = bounds(cu_seqlens, i_sequence, length)
    later = tl.maximum(tokens - 1, 0) // span - index
    before, after = (later, index) if S.reverse else (index, later)
    STEP: tl.constexpr = -1 if S.reverse else 1
    tokens = tl.minimum(tokens - index * span, span)
    if S.sums_only:
        # No split starts from what the last one adds, so its programs copy the initial state instead.
        i_initial, tokens = tl.where(after == 0, i_sequence, -1), tl.where(after == 0, 0, tokens)
        i_final = i_split + STEP * tl.where(after == 0, -before, 1)
    else:
        i_initial, i_final = i_split, tl.where(after == 0, i_sequence, -1)
    i_chunk = first_segment(cu_seqlens, i_sequence, length, S.chunk) + index * (span // S.chunk)
    return SplitAt(
        i_head, i_initial.to(tl.int64), tl.where((reduced != 0) | (later < 0), 0, before),
        tl.where(later < 0, -1, i_final).to(tl.int64), i_chunk, start + index * span, tl.maximum(tokens, 0),
    )  # fmt: skip


@device_function
def _total_pointers(
    totals: tl.tensor, i_state: tl.tensor, o_inner: tl.tensor, o_outer: tl.tensor, S: tl.constexpr
) -> Any:
    """Pointers [inner] and [tile] into totals [..., K + V], which are base-2 logarithms."""
    totals += i_state * (S.inner + S.outer)
    return totals + (S.outer if S.transposed else 0) + o_inner, totals + (0 if S.transposed else S.inner) + o_outer


@device_function
def store_totals(
    totals: tl.tensor, i_state: tl.tensor, i_tile: tl.tensor, scalar: tl.tensor, b_inner: tl.tensor, b_outer: tl.tensor,
    o_inner: tl.tensor, o_outer: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """The scalar decay counts with the keys'."""
    inner, outer = _total_pointers(totals, i_state, o_inner, o_outer, S)
    tl.store(inner, b_inner if S.transposed else b_inner + scalar, mask=(o_inner < S.inner) & (i_tile == 0))
    tl.store(outer, b_outer + scalar if S.transposed else b_outer, mask=o_outer < S.outer)


@device_function
def _add_slot(b_state: tl.tensor, b_rows: tl.tensor, b_columns: tl.tensor, b_slot: tl.tensor) -> tl.tensor:
    return b_state * b_rows[:, None] * b_columns[None, :] + b_slot


@device_function
def load_start(
    p: tl.tuple, split: SplitAt, i_head: tl.tensor, o_inner: tl.tensor, o_outer: tl.tensor, S: tl.constexpr
) -> Any:
    """The tile of the state that a split starts from, and its z. `i_head` is among the state's heads."""
    STEP: tl.constexpr = -1 if S.reverse else 1
    SLOTS: tl.constexpr = p.totals is not None and not S.sums_only
    i_state = (split.initial - STEP * split.unreduced if SLOTS else split.initial) * S.state_heads + i_head
    b_state, b_z = load_states(p, i_state, o_inner, o_outer, S)
    if SLOTS:
        for _ in tl.range(split.unreduced, num_stages=1):
            i_state += STEP * S.state_heads
            inner, outer = _total_pointers(p.totals, i_state, o_inner, o_outer, S)
            b_inner = tl.exp2(tl.load(inner, mask=o_inner < S.inner, other=0.0))
            b_outer = tl.exp2(tl.load(outer, mask=o_outer < S.outer, other=0.0))
            b_slot, b_slot_z = load_states(p, i_state, o_inner, o_outer, S)
            b_state = _add_slot(b_state, b_inner, b_outer, b_slot)
            b_z = b_z * (b_outer if S.transposed else b_inner) + b_slot_z
    return b_state, b_z


@kernel("length", "span")
def reduce_splits_kernel(
    states: tl.tensor, zs: tl.tensor, totals: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor, span: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """A program carries BK rows of one state through a sequence's slots."""
    TILES: tl.constexpr = (K + BK - 1) // BK
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_sequence = tl.program_id(0) // (TILES * H)
    o_k, o_v = i_tile * BK + tl.arange(0, BK), tl.arange(0, BV)
    m_k, m_v = o_k < K, o_v < V
    o_state, m_state = o_k[:, None] * V + o_v[None, :], m_k[:, None] & m_v[None, :]

    _, tokens = bounds(cu_seqlens, i_sequence, length)
    splits = tl.cdiv(tokens, span)
    STRIDE: tl.constexpr = -H if REVERSE else H
    i_first = (first_segment(cu_seqlens, i_sequence, length, span) + (splits - 1 if REVERSE else 0)) * H + i_head
    b_state, b_z = tl.zeros([BK, BV], tl.float32), tl.zeros([BK], tl.float32)
    for step in tl.range(splits, num_stages=4):
        i_state = i_first + step * STRIDE
        b_keys = tl.exp2(tl.load(totals + i_state * (K + V) + o_k, mask=m_k, other=0.0))
        b_values = tl.exp2(tl.load(totals + i_state * (K + V) + K + o_v, mask=m_v, other=0.0))
        slot = states + i_state * K * V + o_state
        b_state = _add_slot(b_state, b_keys, b_values, tl.load(slot, mask=m_state, other=0.0))
        tl.store(slot, b_state, mask=m_state)
        if zs is not None:
            b_z = b_z * b_keys + tl.load(zs + i_state * K + o_k, mask=m_k, other=0.0)
            tl.store(zs + i_state * K + o_k, b_z, mask=m_k)
