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
from linconvert.methods.language_model import text_fields

_TEMPLATE = "chat_template.json"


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

    text = parse_config(text_fields(config, tied=f"{head}.weight" in whole.all_tied_weights_keys), name)
    family = family_of(text)
    renamed = {base: family.base, head: family.head}
    pattern = re.compile(rf"({re.escape(base)}|{re.escape(head)})(\..+)")
    matches = filter(None, map(pattern.fullmatch, whole.state_dict()))
    return LanguageModel(text, whole, {match[0]: renamed[match[1]] + match[2] for match in matches})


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
