"""The sparse softmax branch in Triton: flash attention over gathered keys, with a differentiable log-sum-exp.

A block's queries form one list of window x group entries, offset by offset, so that the query heads of a group share
each load of their keys. Scores are in base 2.

Where it can, a program first exponentiates its scores as they are, without a running max. If a query's sum then lies
outside 2^-80 to 2^80, it starts again with the online softmax.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, gpu_of, on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import LOG2E, device_function, kernel, load_tile, store_tile, tanh, uniform
from linconvert.linattn.exact.types import BlockView, ClampedKeys
from linconvert.linattn.rotary.kernels import load_turned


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
def online_softmax(
    b_s: tl.tensor, b_v: tl.tensor, b_o: tl.tensor, b_max: tl.tensor, b_sum: tl.tensor, scale: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds a tile of keys to the output accumulator, the running max (in base 2) and the running sum."""
    b_new_max = tl.maximum(b_max, tl.max(b_s, 1) * (scale * LOG2E))
    b_p, b_rescale = tl.exp2(b_s * (scale * LOG2E) - b_new_max[:, None]), tl.exp2(b_max - b_new_max)
    b_o = tl.dot(b_p.to(b_v.dtype), b_v, b_o * b_rescale[:, None], input_precision=PRECISION)
    return b_o, b_new_max, b_sum * b_rescale + tl.sum(b_p, 1)


