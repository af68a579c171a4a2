"""The mixins that make a family's config and model a student's. The family's own `forward` stays."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.configuration_utils import GenerationMode

from linconvert.linattn.common.backend import use_triton
from linconvert.linattn.mixer import make_mixer
from linconvert.linattn.modeling.attention import IMPLEMENTATION, attention_modules, set_mixer
from linconvert.linattn.modeling.cache import StudentCache, adopt
from linconvert.linattn.modeling.cuda_graph import GraphedDecoder, generating
from linconvert.linattn.modeling.hooks import KEEP, BaseHooks, NoRotation
from linconvert.linattn.spec import Spec

# A mixin's `super()` is a class of the family, which only the generated stub names.
if TYPE_CHECKING:
    _Family = Any
else:
    _Family = object


def attach(model: Any, spec: Spec) -> None:
    """Turns a family's causal language model into the student `spec`, in place, with untrained mixers."""
    attentions, base = attention_modules(model), model.base_model
    if len(attentions) != len(spec.layers):
        raise ValueError(f"the model has {len(attentions)} attention layers, but its mixers have {len(spec.layers)}")
    for layer, attention in enumerate(attentions):
        mixer = make_mixer(spec, layer)
        if (
            mixer is not None
            and (device := _device_of(attention)).type != "meta"
            and not next(mixer.parameters()).is_meta
        ):
            mixer.to(device)
        set_mixer(attention, spec, mixer)
    model.config._attn_implementation = IMPLEMENTATION
    if not hasattr(base, "hooks"):
        base.hooks = BaseHooks(base, [attention.controller for attention in attentions])
        base.register_forward_pre_hook(base.hooks.before, with_kwargs=True)
        base.register_forward_hook(base.hooks.after, with_kwargs=True)
        model.register_forward_pre_hook(_pass_on_logits_to_keep, with_kwargs=True)
        if hasattr(base, "rotary_emb"):
            base.rotary_emb = NoRotation()


def _device_of(attention: Any) -> Any:
    """Where the module computes, also when accelerate has offloaded its weights."""
    for module in attention.modules():
        if (device := getattr(getattr(module, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next(attention.parameters()).device


def _pass_on_logits_to_keep(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    keep = kwargs.get("logits_to_keep")
    return args, (kwargs | {KEEP: keep} if isinstance(keep, int) else kwargs)


class StudentConfig(_Family):  # type: ignore[misc]
    """Holds the `Spec` as a dict, in the attribute `linconvert`."""

    # Any other implementation would be softmax without RoPE, so a request for one is ignored.
    @property
    def _attn_implementation(self) -> str:
        return IMPLEMENTATION

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        self._attn_implementation_internal = IMPLEMENTATION

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = super().to_dict()
        # `transformers serve` looks the first architecture up in transformers, and save_pretrained writes only ours.
        if fields.get("architectures"):
            fields["architectures"] = list(dict.fromkeys(["AutoModelForCausalLM", *fields["architectures"]]))
        return fields


class StudentModel(_Family):  # type: ignore[misc]
    """Comes before the family's causal language model among the bases."""

    lora_targets: tuple[str, ...] = ()
    _keep_in_fp32_modules_strict = ("mixer",)
    # Servers that run a model on their own attention backend would drop the mixers.
    _supports_attention_backend = False

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        attach(self, Spec.from_dict(config.linconvert))
        for attention in attention_modules(self):
            if attention.mixer is not None and attention.mixer.replaces == "attention":
                # Only distillation needs the teacher's projections, so an export does not store them.
                for name in [name for name, _ in attention.named_children() if name != "mixer"]:
                    delattr(attention, name)
        # peft knows default targets only by model type.
        if (peft := sys.modules.get("peft.utils.constants")) is not None:
            peft.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(config.model_type, [*self.lora_targets])

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, report = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        # Transformers would leave them as uninitialised memory.
        if missing := sorted(key for key in report["missing_keys"] if ".mixer." in key):
            raise ValueError(f"the checkpoint lacks {len(missing)} of the mixers' weights, such as {missing[0]}")
        return (model, report) if output_loading_info else model

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers answers by searching the source file of the class, and the experts are in the family's.
        family: Any = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
        return bool(family._can_set_experts_implementation())

    def set_attn_implementation(self, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        if attn_implementation != IMPLEMENTATION:
            raise ValueError(f"a converted model has its own attention and cannot use {attn_implementation!r}")

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with generating():
            return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(self, *args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any) -> Any:
        # Phi-3's own drops the cache when its RoPE would change, and ours never does.
        generic: Any = GenerationMixin.prepare_inputs_for_generation
        return generic(self, *args, inputs_embeds=inputs_embeds, **kwargs)

    def create_masks_for_generate(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any
    ) -> Tensor | None:
        """Only the new columns of the padding mask, so that every step has the same shapes."""
        if attention_mask is None:
            return None
        return attention_mask[:, -inputs_embeds.shape[1] :].clone(memory_format=torch.contiguous_format)

    def _prepare_cache_for_generation(
        self,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        hooks = self.base_model.hooks
        if generation_config.is_assistant or generation_mode == GenerationMode.ASSISTED_GENERATION:
            raise ValueError("assisted decoding is not supported: a linear-attention state cannot take tokens back")
        if (cache := model_kwargs.get(hooks.cache_name)) is not None:
            super()._prepare_cache_for_generation(
                generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
            )
            adopt(cache, hooks.spec)
        elif generation_config.use_cache is not False:
            fixed = generation_config.compile_config is not None or generation_config.cache_implementation == "static"
            model_kwargs[hooks.cache_name] = StudentCache(hooks.spec, max_cache_length if fixed else None)

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
        """Whether `generate` should decode through `get_compiled_call`."""
        cache = model_kwargs.get(self.base_model.hooks.cache_name)
        if generation_config.compile_config is not None:
            return bool(super()._valid_auto_compile_criteria(model_kwargs, generation_config))
        recorded = generation_config.output_hidden_states or generation_config.output_attentions
        return cache is not None and not (generation_config.disable_compile or recorded) and self._can_capture()

    def _can_capture(self) -> bool:
        quantizer = getattr(self, "hf_quantizer", None)
        # The mixer's torch path reads positions on the host.
        on_one_card = len(set(getattr(self, "hf_device_map", {}).values())) <= 1 and all(
            self.device.type == "cuda" and use_triton(attention.mixer.backend, self.device, self.dtype)
            for attention in attention_modules(self)
            if attention.mixer is not None
        )
        # Eager experts ask the host which of them have tokens.
        looped_experts = self._can_set_experts_implementation() and self.config._experts_implementation == "eager"
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        unsuited = self.training or looped_experts or distributed or torch.is_autocast_enabled("cuda")
        return on_one_card and not unsuited and (quantizer is None or quantizer.is_compileable)

    def get_compiled_call(self, compile_config: Any) -> Callable[..., Any]:
        """torch.compile if `generate` was given a `compile_config`, and otherwise a plain CUDA graph."""
        if compile_config is not None:
            compiled: Callable[..., Any] = super().get_compiled_call(compile_config)
            return compiled
        return GraphedDecoder(self)
