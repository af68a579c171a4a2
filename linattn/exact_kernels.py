"""The exact part in Triton: flash attention over gathered keys, with a differentiable log-sum-exp.

A block's queries form one list of window x group entries, offset by offset, so that the query heads of a group share
each load of their keys. Scores are in base 2.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import dot_precision, on_card
from .exact_view import View
from .ops_card import card_of, padded
from .ops_chunks import cdiv
from .ops_device import device_function, kernel, load_tile, store_tile

try:
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton kernels need the triton package") from error

LOG2E = tl.constexpr(1.4426950408889634)


@device_function
def tanh(b_x: tl.tensor) -> tl.tensor:
    b_x2 = b_x * b_x
    # Near 0 the exponential form cancels, and a cap would multiply its error.
    b_series = b_x * (1 + b_x2 * (-1 / 3 + b_x2 * (2 / 15 + b_x2 * (-17 / 315 + b_x2 * (62 / 2835)))))
    return tl.where(b_x2 < 0.1, b_series, 2 / (1 + tl.exp2(tl.minimum(-2 * LOG2E * b_x, 64.0))) - 1)


@device_function
def cap_scores(b_dot: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """q . k after the softcap, still to be multiplied by `scale`, and its derivative by q . k."""
    if SOFTCAP > 0:
        b_tanh = tanh(b_dot * (scale / SOFTCAP))
        b_s, b_slope = b_tanh * (SOFTCAP / scale), 1 - b_tanh * b_tanh
    else:
        b_s, b_slope = b_dot, 1.0
    return b_s, b_slope


@device_function
def add_keys(
    b_s: tl.tensor, b_v: tl.tensor, b_o: tl.tensor, b_top: tl.tensor, b_total: tl.tensor, scale: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One tile of a running softmax: the weighted sum, the largest score in base 2, and the sum of weights."""
    b_new_top = tl.maximum(b_top, tl.max(b_s, 1) * (scale * LOG2E))
    b_p, b_fade = tl.exp2(b_s * (scale * LOG2E) - b_new_top[:, None]), tl.exp2(b_top - b_new_top)
    b_o = tl.dot(b_p.to(b_v.dtype), b_v, b_o * b_fade[:, None], input_precision=PRECISION)
    return b_o, b_new_top, b_total * b_fade + tl.sum(b_p, 1)


