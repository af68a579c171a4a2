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
from linconvert.serve.runtime import memory_in, page_bytes, profile, served_mixer
from linconvert.serve.vllm.metadata import Metadata, PagedBackend, StateBackend
from linconvert.serve.vllm.startup import OPERATOR


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _run(
    x: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    layer_name: str,
) -> None:
    """The operator that hides a layer from torch.compile. There is no metadata while vLLM measures memory."""
    context = get_forward_context()
    layer = context.no_compile_layers[layer_name]
    owner = context.no_compile_layers[layer.owner_name]
    layer.run((context.attn_metadata or {}).get(layer.owner_name), owner, x, q, k, v, sinks, out)


direct_register_custom_op(OPERATOR, _run, mutates_args=["out"])


class _Pages(tuple[Tensor]):
    """vLLM frees a cache by replacing a layer's `kv_cache`, so our views of it must hang on that very object."""

    memories: dict[str, Any]
    """By the name of each layer in the page."""


class MixerLayer(nn.Module):
    """A layer's mixer, whose cache lies in the page of a `StateLayer`.

    On a rank whose heads are all kept there is no mixer, but vLLM needs the same layers on every rank.
    """

    def __init__(self, spec: Spec, layer: int, config: VllmConfig, name: str) -> None:
        super().__init__()
        self.mixer = served_mixer(spec, layer, config.model_config.dtype)
        self.layer_name = self.owner_name = name
        config.compilation_config.static_forward_context[name] = self

    def forward(
        self,
        x: Tensor,
        q: Tensor | None = None,
        k: Tensor | None = None,
        v: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """[T, Hq, D] from x [T, hidden] and q, k, v [T, heads, D] before RoPE. Without those, [T, hidden]."""
        out = x.new_empty(x.shape if q is None else q.shape)
        getattr(torch.ops.vllm, OPERATOR)(x, None if q is None else q.contiguous(), k, v, sinks, out, self.layer_name)
        return out

    def run(
        self, metadata: Metadata | None, owner: Any, x: Tensor, q: Any, k: Any, v: Any, sinks: Any, out: Tensor
    ) -> None:
        assert self.mixer is not None
        if metadata is None:
            profile(self.mixer, x, q, k, v, out)
        else:
            metadata.requests.mix(self.mixer, owner.kv_cache.memories[self.layer_name], x, q, k, v, out, sinks)


class StateLayer(MixerLayer, MambaBase):  # type: ignore[misc]
    """The first mixer of a page. To vLLM that is one state of plain bytes, to allocate, copy and keep for a prefix."""

    kv_cache: _Pages

    def __init__(self, spec: Spec, layer: int, config: VllmConfig, name: str, page_size: int) -> None:
        super().__init__(spec, layer, config, name)
        self.page_bytes, self.dtype = page_size, config.model_config.dtype
        self.tenants: list[MixerLayer] = [self]

    def share_with(self, layer: MixerLayer) -> MixerLayer:
        """Gives `layer` the next bytes of this page, and returns it."""
        layer.owner_name = self.layer_name
        self.tenants.append(layer)
        return layer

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
        self.kv_cache.memories, rest = {}, self.kv_cache[0]
        for tenant in self.tenants:
            if (mixer := tenant.mixer) is not None:
                self.kv_cache.memories[tenant.layer_name] = memory_in(rest, mixer.spec, mixer.layer, self.dtype)
                rest = rest[:, page_bytes(mixer.spec, mixer.layer, self.dtype) :]


class PagedLayer(Attention):  # type: ignore[misc]
    """Kept heads on our own paged attention, in a cache that vLLM manages as it does any attention layer's."""

    def __init__(self, spec: Spec, layer: int, cached_heads: int, name: str) -> None:
        """The cache has room for `cached_heads` KV heads, which may be more than the layer keeps."""
        settings = spec.layers[layer]
        head_size = settings.head_size or spec.head_size
        super().__init__(
            cached_heads, head_size, settings.scale,
            per_layer_sliding_window=settings.reach, prefix=name, attn_backend=PagedBackend,
        )  # fmt: skip
        self.spec, self.layer, self.owner_name = spec, layer, name

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """[T, Hq, D] from q, k and v [T, heads, D] before RoPE."""
        out = q.new_empty(q.shape)
        getattr(torch.ops.vllm, OPERATOR)(None, q, k, v, sinks, out, self.layer_name)
        return out

    def run(
        self,
        metadata: Metadata | None,
        owner: Any,
        x: None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Any,
        out: Tensor,
    ) -> None:
        if metadata is None:
            out.zero_()
            return
        # vLLM's cache is [pages, heads, tokens, key and value].
        keys, values = self.kv_cache[:, : k.shape[1]].transpose(1, 2).chunk(2, -1)
        cache = PagedCache(keys, values, metadata.block_table)
        out.copy_(paged_attention(q, k, v, cache, metadata.requests, self.spec, self.layer, sinks=sinks))
