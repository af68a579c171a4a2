"""Gives a teacher's norms and MLPs fewer passes over memory while it trains. They compute what they did before."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from linconvert.linattn.common.backend import HAS_TRITON, use_triton

if HAS_TRITON:
    from linconvert.distill.fused_kernels import swiglu_triton


def fuse(model: nn.Module) -> None:
    for module in model.modules():
        if _is_plain_rms_norm(module):
            module.forward = partial(_normalise, module)
        elif _is_plain_swiglu(module):
            module.forward = partial(_swiglu_mlp, module)


def _normalise(norm: Any, x: Tensor) -> Tensor:
    """One kernel, where transformers' RMSNorm takes eight."""
    return rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _is_plain_rms_norm(norm: Any) -> bool:
    """Tries it, since under the same names some families have no weight, or one that is an offset from 1."""
    weight = getattr(norm, "weight", None)
    if not type(norm).__name__.endswith("RMSNorm") or not hasattr(norm, "variance_epsilon") or weight is None:
        return False
    x = torch.linspace(1, 2, weight.numel()).view(weight.shape)
    expected = rms_norm(x, x.shape, x, norm.variance_epsilon)
    return torch.allclose(torch.func.functional_call(norm, {"weight": x}, x), expected)


def _swiglu_mlp(mlp: Any, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    triton = use_triton("auto", gate.device, gate.dtype)
    out: Tensor = mlp.down_proj(swiglu_triton(gate, up) if triton else mlp.act_fn(gate) * up)
    return out


def _is_plain_swiglu(mlp: Any) -> bool:
    """Whether it has Llama's very code. Under the same names, some families scale, clamp or drop activations."""
    if not isinstance(getattr(mlp, "act_fn", None), nn.SiLU | SiLUActivation):
        return False
    own, plain = type(mlp).forward.__code__, LlamaMLP.forward.__code__
    return bool(own.co_code == plain.co_code and own.co_names == plain.co_names)
