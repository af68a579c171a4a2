"""The kernel that gives log-linear attention's output: a chunk's own tokens, then one node for each set bit."""

from __future__ import annotations

from typing import Any

from .loglinear_device import (
    chunk_tokens,
    count_earlier,
    head_at,
    level_of,
    level_scale,
    locate,
    lowest_bit,
    node_level,
    node_mass,
    occupied_levels,
    pair_decays,
    pair_products,
    pair_scales,
    times_node,
)
from .ops_device import device_function, kernel, load_tile, store_tile

try:
    import triton.language as tl
except ImportError:
    tl = None


@device_function
def _add_node(
    b_o: tl.tensor, b_mass: tl.tensor, b_weight: tl.tensor, b_q: tl.tensor, q: tl.tensor, m_t: tl.tensor,
    node: tl.tensor, o_v: tl.tensor, S: tl.constexpr,
) -> Any:  # fmt: skip
    """The output and the mass, with what the queries read from one node. `b_q` is the first tile of q."""
    BK: tl.constexpr = b_q.shape[1]
    o_k = tl.arange(0, BK)
    if S.MASS:
        b_node_mass = node_mass(node, o_k, S)
    b_o += b_weight[:, None] * times_node(b_q, q, S.HQ * S.K, m_t, node, o_v, True, S)
    if S.MASS:
        b_mass += b_weight * tl.sum(b_q * b_node_mass[None, :], 1)
        if S.K > BK:
            for i_k in range(BK, S.K, BK):
                b_more = load_tile(q, tl.arange(0, S.C), m_t, S.HQ * S.K, i_k + o_k, S.K)
                b_mass += b_weight * tl.sum(b_more * node_mass(node, i_k + o_k, S)[None, :], 1)
    return b_o, b_mass


@kernel("sequences", "length")
def outputs_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, scales: tl.tensor, gone: tl.tensor, nodes: tl.tensor, totals: tl.tensor,
    initial: tl.tensor, o: tl.tensor, mass: tl.tensor, scale: tl.tensor,
    cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    BK: tl.constexpr, BV: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes BV columns of one chunk for one output head. `initial` is None, or a state as nodes."""
    NV: tl.constexpr = (S.V + BV - 1) // BV
    i_tile, i_out = tl.program_id(0) % NV, tl.program_id(0) // NV % S.HO
    place, chunk = locate(cu_seqlens, starts, sequences, length, tl.program_id(0) // (NV * S.HO), 1, S)
    if chunk > place.last:
        return
    i_head = i_out // (S.HO // S.H)
    o_t, o_k, o_v = tl.arange(0, S.C), tl.arange(0, BK), i_tile * BV + tl.arange(0, BV)
    token, m_t = chunk_tokens(place, chunk, o_t, S)
    q, k = head_at(q, token, i_out, S.HO, S.HQ, S.K), head_at(k, token, i_out, S.HO, S.HK, S.K)
    scales = head_at(scales, token, i_out, S.HO, S.HO, S.L)

    b_q = load_tile(q, o_t, m_t, S.HQ * S.K, o_k, S.K)
    b_v = load_tile(head_at(v, token, i_out, S.HO, S.HV, S.V), o_t, m_t, S.HV * S.V, o_v, S.V)
    b_gone = tl.load(gone + ((place.row + chunk) * S.H + i_head) * S.C + o_t)
    b_weights = pair_decays(b_gone, S) * pair_scales(scales, m_t, S)
    b_scores = pair_products(b_q, q, S.HQ * S.K, k, S.HK * S.K, m_t, S.K, S)
    b_scores = (b_scores * scale * b_weights).to(b_v.dtype)
    b_o = tl.dot(b_scores, b_v, input_precision=S.PRECISION)
    b_mass = tl.sum(b_scores.to(tl.float32), 1)

    b_gone, node = b_gone.to(tl.float32), chunk
    for _ in range(count_earlier(place, chunk)):
        index = (place.row + node - 1) * S.H + i_head
        # The small loads come first, so that the product hides their latency.
        total = tl.load(totals + index)
        b_weight = level_scale(scales, node_level(node, S), m_t, S) * tl.exp(b_gone) * scale
        b_o, b_mass = _add_node(b_o, b_mass, b_weight, b_q, q, m_t, nodes + index * S.NODE, o_v, S)
        b_gone += total
        node &= node - 1

    if initial is not None:
        previous = tl.maximum(place.start - 1, 0) // S.BLOCK
        o_floor = level_of(((token - place.origin + o_t) // S.BLOCK) ^ previous, S.L)
        levels, count = occupied_levels(previous, S.L)
        initial += (place.sequence.to(tl.int64) * S.H + i_head) * (S.L * S.NODE)
        for _ in range(tl.where(place.start > 0, count, 0)):
            level = lowest_bit(levels)
            b_weight = level_scale(scales, tl.maximum(o_floor, level), m_t, S) * tl.exp(b_gone) * scale
            b_o, b_mass = _add_node(b_o, b_mass, b_weight, b_q, q, m_t, initial + level * S.NODE, o_v, S)
            levels &= levels - 1

    store_tile(head_at(o, token, i_out, S.HO, S.HO, S.V), o_t, m_t, S.HO * S.V, o_v, S.V, b_o)
    if S.MASS:
        tl.store(mass + token * S.HO + i_out + o_t * S.HO, b_mass, mask=m_t & (i_tile == 0))
