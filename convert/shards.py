"""Weight files, read and written one tensor at a time."""

import json
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from linconvert.common.errors import UserError
from linconvert.convert.folder import CONFIG, INDEX, WEIGHTS
from linconvert.convert.source import Source, refuse_gguf

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_POINTER = b"version https://git-lfs"
# In the order in which transformers looks for them.
WEIGHT_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Weights(Protocol):
    """Stored tensors by key: a file, or weights that are computed from files."""

    @property
    def layouts(self) -> dict[str, Layout]: ...

    def read(self, key: str) -> Tensor: ...


def shard_names(source: Source) -> list[str]:
    """The files that hold the weights which transformers would load. Only an index is downloaded."""
    entry = source.json(CONFIG).get("transformers_weights") or next(filter(source.has, WEIGHT_FILES), None)
    if entry is None and source.is_partial:
        raise UserError(f"{source.name} has no weights in the cache, and the Hub cannot be reached.")
    if not isinstance(entry, str):
        refuse_gguf(source.name, source.files)
        raise UserError(f"{source.name} has no weights: expected {WEIGHTS} or pytorch_model.bin, whole or in shards.")
    if not entry.endswith(".index.json"):
        return [entry]
    files = source.json(entry).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise UserError(f'{source.name}: {entry} has no "weight_map" from tensor names to file names.')
    return sorted(set(files.values()))


def require_weights(folder: Path) -> None:
    """Refuse a model whose weight files are missing or cut short. Only their headers are read."""
    source = Source(folder)
    for name in shard_names(source):
        if not Shard(source.fetch(name)).layouts:
            raise UserError(f"{folder / name} holds no weights.")


class Shard:
    """One weight file. Tensors are views of a private mapping that ends with them, so nothing stays in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pickled = path.suffix != ".safetensors"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all its tensors, whatever their dtype."""
        with self._errors():
            if self.pickled:
                return {key: tuple(tensor.shape) for key, tensor in self._unpickle().items()}
            with safe_open(self.path, "pt") as file:
                return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """The floating-point tensors. Others are old mask buffers, or parts of quantised weights."""
        with self._errors():
            if self.pickled:
                return {key: Layout.of(tensor) for key, tensor in self._unpickle().items() if tensor.dtype in _CODES}
            with safe_open(self.path, "pt") as file:
                parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                floats = {key: part for key, part in parts.items() if part.get_dtype() in DTYPES}
                return {key: Layout(tuple(part.get_shape()), DTYPES[part.get_dtype()]) for key, part in floats.items()}

    def read(self, key: str) -> Tensor:
        with self._errors():
            if self.pickled:
                return self._unpickle()[key].detach()
            with safe_open(self.path, "pt") as file:
                tensor: Tensor = file.get_tensor(key)
                return tensor

    def _unpickle(self) -> dict[str, Tensor]:
        if zipfile.is_zipfile(self.path):
            return _tensors_of(torch.load(self.path, map_location="cpu", weights_only=True, mmap=True))
        return self._whole

    @cached_property
    def _whole(self) -> dict[str, Tensor]:
        """The format before torch 1.6 cannot be mapped, so it is read once and kept."""
        return _tensors_of(torch.load(self.path, map_location="cpu", weights_only=True))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (pickle.UnpicklingError, SafetensorError, EOFError, RuntimeError, IndexError, TypeError) as error:
            with self.path.open("rb") as file:
                if file.read(len(_POINTER)) == _POINTER:
                    raise UserError(f"{self.path} is a Git LFS pointer, not weights. Run `git lfs pull`.") from error
            if isinstance(error, pickle.UnpicklingError):
                raise UserError(f"{self.path} is not a pickle of weights alone, so it was not loaded.") from error
            raise UserError(f"{self.path} is damaged or incomplete ({error}). Download it again.") from error


def _tensors_of(stored: object) -> dict[str, Tensor]:
    if not isinstance(stored, dict):
        raise TypeError(f"it holds a {type(stored).__name__}, not named tensors")
    return {key: value for key, value in stored.items() if isinstance(value, Tensor)}


def write_weights(folder: Path, layouts: Mapping[str, Layout], read: Callable[[str], Tensor], limit: int) -> None:
    """Write safetensors shards of at most `limit` bytes (or one tensor), named as transformers names them."""
    groups = _group(layouts, limit)
    if len(groups) == 1:
        write_shard(folder / WEIGHTS, groups[0], read)
        return
    files: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        write_shard(folder / file, group, read)
        files |= dict.fromkeys(group, file)
    index = {"metadata": {"total_size": sum(layout.nbytes for layout in layouts.values())}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _group(layouts: Mapping[str, Layout], limit: int) -> list[dict[str, Layout]]:
    groups: list[dict[str, Layout]] = [{}]
    size = 0
    for name, layout in layouts.items():
        if size and size + layout.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = layout
        size += layout.nbytes
    return groups


def write_shard(path: Path, layouts: Mapping[str, Layout], read: Callable[[str], Tensor]) -> None:
    """One safetensors file. The library's own writer needs all of a file's tensors in memory at once."""
    # Wide types first, so that every tensor is aligned to its element size.
    names = sorted(layouts, key=lambda name: -layouts[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        layout = layouts[name]
        span = [offset, offset + layout.nbytes]
        header[name] = {"dtype": _CODES[layout.dtype], "shape": layout.shape, "data_offsets": span}
        offset += layout.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            file.write(_bytes_of(name, read(name), layouts[name]))
        file.flush()
        os.fsync(file.fileno())


def _bytes_of(name: str, tensor: Tensor, layout: Layout) -> memoryview:
    if Layout.of(tensor) != layout:
        raise ValueError(f"{name} is {Layout.of(tensor)}, but the header says {layout}")
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
