"""One token of gated attention per row, on states that are addressed by slot and updated in place."""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel, load_tile, store_tile
from linconvert.linattn.gated.types import Inputs


def gated_step_triton(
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
        gated_step_kernel[(len(o) * heads * cdiv(value_size, tile),)](
            *read, x.state, x.mass, o, mass, scale, slot_count, *strides, *sizes
        )


@kernel("slot_count")
def gated_step_kernel(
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
