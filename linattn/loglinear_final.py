"""The kernel that gives the final state when no gradient is wanted. The nodes already hold nearly all of it."""

from __future__ import annotations

from .loglinear_device import (
    chunk_tokens,
    count_earlier,
    head_at,
    level_of,
    node_level,
    node_mass,
    node_tile,
    place_of,
    tile_offsets,
)
from .ops_device import kernel, load_tile, store_tile

try:
    import triton.language as tl
except ImportError:
    tl = None


@kernel("sequences", "length")
def final_state_kernel(
    k: tl.tensor, v: tl.tensor, gone: tl.tensor, nodes: tl.tensor, totals: tl.tensor,
    old: tl.tensor, old_mass: tl.tensor, new: tl.tensor, new_mass: tl.tensor, ends: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    BK: tl.constexpr, BV: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one tile of one level: from the last chunk, the nodes that it reads, and the `old` state."""
    i_matrix, o_k, o_v = tile_offsets(tl.program_id(0), BK, BV, S)
    level, i_head, sequence = i_matrix % S.L, i_matrix // S.L % S.H, i_matrix // (S.L * S.H)
    place, m_k = place_of(cu_seqlens, starts, sequence, length, S), o_k < S.K
    newest = tl.maximum(place.end - 1, 0) // S.BLOCK

    b_state, b_mass, log = tl.zeros([BK, BV], tl.float32), tl.zeros([BK], tl.float32), 0.0
    if place.last >= 0:
        o_t, p_gone = tl.arange(0, S.C), gone + ((place.row + place.last) * S.H + i_head) * S.C
        token, m_t = chunk_tokens(place, place.last, o_t, S)
        m_t &= level_of(((token - place.origin + o_t) // S.BLOCK) ^ newest, S.L) == level
        total = tl.load(p_gone + (S.C - 1))
        b_k = load_tile(head_at(k, token, i_head, S.H, S.HK, S.K), o_t, m_t, S.HK * S.K, o_k, S.K)
        b_v = load_tile(head_at(v, token, i_head, S.H, S.HV, S.V), o_t, m_t, S.HV * S.V, o_v, S.V)
        b_written = tl.trans(b_k) * tl.exp((total - tl.load(p_gone + o_t)).to(tl.float32))[None, :]
        b_state = tl.dot(b_written.to(b_v.dtype), b_v, input_precision=S.PRECISION)
        b_mass, log, node = tl.sum(b_written, 1), total.to(tl.float32), place.last
        for _ in range(count_earlier(place, place.last)):
            index = (place.row + node - 1) * S.H + i_head
            if node_level(node, S) == level:
                b_state += node_tile(nodes + index * S.NODE, o_k, o_v, True, S).to(tl.float32) * tl.exp(log)
                if S.MASS:
                    b_mass += node_mass(nodes + index * S.NODE, o_k, S) * tl.exp(log)
            log += tl.load(totals + index)
            node &= node - 1

    if old is not None:
        floor = level_of(newest ^ (tl.maximum(place.start - 1, 0) // S.BLOCK), S.L)
        stop = tl.where((level >= floor) & (place.start > 0), level + 1, 0)
        for source in range(tl.where(level == floor, 0, level), stop):
            i_old = (i_matrix - level + source).to(tl.int64)
            b_state += load_tile(old + i_old * (S.K * S.V), o_k, m_k, S.V, o_v, S.V) * tl.exp(log)
            if S.MASS:
                b_mass += tl.load(old_mass + i_old * S.K + o_k, mask=m_k, other=0.0) * tl.exp(log)

    store_tile(new + i_matrix.to(tl.int64) * (S.K * S.V), o_k, m_k, S.V, o_v, S.V, b_state)
    if S.MASS:
        tl.store(new_mass + i_matrix.to(tl.int64) * S.K + o_k, b_mass, mask=m_k)
    tl.store(ends + sequence, place.end)
