"""A teacher that the API is handed as a loaded model. It is saved, since a run reads its weights from files."""

import hashlib
import shutil
import tempfile
from contextlib import suppress
from copy import copy
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from linconvert.common.errors import UserError
from linconvert.common.files import require_disk
from linconvert.common.terminal import say
from linconvert.convert.contents import GENERATION_CONFIG
from linconvert.convert.folder import CARD
from linconvert.convert.licence import read_licence
from linconvert.convert.source import Source


def save_teacher(model: object, tokenizer: object, root: Path, *, weights: bool = True) -> Path:
    """Writes `model` and `tokenizer`, if there is one, to a folder in `root` that is named after its content."""
    if not isinstance(model, PreTrainedModel):
        merge = " Call merge_and_unload() on it first." if hasattr(model, "merge_and_unload") else ""
        raise UserError(f"A model is a Hub id, a folder or a transformers model, not {type(model).__name__}.{merge}")
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UserError(f"tokenizer= takes a transformers tokenizer, not {type(tokenizer).__name__}.")
    if weights:
        # Offloaded weights stand on the meta device too, and `save_pretrained` fetches those.
        if not hasattr(model, "hf_device_map") and any(weight.is_meta for weight in model.parameters()):
            raise UserError("The model is on the meta device, so it has no weights. Load it with from_pretrained.")
        require_disk(root, model.get_memory_footprint(), "a copy of the teacher")
    root.mkdir(parents=True, exist_ok=True)
    name = Path(model.name_or_path or "").name or model.config.model_type
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        partial = Path(scratch, "teacher")
        if weights:
            _save_model(model, partial)
        else:
            model.config.save_pretrained(partial)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)
        if weights and model.name_or_path:
            _copy_licence(model.name_or_path, partial)
        folder = root / _content_hash(partial) / name
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            partial.rename(folder)
    if weights:
        say(f"The teacher is saved in {folder}. Distilling and evaluating need it; delete it afterwards.")
    return folder


def _save_model(model: PreTrainedModel, folder: Path) -> None:
    """`save_pretrained` refuses sampling settings that many published models have, so they are written apart."""
    shallow = copy(model)
    shallow.generation_config = GenerationConfig()
    shallow.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)


def _copy_licence(origin: str, folder: Path) -> None:
    """The licence of the checkpoint that the model was loaded from binds the student too. It may be gone by now."""
    with suppress(UserError):
        source = Source.resolve(origin)
        for name in filter(source.has, (CARD, *read_licence(source)["notices"])):
            shutil.copyfile(source.fetch(name), folder / name)


def _content_hash(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