@device_function
def load_block(queries: tl.tensor, i_block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's entry in `BlockView.queries`."""
    p_block = queries + i_block * 3
    return tl.load(p_block).to(tl.int64), tl.load(p_block + 1), tl.load(p_block + 2)


@device_function
def query_rows(
    o_entry: tl.tensor, token: tl.tensor, begin: tl.tensor, end: tl.tensor, i_h: tl.tensor,
    H: tl.constexpr, G: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each entry's offset in the block, its row among [tokens x query heads], and whether it is a real query."""
    o_i = o_entry // G
    return o_i, (token * H + i_h) * G + (o_i * (H * G) + o_entry % G), (o_i >= begin) & (o_i < end)


@device_function
def key_rows(
    rows: tl.tensor, since: tl.tensor, until: tl.tensor, i_list: tl.tensor, o_c: tl.tensor,
    H: tl.constexpr, far: tl.tensor, W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each column's row of k and v, whether it has one, and the query offsets [since, until) that see it."""
    o_view, m_c = i_list * (far + 2 * W) + o_c, o_c < far + 2 * W
    b_row = tl.load(rows + o_view, m_c, -1)
    return (
        b_row.to(tl.int64) * H + i_list % H,
        b_row >= 0,
        tl.load(since + o_view, m_c, 0),
        tl.load(until + o_view, m_c, 0),
    )


@device_function
def _far_tile(
    view: tl.tuple, i_list: tl.tensor, o_c: tl.tensor, o_i: tl.tensor,
    H: tl.constexpr, far: tl.tensor, W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The rows of far columns `o_c`, which of them exist, and which the queries at offsets `o_i` see."""
    rows, since, until = view
    o_k, m_k, b_since, b_until = key_rows(rows, since, until, i_list, o_c, H, far, W)
    b_until = tl.where(o_c < far, b_until, 0)
    return o_k, m_k & (o_c < far), (o_i[:, None] >= b_since[None, :]) & (o_i[:, None] < b_until[None, :])


@device_function
def _near_range(
    near: tl.tensor, first: tl.tensor, G: tl.constexpr, W: tl.constexpr, BQ: tl.constexpr, NEAR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The near columns that a tile of queries sees. A sequence's first block has no rows before its own."""
    return tl.maximum(first // G + (W - NEAR + 1), W * (tl.load(near + (W - 1)) < 0)), W + (first + BQ - 1) // G + 1


@device_function
def _near_tile(
    near: tl.tensor, o_n: tl.tensor, o_i: tl.tensor, i_h: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, NEAR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`_far_tile` for near columns. Their mask follows from the distance, which halves the instructions for a tile."""
    b_row = tl.load(near + o_n, o_n < 2 * W, -1)
    return b_row.to(tl.int64) * H + i_h, b_row >= 0, ((o_i + W)[:, None] - o_n[None, :]).to(tl.uint32) < NEAR


@device_function
def walk_keys(
    ADD: tl.constexpr, sums: tl.tuple, queries: tl.tuple, keys: tl.tuple, at: tl.tuple, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, far: tl.tensor, W: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, NEAR: tl.constexpr,
) -> Any:  # fmt: skip
    """Lets the device function ADD add to `sums` each tile of keys that a tile of queries sees.

    Its mask [queries, keys] is None where all see all.
    """
    k, v, rows, since, until, counts = keys
    i_list, first, o_i = at
    i_h, o_d = i_list % H, tl.arange(0, BD)
    unmasked, seen = tl.load(counts + i_list * 2) // BK * BK, tl.load(counts + i_list * 2 + 1)
    for i_c in range(0, unmasked, BK):
        o_k = tl.load(rows + i_list * (far + 2 * W) + i_c + tl.arange(0, BK)).to(tl.int64) * H + i_h
        o_x, m_d = o_k[:, None] * D + o_d[None, :], (o_d < D)[None, :]
        b_k, b_v = tl.load(k + o_x, m_d, 0.0), tl.load(v + o_x, m_d, 0.0)
        sums = ADD(sums, queries, b_k, b_v, None, scale, SOFTCAP, PRECISION)
    for i_c in range(unmasked, seen, BK):
        o_k, m_k, m_s = _far_tile((rows, since, until), i_list, i_c + tl.arange(0, BK), o_i, H, far, W)
        b_k, b_v = load_tile(k, o_k, m_k, D, o_d, D), load_tile(v, o_k, m_k, D, o_d, D)
        sums = ADD(sums, queries, b_k, b_v, m_s, scale, SOFTCAP, PRECISION)
    if NEAR:
        near = rows + i_list * (far + 2 * W) + far
        earliest, beyond = _near_range(near, first, G, W, o_i.shape[0], NEAR)
        for i_n in range(earliest, beyond, BK):
            o_k, m_k, m_s = _near_tile(near, i_n + tl.arange(0, BK), o_i, i_h, H, W, NEAR)
            b_k, b_v = load_tile(k, o_k, m_k, D, o_d, D), load_tile(v, o_k, m_k, D, o_d, D)
            sums = ADD(sums, queries, b_k, b_v, m_s, scale, SOFTCAP, PRECISION)
    return sums


@device_function
def _masked_scores(
    b_q: tl.tensor, b_k: tl.tensor, m_s: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    b_s, _ = cap_scores(tl.dot(b_q, tl.trans(b_k), input_precision=PRECISION), scale, SOFTCAP)
    return b_s if m_s is None else tl.where(m_s, b_s, float("-inf"))


@device_function
def _add_online(
    sums: tl.tuple, b_q: tl.tensor, b_k: tl.tensor, b_v: tl.tensor, m_s: tl.tensor, scale: tl.tensor,
    SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
) -> Any:  # fmt: skip
    b_o, b_max, b_sum = sums
    return online_softmax(
        _masked_scores(b_q, b_k, m_s, scale, SOFTCAP, PRECISION), b_v, b_o, b_max, b_sum, scale, PRECISION
    )


@device_function
def _add_unshifted(
    sums: tl.tuple, b_q: tl.tensor, b_k: tl.tensor, b_v: tl.tensor, m_s: tl.tensor, scale: tl.tensor,
    SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
) -> Any:  # fmt: skip
    """Needs no max and rescales nothing. The sum stays in 8 parts, which threads need not exchange."""
    b_o, b_sums = sums
    b_log = _masked_scores(b_q, b_k, m_s, scale, SOFTCAP, PRECISION) * (scale * LOG2E)
    if b_v.dtype == tl.bfloat16:
        # The largest weight is not exactly 1 here, so the sum must be of the rounded weights for its error to cancel.
        # Converting there and back is slow. Instead the low bits are cut, after adding what that loses on average.
        b_p = (tl.exp2(b_log + 0.00406).to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    else:
        b_p = tl.exp2(b_log)
    b_sums += tl.sum(tl.reshape(b_p, (b_p.shape[0], b_p.shape[1] // 8, 8)), 1)
    return tl.dot(b_p.to(b_v.dtype), b_v, b_o, input_precision=PRECISION), b_sums


@device_function
def _attend(
    ADD: tl.constexpr, sums: tl.tuple, queries: tl.tuple, keys: tl.tuple, clamped: tl.tuple, at: tl.tuple,
    scale: tl.tensor, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, far: tl.tensor, W: tl.constexpr,
    SOFTCAP: tl.constexpr, PRECISION: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, NEAR: tl.constexpr,
) -> Any:  # fmt: skip
    """`walk_keys` for the queries, and for the turned ones over the clamped keys."""
    q, turned, o_q, m_q, turns = queries
    b_q = load_tile(q, o_q, m_q, D, tl.arange(0, BD), D)
    sums = walk_keys(ADD, sums, b_q, keys, at, scale, H, G, D, far, W, SOFTCAP, PRECISION, BK, BD, NEAR)
    if clamped is not None:  # noqa: SIM102 (this branch is chosen when compiling, and the next when running)
        if turns:
            b_q = load_tile(turned, o_q, m_q, D, tl.arange(0, BD), D)
            sums = walk_keys(ADD, sums, b_q, clamped, at, scale, H, G, D, far, W, SOFTCAP, PRECISION, BK, BD, 0)
    return sums


@kernel("far")
def forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, o: tl.tensor, lse: tl.tensor,
    clamped: tl.tuple, turn: tl.tuple, PAIRS: tl.constexpr,
    queries: tl.tensor, rows: tl.tensor, since: tl.tensor, until: tl.tensor, counts: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, far: tl.tensor, W: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, NEAR: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block, KV head and tile of BQ queries.

    `far` is no constant, or each budget of held tokens would take seconds to compile. Its factor UNIT widens loads.
    `clamped` and `turn` are None, or the two halves of `ClampedKeys`. Late blocks have more keys, and start first.
    """
    TILES: tl.constexpr = (W * G + BQ - 1) // BQ
    program, far = tl.num_programs(0) - 1 - tl.program_id(0), far // UNIT * UNIT
    i_list, first = (program // TILES).to(tl.int64), program % TILES * BQ
    token, begin, end = load_block(queries, i_list // H)
    if tl.maximum(first, begin * G) >= tl.minimum(first + BQ, end * G):
        return
    o_i, o_q, m_q = query_rows(first + tl.arange(0, BQ), token, begin, end, i_list % H, H, G)
    turns = False
    if clamped is not None:
        turns = tl.load(clamped[5] + i_list * 2 + 1) > 0
        if turns:
            # They wait in o. A computed operand would be kept in registers, and there are none to spare.
            b_turned = load_turned(q, o_q, m_q, tl.load(turn[0] + i_list // H), turn[1], turn[2], PAIRS, D, BD)
            store_tile(o, o_q, m_q, D, tl.arange(0, BD), D, b_turned)
            tl.debug_barrier()
    tile, keys, at = (q, o, o_q, m_q, turns), (k, v, rows, since, until, counts), (i_list, first, o_i)

    # Float16 has too little range, and without near keys a sum of 0 may be right.
    UNSHIFTED: tl.constexpr = q.dtype.element_ty != tl.float16 and NEAR > 0
    b_zeros = tl.zeros([BQ], tl.float32)
    if UNSHIFTED:
        sums = tl.zeros([BQ, BD], tl.float32), tl.zeros([BQ, 8], tl.float32)
        b_o, b_sums = _attend(
            _add_unshifted, sums, tile, keys, clamped, at, scale, H, G, D, far, W, SOFTCAP, PRECISION, BK, BD, NEAR
        )
        b_max, b_sum = b_zeros, tl.sum(b_sums, 1)
        outside = uniform(tl.max((m_q & ~(tl.abs(tl.log2(b_sum)) < 80)).to(tl.float32))) > 0
    if outside if UNSHIFTED else True:
        empty = tl.zeros([BQ, BD], tl.float32), b_zeros - 1e30, b_zeros
        b_o, b_max, b_sum = _attend(
            _add_online, empty, tile, keys, clamped, at, scale, H, G, D, far, W, SOFTCAP, PRECISION, BK, BD, NEAR
        )
    b_sum = tl.where(m_q if NEAR else b_sum > 0, b_sum, 1.0)
    store_tile(o, o_q, m_q, D, tl.arange(0, BD), D, b_o * (1 / b_sum)[:, None])
    tl.store(lse + o_q, (b_max + tl.log2(b_sum)) / LOG2E, m_q)


class ExactTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


# For widths of 64 and 128, from a sweep on an H100. A gathered load gets half of the stages, and its row the other
# half. Few registers let programs overlap.
_TUNED = {
    "forward": (ExactTiles(64, 32, 4, 5, 128), ExactTiles(128, 32, 8, 5, 128)),
    "queries": (ExactTiles(64, 32, 4, 5, 128), ExactTiles(128, 32, 8, 5, 128)),
    "far keys": (ExactTiles(32, 64, 4, 3, 128), ExactTiles(32, 64, 4, 3)),
    "own keys": (ExactTiles(32, 64, 4, 3, 168), ExactTiles(32, 64, 4, 3)),
}


def exact_tiles(name: str, width: int, element_bytes: int, shared_bytes: int) -> ExactTiles:
    """The launch rule, for a head padded to `width` on a GPU with `shared_bytes` for each program."""
    if element_bytes == 4:
        return ExactTiles(32, 32, 4, 1) if width <= 128 else ExactTiles(16, 16, 4, 1)
    if not 64 <= width <= 128:  # Narrow tiles beside 64 rows are miscompiled for Hopper (see docs/development.md).
        return ExactTiles(32, 32, 4, 2)
    if shared_bytes < 200_000 and width == 128:
        return ExactTiles(32, 64, 4, 2) if name.endswith("keys") else ExactTiles(64, 32, 4, 2)
    return _TUNED[name][width == 128]


def launch_attention(
    name: str, function: Any, tensors: tuple[Any, ...], view: BlockView, scale: float, softcap: float | None
) -> None:
    """Launches a forward or backward kernel, whose `tensors` begin with q and k, with the tile sizes for `name`."""
    q, k = tensors[:2]
    heads, size, group = k.shape[-2], k.shape[-1], q.shape[-2] // k.shape[-2]
    width = padded(size)
    tile = exact_tiles(name, width, q.element_size(), gpu_of(q).shared_memory)
    count, options = cdiv(view.window * group, tile.queries), {"NEAR": view.near, "UNIT": math.gcd(view.far, 4)}
    blocks = len(view.rows)
    if name.endswith("keys"):
        fresh = view.fresh and name == "far keys"
        count = cdiv(view.window, tile.keys) * (not fresh) + cdiv(view.far, tile.keys) * (name == "far keys")
        blocks, options = cdiv(blocks, 2 if fresh and view.paired else 1), {"PAIRED": view.paired, "FRESH": fresh}
    with on_device(q):
        function[(blocks * heads * count,)](
            *tensors, *view.tensors, float(scale),
            H=heads, G=group, D=size, far=view.far, W=view.window, SOFTCAP=softcap or 0.0, PRECISION=dot_precision(),
            BQ=tile.queries, BK=tile.keys, BD=width, num_warps=tile.warps, num_stages=tile.stages,
            maxnreg=tile.registers, **options,
        )  # fmt: skip


def launch_forward(
    q: Tensor, k: Tensor, v: Tensor, view: BlockView, scale: float, softcap: float | None,
    clamped: ClampedKeys | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """o and lse, from contiguous tensors [..., heads, D]. The leading dimensions count as one."""
    o, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
    keys = clamped and (clamped.keys, clamped.values, *clamped.view.tensors[1:])
    turn = clamped and (clamped.turns, clamped.steps, float(clamped.gain))
    tensors = q, k, v, o, lse, keys, turn, len(clamped.steps) if clamped else 0
    launch_attention("forward", forward_kernel, tensors, view, scale, softcap)
    return o, lse
