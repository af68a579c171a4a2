"""SGLang's own models, with their attention replaced."""

import copy
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.registry import ModelRegistry
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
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

    def __init__(self, config: PreTrainedConfig, quant_config: Any = None, **kwargs: Any) -> None:
        super().__init__(_with_plain_rope(config), quant_config, **kwargs)
        self.teacher_config, spec = config, spec_of(config)
        self.mixers: dict[int, SequenceMixer] = {}
        for path, softmax in list(self.named_modules()):
            if isinstance(softmax, RadixAttention):
                self._convert(path, spec, softmax.layer_id)
        # Quantisation adds weights that no checkpoint has.
        self.required = [name for name, _ in self.named_parameters() if quant_config is None or ".mixer." in name]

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
        """The first call must bring every weight, which SGLang itself does not check. Later ones may update a few."""
        required = {name: self.get_parameter(name).data for name in self.required}
        self.required = []
        for weight in required.values():
            weight.view(-1)[:1] = torch.nan
        loaded = super().load_weights(self._for_engine(weights))  # type: ignore[misc]
        if missing := [name for name, weight in required.items() if weight.view(-1)[:1].isnan().any()]:
            raise ValueError(f"SGLang found no weight for {missing[0]} in this converted model's checkpoint.")
        return loaded

    def post_load_weights(self) -> None:
        """Called by the loaders that bypass `load_weights`, after which that may bring only an update."""
        self.required = []

    def _for_engine(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Loads the mixers' weights, and yields the others as a teacher's checkpoint has them: with experts unfused."""
        with torch.device("meta"):
            teacher = AutoModelForCausalLM.from_config(copy.deepcopy(self.teacher_config))
        for name, weight in weights:
            match = _ATTENTION_WEIGHT.search(name)
            mixer = self.mixers.get(int(match["layer"])) if match else None
            if match and mixer is not None and match["mixer"]:
                mixer.state_dict()[match["mixer"]].copy_(weight)
            elif mixer is None or mixer.replaces == "softmax":
                yield from revert_weight_conversion(teacher, {name: weight}).items()


def _with_plain_rope(config: PreTrainedConfig) -> PreTrainedConfig:
    """SGLang's RoPE is never run, so it is spared the kinds of scaling that it cannot build."""
    plain, rope = copy.deepcopy(config), getattr(config, "rope_parameters", None) or {}
    if config.model_type == "ministral3":
        # Its scaling of the queries does run, and SGLang looks for this length outside the RoPE's parameters.
        plain.original_max_position_embeddings = rope["original_max_position_embeddings"]
    elif rope and config.model_type != "gemma3_text":
        plain.rope_parameters = {"rope_type": "default", "rope_theta": 10_000.0}
    return plain


@cache
def _converted_class(family: str) -> type[Converted]:
    teacher, _ = ModelRegistry.resolve_model_cls(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[_SAME_MODEL.get(family, family)])
    return type(f"Converted{teacher.__name__}", (Converted, teacher), {})


def register_model(architecture: str, family: str) -> None:
    """Makes `architecture` mean the converted model of a teacher whose `model_type` is `family`."""
    ModelRegistry.models[architecture] = _converted_class(family)