@device_function
def _block(queries: tl.tensor, i_block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    p_block = queries + i_block * 3
    return tl.load(p_block).to(tl.int64), tl.load(p_block + 1), tl.load(p_block + 2)


@device_function
def _queries(
    o_entry: tl.tensor, token: tl.tensor, begin: tl.tensor, end: tl.tensor, i_h: tl.tensor,
    H: tl.constexpr, G: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each entry's offset in the block, its row among [tokens x query heads], and whether it is a real query."""
    o_i = o_entry // G
    return o_i, (token * H + i_h) * G + (o_i * (H * G) + o_entry % G), (o_i >= begin) & (o_i < end)


@device_function
def _keys(
    rows: tl.tensor, since: tl.tensor, until: tl.tensor, i_list: tl.tensor, o_c: tl.tensor,
    H: tl.constexpr, FAR: tl.constexpr, W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each column's row of k and v, whether it has one, and the query offsets [since, until) that see it."""
    o_view, m_c = i_list * (FAR + 2 * W) + o_c, o_c < FAR + 2 * W
    b_row = tl.load(rows + o_view, m_c, -1)
    return (
        b_row.to(tl.int64) * H + i_list % H,
        b_row >= 0,
        tl.load(since + o_view, m_c, 0),
        tl.load(until + o_view, m_c, 0),
    )


@device_function
def _columns(
    counts: tl.tensor,
    i_list: tl.tensor,
    first: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    BQ: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For a tile of queries: the columns that need no mask, the far ones in use, the near ones skipped, and the total.

    The skipped keys lie before every window of the tile.
    """
    far = tl.load(counts + i_list * 2 + 1)
    return tl.load(counts + i_list * 2) // BK * BK, far, first // G + 1, far + W + (BQ + G - 2) // G


@device_function
def _load_plain(x: tl.tensor, o_k: tl.tensor, o_d: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(x + (o_k[:, None] * D + o_d[None, :]), (o_d < D)[None, :], 0.0)


@kernel()
def forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, o: tl.tensor, lse: tl.tensor,
    queries: tl.tensor, rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, FAR: tl.constexpr, W: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (W * G + BQ - 1) // BQ
    i_list, first = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * BQ
    i_h, o_d = i_list % H, tl.arange(0, BD)
    token, begin, end = _block(queries, i_list // H)
    if tl.maximum(first, begin * G) >= tl.minimum(first + BQ, end * G):
        return
    o_i, o_q, m_q = _queries(first + tl.arange(0, BQ), token, begin, end, i_h, H, G)

    b_q = load_tile(q, o_q, m_q, D, o_d, D)
    b_o = tl.zeros([BQ, BD], tl.float32)
    b_top, b_total = tl.full([BQ], -1e30, tl.float32), tl.zeros([BQ], tl.float32)
    plain, far, skipped, columns = _columns(counts, i_list, first, G, W, BQ, BK)
    for i_c in range(0, plain, BK):
        o_k = tl.load(rows + i_list * (FAR + 2 * W) + i_c + tl.arange(0, BK)).to(tl.int64) * H + i_h
        b_dot = tl.dot(b_q, tl.trans(_load_plain(k, o_k, o_d, D)), input_precision=PRECISION)
        b_s, _ = cap_scores(b_dot, scale, SOFTCAP)
        b_o, b_top, b_total = add_keys(b_s, _load_plain(v, o_k, o_d, D), b_o, b_top, b_total, scale, PRECISION)
    for i_c in range(plain, columns, BK):
        o_c = i_c + tl.arange(0, BK)
        o_c += (o_c >= far) * (FAR - far + skipped)
        o_k, m_k, b_since, b_until = _keys(rows, since, until, i_list, o_c, H, FAR, W)
        b_dot = tl.dot(b_q, tl.trans(load_tile(k, o_k, m_k, D, o_d, D)), input_precision=PRECISION)
        b_s, _ = cap_scores(b_dot, scale, SOFTCAP)
        b_s = tl.where((o_i[:, None] >= b_since[None, :]) & (o_i[:, None] < b_until[None, :]), b_s, float("-inf"))
        b_o, b_top, b_total = add_keys(b_s, load_tile(v, o_k, m_k, D, o_d, D), b_o, b_top, b_total, scale, PRECISION)
    b_total = tl.where(m_q, b_total, 1.0)
    store_tile(o, o_q, m_q, D, o_d, D, b_o / b_total[:, None])
    tl.store(lse + o_q, (b_top + tl.log2(b_total)) / LOG2E, m_q)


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
def _clear(x: tl.tensor, count: tl.tensor, D: tl.constexpr, BD: tl.constexpr) -> None:
    """Zeroes this program's share of x [count, D]. Beside the products it takes less time than a launch of its own."""
    share = tl.cdiv(count, tl.num_programs(0))
    first = tl.program_id(0).to(tl.int64) * share
    end = tl.minimum(first + share, count)
    for i_row in range(first, end, 16):
        o_row = i_row + tl.arange(0, 16).to(tl.int64)
        store_tile(x, o_row, o_row < end, D, tl.arange(0, BD), D, tl.zeros([16, BD], tl.float32))


@kernel("sum_rows")
def query_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, o: tl.tensor, lse: tl.tensor,
    do: tl.tensor, dlse: tl.tensor, dq: tl.tensor, delta: tl.tensor, sums: tl.tensor, sum_rows: tl.tensor,
    queries: tl.tensor, rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, FAR: tl.constexpr, W: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes delta = do . o - dlse, which makes the scores' gradient p * (do . v - delta), and clears `sums`."""
    _clear(sums, sum_rows, D, BD)
    TILES: tl.constexpr = (W * G + BQ - 1) // BQ
    i_list, first = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * BQ
    i_h, o_d = i_list % H, tl.arange(0, BD)
    token, begin, end = _block(queries, i_list // H)
    if tl.maximum(first, begin * G) >= tl.minimum(first + BQ, end * G):
        return
    o_i, o_q, m_q = _queries(first + tl.arange(0, BQ), token, begin, end, i_h, H, G)

    b_q, b_do = load_tile(q, o_q, m_q, D, o_d, D), load_tile(do, o_q, m_q, D, o_d, D)
    b_delta = tl.sum(b_do.to(tl.float32) * load_tile(o, o_q, m_q, D, o_d, D), 1) - tl.load(dlse + o_q, m_q, 0)
    tl.store(delta + o_q, b_delta, m_q)
    b_lse = tl.load(lse + o_q, m_q, 0) * LOG2E
    b_dq, tile = tl.zeros([BQ, BD], tl.float32), (b_q, b_do, b_lse, b_delta)
    plain, far, skipped, columns = _columns(counts, i_list, first, G, W, BQ, BK)
    for i_c in range(0, plain, BK):
        o_k = tl.load(rows + i_list * (FAR + 2 * W) + i_c + tl.arange(0, BK)).to(tl.int64) * H + i_h
        b_k, b_v = _load_plain(k, o_k, o_d, D), _load_plain(v, o_k, o_d, D)
        b_dq = _add_query_gradient(b_dq, tile, b_k, b_v, None, scale, SOFTCAP, PRECISION)
    for i_c in range(plain, columns, BK):
        o_c = i_c + tl.arange(0, BK)
        o_c += (o_c >= far) * (FAR - far + skipped)
        o_k, m_k, b_since, b_until = _keys(rows, since, until, i_list, o_c, H, FAR, W)
        b_k, b_v = load_tile(k, o_k, m_k, D, o_d, D), load_tile(v, o_k, m_k, D, o_d, D)
        m_s = (o_i[:, None] >= b_since[None, :]) & (o_i[:, None] < b_until[None, :])
        b_dq = _add_query_gradient(b_dq, tile, b_k, b_v, m_s, scale, SOFTCAP, PRECISION)
    store_tile(dq, o_q, m_q, D, o_d, D, b_dq * scale)


@kernel()
def key_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor,
    do: tl.tensor, delta: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    queries: tl.tensor, rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, FAR: tl.constexpr, W: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of a block's far keys, of its previous block's keys, or of its own.

    Atomic additions cost more than the products, so a block's own keys also serve the next block's queries at once,
    and in a paired view so do the far keys of every other block.
    Scores are computed as [keys, queries]: on Hopper, some Triton releases miscompile a transposed product.
    """
    FAR_TILES: tl.constexpr = (FAR + BK - 1) // BK
    NEAR_TILES: tl.constexpr = (W + BK - 1) // BK
    TILES: tl.constexpr = FAR_TILES + 2 * NEAR_TILES
    i_list, i_tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    i_block, i_h, o_d = i_list // H, i_list % H, tl.arange(0, BD)
    token, begin, end = _block(queries, i_block)
    column, limit = i_tile * BK, tl.load(counts + i_list * 2 + 1)
    served = tl.load(queries + i_block * 3 - 1, i_block > 0, 0) == W
    next_end = end + tl.load(queries + i_block * 3 + 5, end == W, 0)
    if i_tile >= FAR_TILES + NEAR_TILES:
        column, limit = FAR + W + (i_tile - FAR_TILES - NEAR_TILES) * BK, limit * 0 + (FAR + 2 * W)
        end = next_end
    elif i_tile >= FAR_TILES:
        column, limit = FAR + (i_tile - FAR_TILES) * BK, tl.where(served, 0, FAR + W)
    elif PAIRED:
        limit, end = tl.where(served & (i_block % 2 == 1), 0, limit), tl.where(i_block % 2 == 0, next_end, end)
    if (column >= limit) | (begin >= end):
        return

    o_c = column + tl.arange(0, BK)
    o_k, m_k, b_since, b_until = _keys(rows, since, until, i_list, o_c, H, FAR, W)
    if not PAIRED:
        b_until = tl.where(o_c >= FAR, tl.minimum(b_until, b_since + W), b_until)
    m_k &= (o_c < limit) & (tl.maximum(b_since, begin) < tl.minimum(b_until, end))
    b_k, b_v = load_tile(k, o_k, m_k, D, o_d, D), load_tile(v, o_k, m_k, D, o_d, D)
    begin = tl.maximum(tl.min(tl.where(m_k, b_since, end)), begin)
    end = tl.minimum(tl.max(tl.where(m_k, b_until, 0)), end)

    b_dk, b_dv = tl.zeros([BK, BD], tl.float32), tl.zeros([BK, BD], tl.float32)
    for i_entry in range(begin * G, end * G, BQ):
        o_i, o_q, m_q = _queries(i_entry + tl.arange(0, BQ), token, begin, end, i_h, H, G)
        b_q, b_do = load_tile(q, o_q, m_q, D, o_d, D), load_tile(do, o_q, m_q, D, o_d, D)
        b_s, b_slope = cap_scores(tl.dot(b_k, tl.trans(b_q), input_precision=PRECISION), scale, SOFTCAP)
        m_s = (o_i[None, :] >= b_since[:, None]) & (o_i[None, :] < b_until[:, None])
        b_lse = tl.load(lse + o_q, m_q, 0) * LOG2E
        b_p = tl.exp2(tl.where(m_s, b_s * (scale * LOG2E) - b_lse[None, :], float("-inf")))
        b_dv = tl.dot(b_p.to(b_do.dtype), b_do, b_dv, input_precision=PRECISION)
        b_dp = tl.dot(b_v, tl.trans(b_do), input_precision=PRECISION)
        b_ds = b_p * (b_dp - tl.load(delta + o_q, m_q, 0)[None, :]) * b_slope
        b_dk = tl.dot(b_ds.to(b_q.dtype), b_q, b_dk, input_precision=PRECISION)

    # Many blocks see one row.
    o_out, m_out = o_k[:, None] * D + o_d[None, :], m_k[:, None] & (o_d < D)[None, :]
    tl.atomic_add(dk + o_out, b_dk * scale, m_out, sem="relaxed")
    tl.atomic_add(dv + o_out, b_dv, m_out, sem="relaxed")


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


def tiles(name: str, width: int, element_bytes: int, shared_bytes: int) -> Tiles:
    """The launch rule, for a head padded to `width` on a card with `shared_bytes` for each program."""
    if element_bytes == 4:
        return Tiles(32, 32, 4, 1) if width <= 128 else Tiles(16, 16, 4, 1)
    if not 64 <= width <= 128:  # Narrow tiles beside 64 rows are miscompiled for Hopper (see docs/kernels.md).
        return Tiles(32, 32, 4, 2)
    if shared_bytes < 200_000 and width == 128:
        return Tiles(32, 64, 4, 2) if name == "keys" else Tiles(64, 32, 4, 2)
    if name == "keys":
        return Tiles(32, 64, 4, 2, 128) if width == 64 else Tiles(64, 64, 4, 2)
    # A gathered load gets half of the stages, and its row the other half. Few registers let programs overlap.
    return Tiles(64, 32, 4, 5, 128) if width == 64 else Tiles(128, 32, 8, 5, 128)


def _launch(
    name: str, function: Any, tensors: tuple[Any, ...], view: View, scale: float, softcap: float | None
) -> None:
    q, k = tensors[:2]
    heads, size, group = k.shape[1], k.shape[2], q.shape[1] // k.shape[1]
    width = padded(size)
    tile = tiles(name, width, q.element_size(), card_of(q).shared_memory)
    key_tiles = cdiv(view.far, tile.keys) + 2 * cdiv(view.window, tile.keys)
    count = key_tiles if name == "keys" else cdiv(view.window * group, tile.queries)
    with on_card(q):
        function[(len(view.rows) * heads * count,)](
            *tensors, *(x.contiguous() for x in view[:-2]), float(scale),
            H=heads, G=group, D=size, FAR=view.far, W=view.window, SOFTCAP=softcap or 0.0, PRECISION=dot_precision(),
            BQ=tile.queries, BK=tile.keys, BD=width, num_warps=tile.warps, num_stages=tile.stages,
            maxnreg=tile.registers, **({"PAIRED": view.paired} if name == "keys" else {}),
        )  # fmt: skip


def launch_forward(
    q: Tensor, k: Tensor, v: Tensor, view: View, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """o and lse, from contiguous tensors."""
    o, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
    _launch("forward", forward_kernel, (q, k, v, o, lse), view, scale, softcap)
    return o, lse


def launch_backward(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, do: Tensor, dlse: Tensor,
    view: View, scale: float, softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """dq, dk and dv."""
    do, dlse = do.contiguous(), dlse.contiguous()
    dq, delta, sums = torch.empty_like(q), torch.empty_like(lse), k.new_empty(2, *k.shape, dtype=torch.float32)
    _launch(
        "queries",
        query_gradient_kernel,
        (q, k, v, o, lse, do, dlse, dq, delta, sums, sums.shape[:-1].numel()),
        view,
        scale,
        softcap,
    )
    _launch("keys", key_gradient_kernel, (q, k, v, lse, do, delta, *sums), view, scale, softcap)
    dk, dv = sums.to(k.dtype)
    return dq, dk, dv
