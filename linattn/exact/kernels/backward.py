"""The backward pass of the sparse softmax branch in Triton. forward.py has the layout and the tile sizes."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device
from linconvert.linattn.common.kernels import LOG2E, device_function, kernel, load_tile, store_tile
from linconvert.linattn.exact.kernels.forward import (
    cap_scores,
    key_rows,
    launch_attention,
    load_block,
    query_rows,
    walk_keys,
)
from linconvert.linattn.exact.types import BlockView


@device_function
def _add_query_gradient(
    b_dq: tl.tensor, queries: tl.tuple, b_k: tl.tensor, b_v: tl.tensor, m_s: tl.tensor, scale: tl.tensor,
    SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of keys, of which the queries see `m_s`, or all if that is None."""
    b_q, b_do, b_lse, b_delta = queries
    b_s, b_slope = cap_scores(tl.dot(b_q, tl.trans(b_k), input_precision=PRECISION), scale, SOFTCAP)
    b_log = b_s * (scale * LOG2E) - b_lse[:, None]
    if m_s is not None:
        b_log = tl.where(m_s, b_log, float("-inf"))
    b_dp = tl.dot(b_do, tl.trans(b_v), input_precision=PRECISION)
    b_ds = tl.exp2(b_log) * (b_dp - b_delta[:, None]) * b_slope
    return tl.dot(b_ds.to(b_k.dtype), b_k, b_dq, input_precision=PRECISION)


