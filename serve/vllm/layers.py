"""The layers that own a part of vLLM's cache: a mixer's state, and the keys and values of kept heads."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from linconvert.linattn.spec import Spec
from linconvert.serve.paged import PagedCache, paged_attention
from linconvert.serve.runtime import memory_in, profile, served_mixer
from linconvert.serve.vllm.metadata import Metadata, PagedBackend, StateBackend
from linconvert.serve.vllm.startup import OPERATOR, largest_page


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _run(x: Tensor | None, q: Tensor | None, k: Tensor | None, v: Tensor | None, out: Tensor, layer_name: str) -> None:
    """The operator that hides a layer from torch.compile. There is no metadata while vLLM measures memory."""
    context = get_forward_context()
    context.no_compile_layers[layer_name].run((context.attn_metadata or {}).get(layer_name), x, q, k, v, out)


direct_register_custom_op(OPERATOR, _run, mutates_args=["out"])


class _Pages(tuple[Tensor]):
    """vLLM frees a cache by replacing a layer's `kv_cache`, so our views of it must hang on that very object."""

    memory: Any


class StateLayer(nn.Module, MambaBase):  # type: ignore[misc]
    """A layer's mixer. To vLLM its cache is one state of plain bytes, to allocate, copy and keep for a prefix.

    On a rank whose heads are all kept there is no mixer, but vLLM needs the same layers on every rank.
    """

    kv_cache: _Pages

    def __init__(self, spec: Spec, layer: int, config: VllmConfig, name: str) -> None:
        super().__init__()
        self.mixer = served_mixer(spec, layer, config.model_config.dtype)
        self.layer_name, self.page_bytes, self.dtype = name, largest_page(config), config.model_config.dtype
        config.compilation_config.static_forward_context[name] = self

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.LINEAR

    def get_attn_backend(self) -> type[StateBackend]:
        return StateBackend

    def get_state_shape(self) -> tuple[tuple[int]]:
        return ((self.page_bytes,),)

    def get_state_dtype(self) -> tuple[torch.dtype]:
        return (torch.uint8,)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.kv_cache = _Pages(self.kv_cache)
        if self.mixer is not None:
            self.kv_cache.memory = memory_in(self.kv_cache[0], self.mixer.spec, self.mixer.layer, self.dtype)

    def forward(self, x: Tensor, q: Tensor | None = None, k: Tensor | None = None, v: Tensor | None = None) -> Tensor:
        """[T, Hq, D] from x [T, hidden] and q, k, v [T, heads, D] before RoPE. Without those, [T, hidden]."""
        out = x.new_empty(x.shape if q is None else q.shape)
        getattr(torch.ops.vllm, OPERATOR)(x, None if q is None else q.contiguous(), k, v, out, self.layer_name)
        return out

    def run(self, metadata: Metadata | None, x: Tensor, q: Any, k: Any, v: Any, out: Tensor) -> None:
        assert self.mixer is not None
        if metadata is None:
            profile(self.mixer, x, q, k, v, out)
        else:
            metadata.requests.mix(self.mixer, self.kv_cache.memory, x, q, k, v, out)


class PagedLayer(Attention):  # type: ignore[misc]
    """Kept heads on our own paged attention, in a cache that vLLM manages as it does any attention layer's."""

    def __init__(self, spec: Spec, layer: int, cached_heads: int, name: str) -> None:
        """The cache has room for `cached_heads` KV heads, which may be more than the layer keeps."""
        settings = spec.layers[layer]
        head_size = settings.head_size or spec.head_size
        super().__init__(cached_heads, head_size, settings.scale, prefix=name, attn_backend=PagedBackend)
        self.spec, self.layer = spec, layer

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """[T, Hq, D] from q, k and v [T, heads, D] before RoPE."""
        out = q.new_empty(q.shape)
        getattr(torch.ops.vllm, OPERATOR)(None, q, k, v, out, self.layer_name)
        return out

    def run(self, metadata: Metadata | None, x: None, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        if metadata is None:
            out.zero_()
            return
        # vLLM's cache is [pages, heads, tokens, key and value].
        keys, values = self.kv_cache[:, : k.shape[1]].transpose(1, 2).chunk(2, -1)
        cache = PagedCache(keys, values, metadata.block_table)
        out.copy_(paged_attention(q, k, v, cache, metadata.requests, self.spec, self.layer))
