"""Gated attention as its recurrence, in float64: what every other path is tested against."""

from itertools import pairwise

import torch
from torch import Tensor

from linconvert.linattn.common.checks import Heads, repeat_heads


def gated_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the final state of `gated_attention`. With v = 1 they are the denominator and z."""
    heads, (batch, length, _, key_size) = Heads.of(q, k, v), q.shape
    q = repeat_heads(q.double(), heads.out).flatten(0, 1) * (key_size**-0.5 if scale is None else scale)
    k, v = (repeat_heads(x.double(), heads.state).flatten(0, 1) for x in (k, v))
    key_decays = (None if g is None else g[..., None], None if g_gamma is None else g_gamma[None, None, :, None], gk)
    a = sum((x.double().flatten(0, 1) for x in key_decays if x is not None), torch.zeros_like(k)).exp()
    b = torch.ones_like(v) if gv is None else gv.double().flatten(0, 1).exp()
    offsets = [n * length for n in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()

    outputs, states = [q.new_zeros(0, heads.out, v.shape[-1])], []
    for n, (start, end) in enumerate(pairwise(offsets)):
        state = q.new_zeros(heads.state, key_size, v.shape[-1]) if initial_state is None else initial_state[n].double()
        for q_t, k_t, v_t, a_t, b_t in zip(*(x[start:end] for x in (q, k, v, a, b)), strict=True):
            state = a_t[:, :, None] * b_t[:, None, :] * state + k_t[:, :, None] * v_t[:, None, :]
            outputs.append((q_t.unflatten(0, (heads.state, -1)) @ state).flatten(0, 1)[None])
        states.append(state)
    return torch.cat(outputs).unflatten(0, (batch, length)), torch.stack(states)
