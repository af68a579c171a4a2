"""The gated delta rule as its recurrence, in float64: what every other path is tested against."""

from itertools import pairwise

import torch
from torch import Tensor

from linconvert.linattn.common.checks import Heads, repeat_heads


def delta_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the final state of `delta_attention`."""
    heads, (batch, length, _, key_size) = Heads.of(q, k, v), q.shape
    q, k, v, g, beta = (x.double().flatten(0, 1) for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = repeat_heads(q, heads.out) * (key_size**-0.5 if scale is None else scale)
    k, v = repeat_heads(k, heads.state), repeat_heads(v, heads.state)
    offsets = [n * length for n in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()

    outputs, states = [q.new_zeros(0, heads.out, v.shape[-1])], []
    for n, (start, end) in enumerate(pairwise(offsets)):
        state = q.new_zeros(heads.state, key_size, v.shape[-1]) if initial_state is None else initial_state[n].double()
        for q_t, k_t, v_t, g_t, beta_t in zip(*(x[start:end] for x in (q, k, v, g, beta)), strict=True):
            state = state * g_t.exp()[:, None, None]
            u_t = beta_t[:, None] * (v_t - torch.einsum("hk,hkv->hv", k_t, state))
            state = state + k_t[:, :, None] * u_t[:, None, :]
            outputs.append((q_t.unflatten(0, (heads.state, -1)) @ state).flatten(0, 1)[None])
        states.append(state)
    return torch.cat(outputs).unflatten(0, (batch, length)), torch.stack(states)
