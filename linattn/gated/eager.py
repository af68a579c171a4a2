"""Gated attention in plain torch, a chunk at a time: linear in time and memory, and differentiated by autograd.

Inside this file tensors are [B, chunks, H, group, chunk, dim]. Only queries have a group larger than 1, and a
scalar decay has dim 1. Every exponent is a sum of log decays and never a difference, so none can overflow or cancel.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from linconvert.linattn.common.backend import multiply_into
from linconvert.linattn.common.checks import repeat_heads, state_dtype
from linconvert.linattn.common.chunks import Chunks
from linconvert.linattn.gated.types import Inputs, Outputs

GATED_CHUNK = 64


def gated_torch(x: Inputs, cu_seqlens: Tensor | None, scale: float, with_z: bool, with_state: bool) -> Outputs:
    """`gated_attention` on checked inputs. The normalizer is one more column of the state, whose v is 1."""
    heads, dtype, value_size = x.heads, state_dtype(x.q), x.v.shape[-1]
    sequences = x.q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    chunks = Chunks(x.q.shape[1], GATED_CHUNK, cu_seqlens)

    def cut(tensor: Tensor, count: int = heads.state) -> Tensor:
        tensor = chunks.cut(repeat_heads(tensor.to(dtype), count))
        return torch.unflatten(tensor.transpose(2, 3).contiguous(), 2, (heads.state, -1))

    shape = (sequences, heads.state, x.q.shape[-1], value_size)
    v, state = x.v, x.q.new_zeros(shape, dtype=dtype) if x.state is None else x.state.to(dtype)
    if with_z:
        v = pad(v, (0, 1), value=1.0)
        state = pad(state, (0, 1)) if x.z is None else torch.cat([state, x.z[..., None].to(dtype)], -1)
    a = cut(x.key_decay(dtype))
    b = None if x.gv is None else cut(x.gv)

    with torch.autocast(x.q.device.type, enabled=False):
        o, state = _gated_chunks(cut(x.q, heads.out), cut(x.k), cut(v), a, b, state, chunks)
    o = chunks.join(o.flatten(2, 3).transpose(2, 3))
    if scale != 1:
        o = o * scale
    return Outputs(
        o[..., :value_size].to(x.q.dtype).contiguous(),
        o[..., -1].contiguous() if with_z else None,
        state[..., :value_size].contiguous() if with_state else None,
        state[..., -1].contiguous() if with_state and with_z else None,
    )


def _gated_chunks(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor | None, initial: Tensor, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    written = (_decay_to_end(k, a).mT @ _decay_to_end(v, b)).squeeze(3)
    decay = a.sum(-2).mT if b is None else a.sum(-2).mT + b.sum(-2)
    entering, final = chunks.scan(lambda state, own, factor: own.addcmul(state, factor), initial, written, decay.exp())
    inter = _decay_from_start(_product(_decay_from_start(q, a), entering.unsqueeze(3)), b)
    intra = _intra_scalar_decay(q, k, v, a) if b is None and a.shape[-1] == 1 else _intra_channel_decay(q, k, v, a, b)
    return inter + intra, final


def _product(grouped: Tensor, shared: Tensor) -> Tensor:
    """grouped @ shared, without copying `shared` for each member of the group."""
    product: Tensor = (grouped.flatten(3, 4) @ shared.squeeze(3)).unflatten(3, grouped.shape[3:5])
    return product


def _decay_from_start(x: Tensor, decay: Tensor | None) -> Tensor:
    return x if decay is None else x * decay.cumsum(-2).exp()


def _decay_to_end(x: Tensor, decay: Tensor | None) -> Tensor:
    return x if decay is None else x * pad(decay[..., 1:, :], (0, 0, 0, 1)).flip(-2).cumsum(-2).flip(-2).exp()


def _intra_scalar_decay(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    """What each query reads from its own chunk."""
    between = a.expand(*a.shape[:-1], GATED_CHUNK).tril(-1).cumsum(-2)
    return _product(_product(q, k.mT) * between.exp().tril(), v)


def _intra_channel_decay(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
    """The same for decays per channel: in blocks of 2, 4, 8... tokens, the later half reads the earlier half.

    Between the halves lies a point that every such pair passes, so their decay is a product of two factors.
    """
    o = (q * k).sum(-1, keepdim=True) * v
    for level in range(GATED_CHUNK.bit_length() - 1):
        (_, q_late), (k_early, _), (v_early, _), (a_early, a_late) = (_halves(x, level) for x in (q, k, v, a))
        b_early, b_late = (None, None) if b is None else _halves(b, level)
        scores = _decay_from_start(q_late, a_late) @ _decay_to_end(k_early, a_early).mT
        late = _decay_from_start(scores @ _decay_to_end(v_early, b_early), b_late)
        o = o + pad(late, (0, 0, 1 << level, 0)).flatten(-3, -2)
    return o


def _halves(x: Tensor, level: int) -> tuple[Tensor, ...]:
    halves: tuple[Tensor, ...] = x.unflatten(-2, (-1, 2, 1 << level)).unbind(-3)
    return halves


def gated_step_torch(
    x: Inputs, o: Tensor, denom: Tensor | None, slots: Tensor, positions: Tensor | None, scale: float
) -> None:
    """Updates views of the states, so that none is copied: all sequences at once if their slots lie side by side."""
    indices = slots.tolist()
    fresh = [False] * len(indices) if positions is None else [position == 0 for position in positions.tolist()]
    if len(set(fresh)) == 1 and indices[0] >= 0 and indices == list(range(indices[0], indices[0] + len(indices))):
        _advance_slots(x, o, denom, indices[0], fresh[0], scale)
        return
    for i, slot in enumerate(indices):
        one = slice(i, i + 1)
        if slot >= 0:
            g, gk, gv = (None if decay is None else decay[one] for decay in (x.g, x.gk, x.gv))
            alone = Inputs(x.q[one], x.k[one], x.v[one], g, gk, gv, x.g_gamma, x.state, x.z)
            _advance_slots(alone, o[one], None if denom is None else denom[one], slot, fresh[i], scale)
        else:
            o[i] = 0
            if denom is not None:
                denom[i] = 0


def _advance_slots(x: Inputs, o: Tensor, denom: Tensor | None, first: int, fresh: bool, scale: float) -> None:
    """Steps the slots from `first` on. For one sequence, the time goes into the number of torch calls."""
    assert x.state is not None
    (count, out_heads, _), (slots, heads, key_size, _), dtype = o.shape, x.state.shape, x.state.dtype
    q = repeat_heads(x.q, out_heads).to(dtype).reshape(count * heads, -1, key_size)
    q = q if scale == 1 else q * scale
    k, v = repeat_heads(x.k, heads).unsqueeze(-1), repeat_heads(x.v, heads).unsqueeze(-2)
    a = x.key_decay(dtype).exp().unsqueeze(-1)
    whole = first == 0 and count == slots
    state = x.state if whole else x.state.narrow(0, first, count)
    decay = a if x.gv is None else a * x.gv.to(dtype).exp().unsqueeze(-2)
    (state.zero_() if fresh else state.mul_(decay)).addcmul_(k, v)
    multiply_into(o, q, state.flatten(0, 1))
    if denom is not None and x.z is not None:
        state = (x.z if whole else x.z.narrow(0, first, count)).unsqueeze(-1)
        (state.zero_() if fresh else state.mul_(a)).add_(k)
        multiply_into(denom, q, state.flatten(0, 1))
