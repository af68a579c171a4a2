"""SGLang's models of the teachers, with their attention replaced."""

import copy
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.models.transformers import TransformersForCausalLM, TransformersMoEForCausalLM
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from linconvert.linattn.modeling.attention import attention_modules
from linconvert.serve.hooks import WholeModule, switch_over, take_over
from linconvert.serve.runtime import Heads, served_mixer
from linconvert.serve.sglang.backend import MixerBackend
from linconvert.serve.sglang.families import NATIVE, SAME_MODEL, teacher_of
from linconvert.serve.teacher import RECURRENT_MODULES, Block, blocks_of, has_plain_experts, load_mixers

_FUSED_ROPE_SWITCH = re.compile(r"use_\w*qk_norm_m?rope\w*")


def _backend() -> MixerBackend:
    backend: MixerBackend = get_attn_backend().linear_attn_backend
    return backend


def _layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The input [T, hidden] among the arguments of one of SGLang's attention modules."""
    x: Tensor = kwargs["hidden_states"] if "hidden_states" in kwargs else args[1]
    return x


class ServedBlock(nn.Module):
    """One block's mixer and kept heads, on the current batch."""

    def __init__(self, block: Block, index: int) -> None:
        super().__init__()
        self.block, self.index = block, index
        if not block.is_replaced:
            self.heads = Heads(block.spec, block.layer)
        self.mixer = served_mixer(block.spec, block.layer, torch.get_default_dtype())

    def mix(self, x: Tensor, q: Any = None, k: Any = None, v: Any = None, sinks: Tensor | None = None) -> Tensor:
        assert self.mixer is not None
        return _backend().mix(self.index, self.mixer, x, q, k, v, sinks)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _backend().attend(self.block.layer, q, k, v, sinks)

    def forward(self, _: Any, x: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *__: Any) -> Tensor:
        return self.heads.run(self.mix, self.attend, x, q, k, v, sinks)


class NoRotation(nn.Module):
    """Takes the place of a family's RoPE: mixers and kept heads rotate q and k themselves."""

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q, k


class MixedSoftmax(ServedBlock):
    """Takes the place of `RadixAttention`, between the projections and norms of SGLang's own attention module."""

    def install(self, attention: nn.Module, name: str) -> None:
        """Becomes the child `name` of `attention`, and switches off its RoPE."""
        self.layer_id, self.inputs = self.index, list[Tensor]()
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

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """[T, Hq * D] from q, k and v before RoPE, whose heads may be flattened."""
        x = self.inputs.pop()
        q, k, v = (heads.reshape(len(x), -1, self.block.spec.head_size) for heads in (q, k, v))
        return super().forward(None, x, q, k, v, kwargs.get("sinks")).flatten(1)


