"""What runs in place of vLLM's attention inside a family's attention module."""

from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.platforms import current_platform

from linconvert.linattn.rotary.eager import apply_rope, cos_sin, phase_steps
from linconvert.serve.runtime import Heads
from linconvert.serve.teacher import Block
from linconvert.serve.vllm.layers import MixerLayer, PagedLayer


class ServedAttention(nn.Module):
    """One layer's heads on this rank. Mixed ones go to the mixer, and kept ones to a paged cache."""

    steps: Tensor

    def __init__(self, attention: Any, block: Block, state: MixerLayer | None, config: VllmConfig) -> None:
        """Takes over from vLLM's layer `attention.attn`."""
        super().__init__()
        layer, self.rank, self.ranks = (
            block.layer,
            get_tensor_model_parallel_rank(),
            config.parallel_config.tensor_parallel_size,
        )
        shards = [block.shard(rank, self.ranks) for rank in range(self.ranks)]
        own = shards[self.rank]
        self.heads, self.state, self.paged = Heads(own, layer), state, None
        # vLLM's attention gets learned sinks only in some releases and back ends, and never splits them among ranks.
        self.native = _runs_natively(block, config) and not hasattr(attention, "sinks")
        if self.native:
            self.register_buffer(
                "steps", phase_steps(self.heads.rotation.frequencies, config.device_config.device), False
            )
            return
        heads, name = attention.attn.num_kv_heads, remove_native_layer(attention, config)
        if not block.has_mixer:
            self.paged = PagedLayer(own, layer, heads, f"{name}.paged")
        elif most := max(len(part.layers[layer].kept) for part in shards):
            # With a divisor of the heads, vLLM fills a page by giving it more tokens.
            cached = next(count for count in range(most, heads + 1) if heads % count == 0)
            self.paged = PagedLayer(own, layer, cached, f"{name}.paged")

    def forward(
        self, attention: Any, x: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, positions: Tensor
    ) -> Tensor:
        if not self.native:
            own_sinks = None if sinks is None else sinks.chunk(self.ranks)[self.rank]
            return self.heads.run(self.state, self.paged, x, q, k, v, own_sinks)
        size, rotation = v.shape[-1], self.heads.rotation
        q, k, v = self.heads.standard(q, k, v)
        if rotation.frequencies:
            angles = cos_sin(positions.view(-1, 1), self.steps, rotation.gain)
            q, k = apply_rope(q, *angles), apply_rope(k, *angles)
        out: Tensor = attention.attn(*(heads.flatten(1).contiguous() for heads in (q, k, v))).view(q.shape)
        return out[..., :size]


def remove_native_layer(attention: Any, config: VllmConfig) -> str:
    """Removes vLLM's attention layer from a module, so that it gets no cache. Returns its name."""
    name: str = attention.attn.layer_name
    del attention.attn, config.compilation_config.static_forward_context[name]
    return name


def _runs_natively(block: Block, config: VllmConfig) -> bool:
    """Whether vLLM's own attention computes what this layer does in transformers."""
    if block.has_mixer:
        return False
    if block.spec.layers[block.layer].reach:
        # On CPU, vLLM clears a reused page only for full attention, and what a mixer left there can read as NaN.
        return not current_platform.is_cpu()
    # Beyond the teacher's context, a kept head sees the sinks and the last context's worth of tokens.
    return bool(config.model_config.max_model_len <= block.spec.context)
