"""The mixin that makes a family's config a student's, and the check that the two still agree."""

import sys
import warnings
from math import isclose
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from linconvert.linattn.modeling.attention import IMPLEMENTATION, attention_modules
from linconvert.linattn.modeling.hooks import cpu_rotary
from linconvert.linattn.spec import STUDENT_PREFIX, Rotation, Spec

# A mixin's `super()` is a class of the family, which only the generated stub names.
if TYPE_CHECKING:
    FamilyClass = Any
else:
    FamilyClass = object

_FIXED_SETTINGS = (
    "rope_parameters", "rope_scaling", "sliding_window", "attention_chunk_size", "layer_types",
    "attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier",
)  # fmt: skip
"""The teacher's settings that the `Spec` has taken over."""


class StudentConfig(FamilyClass):  # type: ignore[misc]
    """Holds the `Spec` as a dict, in the attribute `linconvert`."""

    lora_targets: tuple[str, ...] = ()
    """The attention projections, with the output projection last."""
    mixer_projections: frozenset[str] = frozenset()
    """LoRA's further targets: the projections of the loaded mixers that replace a whole attention module."""

    # Any other implementation would be softmax without RoPE, so a request for one reaches only a vision tower.
    @property
    def _attn_implementation(self) -> str:
        return IMPLEMENTATION

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        if value != IMPLEMENTATION:
            vars(PreTrainedConfig)["_attn_implementation"].fset(self, value)
        self._attn_implementation_internal = IMPLEMENTATION

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        for name in _FIXED_SETTINGS:
            stored = config_dict.get("rope_parameters" if name == "rope_scaling" else name)
            if kwargs.get(name, stored) != stored:
                raise ValueError(
                    f"{name} cannot be overridden: the mixers were trained with the stored value, and run with it. "
                    "Convert a teacher that has the new setting."
                )
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = super().to_dict()
        # `transformers serve` looks the first architecture up in transformers, and save_pretrained writes only ours.
        if any(name.endswith("ForCausalLM") for name in fields.get("architectures") or ()):
            fields["architectures"] = list(dict.fromkeys(["AutoModelForCausalLM", *fields["architectures"]]))
        # peft calls this just before it looks for default targets, also if it was imported after the model was loaded.
        if (peft := sys.modules.get("peft.utils.constants")) is not None:
            self._offer_peft_targets(vars(peft))
        return fields

    def _offer_peft_targets(self, constants: dict[str, Any]) -> None:
        """peft knows default targets only by model type. This adds entries for ours, which no other model reads."""
        *projections, _ = self.lora_targets
        lora = [*self.lora_targets, *sorted(self.mixer_projections)]
        # A vision tower's projections have the same names.
        in_text = rf".*language_model\..*\.({'|'.join(lora)})"
        ours = {"LORA_TARGET": in_text if self.sub_configs else lora}
        # IA3 scales keys, values and the MLP's hidden units.
        fallback = {"IA3_TARGET": [*projections[-2:], "down_proj"], "IA3_FEEDFORWARD": ["down_proj"]}
        family = self.model_type.removeprefix(STUDENT_PREFIX)
        for name, table in constants.items():
            if name.startswith("TRANSFORMERS_MODELS_TO_") and name.endswith("_MODULES_MAPPING"):
                method = name.removeprefix("TRANSFORMERS_MODELS_TO_").removesuffix("_MODULES_MAPPING")
                if (targets := ours.get(method, table.get(family, fallback.get(method)))) is not None:
                    table[self.model_type] = targets


def warn_of_edits(base: Any, spec: Spec) -> None:
    """Warns if the config's attention settings were edited after the conversion, since that has no effect.

    `base` is the family's text model, built from that config and not yet converted. This is no error, since a newer
    transformers may also read an unchanged config differently, and the `Spec` is right in either case.
    """
    config, attentions = base.config, attention_modules(base)
    layer_types = getattr(config, "layer_types", None) or None
    rotary = None if getattr(base, "rotary_emb", None) is None else cpu_rotary(base)
    for attention, layer in zip(attentions, spec.layers, strict=False):
        layer_type, rotation = layer_types and layer_types[attention.layer_idx], spec.rotations[layer.rotation]
        # Configs keep keys that their family ignores, and then the class has no default for them.
        slides = hasattr(type(config), "sliding_window") and layer_type in (None, "sliding_attention")
        window = (
            config.attention_chunk_size if layer.chunk else config.sliding_window if slides or layer.reach else None
        )
        agrees = {
            "rope_parameters": not rotation.frequencies or _same_rope(rotary, layer_type, rotation),
            "the attention's scale": isclose(attention.scaling, layer.scale, rel_tol=1e-6),
            "attn_logit_softcapping": getattr(attention, "attn_logit_softcapping", None) == layer.softcap,
            "sliding_window": min(window or spec.context, spec.context) == (layer.reach or spec.context),
        }
        if changed := [name for name, same in agrees.items() if not same]:
            warnings.warn(
                f"{changed[0]} in this model's config is not what it was converted with, and is ignored: the mixers "
                "run with the value that they were trained with. Convert a teacher that has the new setting.",
                stacklevel=2,
            )
            return


def _same_rope(rotary: Any, layer_type: str | None, rotation: Rotation) -> bool:
    if rotary is None:
        return False
    prefix = "" if hasattr(rotary, "inv_freq") else f"{layer_type}_"
    found = [*getattr(rotary, f"{prefix}inv_freq").tolist(), getattr(rotary, f"{prefix}attention_scaling")]
    stored = [*rotation.frequencies, rotation.gain]
    return len(found) == len(stored) and all(isclose(a, b, rel_tol=1e-4) for a, b in zip(found, stored, strict=True))
