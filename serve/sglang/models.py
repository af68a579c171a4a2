"""SGLang's own models, with their attention replaced."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.registry import ModelRegistry
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.rotary.eager import deinterleave
from linconvert.linattn.spec import Spec
from linconvert.serve.configs import spec_of
from linconvert.serve.runtime import Heads, served_mixer
from linconvert.serve.sglang.backend import MixerBackend

_SAME_MODEL = {"smollm3": "llama", "ministral": "llama", "olmo3": "olmo2", "seed_oss": "qwen2"}
"""Families that SGLang has under another's name, since they differ from it only in what the plugin replaces."""
_ATTENTION_WEIGHT = re.compile(r"\.(?P<layer>\d+)\.(self_attn|attn)\.(mixer\.(?P<mixer>.+))?")
_FUSED_ROPE_SWITCH = re.compile(r"use_\w*qk_norm_m?rope\w*")


def _backend() -> MixerBackend:
    backend: MixerBackend = get_attn_backend().linear_attn_backend
    return backend


def _layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The input [T, hidden] among the arguments of a family's attention module."""
    x: Tensor = kwargs["hidden_states"] if "hidden_states" in kwargs else args[1]
    return x


class NoRotation(nn.Module):
    """Takes the place of a family's RoPE: mixers and kept heads rotate q and k themselves."""

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q, k


class MixedSoftmax(nn.Module):
    """Takes the place of `RadixAttention`, between the projections and norms of the family's own attention module."""

    def __init__(self, spec: Spec, layer: int, mixer: SequenceMixer | None) -> None:
        super().__init__()
        self.spec, self.layer_id, self.mixer, self.heads = spec, layer, mixer, Heads(spec, layer)
        self.inputs: list[Tensor] = []

    def install(self, attention: nn.Module, name: str) -> None:
        """Becomes the child `name` of `attention`, and switches off its RoPE."""
        setattr(attention, name, self)
        attention.rotary_emb = NoRotation()
        for switch in filter(_FUSED_ROPE_SWITCH.fullmatch, list(vars(attention))):
            setattr(attention, switch, False)
        attention.register_forward_pre_hook(self._before_attention, with_kwargs=True)

    def _before_attention(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        x = _layer_input(args, kwargs)
        self.inputs[:] = [x]
        if "position_embeddings" in kwargs:  # Gemma 3 is handed a cos and a sin.
            kwargs["position_embeddings"] = x.new_ones(1, 1), x.new_zeros(1, 1)
        return args, kwargs

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        """[T, Hq * D] from q, k and v before RoPE, whose heads may be flattened."""
        x, backend, layer = self.inputs.pop(), _backend(), self.layer_id
        q, k, v = (heads.reshape(len(x), -1, self.spec.head_size) for heads in (q, k, v))
        q, k = (deinterleave(heads, self.spec.rotations[self.spec.layers[layer].rotation]) for heads in (q, k))
        if self.mixer is None:
            return backend.attend(layer, q, k, v).flatten(1)
        if not self.spec.layers[layer].kept:
            return backend.mix(self.mixer, x, q, k, v).flatten(1)
        mixed, kept = zip(*map(self.heads.split, (q, k, v)), strict=True)
        return self.heads.join(backend.mix(self.mixer, x, *mixed), backend.attend(layer, *kept)).flatten(1)


class MixedAttention(nn.Module):
    """Takes the place of a whole attention module, for a mixer that has projections of its own."""

    def __init__(self, mixer: SequenceMixer) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _backend().mix(self.mixer, _layer_input(args, kwargs), None, None, None)


class Converted(nn.Module):
    """Comes before a family's class among the bases of its converted model."""

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        spec = spec_of(config)
        self.mixers: dict[int, SequenceMixer] = {}
        for path, softmax in list(self.named_modules()):
            if isinstance(softmax, RadixAttention):
                self._convert(path, spec, softmax.layer_id)
        self.unloaded = {(layer, name) for layer, mixer in self.mixers.items() for name in mixer.state_dict()}

    def _convert(self, path: str, spec: Spec, layer: int) -> None:
        block_path, attention_name, name = path.rsplit(".", 2)
        block = self.get_submodule(block_path)
        mixer = served_mixer(spec, layer, torch.get_default_dtype())
        if mixer is not None:
            self.mixers[layer] = mixer
            # A mixer reads the layer's input too, so the norm must not quantise it for the projections.
            if fuse := getattr(getattr(block, "input_layernorm", None), "fuse_input_quant", None):
                fuse(None)
        if mixer is not None and mixer.replaces == "attention":
            setattr(block, attention_name, MixedAttention(mixer))
        else:
            MixedSoftmax(spec, layer, mixer).install(block.get_submodule(attention_name), name)

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(input_ids, positions, forward_batch, *args, **kwargs)
        _backend().finish()
        return output

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        loaded = super().load_weights(self._without_mixers(weights))  # type: ignore[misc]
        if self.unloaded:
            layer, name = min(self.unloaded)
            raise ValueError(f"the checkpoint lacks the weight {name} of layer {layer}'s mixer. Export it again")
        return loaded

    def _without_mixers(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Loads the mixers' weights, and yields those that the family's model still has."""
        for name, weight in weights:
            match = _ATTENTION_WEIGHT.search(name)
            mixer = self.mixers.get(int(match["layer"])) if match else None
            if match and mixer is not None and match["mixer"]:
                mixer.state_dict()[match["mixer"]].copy_(weight)
                self.unloaded.discard((mixer.layer, match["mixer"]))
            elif mixer is None or mixer.replaces == "softmax":
                yield name, weight


@cache
def _converted_class(family: str) -> type[Converted]:
    teacher, _ = ModelRegistry.resolve_model_cls(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[_SAME_MODEL.get(family, family)])
    return type(f"Converted{teacher.__name__}", (Converted, teacher), {})


def register_model(architecture: str, family: str) -> None:
    """Makes `architecture` mean the converted model of a teacher whose `model_type` is `family`."""
    ModelRegistry.models[architecture] = _converted_class(family)
