"""The loads and stores of the chunk scan. `p` is its `Operands` (launch.py), and `S` its `Scan` (config.py)."""

from typing import Any, NamedTuple

import triton.language as tl

from linconvert.linattn.common.kernels import device_function, load_tile, store_tile


class ChunkAt(NamedTuple):
    """One chunk of one head."""

    start: tl.tensor
    """The split's first token, counted through the batch (int64)."""
    offset: tl.tensor
    """The chunk's first token, counted from there."""
    head: tl.tensor
    """An output head. Tensors with fewer heads are indexed by its group."""
    mask: tl.tensor
    """[C]: which rows hold tokens."""
    last: tl.tensor
    """The last token's row."""


@device_function
def chunk_at(start: tl.tensor, tokens: tl.tensor, i_chunk: tl.tensor, i_head: tl.tensor, S: tl.constexpr) -> ChunkAt:
    offset = i_chunk * S.chunk
    m_t = offset + tl.arange(0, S.chunk) < tokens
    return ChunkAt(start, offset, i_head, m_t, tl.minimum(tokens - offset, S.chunk) - 1)


@device_function
def next_head(at: ChunkAt, offset: tl.tensor) -> ChunkAt:
    return ChunkAt(at.start, at.offset, at.head + offset, at.mask, at.last)


