"""The reduction over splits: from what each split adds to the state, the state that each split starts from."""

from __future__ import annotations

from .ops_device import bounds, first_piece, kernel

try:
    import triton.language as tl
except ImportError:
    tl = None


@kernel("length", "span")
def scan_kernel(
    initial: tl.tensor,
    initial_mass: tl.tensor,
    sums: tl.tensor,
    mass_sums: tl.tensor,
    totals: tl.tensor,
    states: tl.tensor,
    masses: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program carries BK rows of one state. `totals` [splits, H, K + V] holds each split's decays, as powers of 2."""
    TILES: tl.constexpr = (K + BK - 1) // BK
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_sequence = tl.program_id(0) // (TILES * H)
    o_k, o_v = i_tile * BK + tl.arange(0, BK), tl.arange(0, BV)
    m_k, m_v = o_k < K, o_v < V
    o_state, m_state = o_k[:, None] * V + o_v[None, :], m_k[:, None] & m_v[None, :]

    i_state = i_sequence.to(tl.int64) * H + i_head
    b_state, b_mass = tl.zeros([BK, BV], tl.float32), tl.zeros([BK], tl.float32)
    if initial is not None:
        b_state = tl.load(initial + i_state * K * V + o_state, mask=m_state, other=0.0)
    if initial_mass is not None:
        b_mass = tl.load(initial_mass + i_state * K + o_k, mask=m_k, other=0.0)

    _, tokens = bounds(cu_seqlens, i_sequence, length)
    steps = tl.maximum(tl.cdiv(tokens, span) - 1, 0)
    STRIDE: tl.constexpr = -H if REVERSE else H
    i_first = (first_piece(cu_seqlens, i_sequence, length, span) + (steps if REVERSE else 0)) * H + i_head
    for step in tl.range(steps + 1, num_stages=4):
        i_split, more = i_first + step * STRIDE, step < steps
        b_keys = tl.exp2(tl.load(totals + i_split * (K + V) + o_k, mask=m_k & more, other=0.0))
        b_values = tl.exp2(tl.load(totals + i_split * (K + V) + K + o_v, mask=m_v & more, other=0.0))
        b_sum = tl.load(sums + i_split * K * V + o_state, mask=m_state & more, other=0.0)
        tl.store(states + i_split * K * V + o_state, b_state, mask=m_state)
        b_state = b_state * b_keys[:, None] * b_values[None, :] + b_sum
        if masses is not None:
            tl.store(masses + i_split * K + o_k, b_mass, mask=m_k)
            b_mass = b_mass * b_keys + tl.load(mass_sums + i_split * K + o_k, mask=m_k & more, other=0.0)
