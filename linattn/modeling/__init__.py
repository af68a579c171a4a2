"""The mixins that make a family's models a student's. The family's own `forward` stays."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GenericForSequenceClassification

from linconvert.linattn.mixer import make_mixer, mixer_class
from linconvert.linattn.modeling.attention import IMPLEMENTATION, attention_modules, set_mixer, text_model
from linconvert.linattn.modeling.config import FamilyClass, StudentConfig, warn_of_edits
from linconvert.linattn.modeling.generation import StudentGeneration
from linconvert.linattn.modeling.hooks import KEEP, BaseHooks, NoRotation, before_multimodal
from linconvert.linattn.spec import Spec

__all__ = ["StudentBackbone", "StudentClassifierHead", "StudentConfig", "StudentModel", "attach"]


def attach(model: Any, spec: Spec) -> None:
    """Turns a family's model into the student `spec`, in place, with untrained mixers."""
    attentions, base = attention_modules(model), text_model(model)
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
        set_mixer(attention, spec, mixer, layer)
    base.config._attn_implementation = IMPLEMENTATION
    if not hasattr(base, "hooks"):
        _add_hooks(model, base, BaseHooks(base, [attention.controller for attention in attentions]))


def _add_hooks(model: Any, base: Any, hooks: BaseHooks) -> None:
    base.hooks = hooks
    base.register_forward_pre_hook(hooks.before, with_kwargs=True)
    base.register_forward_hook(hooks.after, with_kwargs=True)
    if getattr(base, "rotary_emb", None) is not None:
        base.rotary_emb = NoRotation()
    if model is not base:
        model.register_forward_pre_hook(_pass_on_logits_to_keep, with_kwargs=True)
    if model.config is not base.config:
        wrapper = next(module for module in model.modules() if base in module.children())
        wrapper.forward_arguments = tuple(inspect.signature(wrapper.forward).parameters)
        wrapper.register_forward_pre_hook(before_multimodal, with_kwargs=True)


def _device_of(attention: Any) -> Any:
    """Where the module computes, also when accelerate has offloaded its weights."""
    for module in attention.modules():
        if (device := getattr(getattr(module, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next(attention.parameters()).device


def _pass_on_logits_to_keep(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    keep = kwargs.get("logits_to_keep")
    return args, (kwargs | {KEEP: keep} if isinstance(keep, int) else kwargs)


class StudentBackbone(FamilyClass):  # type: ignore[misc]
    """Comes first among the bases of every student, whatever its head."""

    # Servers that run a model on their own attention backend would drop the mixers.
    _supports_attention_backend = False

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        spec = Spec.from_dict(config.linconvert)
        warn_of_edits(text_model(self), spec)
        attach(self, spec)
        float32 = {f"mixer.{name}" for name in mixer_class(spec).float32_weights}
        self._keep_in_fp32_modules_strict: set[str] = {*(self._keep_in_fp32_modules_strict or ()), *float32}
        for attention in attention_modules(self):
            if attention.mixer is not None and attention.mixer.replaces == "attention":
                # Only distillation needs the teacher's projections, so an export does not store them.
                for name in [name for name, _ in attention.named_children() if name != "mixer"]:
                    delattr(attention, name)
                own = attention.mixer.named_modules(prefix="mixer")
                type(config).mixer_projections |= {name for name, module in own if isinstance(module, nn.Linear)}

    @classmethod
    def from_pretrained(
        cls, *args: Any, output_loading_info: bool = False, float32_mixers: bool | None = None, **kwargs: Any
    ) -> Any:
        """As in transformers. Mixers load in float32 if `float32_mixers`, and else in the model's dtype.

        The default is float32, except in a distributed job: FSDP needs one dtype for all weights of a block.
        """
        model, report = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        # Transformers would leave them as uninitialised memory.
        if missing := sorted(key for key in report["missing_keys"] if ".mixer." in key):
            raise ValueError(f"the checkpoint lacks {len(missing)} of the mixers' weights, such as {missing[0]}")
        if float32_mixers is False or (float32_mixers is None and _is_distributed()):
            for attention in attention_modules(model):
                if attention.mixer is not None:
                    attention.mixer.to(model.get_input_embeddings().weight.dtype)
        return (model, report) if output_loading_info else model

    def save_pretrained(self, *args: Any, save_original_format: bool = False, **kwargs: Any) -> Any:
        """Weights keep the model's own names, since transformers reads a family's older ones only into its classes."""
        return super().save_pretrained(*args, save_original_format=save_original_format, **kwargs)

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers answers by searching the source file of the class, and the experts are in the family's.
        family: Any = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
        return bool(family._can_set_experts_implementation())

    def set_attn_implementation(self, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        if attn_implementation != IMPLEMENTATION:
            raise ValueError(f"a converted model has its own attention and cannot use {attn_implementation!r}")


def _is_distributed() -> bool:
    """A launcher's processes count too, since a script may load its model before it joins their group."""
    distributed = torch.distributed
    return distributed.is_available() and (distributed.is_initialized() or distributed.is_torchelastic_launched())


class StudentModel(StudentBackbone, StudentGeneration):
    """Comes before the family's language model among the bases."""


class StudentClassifierHead(GenericForSequenceClassification):
    """transformers' sequence classifier, on the family's `backbone_class`."""

    backbone_class: Any

    def __init__(self: Any, config: Any) -> None:
        # The generic class builds its backbone with AutoModel, which would ask again whether to trust this code.
        super(GenericForSequenceClassification, self).__init__(config)  # type: ignore[call-arg]
        self.num_labels = config.num_labels
        setattr(self, self.base_model_prefix, self.backbone_class(config))
        self.score = nn.Linear(config.get_text_config().hidden_size, config.num_labels, bias=False)
        self.post_init()
