"""The gated delta rule in plain torch, a chunk at a time: linear in time and memory, and differentiated by autograd.

A chunk that starts from the state S writes the values U, which solve

    (I + diag(beta) strict_tril(D * K K^T)) U = diag(beta) (V - diag(exp(c)) K S),

where c is the cumulative sum of g and D[t, s] = exp(c_t - c_s). With U in place of V, the rest is gated attention.
Tensors are [B, chunks, H, group, chunk, dim], and only queries have a group larger than 1.
"""

import torch
from torch import Tensor

from linconvert.linattn.common.backend import without_autocast
from linconvert.linattn.common.checks import repeat_heads, state_dtype
from linconvert.linattn.common.chunks import Chunks
from linconvert.linattn.delta.types import L2NORM_EPSILON, DeltaInputs

DELTA_CHUNK = 64


def _widened_qk(x: DeltaInputs, dtype: torch.dtype, l2norm: bool) -> tuple[Tensor, ...]:
    qk = x.q.to(dtype), x.k.to(dtype)
    return tuple(y * (y.square().sum(-1, keepdim=True) + L2NORM_EPSILON).rsqrt() for y in qk) if l2norm else qk


def delta_torch(x: DeltaInputs, cu_seqlens: Tensor | None, scale: float, l2norm: bool) -> tuple[Tensor, Tensor]:
    """`delta_attention` on checked inputs: the output and the final state."""
    heads, dtype = x.heads, state_dtype(x.q)
    sequences = x.q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    shape = (sequences, heads.state, x.q.shape[-1], x.v.shape[-1])
    initial = x.q.new_zeros(shape, dtype=dtype) if x.state is None else x.state.to(dtype)
    chunks = Chunks(x.q.shape[1], DELTA_CHUNK, cu_seqlens)

    def cut(tensor: Tensor, count: int = heads.state) -> Tensor:
        tensor = chunks.cut(repeat_heads(tensor.to(dtype), count))
        return torch.unflatten(tensor.transpose(2, 3).contiguous(), 2, (heads.state, -1))

    q, k = _widened_qk(x, dtype, l2norm)
    q, k, v, g, beta = cut(q, heads.out), cut(k), cut(x.v), cut(x.g.unsqueeze(-1)), cut(x.beta.unsqueeze(-1))
    with without_autocast(q):
        o, final = _delta_chunks(q, k, v, g, beta, initial, chunks)
    return (chunks.join(o.flatten(2, 3).transpose(2, 3)) * scale).to(x.q.dtype).contiguous(), final


def _delta_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    # Each pair's decay is summed on its own: a difference of cumulative sums loses the small ones after a large one.
    between = g.expand(*g.shape[:-1], DELTA_CHUNK).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = g.cumsum(-2).exp(), between[..., -1:, :]
    system, sides = (beta * between * (k @ k.mT)).tril(-1), beta * torch.cat([v, k * from_start], -1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    u, w = solved.split([v.shape[-1], k.shape[-1]], -1)

    def advance(state: Tensor, u: Tensor, w: Tensor, keys: Tensor, decay: Tensor) -> Tensor:
        return torch.addcmul(keys @ (u - w @ state), state, decay)

    per_chunk = (x.squeeze(3) for x in (u, w, k.mT * to_end, from_start[..., -1:, :]))
    entering, final = chunks.scan(advance, initial, *per_chunk)
    entering = entering.unsqueeze(3)
    return (q * from_start) @ entering + (between * (q @ k.mT)) @ (u - w @ entering), final


def delta_step_torch(
    x: DeltaInputs, o: Tensor, slots: Tensor, positions: Tensor | None, scale: float, l2norm: bool
) -> None:
    """`delta_step` on checked inputs, into `o`."""
    assert x.state is not None
    heads, dtype, live = x.heads, x.state.dtype, ((slots >= 0) & (slots < len(x.state))).nonzero().squeeze(1)
    if len(live) < len(slots):
        o.zero_()
        x = DeltaInputs(x.q[live], x.k[live], x.v[live], x.g[live], x.beta[live], x.state)
        slots, positions = slots[live], None if positions is None else positions[live]
    assert x.state is not None
    q, k = _widened_qk(x, dtype, l2norm)
    q, k = repeat_heads(q, heads.out).unflatten(1, (heads.state, -1)), repeat_heads(k, heads.state).unsqueeze(2)
    state = x.state.index_select(0, slots).mul_(x.g.to(dtype).exp()[..., None, None])
    if positions is not None:
        state.masked_fill_((positions == 0).view(-1, 1, 1, 1), 0)
    with without_autocast(q):
        u = (repeat_heads(x.v, heads.state).unsqueeze(2) - k @ state) * x.beta[..., None, None]
        o.index_copy_(0, live, (q @ state.addcmul_(k.mT, u)).mul_(scale).flatten(1, 2).to(o.dtype))
    x.state.index_copy_(0, slots.long(), state)
