"""One token of gated attention per row, on states that are addressed by slot and updated in place."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import opaque
from .gated_inputs import Inputs
from .ops_arguments import repeat_heads
from .ops_card import padded
from .ops_chunks import cdiv
from .ops_device import kernel, load_tile, store_tile

try:
    import triton.language as tl
except ImportError:
    tl = None


def step(
    x: Inputs, slots: Tensor, positions: Tensor | None, scale: float, triton: bool
) -> tuple[Tensor, Tensor | None]:
    assert x.state is not None
    o = x.v.new_empty(x.q.shape[0], x.heads.out, x.v.shape[-1])
    mass = None if x.mass is None else x.mass.new_empty(o.shape[:2])
    with torch.no_grad():
        _gated_step(
            x.q, x.k, x.v, x.g, x.gk, x.gv, x.g_gamma, x.state, x.mass, o, mass, slots, positions, scale, triton
        )
    return o, mass


@opaque("state", "mass_state", "o", "mass")
def _gated_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    gk: Tensor | None,
    gv: Tensor | None,
    g_gamma: Tensor | None,
    state: Tensor,
    mass_state: Tensor | None,
    o: Tensor,
    mass: Tensor | None,
    slots: Tensor,
    positions: Tensor | None,
    scale: float,
    triton: bool,
) -> None:
    x = Inputs(q, k, v, g, gk, gv, g_gamma, state, mass_state)
    (_step_triton if triton else _step_torch)(x, o, mass, slots, positions, scale)


def _step_torch(
    x: Inputs, o: Tensor, mass: Tensor | None, slots: Tensor, positions: Tensor | None, scale: float
) -> None:
    """Updates views of the states, so that none is copied: all rows at once if their slots lie side by side."""
    places = slots.tolist()
    fresh = [False] * len(places) if positions is None else [position == 0 for position in positions.tolist()]
    if len(set(fresh)) == 1 and places[0] >= 0 and places == list(range(places[0], places[0] + len(places))):
        _advance(x, o, mass, places[0], fresh[0], scale)
        return
    for row, slot in enumerate(places):
        one = slice(row, row + 1)
        if slot >= 0:
            g, gk, gv = (None if decay is None else decay[one] for decay in (x.g, x.gk, x.gv))
            alone = Inputs(x.q[one], x.k[one], x.v[one], g, gk, gv, x.g_gamma, x.state, x.mass)
            _advance(alone, o[one], None if mass is None else mass[one], slot, fresh[row], scale)
        else:
            o[row] = 0
            if mass is not None:
                mass[row] = 0


def _advance(x: Inputs, o: Tensor, mass: Tensor | None, first: int, fresh: bool, scale: float) -> None:
    """Steps the slots from `first` on. For one row, the time goes into the number of torch calls."""
    assert x.state is not None
    (rows, out_heads, _), (slots, heads, key_size, _), dtype = o.shape, x.state.shape, x.state.dtype
    q = repeat_heads(x.q, out_heads).to(dtype).reshape(rows * heads, -1, key_size)
    q = q if scale == 1 else q * scale
    k, v = repeat_heads(x.k, heads).unsqueeze(-1), repeat_heads(x.v, heads).unsqueeze(-2)
    a = x.key_decay(dtype).exp().unsqueeze(-1)
    whole = first == 0 and rows == slots
    state = x.state if whole else x.state.narrow(0, first, rows)
    kept = a if x.gv is None else a * x.gv.to(dtype).exp().unsqueeze(-2)
    (state.zero_() if fresh else state.mul_(kept)).addcmul_(k, v)
    _multiply_into(o, q, state)
    if mass is not None and x.mass is not None:
        state = (x.mass if whole else x.mass.narrow(0, first, rows)).unsqueeze(-1)
        (state.zero_() if fresh else state.mul_(a)).add_(k)
        _multiply_into(mass, q, state)


def _multiply_into(out: Tensor, q: Tensor, state: Tensor) -> None:
    # Given `out`, a product is left alone by autocast.
    product = out if out.dtype == q.dtype else torch.empty_like(out, dtype=q.dtype)
    torch.bmm(q, state.flatten(0, 1), out=product.view(*q.shape[:2], -1))
    if product is not out:
        out.copy_(product)


def _step_triton(
    x: Inputs, o: Tensor, mass: Tensor | None, slots: Tensor, positions: Tensor | None, scale: float
) -> None:
    assert x.state is not None
    for name, states in (("state", x.state), ("mass", x.mass)):
        if states is not None and not states[:1].is_contiguous():
            raise ValueError(f"{name} must be contiguous within each slot, but its strides are {states.stride()}")
    slot_count, heads, key_size, value_size = x.state.shape
    tile = min(padded(value_size), 4096 // padded(key_size))
    read = [None if tensor is None else tensor.contiguous() for tensor in (*x[:7], slots, positions)]
    strides = x.state.stride(0), 0 if x.mass is None else x.mass.stride(0)
    sizes = *x.heads, heads, o.shape[1], key_size, value_size, padded(key_size), tile
    with torch.cuda.device_of(o):
        _step_kernel[(len(o) * heads * cdiv(value_size, tile),)](
            *read, x.state, x.mass, o, mass, scale, slot_count, *strides, *sizes
        )


@kernel("slot_count")
def _step_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    gk: tl.tensor,
    gv: tl.tensor,
    g_gamma: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    state: tl.tensor,
    mass_state: tl.tensor,
    o: tl.tensor,
    mass: tl.tensor,
    scale: tl.tensor,
    slot_count: tl.tensor,
    state_stride: tl.tensor,
    mass_stride: tl.tensor,
    HQ: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    H: tl.constexpr,
    HO: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """A program updates BV columns of one row's state for one head. The first of them also updates the mass."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_row = (tl.program_id(0) // (TILES * H)).to(tl.int64)
    o_k, o_v = tl.arange(0, BK), i_tile * BV + tl.arange(0, BV)
    m_k, m_v = o_k < K, o_v < V
    i_slot = tl.load(slots + i_row).to(tl.int64)
    live = (i_slot >= 0) & (i_slot < slot_count)
    m_past = m_k & live
    if positions is not None:
        m_past &= tl.load(positions + i_row) != 0

    b_k = tl.load(k + (i_row * HK + i_head // (H // HK)) * K + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_v = tl.load(v + (i_row * HV + i_head // (H // HV)) * V + o_v, mask=m_v, other=0.0).to(tl.float32)
    b_a = tl.zeros([BK], tl.float32)
    if g is not None:
        b_a += tl.load(g + i_row * H + i_head).to(tl.float32)
    if g_gamma is not None:
        b_a += tl.load(g_gamma + i_head).to(tl.float32)
    if gk is not None:
        b_a += tl.load(gk + (i_row * H + i_head) * K + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_a = tl.exp(b_a)

    state += i_slot * state_stride + i_head * K * V
    b_state = load_tile(state, o_k, m_past, V, o_v, V) * b_a[:, None]
    if gv is not None:
        b_state *= tl.exp(tl.load(gv + (i_row * H + i_head) * V + o_v, mask=m_v, other=0.0).to(tl.float32))[None, :]
    b_state += b_k[:, None] * b_v[None, :]
    if mass is not None:
        mass_state += i_slot * mass_stride + i_head * K + o_k
        b_mass = tl.load(mass_state, mask=m_past & (i_tile == 0), other=0.0) * b_a + b_k
    # Several threads may read one element, and all of them must have it before it is overwritten.
    tl.debug_barrier()
    store_tile(state, o_k, m_k & live, V, o_v, V, b_state)
    if mass is not None:
        tl.store(mass_state, b_mass, mask=m_k & live & (i_tile == 0))

    for i_member in range(HO // H):
        i_out = i_head * (HO // H) + i_member
        b_q = tl.load(q + (i_row * HQ + i_out // (HO // HQ)) * K + o_k, mask=m_k, other=0.0).to(tl.float32) * scale
        b_o = tl.where(live, tl.sum(b_q[:, None] * b_state, 0), 0.0)
        tl.store(o + (i_row * HO + i_out) * V + o_v, b_o.to(o.dtype.element_ty), mask=m_v)
        if mass is not None:
            tl.store(mass + i_row * HO + i_out, tl.where(live, tl.sum(b_q * b_mass), 0.0), mask=i_tile == 0)
