"""Teachers and students in memory. A student runs the installed linattn, never the copy in its folder."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from linconvert.common.devices import free_memory, parse_device, pick_device, pick_dtype
from linconvert.common.errors import UserError
from linconvert.convert.adapters import read_adapters
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.config import check_generation_config, read_spec, teacher_config
from linconvert.convert.folder import read_state, require_converted, teacher_record
from linconvert.convert.integrity import teacher_mismatch
from linconvert.convert.tokenizer import load_tokenizer

__all__ = [
    "find_teacher",
    "free_memory",
    "load_student",
    "load_teacher",
    "load_tokenizer",
    "parse_device",
    "pick_device",
    "pick_dtype",
    "read_adapters",
    "read_mixers",
    "read_spec",
    "teacher_config",
]
# The fractions of free memory that weights may take: to stay whole, and once some are offloaded anyway.
_WHOLE, _OFFLOADED = 0.8, 0.5


def load_student(folder: Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    require_converted(folder)
    return _load(Checkpoint(folder), device, dtype, float32_mixers=True)


def load_teacher(teacher: Checkpoint, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    # PyTorch's fused attention has no softcap, and transformers then leaves it out without a word.
    capped = getattr(teacher.config.get_text_config(), "attn_logit_softcapping", None) is not None
    return _load(teacher, device, dtype, **({"attn_implementation": "eager"} if capped else {}))


def _load(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """Weights that do not fit on `device` wait in host memory, or else on disk."""
    check_generation_config(checkpoint.base.folder)
    # Listing the weights also downloads them and checks their names and shapes.
    size = sum(layout.nbytes // layout.dtype.itemsize for layout in checkpoint.layouts.values()) * dtype.itemsize
    return checkpoint.load(dtype, **_placement(size, device), **options)


def _placement(size: int, device: torch.device) -> dict[str, Any]:
    if size <= _WHOLE * free_memory(device):
        return {"device_map": {"": device}}
    limits: dict[int | str, int] = {"cpu": int(_OFFLOADED * free_memory(torch.device("cpu")))}
    if device.type == "cuda":
        limits[device.index or 0] = int(_OFFLOADED * free_memory(device))
    spill = tempfile.mkdtemp(prefix="linconvert-")
    atexit.register(shutil.rmtree, spill, ignore_errors=True)
    return {"device_map": "sequential", "max_memory": limits, "offload_folder": spill}


def read_mixers(folder: Path) -> dict[str, Tensor]:
    """The mixers' weights, by their names in the student."""
    student = Checkpoint(folder)
    return {name: student.read(name).to(torch.float32, copy=True) for name in student.layouts if ".mixer." in name}


def find_teacher(folder: Path, override: str | None = None) -> Checkpoint:
    """The model that `folder` was converted from: `override`, or else where `swap` found it."""
    record = teacher_record(folder)
    path = read_state(folder).get("teacher")
    model = override or record["id"] or (path if path and Path(path).is_dir() else None)
    if model is None:
        raise UserError(f"The teacher of {folder}, the folder {path or record['name']}, is not here. Pass --teacher.")
    config = teacher_config(folder)
    text_only = config.get_text_config() is config
    teacher = Checkpoint(model, record["revision"] if model == record["id"] else None, text_only)
    if mismatch := teacher_mismatch(folder, teacher):
        raise UserError(f"{model} {mismatch}. Pass the original as --teacher.")
    return teacher
