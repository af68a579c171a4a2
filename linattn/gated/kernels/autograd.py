"""Joins the kernels of gated attention to autograd and to `torch.compile`.

Compiled code calls them as torch operators. Eager code uses a plain autograd function, which costs less per call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.common.backend import apply, operator
from linconvert.linattn.gated.kernels.launch import Launcher, States
from linconvert.linattn.gated.types import Inputs, Outputs


def gated_triton(
    x: Inputs, cu_seqlens: Tensor | None, scale: float, with_mass: bool, with_state: bool, schedule: str
) -> Outputs:
    arguments = *_contiguous([*x, cu_seqlens]), scale, with_mass, with_state, schedule
    if torch.compiler.is_compiling():
        return Outputs(*_spread(_gated_forward(*arguments), _returned(with_mass, with_state)))
    return Outputs(*apply(_GatedAttention, *arguments))


class _GatedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        cu_seqlens, scale, with_mass, with_state, schedule = arguments[9:]
        with torch.cuda.device_of(arguments[0]):
            launcher = Launcher(Inputs(*arguments[:9]), cu_seqlens, scale, with_mass, schedule)
            starts = launcher.starts()
            outputs = launcher.forward(starts, with_state)
        ctx.save_for_backward(*arguments[:10], *starts)
        ctx.set_materialize_grads(False)
        ctx.options = scale, with_mass, schedule
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        *x, cu_seqlens, state, mass = ctx.saved_tensors
        gradients = _backward(Inputs(*x), cu_seqlens, (state, mass), d_outputs, ctx.needs_input_grad, *ctx.options)
        return *gradients, None, None, None, None, None


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def _backward(
    x: Inputs,
    cu_seqlens: Tensor | None,
    starts: States | None,
    d_outputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    scale: float,
    with_mass: bool,
    schedule: str,
) -> tuple[Tensor | None, ...]:
    do, d_mass, d_state, d_mass_state = _contiguous(d_outputs)
    if do is None:
        do = x.q.new_zeros(*x.q.shape[:2], x.heads.out, x.v.shape[-1])
    if d_mass is None and with_mass:
        d_mass = do.new_zeros(do.shape[:-1], dtype=torch.float32)
    with torch.cuda.device_of(do):
        launcher = Launcher(x, cu_seqlens, scale, with_mass, schedule, do)
        return launcher.backward(starts or launcher.starts(), Outputs(do, d_mass, d_state, d_mass_state), needs)


def _returned(with_mass: bool, with_state: bool) -> list[bool]:
    return [True, with_mass, with_state, with_mass and with_state]


def _spread(tensors: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    """Puts back the Nones that an operator cannot return."""
    remaining = iter(tensors)
    return [next(remaining) if there else None for there in present]


@operator()
def _gated_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    gk: Tensor | None,
    gv: Tensor | None,
    g_gamma: Tensor | None,
    state: Tensor | None,
    mass: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    with_mass: bool,
    with_state: bool,
    schedule: str,
) -> list[Tensor]:
    *x, cu_seqlens = _contiguous([q, k, v, g, gk, gv, g_gamma, state, mass, cu_seqlens])
    with torch.cuda.device_of(q):
        launcher = Launcher(Inputs(*x), cu_seqlens, scale, with_mass, schedule)
        return [output for output in launcher.forward(launcher.starts(), with_state) if output is not None]


def _forward_shapes(*arguments: Any) -> list[Tensor]:
    x, (cu_seqlens, _, with_mass, with_state, _) = Inputs(*arguments[:9]), arguments[9:]
    sequences = x.q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    o = x.q.new_empty(*x.q.shape[:2], x.heads.out, x.v.shape[-1])
    state = o.new_empty(sequences, x.heads.state, x.q.shape[-1], x.v.shape[-1], dtype=torch.float32)
    outputs = o, state.new_empty(o.shape[:-1]), state, state.new_empty(state.shape[:-1])
    return [output for output, there in zip(outputs, _returned(with_mass, with_state), strict=True) if there]


@operator()
def _gated_backward(
    tensors: Sequence[Tensor | None], needs: Sequence[bool], scale: float, with_mass: bool, schedule: str
) -> list[Tensor]:
    """`tensors` holds the `Inputs`, cu_seqlens and the gradients of the `Outputs`. Returns the gradients needed."""
    *x, cu_seqlens = _contiguous(tensors[:10])
    # The number of splits depends on the length, so their states are computed again rather than given a traced shape.
    gradients = _backward(Inputs(*x), cu_seqlens, None, tensors[10:], needs, scale, with_mass, schedule)
    return [d.to(x[i].dtype) for i, d in enumerate(gradients) if d is not None and needs[i]]


def _backward_shapes(tensors: Sequence[Any], needs: Sequence[bool], *options: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, needed in zip(tensors, needs, strict=False) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:10])
    ctx.options = inputs[10:]


def _differentiate(ctx: Any, d_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    scale, with_mass, with_state, schedule = ctx.options
    needs = [*ctx.needs_input_grad[:9]]
    tensors = [*ctx.saved_tensors, *_spread(d_outputs, _returned(with_mass, with_state))]
    return *_spread(_gated_backward(tensors, needs, scale, with_mass, schedule), needs), None, None, None, None, None


_gated_forward.register_fake(_forward_shapes)
_gated_backward.register_fake(_backward_shapes)
_gated_forward.register_autograd(_differentiate, setup_context=_save)
