"""The configs of converted models, so that an engine runs no code from their repositories."""

import copy
from functools import cache
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from linconvert.linattn.spec import STUDENT_PREFIX, Spec
from linconvert.methods.language_model import text_fields, without_mrope


def student_types() -> list[str]:
    """Every `model_type` that a converted model can have."""
    families = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    return [STUDENT_PREFIX + family for family in families]


@cache
def config_class(model_type: str) -> type[PreTrainedConfig]:
    """The teacher's config class under a student's `model_type`, which is also its name in this module."""
    teacher = CONFIG_MAPPING[model_type.removeprefix(STUDENT_PREFIX)]
    return type(model_type, (teacher,), {"model_type": model_type, "__module__": __name__})


def __getattr__(name: str) -> type[PreTrainedConfig]:
    """Lets pickle find the classes, when an engine sends a config to its workers."""
    if not name.startswith(STUDENT_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return config_class(name)


def text_model_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a student's config, or of its language model's if it is multimodal. Engines serve text alone."""
    family = stored["model_type"].removeprefix(STUDENT_PREFIX)
    if "text_config" not in CONFIG_MAPPING[family].sub_configs:
        return without_mrope(stored)
    whole = CONFIG_MAPPING[family].from_dict(copy.deepcopy(stored) | {"model_type": family})
    fields = without_mrope(text_fields(whole, tied=getattr(whole, "tie_word_embeddings", False)))
    own = {"model_type": STUDENT_PREFIX + fields["model_type"], "linconvert": stored["linconvert"]}
    return fields | own | {"linconvert_multimodal": True}


def teacher_config(stored: dict[str, Any]) -> PreTrainedConfig:
    """The teacher's own config from the fields of a student's. It keeps the attribute `linconvert`."""
    family = stored["model_type"].removeprefix(STUDENT_PREFIX)
    architectures = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
    fields = {name: value for name, value in stored.items() if name != "auto_map"}
    # Some transformers backends know only Cohere's name for the factor on the logits, and not Granite's.
    if divisor := fields.get("logits_scaling"):
        fields["logit_scale"] = 1 / divisor
    config: PreTrainedConfig = CONFIG_MAPPING[family].from_dict(
        fields | {"model_type": family, "architectures": architectures}
    )
    return config


def spec_of(config: PreTrainedConfig) -> Spec:
    return Spec.from_dict(config.linconvert)
