"""A teacher that the API is handed as a loaded model. It is saved, since a run reads its weights from files."""

import hashlib
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.common.errors import UserError
from linconvert.common.files import require_disk
from linconvert.common.terminal import say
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
        require_disk(root, model.get_memory_footprint(), "a copy of the teacher")
    root.mkdir(parents=True, exist_ok=True)
    name = Path(model.name_or_path or "").name or model.config.model_type
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        partial = Path(scratch, "teacher")
        (model if weights else model.config).save_pretrained(partial)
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
