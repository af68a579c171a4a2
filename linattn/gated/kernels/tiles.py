"""Where a walk finds things in memory. `p` is a `gated_launch.Operands` and `W` a `gated_plan.Walk`.

`at` names a chunk: its first token (int64), an output head, the mask of its real tokens and the last one's row.
"""

from typing import Any

import triton.language as tl

from linconvert.linattn.common.kernels import device_function, load_tile, store_tile


@device_function
def first_row(x: tl.tensor, at: tl.tuple, HEADS: tl.constexpr, SIZE: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    return x + (at[0] * HEADS + at[1] // (W.out_heads // HEADS)) * SIZE


@device_function
def load_rows(
    x: tl.tensor, at: tl.tuple, HEADS: tl.constexpr, o_column: tl.tensor, SIZE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """A chunk of x [tokens, HEADS, SIZE]."""
    return load_tile(first_row(x, at, HEADS, SIZE, W), tl.arange(0, W.chunk), at[2], HEADS * SIZE, o_column, SIZE)


@device_function
def store_rows(
    x: tl.tensor,
    at: tl.tuple,
    HEADS: tl.constexpr,
    o_column: tl.tensor,
    SIZE: tl.constexpr,
    b_x: tl.tensor,
    W: tl.constexpr,
) -> None:
    store_tile(first_row(x, at, HEADS, SIZE, W), tl.arange(0, W.chunk), at[2], HEADS * SIZE, o_column, SIZE, b_x)


@device_function
def column(x: tl.tensor, at: tl.tuple, HEADS: tl.constexpr, SIZE: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Pointers [C] to the first column of a chunk of x [tokens, HEADS, SIZE]."""
    return first_row(x, at, HEADS, SIZE, W) + tl.arange(0, W.chunk) * (HEADS * SIZE)


@device_function
def load_d_mass(p: tl.tuple, at: tl.tuple, W: tl.constexpr) -> tl.tensor:
    return tl.load(column(p.mass, at, W.out_heads, 1, W), mask=at[2], other=0.0)


@device_function
def load_scalar_decay(
    p: tl.tuple, start: tl.tensor, tokens: tl.tensor, i_chunk: tl.tensor, i_head: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """g [C] for any chunk, even one outside the split."""
    if p.g is None:
        b_g = tl.full([W.chunk], 0.0, tl.float32)
    else:
        m_t = (i_chunk >= 0) & (tl.arange(0, W.chunk) < tokens - i_chunk * W.chunk)
        b_g = tl.load(column(p.g, (start + i_chunk * W.chunk, i_head), W.state_heads, 1, W), mask=m_t, other=0.0)
    return b_g


@device_function
def _state_pointers(x: tl.tensor, i_state: tl.tensor, o_inner: tl.tensor, o_outer: tl.tensor, W: tl.constexpr) -> Any:
    """Pointers [inner, tile] into states [..., K, V], and their mask."""
    if W.transposed:
        o_state = o_inner[:, None] + o_outer[None, :] * W.inner
    else:
        o_state = o_inner[:, None] * W.outer + o_outer[None, :]
    return x + i_state * (W.inner * W.outer) + o_state, (o_inner < W.inner)[:, None] & (o_outer < W.outer)[None, :]


@device_function
def load_states(p: tl.tuple, i_state: tl.tensor, o_inner: tl.tensor, o_outer: tl.tensor, W: tl.constexpr) -> Any:
    """The state [inner, tile] and its mass, which lies along the keys: [tile] if transposed, else [inner]."""
    b_state = tl.full([W.width, W.tile], 0.0, tl.float32)
    b_mass = tl.full([W.tile] if W.transposed else [W.width], 0.0, tl.float32)
    if p.state_in is not None:
        pointers, mask = _state_pointers(p.state_in, i_state, o_inner, o_outer, W)
        b_state = tl.load(pointers, mask=mask, other=0.0)
    if p.mass_in is not None:
        if W.transposed:
            b_mass = tl.load(p.mass_in + i_state * W.outer + o_outer, mask=o_outer < W.outer, other=0.0)
        else:
            b_mass = tl.load(p.mass_in + i_state * W.inner + o_inner, mask=o_inner < W.inner, other=0.0)
    return b_state, b_mass


@device_function
def store_states(
    p: tl.tuple,
    i_state: tl.tensor,
    i_tile: tl.tensor,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    o_inner: tl.tensor,
    o_outer: tl.tensor,
    W: tl.constexpr,
) -> None:
    pointers, mask = _state_pointers(p.state_out, i_state, o_inner, o_outer, W)
    tl.store(pointers, b_state, mask=mask)
    if W.mass and W.transposed:
        tl.store(p.mass_out + i_state * W.outer + o_outer, b_mass, mask=o_outer < W.outer)
    elif W.mass:
        m_inner = (o_inner < W.inner) & (i_tile == 0)
        tl.store(p.mass_out + i_state * W.inner + o_inner, b_mass, mask=m_inner)


@device_function
def store_totals(
    totals: tl.tensor,
    i_state: tl.tensor,
    i_tile: tl.tensor,
    scalar: tl.tensor,
    b_inner: tl.tensor,
    b_outer: tl.tensor,
    o_inner: tl.tensor,
    o_outer: tl.tensor,
    W: tl.constexpr,
) -> None:
    """A split's decays as powers of two, into totals [..., K + V]. The scalar decay counts with the keys'."""
    totals += i_state * (W.inner + W.outer)
    m_inner, m_outer = (o_inner < W.inner) & (i_tile == 0), o_outer < W.outer
    if W.transposed:
        tl.store(totals + o_outer, b_outer + scalar, mask=m_outer)
        tl.store(totals + W.outer + o_inner, b_inner, mask=m_inner)
    else:
        tl.store(totals + o_inner, b_inner + scalar, mask=m_inner)
        tl.store(totals + W.inner + o_outer, b_outer, mask=m_outer)


@device_function
def store_chunk_states(
    p: tl.tuple,
    i_state: tl.tensor,
    owner: tl.tensor,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    o_inner: tl.tensor,
    o_outer: tl.tensor,
    W: tl.constexpr,
) -> None:
    first = p.chunk_states + i_state * (W.inner * W.outer)
    store_tile(first, o_inner, owner & (o_inner < W.inner), W.outer, o_outer, W.outer, b_state)
    if W.mass:
        tl.store(p.chunk_masses + i_state * W.outer + o_outer, b_mass, mask=owner & (o_outer < W.outer))


@device_function
def meet_chunk_states(
    p: tl.tuple,
    i_state: tl.tensor,
    b_state: tl.tensor,
    b_mass: tl.tensor,
    o_inner: tl.tensor,
    o_outer: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """The stored states times these, summed for each decay: the pairs that leap over the whole chunk."""
    first = p.chunk_states + i_state * (W.inner * W.outer)
    b_product = b_state * load_tile(first, o_inner, o_inner < W.inner, W.outer, o_outer, W.outer)
    b_sum = tl.sum(b_product, 0) if W.outer_decay else tl.sum(tl.sum(b_product, 1))
    if W.mass:
        b_mass *= tl.load(p.chunk_masses + i_state * W.outer + o_outer, mask=o_outer < W.outer, other=0.0)
        b_sum += b_mass if W.outer_decay else tl.sum(b_mass)
    return b_sum


@device_function
def per_decay(b_x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """[C, tile] as it is where each channel has a decay, and otherwise summed to [C]."""
    return b_x if W.outer_decay else tl.sum(b_x, 1)


@device_function
def load_shares(p: tl.tuple, at: tl.tuple, i_tile: tl.tensor, o_outer: tl.tensor, W: tl.constexpr) -> tl.tensor:
    if W.outer_decay:
        b_x = load_rows(p.shares, at, W.out_heads, o_outer, W.outer, W)
    else:
        b_x = tl.load(column(p.shares, at, W.out_heads, W.tiles, W) + i_tile, mask=at[2], other=0.0)
    return b_x


@device_function
def store_per_decay(
    x: tl.tensor, at: tl.tuple, i_tile: tl.tensor, o_outer: tl.tensor, b_x: tl.tensor, W: tl.constexpr
) -> None:
    """Stores a result of `per_decay` into x [tokens, heads, outer or tiles]."""
    if W.outer_decay:
        store_rows(x, at, W.heads, o_outer, W.outer, b_x, W)
    else:
        tl.store(column(x, at, W.heads, W.tiles, W) + i_tile, b_x.to(x.dtype.element_ty), mask=at[2])


@device_function
def _prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@device_function
def _prefetch_rows(
    x: tl.tensor,
    at: tl.tuple,
    HEADS: tl.constexpr,
    first: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    W: tl.constexpr,
) -> None:
    if x is not None:
        # One address in each half of a row of 64 tokens gives each of 128 threads one.
        PARTS: tl.constexpr = max(2, COLUMNS * x.dtype.element_ty.primitive_bitwidth // 1024)
        o_part = tl.arange(0, W.chunk * PARTS)
        o_column = tl.minimum(first + o_part % PARTS * (COLUMNS // PARTS), SIZE - 1)
        _prefetch(first_row(x, at, HEADS, SIZE, W) + (tl.minimum(o_part // PARTS, at[3]) * (HEADS * SIZE) + o_column))


@device_function
def prefetch_chunk(
    p: tl.tuple,
    start: tl.tensor,
    tokens: tl.tensor,
    i_chunk: tl.tensor,
    first_chunk: tl.tensor,
    i_head: tl.tensor,
    i_tile: tl.tensor,
    W: tl.constexpr,
) -> None:
    """Asks the L2 cache for what a chunk will load. Unlike a deeper pipeline, this takes no shared memory."""
    i_chunk = tl.minimum(tl.maximum(i_chunk, 0), (tokens - 1) // W.chunk)
    i_token, last_row, first = start + i_chunk * W.chunk, tokens - 1 - i_chunk * W.chunk, i_tile * W.tile
    at = (i_token, i_head, last_row, last_row)
    _prefetch_rows(p.query, at, W.query_heads, 0, W.inner, W.width, W)
    _prefetch_rows(p.outer_decay, at, W.state_heads, first, W.outer, W.tile, W)
    _prefetch_rows(p.partner, at, W.partner_heads, first, W.outer, W.tile, W)
    for i_member in range(W.members):
        member = (i_token, i_head + i_member, last_row, last_row)
        _prefetch_rows(p.key, member, W.key_heads, 0, W.inner, W.width, W)
        _prefetch_rows(p.value, member, W.value_heads, first, W.outer, W.tile, W)
        if W.shares and W.reverse and W.outer_decay:
            _prefetch_rows(p.shares, member, W.out_heads, first, W.outer, W.tile, W)
    if W.shares and W.reverse:
        i_state = (first_chunk + i_chunk) * W.state_heads + i_head // W.members
        o_inner = tl.minimum(tl.arange(0, W.width), W.inner - 1)
        _prefetch(p.chunk_states + i_state * (W.inner * W.outer) + (o_inner * W.outer + first))
