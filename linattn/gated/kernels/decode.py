"""The decode kernel of gated attention: one token per sequence, on states addressed by slot and updated in place."""

import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device, padded
from linconvert.linattn.common.checks import check_slots_contiguous
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel, load_tile, store_tile
from linconvert.linattn.gated.types import Inputs


def gated_step_triton(
    x: Inputs, o: Tensor, denom: Tensor | None, slots: Tensor, positions: Tensor | None, scale: float
) -> None:
    assert x.state is not None
    check_slots_contiguous(state=x.state, mass=x.z)
    slot_count, heads, key_size, value_size = x.state.shape
    tile = min(padded(value_size), 4096 // padded(key_size))
    read = [None if tensor is None else tensor.contiguous() for tensor in (*x[:7], slots, positions)]
    strides = x.state.stride(0), 0 if x.z is None else x.z.stride(0)
    sizes = *x.heads, heads, o.shape[1], key_size, value_size, padded(key_size), tile
    with on_device(o):
        gated_step_kernel[(len(o) * heads * cdiv(value_size, tile),)](
            *read, x.state, x.z, o, denom, scale, slot_count, *strides, *sizes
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
    z: tl.tensor,
    o: tl.tensor,
    denom: tl.tensor,
    scale: tl.tensor,
    slot_count: tl.tensor,
    state_stride: tl.tensor,
    z_stride: tl.tensor,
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
    """A program updates BV columns of one sequence's state for one head. The first of them also updates z."""
    TILES: tl.constexpr = (V + BV - 1) // BV
    i_tile, i_head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % H
    i_sequence = (tl.program_id(0) // (TILES * H)).to(tl.int64)
    o_k, o_v = tl.arange(0, BK), i_tile * BV + tl.arange(0, BV)
    m_k, m_v = o_k < K, o_v < V
    i_slot = tl.load(slots + i_sequence).to(tl.int64)
    live = (i_slot >= 0) & (i_slot < slot_count)
    m_past = m_k & live
    if positions is not None:
        m_past &= tl.load(positions + i_sequence) != 0

    b_k = tl.load(k + (i_sequence * HK + i_head // (H // HK)) * K + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_v = tl.load(v + (i_sequence * HV + i_head // (H // HV)) * V + o_v, mask=m_v, other=0.0).to(tl.float32)
    b_a = tl.zeros([BK], tl.float32)
    if g is not None:
        b_a += tl.load(g + i_sequence * H + i_head).to(tl.float32)
    if g_gamma is not None:
        b_a += tl.load(g_gamma + i_head).to(tl.float32)
    if gk is not None:
        b_a += tl.load(gk + (i_sequence * H + i_head) * K + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_a = tl.exp(b_a)

    state += i_slot * state_stride + i_head * K * V
    b_state = load_tile(state, o_k, m_past, V, o_v, V) * b_a[:, None]
    if gv is not None:
        b_state *= tl.exp(tl.load(gv + (i_sequence * H + i_head) * V + o_v, mask=m_v, other=0.0).to(tl.float32))[
            None, :
        ]
    b_state += b_k[:, None] * b_v[None, :]
    if denom is not None:
        z += i_slot * z_stride + i_head * K + o_k
        b_z = tl.load(z, mask=m_past & (i_tile == 0), other=0.0) * b_a + b_k
    # Several threads may read one element, and all of them must have it before it is overwritten.
    tl.debug_barrier()
    store_tile(state, o_k, m_k & live, V, o_v, V, b_state)
    if denom is not None:
        tl.store(z, b_z, mask=m_k & live & (i_tile == 0))

    for i_member in range(HO // H):
        i_out = i_head * (HO // H) + i_member
        b_q = tl.load(q + (i_sequence * HQ + i_out // (HO // HQ)) * K + o_k, mask=m_k, other=0.0).to(tl.float32) * scale
        b_o = tl.where(live, tl.sum(b_q[:, None] * b_state, 0), 0.0)
        tl.store(o + (i_sequence * HO + i_out) * V + o_v, b_o.to(o.dtype.element_ty), mask=m_v)
        if denom is not None:
            tl.store(denom + i_sequence * HO + i_out, tl.where(live, tl.sum(b_q * b_z), 0.0), mask=i_tile == 0)
