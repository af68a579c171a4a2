"""The configs of converted models, so that an engine runs no code from their repositories."""

from functools import cache
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from linconvert.linattn.spec import STUDENT_PREFIX, Spec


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


def teacher_config(stored: dict[str, Any]) -> PreTrainedConfig:
    """The teacher's own config from the fields of a student's. It keeps the attribute `linconvert`."""
    family = stored["model_type"].removeprefix(STUDENT_PREFIX)
    architectures = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
    fields = {name: value for name, value in stored.items() if name != "auto_map"}
    config: PreTrainedConfig = CONFIG_MAPPING[family].from_dict(
        fields | {"model_type": family, "architectures": architectures}
    )
    return config


def spec_of(config: PreTrainedConfig) -> Spec:
    return Spec.from_dict(config.linconvert)