@device_function
def first_row(x: tl.tensor, at: ChunkAt, HEADS: tl.constexpr, SIZE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return x + ((at.start + at.offset) * HEADS + at.head // (S.out_heads // HEADS)) * SIZE


@device_function
def _rows(x: tl.tensor, at: ChunkAt, HEADS: tl.constexpr, SIZE: tl.constexpr, S: tl.constexpr) -> Any:
    """The split's first row, and the chunk's rows from there. Offsets that all chunks shared would fill registers."""
    first = first_row(x, ChunkAt(at.start, 0, at.head, at.mask, at.last), HEADS, SIZE, S)
    return first, (at.offset + tl.arange(0, S.chunk)).to(tl.uint32).to(tl.int64)


@device_function
def load_rows(
    x: tl.tensor, at: ChunkAt, HEADS: tl.constexpr, o_column: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """A chunk of x [tokens, HEADS, SIZE]."""
    first, o_row = _rows(x, at, HEADS, SIZE, S)
    return load_tile(first, o_row, at.mask, HEADS * SIZE, o_column, SIZE)


@device_function
def store_rows(
    x: tl.tensor,
    at: ChunkAt,
    HEADS: tl.constexpr,
    o_column: tl.tensor,
    SIZE: tl.constexpr,
    b_x: tl.tensor,
    S: tl.constexpr,
) -> None:
    first, o_row = _rows(x, at, HEADS, SIZE, S)
    store_tile(first, o_row, at.mask, HEADS * SIZE, o_column, SIZE, b_x)


@device_function
def column_pointers(x: tl.tensor, at: ChunkAt, HEADS: tl.constexpr, SIZE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Pointers [C] to the first column of a chunk of x [tokens, HEADS, SIZE]."""
    return first_row(x, at, HEADS, SIZE, S) + tl.arange(0, S.chunk) * (HEADS * SIZE)


@device_function
def load_d_denom(p: tl.tuple, at: ChunkAt, S: tl.constexpr) -> tl.tensor:
    return tl.load(column_pointers(p.denom, at, S.out_heads, 1, S), mask=at.mask, other=0.0)


@device_function
def load_scalar_decay(
    p: tl.tuple, start: tl.tensor, tokens: tl.tensor, i_chunk: tl.tensor, i_head: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """g [C] for any chunk, even one outside the split."""
    if p.g is None:
        b_g = tl.full([S.chunk], 0.0, tl.float32)
    else:
        at = chunk_at(start, tokens, i_chunk, i_head, S)
        b_g = tl.load(column_pointers(p.g, at, S.state_heads, 1, S), mask=at.mask & (i_chunk >= 0), other=0.0)
    return b_g


@device_function
def _state_pointers(x: tl.tensor, i_state: tl.tensor, o_inner: tl.tensor, o_outer: tl.tensor, S: tl.constexpr) -> Any:
    """Pointers [inner, tile] into states [..., K, V], and their mask."""
    if S.transposed:
        o_state = o_inner[:, None] + o_outer[None, :] * S.inner
    else:
        o_state = o_inner[:, None] * S.outer + o_outer[None, :]
    return x + i_state * (S.inner * S.outer) + o_state, (o_inner < S.inner)[:, None] & (o_outer < S.outer)[None, :]


@device_function
def load_states(p: tl.tuple, i_state: tl.tensor, o_inner: tl.tensor, o_outer: tl.tensor, S: tl.constexpr) -> Any:
    """The state [inner, tile] and its normalizer z, which lies along the keys. At a negative index, both are 0."""
    b_state = tl.full([S.width, S.tile], 0.0, tl.float32)
    b_z = tl.full([S.tile] if S.transposed else [S.width], 0.0, tl.float32)
    if p.state_in is not None:
        pointers, mask = _state_pointers(p.state_in, i_state, o_inner, o_outer, S)
        b_state = tl.load(pointers, mask=mask & (i_state >= 0), other=0.0)
    if p.z_in is not None:
        KEYS: tl.constexpr = S.outer if S.transposed else S.inner
        o_k = o_outer if S.transposed else o_inner
        b_z = tl.load(p.z_in + i_state * KEYS + o_k, mask=(o_k < KEYS) & (i_state >= 0), other=0.0)
    return b_state, b_z


@device_function
def store_states(
    p: tl.tuple,
    i_state: tl.tensor,
    i_tile: tl.tensor,
    b_state: tl.tensor,
    b_z: tl.tensor,
    o_inner: tl.tensor,
    o_outer: tl.tensor,
    S: tl.constexpr,
) -> None:
    pointers, mask = _state_pointers(p.state_out, i_state, o_inner, o_outer, S)
    tl.store(pointers, b_state, mask=mask)
    if S.normalizer and S.transposed:
        tl.store(p.z_out + i_state * S.outer + o_outer, b_z, mask=o_outer < S.outer)
    elif S.normalizer:
        m_inner = (o_inner < S.inner) & (i_tile == 0)
        tl.store(p.z_out + i_state * S.inner + o_inner, b_z, mask=m_inner)


@device_function
def store_chunk_states(
    p: tl.tuple,
    i_state: tl.tensor,
    owner: tl.tensor,
    b_state: tl.tensor,
    b_z: tl.tensor,
    o_inner: tl.tensor,
    o_outer: tl.tensor,
    S: tl.constexpr,
) -> None:
    first = p.chunk_states + i_state * (S.inner * S.outer)
    store_tile(first, o_inner, owner & (o_inner < S.inner), S.outer, o_outer, S.outer, b_state)
    if S.normalizer:
        tl.store(p.chunk_z + i_state * S.outer + o_outer, b_z, mask=owner & (o_outer < S.outer))


@device_function
def dot_chunk_states(
    p: tl.tuple,
    i_state: tl.tensor,
    b_state: tl.tensor,
    b_z: tl.tensor,
    o_inner: tl.tensor,
    o_outer: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """<S, dS> for each decay, with the forward scan's stored S: the part of dg from pairs that span the chunk."""
    first = p.chunk_states + i_state * (S.inner * S.outer)
    b_product = b_state * load_tile(first, o_inner, o_inner < S.inner, S.outer, o_outer, S.outer)
    b_sum = tl.sum(b_product, 0) if S.outer_decay else tl.sum(tl.sum(b_product, 1))
    if S.normalizer:
        b_z *= tl.load(p.chunk_z + i_state * S.outer + o_outer, mask=o_outer < S.outer, other=0.0)
        b_sum += b_z if S.outer_decay else tl.sum(b_z)
    return b_sum


@device_function
def per_decay(b_x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[C, tile] as it is where each channel has a decay, and otherwise summed to [C]."""
    return b_x if S.outer_decay else tl.sum(b_x, 1)


@device_function
def _partial_pointers(p: tl.tuple, at: ChunkAt, i_chunk: tl.tensor, i_tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A scalar decay's dg_partials are [chunks, heads, tiles, C], so that no two programs share a cache line."""
    return p.dg_partials + ((i_chunk * S.out_heads + at.head) * S.tiles + i_tile) * S.chunk + tl.arange(0, S.chunk)


@device_function
def load_dg_partials(
    p: tl.tuple, at: ChunkAt, i_chunk: tl.tensor, i_tile: tl.tensor, o_outer: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if S.outer_decay:
        b_x = load_rows(p.dg_partials, at, S.out_heads, o_outer, S.outer, S)
    else:
        b_x = tl.load(_partial_pointers(p, at, i_chunk, i_tile, S))
    return b_x


@device_function
def store_dg_partials(
    p: tl.tuple, at: ChunkAt, i_chunk: tl.tensor, i_tile: tl.tensor, o_outer: tl.tensor, b_x: tl.tensor, S: tl.constexpr
) -> None:
    if S.outer_decay:
        store_rows(p.dg_partials, at, S.out_heads, o_outer, S.outer, b_x, S)
    else:
        tl.store(_partial_pointers(p, at, i_chunk, i_tile, S), b_x)


@device_function
def store_per_decay(
    x: tl.tensor, at: ChunkAt, i_tile: tl.tensor, o_outer: tl.tensor, b_x: tl.tensor, S: tl.constexpr
) -> None:
    """Stores a result of `per_decay` into x [tokens, heads, outer or tiles]."""
    if S.outer_decay:
        store_rows(x, at, S.heads, o_outer, S.outer, b_x, S)
    else:
        tl.store(column_pointers(x, at, S.heads, S.tiles, S) + i_tile, b_x.to(x.dtype.element_ty), mask=at.mask)


@device_function
def _prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@device_function
def _prefetch_rows(
    x: tl.tensor,
    at: ChunkAt,
    HEADS: tl.constexpr,
    first: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    if x is not None:
        # One address in each half of a row of 64 tokens gives each of 128 threads one.
        PARTS: tl.constexpr = max(2, COLUMNS * x.dtype.element_ty.primitive_bitwidth // 1024)
        o_part = tl.arange(0, S.chunk * PARTS)
        o_column = tl.minimum(first + o_part % PARTS * (COLUMNS // PARTS), SIZE - 1)
        _prefetch(first_row(x, at, HEADS, SIZE, S) + (tl.minimum(o_part // PARTS, at.last) * (HEADS * SIZE) + o_column))


@device_function
def prefetch_chunk(
    p: tl.tuple,
    start: tl.tensor,
    tokens: tl.tensor,
    i_chunk: tl.tensor,
    first_chunk: tl.tensor,
    i_head: tl.tensor,
    i_tile: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Asks the L2 cache for what a chunk will load. Unlike a deeper pipeline, this takes no shared memory."""
    i_chunk = tl.minimum(tl.maximum(i_chunk, 0), (tokens - 1) // S.chunk)
    at, first = chunk_at(start, tokens, i_chunk, i_head, S), i_tile * S.tile
    if S.stages == 1:
        _prefetch_rows(p.query, at, S.query_heads, 0, S.inner, S.width, S)
        _prefetch_rows(p.outer_decay, at, S.state_heads, first, S.outer, S.tile, S)
    # A tile that passes through registers has one buffer fewer than those that only products read.
    if S.stages <= 2:
        _prefetch_rows(p.dg_factor, at, S.dg_factor_heads, first, S.outer, S.tile, S)
        for i_member in range(S.group):
            member = next_head(at, i_member)
            if S.stages == 1:
                _prefetch_rows(p.key, member, S.key_heads, 0, S.inner, S.width, S)
            _prefetch_rows(p.value, member, S.value_heads, first, S.outer, S.tile, S)
            if S.decay_grad and S.reverse and S.outer_decay:
                _prefetch_rows(p.dg_partials, member, S.out_heads, first, S.outer, S.tile, S)
    if S.decay_grad and S.reverse:  # noqa: SIM102 (this branch is chosen when compiling, and the next when running)
        if ((tokens - 1) // S.chunk - i_chunk) % S.anchor_period == 0:
            i_state = (first_chunk + i_chunk) * S.state_heads + i_head // S.group
            o_inner = tl.minimum(tl.arange(0, S.width), S.inner - 1)
            _prefetch(p.chunk_states + i_state * (S.inner * S.outer) + (o_inner * S.outer + first))
