"""The decode kernel of the gated delta rule: one token per sequence, on states that are updated in place by slot."""

import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import contiguous, on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import head_at, kernel, load_tile, store_tile
from linconvert.linattn.delta.kernels.tiles import inverse_norm
from linconvert.linattn.delta.types import DeltaInputs


def delta_step_triton(
    x: DeltaInputs, o: Tensor, slots: Tensor, positions: Tensor | None, scale: float, l2norm: bool
) -> None:
    """`delta_step` on checked inputs, into `o`."""
    assert x.state is not None
    slot_count, heads, key_size, value_size = x.state.shape
    tile = min(padded(value_size), 4096 // padded(key_size))
    read = contiguous([x.q, x.k, x.v, x.g, x.beta, slots, positions])
    sizes = *x.heads, heads, o.shape[1], key_size, value_size, padded(key_size), tile
    with on_device(o):
        delta_step_kernel[(len(o) * heads * cdiv(value_size, tile),)](
            *read, x.state, o, scale, slot_count, x.state.stride(0), *sizes, l2norm
        )


@kernel("slot_count")
def delta_step_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    state: tl.tensor, o: tl.tensor, scale: tl.tensor, slot_count: tl.tensor, state_stride: tl.tensor,
    HQ: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, H: tl.constexpr, HO: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, L2NORM: tl.constexpr,
) -> None:  # fmt: skip
    """A program updates BV columns of one sequence's state for one head."""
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

    b_k = tl.load(head_at(k, i_sequence, i_head, H, HK, K) + o_k, mask=m_k, other=0.0).to(tl.float32)
    b_v = tl.load(head_at(v, i_sequence, i_head, H, HV, V) + o_v, mask=m_v, other=0.0).to(tl.float32)
    b_k *= inverse_norm(b_k, L2NORM)
    state += i_slot * state_stride + i_head * K * V
    b_state = load_tile(state, o_k, m_past, V, o_v, V) * tl.exp(tl.load(g + i_sequence * H + i_head).to(tl.float32))
    b_u = (b_v - tl.sum(b_k[:, None] * b_state, 0)) * tl.load(beta + i_sequence * H + i_head).to(tl.float32)
    b_state += b_k[:, None] * b_u[None, :]
    # Several threads may read one element, and all of them must have it before it is overwritten.
    tl.debug_barrier()
    store_tile(state, o_k, m_k & live, V, o_v, V, b_state)

    for i_member in range(HO // H):
        i_out = i_head * (HO // H) + i_member
        b_q = tl.load(head_at(q, i_sequence, i_out, HO, HQ, K) + o_k, mask=m_k, other=0.0).to(tl.float32)
        b_o = tl.where(live, tl.sum(b_q[:, None] * b_state, 0) * (inverse_norm(b_q, L2NORM) * scale), 0.0)
        tl.store(o + (i_sequence * HO + i_out) * V + o_v, b_o.to(o.dtype.element_ty), mask=m_v)