@device_function
def _statistics_at(
    statistics: tl.tensor, blocks: tl.tensor, i_list: tl.tensor, H: tl.constexpr, ENTRIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a block's lse (in base 2) and delta begin in `statistics` [H, 2, blocks, entries], which is 0 for no query.

    delta = do . o - dlse makes the scores' gradient p * (do . v - delta). In this layout a tile's are adjacent, and
    gathering them from [tokens, heads] would take as many instructions as the rest of a step for the keys.
    """
    p_lse = statistics + (i_list % H * 2 * blocks + i_list // H) * ENTRIES
    return p_lse, p_lse + blocks.to(tl.int64) * ENTRIES


@kernel("far")
def mark_summed_kernel(
    rows: tl.tensor, since: tl.tensor, summed: tl.tensor,
    H: tl.constexpr, far: tl.tensor, W: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Marks the new tokens whose gradients are added atomically. Most of a long text's are never held.

    A token that is ever a far key is one in the block after its own, where `since` is not negative.
    """
    i_list = tl.program_id(0).to(tl.int64)
    for i_c in range(0, far, BC):
        o_c = i_c + tl.arange(0, BC)
        o_view = i_list * (far + 2 * W) + o_c
        b_row = tl.load(rows + o_view, tl.load(since + o_view, o_c < far, -1) >= 0, -1)
        tl.store(summed + i_list % H * (tl.num_programs(0) // H) * W + b_row, 1, b_row >= 0)


@device_function
def _has_sums(
    summed: tl.tensor, o_k: tl.tensor, m_k: tl.tensor, blocks: tl.tensor, H: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """`summed` is [H, blocks * window], or None if all keys have sums."""
    return m_k if summed is None else tl.load(summed + o_k % H * blocks * W + o_k // H, m_k, 0) != 0


@device_function
def _clear(
    sums: tl.tensor, count: tl.tensor, summed: tl.tensor, blocks: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Zeroes this program's part of sums [2, count, D]. Fused here, that takes less time than a launch of its own."""
    per_program = tl.cdiv(count, tl.num_programs(0))
    first = tl.program_id(0).to(tl.int64) * per_program
    end = tl.minimum(first + per_program, count)
    for i_row in range(first, end, 64):
        o_row = i_row + tl.arange(0, 64).to(tl.int64)
        m_row = _has_sums(summed, o_row, o_row < end, blocks, H, W)
        for side in tl.static_range(2):
            store_tile(
                sums, o_row + side * count.to(tl.int64), m_row, D, tl.arange(0, BD), D, tl.zeros([64, BD], tl.float32)
            )


@kernel("blocks", "sum_rows", "far")
def query_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, o: tl.tensor, lse: tl.tensor,
    do: tl.tensor, dlse: tl.tensor, dq: tl.tensor, statistics: tl.tensor, blocks: tl.tensor,
    sums: tl.tensor, sum_rows: tl.tensor, summed: tl.tensor,
    queries: tl.tensor, rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, far: tl.tensor, W: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, NEAR: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes the `statistics`, and clears `sums`."""
    _clear(sums, sum_rows, summed, blocks, H, W, D, BD)
    TILES: tl.constexpr = (W * G + BQ - 1) // BQ
    i_list, first = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * BQ
    i_h, o_d, far = i_list % H, tl.arange(0, BD), far // UNIT * UNIT
    token, begin, end = load_block(queries, i_list // H)
    if tl.maximum(first, begin * G) >= tl.minimum(first + BQ, end * G):
        return
    o_i, o_q, m_q = query_rows(first + tl.arange(0, BQ), token, begin, end, i_h, H, G)

    b_q, b_do = load_tile(q, o_q, m_q, D, o_d, D), load_tile(do, o_q, m_q, D, o_d, D)
    b_delta = tl.sum(b_do.to(tl.float32) * load_tile(o, o_q, m_q, D, o_d, D), 1) - tl.load(dlse + o_q, m_q, 0)
    b_lse = tl.load(lse + o_q, m_q, 0) * LOG2E
    p_lse, p_delta = _statistics_at(statistics, blocks, i_list, H, W * G)
    tl.store(p_lse + first + tl.arange(0, BQ), b_lse, m_q)
    tl.store(p_delta + first + tl.arange(0, BQ), b_delta, m_q)
    b_dq = walk_keys(
        _add_query_gradient, tl.zeros([BQ, BD], tl.float32), (b_q, b_do, b_lse, b_delta),
        (k, v, rows, since, until, counts), (i_list, first, o_i), scale,
        H, G, D, far, W, SOFTCAP, PRECISION, BK, BD, NEAR,
    )  # fmt: skip
    store_tile(dq, o_q, m_q, D, o_d, D, b_dq * scale)


@device_function
def _key_gradients(
    p: tl.tuple, keys: tl.tuple, span: tl.tuple, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
    W: tl.constexpr, BQ: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """dk and dv of a tile of keys, from a span of queries.

    Scores are computed as [keys, queries]: on Hopper, some Triton releases miscompile a transposed product.
    """
    q, lse, do, delta = p
    b_k, b_v, b_since, b_until = keys
    token, begin, end, i_h = span
    o_d = tl.arange(0, b_k.shape[1])
    b_dk, b_dv = tl.zeros(b_k.shape, tl.float32), tl.zeros(b_k.shape, tl.float32)
    b_since = tl.maximum(b_since, begin)
    b_first, b_count = b_since * G, (tl.maximum(tl.minimum(b_until, end) - b_since, 0) * G).to(tl.uint32)
    for i_tile in range(begin * G // BQ, tl.cdiv(end * G, BQ)):
        o_entry = i_tile * BQ + tl.arange(0, BQ)
        _, o_q, m_q = query_rows(o_entry, token, begin, end, i_h, H, G)
        # A tile that overhangs its block must not read another sequence's.
        m_own = tl.full([BQ], True, tl.int1) if W * G % BQ == 0 else m_q
        b_q, b_do = load_tile(q, o_q, m_q, D, o_d, D), load_tile(do, o_q, m_q, D, o_d, D)
        b_s, b_slope = cap_scores(tl.dot(b_k, tl.trans(b_q), input_precision=PRECISION), scale, SOFTCAP)
        b_dp = tl.dot(b_v, tl.trans(b_do), input_precision=PRECISION)
        b_log = b_s * (scale * LOG2E) - tl.load(lse + o_entry, m_own, 0)[None, :]
        m_s = (o_entry[None, :] - b_first[:, None]).to(tl.uint32) < b_count[:, None]
        b_p = tl.exp2(tl.where(m_s, b_log, float("-inf")))
        b_dv = tl.dot(b_p.to(b_do.dtype), b_do, b_dv, input_precision=PRECISION)
        b_ds = b_p * (b_dp - tl.load(delta + o_entry, m_own, 0)[None, :]) * b_slope
        b_dk = tl.dot(b_ds.to(b_q.dtype), b_q, b_dk, input_precision=PRECISION)
    return b_dk * scale, b_dv


@kernel("blocks", "far")
def key_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, do: tl.tensor, statistics: tl.tensor, blocks: tl.tensor,
    dk_sums: tl.tensor, dv_sums: tl.tensor, summed: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    queries: tl.tensor, rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, far: tl.tensor, W: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, PAIRED: tl.constexpr,
    FRESH: tl.constexpr,
) -> None:  # fmt: skip
    """dk and dv for one tile of a block's keys. It is launched twice.

    Without `dk`, it adds the gradients of far keys (and of a previous block that has no program) to the float32 sums
    atomically. With `dk`, it finishes the block's own keys. Atomics cost more than the products, so own keys use none:
    they take the next block's queries too. In a paired view, so do the far keys of every even block.
    In a fresh view the rest would have nothing to do, and is not launched.
    """
    far_tiles = tl.cdiv(far, BK)
    tiles = (0 if FRESH else (W + BK - 1) // BK) + (far_tiles if dk is None else 0)
    i_launched, i_tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    i_block, i_h, o_d = i_launched // H * (2 if FRESH and PAIRED else 1), i_launched % H, tl.arange(0, BD)
    i_list = i_block * H + i_h
    token, begin, end = load_block(queries, i_block)
    column, limit = i_tile * BK, tl.load(counts + i_list * 2 + 1)
    served = tl.load(queries + i_block * 3 - 1, i_block > 0, 0) == W
    next_end = end + tl.load(queries + i_block * 3 + 5, end == W, 0)
    if dk is not None:
        column, limit, end = far + W + column, far + 2 * W, next_end
    elif i_tile >= far_tiles:
        column, limit = far + (i_tile - far_tiles) * BK, tl.where(served, 0, far + W)
    elif PAIRED:
        limit, end = tl.where(served & (i_block % 2 == 1), 0, limit), tl.where(i_block % 2 == 0, next_end, end)
    if (column >= limit) | (begin >= end):
        return

    o_c = column + tl.arange(0, BK)
    o_k, m_k, b_since, b_until = key_rows(rows, since, until, i_list, o_c, H, far, W)
    if not PAIRED:
        b_until = tl.where(o_c >= far, tl.minimum(b_until, b_since + W), b_until)
    m_k &= (o_c < limit) & (tl.maximum(b_since, begin) < tl.minimum(b_until, end))
    b_k, b_v = load_tile(k, o_k, m_k, D, o_d, D), load_tile(v, o_k, m_k, D, o_d, D)
    begin = tl.maximum(tl.min(tl.where(m_k, b_since, end)), begin)
    end = tl.minimum(tl.max(tl.where(m_k, b_until, 0)), end)

    m_summed = _has_sums(summed, o_k, m_k, blocks, H, W)
    lse, delta = _statistics_at(statistics, blocks, i_list, H, W * G)
    p, keys, span = (q, lse, do, delta), (b_k, b_v, b_since, b_until), (token, begin, end, i_h)
    b_dk, b_dv = _key_gradients(p, keys, span, scale, H, G, D, SOFTCAP, PRECISION, W, BQ)
    if dk is not None:
        store_tile(dk, o_k, m_k, D, o_d, D, b_dk + load_tile(dk_sums, o_k, m_summed, D, o_d, D))
        store_tile(dv, o_k, m_k, D, o_d, D, b_dv + load_tile(dv_sums, o_k, m_summed, D, o_d, D))
    else:
        o_out, m_out = o_k[:, None] * D + o_d[None, :], m_k[:, None] & (o_d < D)[None, :]
        tl.atomic_add(dk_sums + o_out, b_dk, m_out, sem="relaxed")
        tl.atomic_add(dv_sums + o_out, b_dv, m_out, sem="relaxed")


def _mark_summed(view: BlockView) -> Tensor:
    blocks, heads, _ = view.rows.shape
    summed = view.rows.new_zeros(heads, blocks * view.window, dtype=torch.int8)
    with on_device(summed):
        mark_summed_kernel[(blocks * heads,)](
            view.rows, view.since, summed, H=heads, far=view.far, W=view.window, BC=512
        )
    return summed


def launch_backward(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, do: Tensor, dlse: Tensor,
    view: BlockView, scale: float, softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """dq, dk and dv."""
    do, dlse = do.contiguous(), dlse.contiguous()
    dq, sums, blocks = torch.empty_like(q), k.new_empty(2, *k.shape, dtype=torch.float32), view.rows.shape[0]
    statistics = lse.new_zeros(2 * blocks * view.window * q.shape[-2])
    only_new = view.near > 0 and len(k) == len(q)
    summed = _mark_summed(view) if only_new else None
    for_queries = q, k, v, o, lse, do, dlse, dq, statistics, blocks, sums, k.shape[:-1].numel(), summed
    for_keys = q, k, v, do, statistics, blocks, *sums
    launch_attention("queries", query_gradient_kernel, for_queries, view, scale, softcap)
    launch_attention("far keys", key_gradient_kernel, (*for_keys, None, None, None), view, scale, softcap)
    # Rows beyond the new tokens, which are cached or copied, are complete already.
    dk, dv = k.new_empty(sums.shape) if only_new else sums.to(k.dtype)
    if view.near:
        launch_attention("own keys", key_gradient_kernel, (*for_keys, summed, dk, dv), view, scale, softcap)
    return dq, dk, dv
