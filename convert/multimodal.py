"""Multimodal teachers: the processor that an export carries over, and the language model that --text-only takes."""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from accelerate import init_empty_weights
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]

from linconvert.common.errors import UserError
from linconvert.common.files import write_json
from linconvert.convert.config import parse_config, read_config, without_local
from linconvert.convert.contents import PROCESSOR_FILES
from linconvert.convert.families import family_of
from linconvert.convert.folder import SPEC_KEY
from linconvert.convert.source import Source

_TEMPLATE = "chat_template.json"
# These text models have no class with a head. On text, M-RoPE is plain RoPE, and they equal an older family.
_SAME_ON_TEXT: dict[str, dict[str, Any]] = {
    "qwen2_vl_text": {"model_type": "qwen2"},
    "qwen2_5_vl_text": {"model_type": "qwen2"},
    "qwen3_vl_text": {"model_type": "qwen3"},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
}


class LanguageModel(NamedTuple):
    """The causal language model inside a multimodal one."""

    config: PreTrainedConfig
    whole: PreTrainedModel
    """The multimodal model without its weights. The files are named for it."""
    names: dict[str, str]
    """The language model's name for each of its weights, by the name in `whole`."""


def language_model(stored: dict[str, Any], name: str) -> LanguageModel | None:
    """From the contents of a config.json; None if it does not describe a multimodal teacher. `name` is for messages."""
    if SPEC_KEY in stored or str(stored.get("model_type")) not in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return None
    config = read_config(stored, name)
    if config.is_encoder_decoder or "text_config" not in config.sub_configs:
        raise UserError(f"{name}: --text-only finds no decoder-only language model in {config.model_type!r}.")
    with init_empty_weights(include_buffers=False):
        whole = getattr(transformers, MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[config.model_type])(deepcopy(config))
    paths = {module: path for path, module in whole.named_modules()}
    base, head = paths[whole.get_input_embeddings()].rpartition(".")[0], paths[whole.get_output_embeddings()]

    text = parse_config(_text_fields(config, tied=f"{head}.weight" in whole.all_tied_weights_keys), name)
    family = family_of(text)
    renamed = {base: family.base, head: family.head}
    pattern = re.compile(rf"({re.escape(base)}|{re.escape(head)})(\..+)")
    matches = filter(None, map(pattern.fullmatch, whole.state_dict()))
    return LanguageModel(text, whole, {match[0]: renamed[match[1]] + match[2] for match in matches})


def _text_fields(config: PreTrainedConfig, tied: bool) -> dict[str, Any]:
    """The text config, with the settings that the multimodal config holds in its place."""
    fields: dict[str, Any] = config.text_config.to_dict() | {"tie_word_embeddings": tied, "architectures": None}
    outer = config.to_dict()
    fields |= {key: outer[key] for key in ("dtype", "eos_token_id") if outer.get(key) is not None}
    if plain := _SAME_ON_TEXT.get(fields["model_type"]):
        rope = {key: value for key, value in fields["rope_parameters"].items() if "mrope" not in (key[:5], value)}
        fields |= plain | {"rope_parameters": rope}
    return fields


def processor_template(source: Source) -> str | None:
    """The chat template of a repository that gives it to the processor alone."""
    return source.json(_TEMPLATE).get("chat_template") if source.has(_TEMPLATE) else None


def write_processor(folder: Path, source: Source, model_type: str) -> bool:
    """Copies the settings of the teacher's image, video and audio processors. Returns whether it has any."""
    names = [name for name in PROCESSOR_FILES if source.has(name)]
    for name in names:
        # transformers would otherwise look the class up by the model type, which the student changes.
        named = {"processor_class": PROCESSOR_MAPPING_NAMES[model_type]} if name != _TEMPLATE else {}
        write_json(folder / name, named | without_local(source.json(name)))
    return bool(names)
