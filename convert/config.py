"""`config.json`, read with the installed classes alone: no code of the model's own ever runs here."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from linconvert.common.errors import UserError
from linconvert.common.files import read_json
from linconvert.convert.contents import GENERATION_CONFIG
from linconvert.convert.families import family_of
from linconvert.convert.folder import CONFIG, SPEC_KEY, TEACHER_KEY, require_converted
from linconvert.convert.privacy import without_paths
from linconvert.convert.stub import student_config
from linconvert.linattn.mixer import mixer_class
from linconvert.linattn.spec import STUDENT_PREFIX, Spec

# These name code to run, or say how the files are stored. Neither carries over to a student.
_DROPPED = {
    "auto_map",
    "custom_pipelines",
    "transformers_weights",
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
    "name_or_path",
    "token",
    "use_auth_token",
}


def without_local(fields: dict[str, Any]) -> dict[str, Any]:
    """`fields` without what the machine that saved them left there: paths, tokens and pointers to code."""
    return without_paths(_without_dropped(fields))


def _without_dropped(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in fields.items() if key.lstrip("_") not in _DROPPED}
    return {key: _without_dropped(value) if isinstance(value, dict) else value for key, value in kept.items()}


def parse_config(stored: dict[str, Any], name: str) -> PreTrainedConfig:
    """A teacher's or a student's config. `name` is for messages."""
    if SPEC_KEY not in stored:
        # Ministral 8B was published under Mistral's type, and AutoConfig tells them apart in this way too.
        if stored.get("model_type") == "mistral" and stored.get("layer_types"):
            stored = stored | {"model_type": "ministral"}
        return _teacher_config(stored, name)
    return export_config(_teacher_config(_teacher_fields(stored), name), _spec(stored, name), stored.get(TEACHER_KEY))


def export_config(teacher: PreTrainedConfig, spec: Spec, record: dict[str, Any] | None) -> PreTrainedConfig:
    """The student's config, with the `record` of its teacher."""
    config = student_config(teacher, spec)
    setattr(config, TEACHER_KEY, record)
    return config


def read_spec(folder: Path) -> Spec:
    require_converted(folder)
    return _spec(read_json(folder / CONFIG), str(folder))


def teacher_config(folder: Path) -> PreTrainedConfig:
    """The config of a conversion's teacher, without the teacher."""
    require_converted(folder)
    return _teacher_config(_teacher_fields(read_json(folder / CONFIG)), str(folder))


def check_generation_config(folder: Path) -> None:
    """Refuses sampling settings with which transformers would not even load the model."""
    if (path := folder / GENERATION_CONFIG).is_file():
        try:
            GenerationConfig.from_dict(read_json(path))
        except (ValueError, TypeError) as error:
            raise UserError(f"transformers rejects {path}: {' '.join(str(error).split())}") from error


def _teacher_fields(stored: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in stored.items() if key not in (SPEC_KEY, TEACHER_KEY, "architectures")}
    return fields | {"model_type": str(stored.get("model_type")).removeprefix(STUDENT_PREFIX)}


def _teacher_config(stored: dict[str, Any], name: str) -> PreTrainedConfig:
    try:
        family_of(stored)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    return read_config(stored, name)


def read_config(stored: dict[str, Any], name: str) -> PreTrainedConfig:
    """The config of any model type that transformers has, whether or not we can convert it."""
    fields = without_local(json.loads(json.dumps(stored), object_hook=_special_float))
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[stored["model_type"]].from_dict(fields)
    except (StrictDataclassError, ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{name}: transformers rejects its {CONFIG}: {' '.join(str(error).split())}") from error
    return config


def _special_float(fields: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    spelled = fields.get("__float__")
    return float(spelled) if spelled in ("Infinity", "-Infinity", "NaN") else fields


def _spec(stored: dict[str, Any], name: str) -> Spec:
    try:
        spec = Spec.from_dict(stored[SPEC_KEY])
        mixer_class(spec)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f'{name}: cannot read "{SPEC_KEY}" in {CONFIG}: {error}.') from error
    return spec
