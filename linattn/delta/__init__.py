"""The gated delta rule of Gated DeltaNet: public calls, checks and the choice of backend."""

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, torch_operator, use_triton_for_heads
from linconvert.linattn.common.checks import (
    check_indices,
    check_qkv,
    check_slots_contiguous,
    check_state,
    check_tensor,
    count_sequences,
    follow_autocast,
    require_tensors,
    resolve_scale,
)
from linconvert.linattn.delta.eager import delta_step_torch, delta_torch
from linconvert.linattn.delta.types import DeltaInputs

if HAS_TRITON:
    from linconvert.linattn.delta.kernels.decode import delta_step_triton
    from linconvert.linattn.delta.kernels.launch import delta_triton


def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """S_t = exp(g_t) (I - beta_t k_t k_t^T) S_(t-1) + beta_t k_t v_t^T and o_t = scale * S_t^T q_t.

    The recurrence is stable while beta_t |k_t|^2 lies in [0, 2], so keys are normally of unit length.
    Of any two head counts one divides the other, and heads repeat as in `repeat_interleave`. H = max(Hk, Hv).

    Args:
        q, k, v: [B, T, Hq, K], [B, T, Hk, K] and [B, T, Hv, V].
        g: [B, T, H], log decays, at most 0.
        beta: [B, T, H], the input gate, after its sigmoid.
        scale: K ** -0.5 by default.
        initial_state: [sequences, H, K, V] in float32.
        use_qk_l2norm_in_kernel: first divides q and k by sqrt(sum of squares + 1e-6).
        cu_seqlens: [sequences + 1] offsets, from 0 to T, of sequences packed along time. B must be 1.
        backend: "triton", "torch" or "auto".

    Returns:
        o [B, T, max(Hq, H), V], and the final state if `output_final_state`, else None.
    """
    x, shape = _checked_delta(DeltaInputs(q, k, v, g, beta, initial_state), ("batch", "time"))
    check_state("initial_state", initial_state, (count_sequences(cu_seqlens, q), *shape), "sequences, heads, K, V", q)
    scale, l2norm = resolve_scale(scale, q), bool(use_qk_l2norm_in_kernel)
    if use_triton_for_heads(backend, x.q, x.v):
        return delta_triton(x, cu_seqlens, scale, l2norm, bool(output_final_state))
    o, state = delta_torch(x, cu_seqlens, scale, l2norm)
    return o, state if output_final_state else None


def delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor,
    positions: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Decodes one token of `delta_attention` for each of N sequences, without gradients. Tensors are [N, heads, dim].

    Sequence n updates `state[slots[n]]` [H, K, V] in place; no two share a slot. One with a negative slot touches
    nothing and gives 0. Where `positions` is 0, the slot's content is ignored.
    The kernel needs no host synchronisation, so it can be captured in a CUDA graph. The torch path reads the slots.

    Returns:
        o [N, max(Hq, H), V].
    """
    require_tensors(state=state, slots=slots)
    x, shape = _checked_delta(DeltaInputs(q, k, v, g, beta, state), ("sequences",))
    check_state("state", state, (*state.shape[:1], *shape), "slots, heads, K, V", q)
    check_indices("slots", slots, q.shape[0], q)
    check_indices("positions", positions, q.shape[0], q)
    o = x.v.new_empty(q.shape[0], x.heads.out, v.shape[-1])
    options = resolve_scale(scale, q), bool(use_qk_l2norm_in_kernel), use_triton_for_heads(backend, x.q, x.v)
    with torch.no_grad():
        _delta_step(x.q, x.k, x.v, g, beta, state, o, slots, positions, *options)
    return o


def _checked_delta(x: DeltaInputs, leading: tuple[str, ...]) -> tuple[DeltaInputs, tuple[int, int, int]]:
    """The inputs in autocast's dtype, and the shape [H, K, V] of one state."""
    require_tensors(q=x.q, k=x.k, v=x.v, g=x.g, beta=x.beta)
    q, k, v = follow_autocast(x.q, x.k, x.v)
    heads = check_qkv(q, k, v, leading).state
    shape, layout = (*q.shape[:-2], heads), f"{', '.join(leading)}, max(k heads, v heads)"
    check_tensor("g", x.g, shape, layout, q)
    check_tensor("beta", x.beta, shape, layout, q)
    return DeltaInputs(q, k, v, x.g, x.beta, x.state), (heads, q.shape[-1], v.shape[-1])


@torch_operator(mutates=("state", "o"))
def _delta_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, o: Tensor, slots: Tensor,
    positions: Tensor | None, scale: float, l2norm: bool, triton: bool,
) -> None:  # fmt: skip
    check_slots_contiguous(state=state)
    x = DeltaInputs(q, k, v, g, beta, state)
    (delta_step_triton if triton else delta_step_torch)(x, o, slots, positions, scale, l2norm)
