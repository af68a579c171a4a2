"""What runs in place of vLLM's attention inside a family's attention module, whose projections and norms stay."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.platforms import current_platform

from linconvert.linattn.rotary.eager import apply_rope, cos_sin, deinterleave, phase_steps
from linconvert.linattn.spec import Spec
from linconvert.serve.runtime import Heads, shard
from linconvert.serve.vllm.layers import PagedLayer, StateLayer

IMPLEMENTATION = "linconvert_vllm"
_INPUT = "linconvert_input"


class ServedAttention(nn.Module):
    """One layer's heads on this rank. Mixed ones go to the mixer, and kept ones to a paged cache."""

    steps: Tensor

    def __init__(self, attention: Any, spec: Spec, layer: int, config: VllmConfig) -> None:
        """Takes over from vLLM's layer `attention.attn`."""
        super().__init__()
        settings, ranks = spec.layers[layer], config.parallel_config.tensor_parallel_size
        shards = [shard(spec, rank, ranks) for rank in range(ranks)]
        own = shards[get_tensor_model_parallel_rank()]
        self.rotation, self.heads = spec.rotations[settings.rotation], Heads(own, layer)
        self.mixes, self.keeps = bool(own.mixed_heads(layer)), bool(own.layers[layer].kept)
        self.native = _runs_natively(spec, layer, config)
        if self.native:
            self.register_buffer("steps", phase_steps(self.rotation.frequencies, config.device_config.device), False)
            return
        if attention.attn.has_sink:
            raise ValueError("vLLM cannot serve this converted model: its attention has learned sinks.")
        heads, name = attention.attn.num_kv_heads, _remove_native_layer(attention, config)
        if not spec.mixed_heads(layer):
            self.paged = PagedLayer(own, layer, heads, f"{name}.paged")
            return
        self.state = StateLayer(own, layer, config, f"{name}.state")
        if most := max(len(part.layers[layer].kept) for part in shards):
            # With a divisor of the heads, vLLM fills a page by giving it more tokens.
            cached = next(count for count in range(most, heads + 1) if heads % count == 0)
            self.paged = PagedLayer(own, layer, cached, f"{name}.paged")

    def forward(self, attention: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """[T, Hq, D] from q, k and v [T, heads, D] before RoPE, and the keywords of the attention function."""
        q, k = deinterleave(q, self.rotation), deinterleave(k, self.rotation)
        if self.native:
            if self.rotation.frequencies:
                angles = cos_sin(kwargs["position_ids"].view(-1, 1), self.steps, self.rotation.gain)
                q, k = apply_rope(q, *angles), apply_rope(k, *angles)
            out: Tensor = attention.attn(*(heads.flatten(1).contiguous() for heads in (q, k, v))).view(q.shape)
        elif not self.keeps:
            out = self.state(kwargs[_INPUT], q, k, v)
        elif not self.mixes:
            out = self.paged(q, k, v)
        else:
            mixed, kept = zip(*(self.heads.split(heads) for heads in (q, k, v)), strict=True)
            out = self.heads.join(self.state(kwargs[_INPUT], *mixed), self.paged(*kept))
        return out


class ReplacedAttention(nn.Module):
    """Stands for a whole attention module, when the mixer has projections of its own."""

    def __init__(self, attention: Any, spec: Spec, layer: int, config: VllmConfig) -> None:
        super().__init__()
        self.state = StateLayer(spec, layer, config, f"{_remove_native_layer(attention, config)}.state")

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return self.state(hidden_states[0]).unsqueeze(0), None


def _remove_native_layer(attention: Any, config: VllmConfig) -> str:
    """Removes vLLM's attention layer from a module, so that it gets no cache. Returns its name."""
    name: str = attention.attn.layer_name
    del attention.attn, config.compilation_config.static_forward_context[name]
    return name


def _runs_natively(spec: Spec, layer: int, config: VllmConfig) -> bool:
    """Whether vLLM's own attention computes what this layer does in transformers."""
    if spec.mixed_heads(layer):
        return False
    if spec.layers[layer].reach:
        # On CPU, vLLM clears a reused page only for full attention, and what a mixer left there can read as NaN.
        return not current_platform.is_cpu()
    # Beyond the teacher's context, a kept head sees the sinks and the last context's worth of tokens.
    return bool(config.model_config.max_model_len <= spec.context)


def pass_on_input(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A hook that sends an attention module's input on to the attention function, since a mixer's gates read it."""
    return args, {**kwargs, _INPUT: (args[0] if args else kwargs["hidden_states"])[0]}


def _attention_function(attention: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """[1, T, Hq, D] from the family's q, k and v [1, heads, T, D]."""
    q, k, v = (heads[0].transpose(0, 1) for heads in (q, k, v))
    return attention.served(attention, q, k, v, kwargs).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention_function)
