"""The two kinds of attention layer in a served model. Both take over the projections of vLLM's own layer."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheSpec

from linconvert.linattn.batch import Batch
from linconvert.linattn.mixer import mixer_class
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Spec
from linconvert.serve.runtime import memory_in, page_bytes
from linconvert.serve.vllm.metadata import MixerBackend
from linconvert.serve.vllm.startup import MIXER_OPERATOR


class Projections(nn.Module):
    def __init__(self, original: Any, spec: Spec) -> None:
        super().__init__()
        self.heads = (spec.query_heads, spec.kv_heads, spec.kv_heads)
        self.head_size = spec.head_size
        self.layer_name: str = original.attn.layer_name
        self.qkv_proj, self.o_proj = original.qkv_proj, original.o_proj
        self.q_norm, self.k_norm = (getattr(original, name, nn.Identity()) for name in ("q_norm", "k_norm"))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v [T, heads, head size], before RoPE."""
        q, k, v = self.qkv_proj(x)[0].unflatten(-1, (-1, self.head_size)).split(self.heads, dim=1)
        return self.q_norm(q), self.k_norm(k), v


class MixerLayer(Projections, MambaBase):  # type: ignore[misc]
    """A converted layer. To vLLM its memory is one state of plain bytes, to allocate, copy and cache."""

    kv_cache: tuple[Tensor, ...]

    def __init__(self, original: Any, spec: Spec, layer: int, config: VllmConfig) -> None:
        super().__init__(original, spec)
        self.mixer = mixer_class(spec)(spec, layer).requires_grad_(False)
        self.layout: tuple[Spec, int, torch.dtype] = (spec, layer, config.model_config.dtype)
        config.compilation_config.static_forward_context[self.layer_name] = self

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.LINEAR

    def get_attn_backend(self) -> type[MixerBackend]:
        return MixerBackend

    def get_state_shape(self) -> tuple[tuple[int]]:
        return ((page_bytes(*self.layout),),)

    def get_state_dtype(self) -> tuple[torch.dtype]:
        return (torch.uint8,)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.memory = memory_in(self.kv_cache[0], *self.layout)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, k, v = self.project(hidden_states)
        out = q.new_empty(q.shape)
        getattr(torch.ops.vllm, MIXER_OPERATOR)(hidden_states, q, k, v, out, self.layer_name)
        projected: Tensor = self.o_proj(out.flatten(1))[0]
        return projected


def _mix(x: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, layer_name: str) -> None:
    context = get_forward_context()
    layer = context.no_compile_layers[layer_name]
    if context.attn_metadata is None:
        # vLLM has no requests, and may be measuring how much memory a pass takes. The inputs may hold anything.
        out.copy_(layer.mixer(*map(torch.zeros_like, (x, q, k, v)), Batch.dense(1, len(x), x.device)))
    else:
        context.attn_metadata[layer_name].mix(layer.mixer, layer.memory, x, q, k, v, out)


direct_register_custom_op(MIXER_OPERATOR, eager_break_during_capture(_mix), mutates_args=["out"])


class _Softmax(Attention):  # type: ignore[misc]
    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> KVCacheSpec | None:
        if self.sliding_window is None or not current_platform.is_cpu():
            return super().get_kv_cache_spec(vllm_config)
        # On CPU, vLLM clears a reused page only for full attention, and what a mixer left there can read as NaN.
        return FullAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            dtype=self.kv_cache_torch_dtype,
            sliding_window=self.sliding_window,
        )


class KeptLayer(Projections):
    """A layer that keeps softmax, on vLLM's paged attention.

    Rotation and reach come from the spec, as in training: vLLM reads some configs otherwise (dynamic RoPE, for one).
    """

    def __init__(self, original: Any, spec: Spec, layer: int, config: VllmConfig) -> None:
        super().__init__(original, spec)
        own = spec.layers[layer]
        self.rotation = spec.rotations[own.rotation]
        del config.compilation_config.static_forward_context[self.layer_name]
        self.attn = _Softmax(
            spec.query_heads,
            spec.head_size,
            own.scale,
            num_kv_heads=spec.kv_heads,
            cache_config=config.cache_config,
            quant_config=config.quant_config,
            per_layer_sliding_window=own.reach,
            prefix=self.layer_name,
        )

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, k, v = self.project(hidden_states)
        q, k = rotate(q, positions, self.rotation), rotate(k, positions, self.rotation)
        projected: Tensor = self.o_proj(self.attn(q.flatten(1), k.flatten(1), v.flatten(1)))[0]
        return projected
