"""Paged attention in Triton: flash attention for prefill, and with the keys split among programs for decoding.

A request's queries form one list of tokens x group entries, so that the query heads of a group share each load of
their keys. Scores are in base 2.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, gpu_of, on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import LOG2E, device_function, kernel, load_tile, store_tile
from linconvert.linattn.exact.kernels.forward import cap_scores, online_softmax
from linconvert.linattn.mixer.softmax import Span
from linconvert.linattn.spec import Layer
from linconvert.serve.paged.types import PagedCache, Queries

MAX_SPLITS = 32
PROGRAMS_PER_PROCESSOR = 4
"""Decoding splits the keys until it has this many programs, which hide each other's waits for memory."""


@device_function
def entry_offsets(
    pages: tl.tensor, position: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr, STRIDES: tl.constexpr
) -> tl.tensor:
    """Where the request that has `pages` keeps its token at `position`."""
    page = tl.load(pages + position // PAGE, mask, 0).to(tl.int64)
    return page * STRIDES[0] + (position % PAGE).to(tl.int64) * STRIDES[1]


@kernel("table_stride")
def write_kernel(
    k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, STRIDES: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    i_t = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + i_t).to(tl.int64)
    if row < 0:
        return
    entry = entry_offsets(table + row * table_stride, tl.load(positions + i_t), row >= 0, PAGE, STRIDES)
    o_h, o_d = tl.arange(0, BH).to(tl.int64), tl.arange(0, BD)
    o_entry, m_entry = entry + o_h[:, None] * STRIDES[2] + o_d[None, :] * STRIDES[3], (o_h < H)[:, None] & (o_d < D)
    tl.store(keys + o_entry, load_tile(k, i_t * H + o_h, o_h < H, D, o_d, D), m_entry)
    tl.store(values + o_entry, load_tile(v, i_t * H + o_h, o_h < H, D, o_d, D), m_entry)


@device_function
def attend_range(
    b_q: tl.tensor, o_t: tl.tensor, b_o: tl.tensor, b_max: tl.tensor, b_sum: tl.tensor,
    keys: tl.tensor, values: tl.tensor, pages: tl.tensor, begin: tl.tensor, end: tl.tensor, scale: tl.tensor,
    RECENT: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, STRIDES: tl.constexpr, SOFTCAP: tl.constexpr,
    PRECISION: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds the keys at [begin, end) for the queries at `o_t`, which see RECENT tokens or, with None, all."""
    o_d = tl.arange(0, BD)
    for i_s in range(begin, end, BK):
        o_s = i_s + tl.arange(0, BK)
        o_entry = entry_offsets(pages, o_s, o_s < end, PAGE, STRIDES)[:, None] + o_d[None, :] * STRIDES[3]
        m_entry = (o_s < end)[:, None] & (o_d < D)[None, :]
        b_dot = tl.dot(b_q, tl.trans(tl.load(keys + o_entry, m_entry, 0.0)), input_precision=PRECISION)
        b_s, _ = cap_scores(b_dot, scale, SOFTCAP)
        m_visible = (o_s[None, :] <= o_t[:, None]) & (o_s < end)[None, :]
        if RECENT is not None:
            m_visible &= o_s[None, :] > o_t[:, None] - RECENT
        b_s, b_v = tl.where(m_visible, b_s, float("-inf")), tl.load(values + o_entry, m_entry, 0.0)
        b_o, b_max, b_sum = online_softmax(b_s, b_v, b_o, b_max, b_sum, scale, PRECISION)
    return b_o, b_max, b_sum


@kernel("table_stride", "splits")
def attend_kernel(
    q: tl.tensor, q_sinks: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, lse: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, positions: tl.tensor, offsets: tl.tensor,
    splits: tl.tensor, scale: tl.tensor, sink_logits: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SINKS: tl.constexpr, RECENT: tl.constexpr,
    PAGE: tl.constexpr, STRIDES: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
    BQ: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of a request's queries over one split of its keys. out is [T, Hq, splits, D], lse [T, Hq, splits]."""
    # The last tiles see the most keys, so they start first.
    i_tile, i_split = (tl.num_programs(0) - 1 - tl.program_id(0)) // splits, tl.program_id(0) % splits
    i_h, i_request = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    if offsets is None:
        first, length = i_request, 1
    else:
        first = tl.load(offsets + i_request)
        length = (tl.load(offsets + i_request + 1) - first).to(tl.int32)
    if i_tile * BQ >= length * G:
        return
    row, start = tl.load(rows + first).to(tl.int64), tl.load(positions + first).to(tl.int32)
    if row < 0:
        return
    pages = table + row * table_stride
    keys, values = keys + i_h * STRIDES[2], values + i_h * STRIDES[2]

    o_entry, o_d = i_tile * BQ + tl.arange(0, BQ), tl.arange(0, BD)
    o_t, o_q, m_q = start + o_entry // G, ((first + o_entry // G) * H + i_h) * G + o_entry % G, o_entry < length * G
    begin = tl.maximum(start + i_tile * BQ // G - RECENT + 1, SINKS)
    end = start + tl.minimum((i_tile * BQ + BQ - 1) // G + 1, length)
    b_o = tl.zeros([BQ, BD], tl.float32)
    b_max, b_sum = tl.full([BQ], -1e30, tl.float32), tl.zeros([BQ], tl.float32)
    if sink_logits is not None:
        b_max = tl.where(i_split == 0, tl.load(sink_logits + i_h * G + o_entry % G).to(tl.float32) * LOG2E, b_max)
        b_sum = tl.where(i_split == 0, 1.0, b_sum)
    if SINKS > 0:
        b_o, b_max, b_sum = attend_range(
            load_tile(q_sinks, o_q, m_q, D, o_d, D), o_t, b_o, b_max, b_sum, keys, values, pages,
            0, tl.where(i_split == 0, tl.minimum(end, SINKS), 0), scale,
            None, D, PAGE, STRIDES, SOFTCAP, PRECISION, BK, BD,
        )  # fmt: skip
    per_split = tl.cdiv(tl.maximum(end - begin, 0), splits * BK) * BK
    begin += i_split * per_split
    b_o, b_max, b_sum = attend_range(
        load_tile(q, o_q, m_q, D, o_d, D), o_t, b_o, b_max, b_sum, keys, values, pages,
        begin, tl.minimum(begin + per_split, end), scale, RECENT, D, PAGE, STRIDES, SOFTCAP, PRECISION, BK, BD,
    )  # fmt: skip
    # A split without keys keeps its very low maximum, and so gets no weight.
    b_sum = tl.where(b_sum > 0, b_sum, 1.0)
    store_tile(out, o_q * splits + i_split, m_q, D, o_d, D, b_o / b_sum[:, None])
    if lse is not None:
        tl.store(lse + o_q * splits + i_split, b_max + tl.log2(b_sum), m_q)


@kernel("splits")
def join_splits_kernel(
    parts: tl.tensor, lse: tl.tensor, out: tl.tensor, rows: tl.tensor, splits: tl.tensor,
    HQ: tl.constexpr, D: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    i_q = tl.program_id(0).to(tl.int64)
    if tl.load(rows + i_q // HQ) < 0:
        return
    o_part, m_part, o_d = i_q * splits + tl.arange(0, BS), tl.arange(0, BS) < splits, tl.arange(0, BD)
    b_lse = tl.load(lse + o_part, m_part, float("-inf"))
    b_weight = tl.exp2(b_lse - tl.max(b_lse, 0))
    b_o = tl.sum(load_tile(parts, o_part, m_part, D, o_d, D) * b_weight[:, None], 0) / tl.sum(b_weight, 0)
    tl.store(out + i_q * D + o_d, b_o.to(out.dtype.element_ty), o_d < D)


def _tiles(q: Tensor, decoding: bool) -> dict[str, int]:
    """The launch rule. Tiles narrower than 64 get at most 32 rows, since Hopper's compiler gets wider ones wrong."""
    width = padded(q.shape[2])
    if q.element_size() == 4 or not 64 <= width <= 128:
        return {"BQ": 16 if decoding else 32, "BK": 32, "num_warps": 4, "num_stages": 1 + (q.element_size() < 4)}
    if decoding:
        return {"BQ": 16, "BK": 64, "num_warps": 4, "num_stages": 3}
    if gpu_of(q).shared_memory < 200_000:
        return {"BQ": 64, "BK": 32, "num_warps": 4, "num_stages": 3}
    return {"BQ": 128, "BK": 64, "num_warps": 8, "num_stages": 5}


def launch_attend_pages(
    queries: Queries, k: Tensor, v: Tensor, cache: PagedCache, span: Span, layer: Layer, out: Tensor
) -> None:
    """`attend_pages`, for a contiguous `out`. It leaves the rows of padding as they are."""
    (tokens, heads, size), group = k.shape, out.shape[1] // k.shape[1]
    decoding = queries.offsets is None
    requests = tokens if queries.offsets is None else len(queries.offsets) - 1
    tiles, splits = _tiles(out, decoding), 1
    parts, lse = out, None
    if decoding:
        splits = min(cdiv(PROGRAMS_PER_PROCESSOR * gpu_of(out).processors, requests * heads), MAX_SPLITS)
        parts = out.new_empty(*out.shape[:2], splits, size, dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:3])
    places = cache.table, cache.table.stride(0), queries.rows, queries.positions.contiguous()
    shape: dict[str, Any] = {"D": size, "PAGE": cache.keys.shape[1], "STRIDES": cache.keys.stride(), "BD": padded(size)}
    with on_device(out):
        write_kernel[(tokens,)](
            k.contiguous(), v.contiguous(), cache.keys, cache.values, *places,
            H=heads, BH=1 << (heads - 1).bit_length(), **shape,
        )  # fmt: skip
        attend_kernel[(cdiv(queries.longest * group, tiles["BQ"]) * splits, heads, requests)](
            queries.q.contiguous(), queries.q_sinks.contiguous(), cache.keys, cache.values, parts, lse, *places,
            queries.offsets, splits, layer.scale, queries.sink_logits, H=heads, G=group, SINKS=span.sinks,
            RECENT=span.recent, SOFTCAP=layer.softcap or 0.0, PRECISION=dot_precision(), **shape, **tiles,
        )  # fmt: skip
        if decoding:
            join_splits_kernel[(tokens * heads * group,)](
                parts, lse, out, queries.rows, splits, HQ=heads * group, D=size, BS=MAX_SPLITS, BD=padded(size)
            )