class MixedAttention(ServedBlock):
    """Takes the place of one of SGLang's attention modules, for a mixer that has projections of its own."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.mix(_layer_input(args, kwargs))


class Converted(nn.Module):
    """Comes before one of SGLang's model classes among the bases of a converted model."""

    def __init__(self, config: PreTrainedConfig, quant_config: Any = None, **kwargs: Any) -> None:
        teacher = teacher_of(config)
        super().__init__(self._config_for_engine(copy.deepcopy(teacher)), quant_config, **kwargs)
        self.teacher_config, served = teacher, self._convert(blocks_of(teacher))
        self.mixers = {block.index: block.mixer for block in served if block.mixer is not None}
        # Quantisation adds weights that no checkpoint has.
        self.required = [name for name, _ in self.named_parameters() if quant_config is None or ".mixer." in name]

    def _config_for_engine(self, config: PreTrainedConfig) -> PreTrainedConfig:
        raise NotImplementedError

    def _convert(self, blocks: list[Block]) -> list[ServedBlock]:
        raise NotImplementedError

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
        others = load_mixers(weights, self.teacher_config, self.mixers, set())
        loaded = super().load_weights(self._for_engine(others))  # type: ignore[misc]
        if missing := [name for name, weight in required.items() if weight.view(-1)[:1].isnan().any()]:
            raise ValueError(f"SGLang found no weight for {missing[0]} in this converted model's checkpoint.")
        return loaded

    def post_load_weights(self) -> None:
        """Called by the loaders that bypass `load_weights`, after which that may bring only an update."""
        self.required = []

    def _for_engine(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        raise NotImplementedError


class OnNativeModel(Converted):
    def _config_for_engine(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """SGLang's RoPE is never run, so it is spared the kinds of scaling that it cannot build."""
        rope = getattr(config, "rope_parameters", None) or {}
        if config.model_type == "ministral3":
            # Its scaling of the queries does run, and SGLang looks for this length outside the RoPE's parameters.
            config.original_max_position_embeddings = rope["original_max_position_embeddings"]
        elif rope and config.model_type != "gemma3_text":
            config.rope_parameters = {"rope_type": "default", "rope_theta": 10_000.0}
        return config

    def _convert(self, blocks: list[Block]) -> list[ServedBlock]:
        paths = {module.layer_id: path for path, module in self.named_modules() if isinstance(module, RadixAttention)}
        return [self._convert_block(paths[index], block, index) for index, block in enumerate(blocks)]

    def _convert_block(self, path: str, block: Block, index: int) -> ServedBlock:
        layer_path, attention_name, name = path.rsplit(".", 2)
        layer = self.get_submodule(layer_path)
        # A mixer reads the layer's input too, so the norm must not quantise it for the projections.
        if block.has_mixer and (fuse := getattr(getattr(layer, "input_layernorm", None), "fuse_input_quant", None)):
            fuse(None)
        if block.is_replaced:
            setattr(layer, attention_name, whole := MixedAttention(block, index))
            return whole
        (softmax := MixedSoftmax(block, index)).install(layer.get_submodule(attention_name), name)
        return softmax

    def _for_engine(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The weights as a teacher's checkpoint has them: with experts unfused."""
        with torch.device("meta"):
            teacher = AutoModelForCausalLM.from_config(copy.deepcopy(self.teacher_config))
        for name, weight in weights:
            yield from revert_weight_conversion(teacher, {name: weight}).items()


class OnTransformersBackend(Converted):
    model: Any

    def _config_for_engine(self, config: PreTrainedConfig) -> PreTrainedConfig:
        # By its architecture SGLang would refuse a teacher with recurrent layers.
        config.architectures = [type(self).__name__]
        return config

    def _get_model_tp_plan(self) -> dict[str, str]:
        """None is needed on one GPU, and SGLang refuses a plan with styles that it does not know."""
        return {}

    def recursive_replace(self) -> None:
        """SGLang takes a norm without weights to span the hidden size. Gemma 4's span a head, so they are put back."""
        norms = {path: m for path, m in self.named_modules() if not getattr(m, "with_scale", True)}
        super().recursive_replace()  # type: ignore[misc]
        for path, norm in norms.items():
            self.set_submodule(path, norm)

    def _create_attention_instances(self) -> dict[int, RadixAttention]:
        return {}

    def _convert(self, blocks: list[Block]) -> list[ServedBlock]:
        paths = {module: path for path, module in self.named_modules()}
        modules = attention_modules(self.model) + [m for m, path in paths.items() if path.endswith(RECURRENT_MODULES)]
        served = [ServedBlock(block, index) for index, block in enumerate(blocks)]
        for module in modules:
            own = served[module.layer_idx]
            if own.block.is_replaced:
                self.set_submodule(paths[module], whole := WholeModule(own.mix, own.block.recurrent))
                whole.served = own
            else:
                take_over(module, own)
        switch_over(self.model)
        return served

    def _for_engine(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """SGLang's own experts take their weights one expert and projection at a time."""
        for name, weight in weights:
            experts, _, projection = name.rpartition(".")
            if not experts.endswith(".experts") or not has_plain_experts(self.teacher_config):
                yield name, weight
                continue
            names = {"gate_up_proj": ("gate_proj", "up_proj")}.get(projection, (projection,))
            for expert, fused in enumerate(weight):
                for own, part in zip(names, fused.chunk(len(names)), strict=True):
                    yield f"{experts}.{expert}.{own}.weight", part


@cache
def _converted_class(family: str, experts: bool) -> type[Converted]:
    base: type[Converted] = OnTransformersBackend
    teacher = TransformersMoEForCausalLM if experts else TransformersForCausalLM
    if family in NATIVE:
        architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[SAME_MODEL.get(family, family)]
        base, (teacher, _) = OnNativeModel, ModelRegistry.resolve_model_cls(architecture)
    return type(f"Converted{teacher.__name__}", (base, teacher), {})


def register_model(architecture: str, config: PreTrainedConfig) -> None:
    """Makes `architecture` mean the converted model that has `config`."""
    teacher = teacher_of(config)
    ModelRegistry.models[architecture] = _converted_class(teacher.model_type, has_plain_experts(teacher))
