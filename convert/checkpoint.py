"""A model's config and weights, read lazily under the names of its `state_dict()`."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from linconvert.common.errors import UserError
from linconvert.convert.config import parse_config
from linconvert.convert.families import family_of
from linconvert.convert.folder import CONFIG, SPEC_KEY
from linconvert.convert.multimodal import language_model
from linconvert.convert.peft_teacher import PeftAdapter, is_adapter
from linconvert.convert.quantized import Dequantized, Quantization, expert_converters
from linconvert.convert.shards import Layout, Shard, Weights, shard_names
from linconvert.convert.source import PEFT_CONFIG, Source
from linconvert.convert.stub import student_class

_SAMPLE = 1024


def empty_model(
    config: PreTrainedConfig, dtype: torch.dtype, model_class: type[PreTrainedModel] | None = None, **options: Any
) -> PreTrainedModel:
    """A teacher or a student, by its config, with parameters on the meta device and real buffers on the CPU."""
    if model_class is None:
        model_class = student_class(config) if hasattr(config, SPEC_KEY) else family_of(config).teacher_class()
    with init_empty_weights(include_buffers=False):
        model: PreTrainedModel = model_class._from_config(deepcopy(config), dtype=dtype, **options)
    model.eval()
    return model


@dataclass
class _Stored:
    """Where one weight is: a single tensor, or pieces that transformers fuses at load, such as experts."""

    converter: WeightConverter | None
    pieces: list[tuple[Weights, str, str | None]] = field(default_factory=list)
    """Each piece's file, its key there, and the converter's pattern that it matched."""
    name: str = ""
    """Its name in the model that the files were saved from."""


class Checkpoint:
    """A Hub id or a folder. Making one reads only the config; weights are downloaded when first needed.

    Quantised weights read as plain ones, and a peft adapter as its base model with the adapter merged in. With
    `text_only`, a multimodal checkpoint reads as its language model alone.
    """

    def __init__(self, model: str | Path, revision: str | None = None, text_only: bool = False) -> None:
        self.source = Source.resolve(model, revision)
        self.adapter = PeftAdapter(self.source) if is_adapter(self.source) else None
        self.base = self.adapter.base if self.adapter else self.source
        """Where the config and the weights are: the source itself, unless that is an adapter."""
        self.quantization = Quantization.of(self.base)
        stored = self.base.json(CONFIG)
        if self.adapter and (vocab_size := self.adapter.vocab_size):
            stored.get("text_config", stored)["vocab_size"] = vocab_size
        self.part = language_model(stored, str(model)) if text_only else None
        self.config = self.part.config if self.part else parse_config(stored, str(model))

    @property
    def name(self) -> str:
        return self.source.name

    def source_of(self, *files: str) -> Source:
        """Where to find a tokenizer or the like. An adapter's own `files` come before its base model's."""
        return self.source if any(map(self.source.has, files)) else self.base

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model without its weights."""
        return empty_model(self.config, torch.float32)

    @property
    def _saved_model(self) -> PreTrainedModel:
        """The model that the files were saved from, without its weights."""
        return self.part.whole if self.part else self.skeleton

    @cached_property
    def parameters(self) -> int:
        """How many there are, from the config alone."""
        tied = self.skeleton.all_tied_weights_keys
        return sum(tensor.numel() for name, tensor in self.skeleton.state_dict().items() if name not in tied)

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """The shape and stored dtype of every weight, in the model's order. Of two tied weights, one is listed."""
        layouts = {}
        for name, expected in self.skeleton.state_dict().items():
            if name in self._stored:
                shard, key, _ = self._stored[name].pieces[0]
                layouts[name] = Layout(tuple(expected.shape), shard.layouts[key].dtype)
        return layouts

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest stored weight."""
        return max(self.layouts.values(), key=lambda layout: layout.nbytes).dtype

    @property
    def plain_dtype(self) -> torch.dtype:
        """What quantised weights are decoded to."""
        dtype = self.config.dtype
        return dtype if isinstance(dtype, torch.dtype) and dtype.itemsize > 1 else torch.bfloat16

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every weight's name, shape and first and last values, however the files are cut or encoded."""
        digest = hashlib.sha256()
        for name in sorted(self.layouts):
            digest.update(f"{name}{self.layouts[name].shape}".encode())
            digest.update(_ends(self._stored[name]).numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def stamps(self) -> dict[Path, tuple[int, int] | None]:
        """The size and modification time of each of its files, when its weights were first listed."""
        paths = [self.base.fetch(name) for name in (CONFIG, *shard_names(self.base))]
        if self.adapter:
            paths += [self.source.fetch(PEFT_CONFIG), self.adapter.weights]
        return {path: _stamp(path) for path in paths}

    def require_unchanged(self) -> None:
        """Weights are read lazily, so whatever was computed since a file changed must not be kept."""
        if changed := [path for path, stamp in self.stamps.items() if _stamp(path) != stamp]:
            raise UserError(
                f"{changed[0]} was changed or moved while it was in use. "
                "Put it back and repeat the command, or pass the original's new place as --teacher."
            )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """`require_unchanged` before and after the block, and in place of any error that a change caused in it."""
        self.require_unchanged()
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()

    def __contains__(self, name: str) -> bool:
        return name in self._stored or name in self.skeleton.all_tied_weights_keys

    def read(self, name: str) -> Tensor:
        """One weight on the CPU, in its stored dtype. Its pages come from the file as they are touched."""
        if name not in self._stored:
            name = self.skeleton.all_tied_weights_keys[name]
        return self._assemble(self._stored[name])

    def load(self, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
        """The whole model, through transformers. `options` are those of `from_pretrained`."""
        config, folder = deepcopy(self.config), self.base.folder
        if weights := self.base.json(CONFIG).get("transformers_weights"):
            config.transformers_weights = weights
        if derived := self.part or self.adapter or self.quantization:
            options["state_dict"] = {name: self.read(name) for name in self.layouts}
        # Beside the `kernels` package, newer transformers would download code for a model on a GPU, or fail offline.
        model: PreTrainedModel = type(self.skeleton).from_pretrained(
            None if derived else folder,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,
            **options,
        )
        return model.requires_grad_(False)

    def _assemble(self, stored: _Stored, *, meta: bool = False) -> Tensor:
        def read(shard: Weights, key: str) -> Tensor:
            return torch.empty(shard.layouts[key].shape, device="meta") if meta else shard.read(key)

        if stored.converter is None:
            return read(*stored.pieces[0][:2])
        converter: Any = deepcopy(stored.converter)
        name, model = stored.name, self._saved_model
        for shard, key, pattern in stored.pieces:
            converter.add_tensor(name, key, pattern, partial(read, shard, key))
        fused: Tensor | list[Tensor] = converter.convert(name, model=model, config=model.config)[name]
        return fused[0] if isinstance(fused, list) else fused

    @cached_property
    def _stored(self) -> dict[str, _Stored]:
        self.require_unchanged()
        stored = self._locate(self._open())
        tied = self.skeleton.all_tied_weights_keys
        for copy, original in tied.items():
            # transformers leaves two stored tensors untied if they differ, whatever the config says.
            if copy in stored and (original not in stored or torch.equal(_ends(stored[copy]), _ends(stored[original]))):
                stored.setdefault(original, stored.pop(copy))
        for name, expected in self.skeleton.state_dict().items():
            if name in stored:
                self._check_shape(name, stored[name], tuple(expected.shape))
            elif name not in tied:
                raise UserError(f"{self.name} has no floating-point {name}: it is incomplete, or no language model.")
        return stored

    def _open(self) -> Sequence[Weights]:
        if self.adapter:
            base = Checkpoint(self.base.id or self.base.folder, self.base.revision)
            return [self.adapter.merged(base.load(base.dtype))]
        shards = [Shard(self.base.fetch(name)) for name in shard_names(self.base)]
        if self.quantization is None:
            return shards
        transposed = family_of(self.config).transposed
        return [Dequantized(shards, self.quantization, self.plain_dtype, transposed)]

    def _locate(self, shards: Sequence[Weights]) -> dict[str, _Stored]:
        """Match stored keys to the model's names by transformers' own rules. It ignores other keys, as we do."""
        rules = get_model_conversion_mapping(self._saved_model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        if self.quantization and family_of(self.config).splits_quantized_experts:
            converters += expert_converters()
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        expected, prefix = self._saved_model.state_dict(), self._saved_model.base_model_prefix
        homes = {key: shard for shard in shards for key in shard.layouts}
        stored: dict[str, _Stored] = {}
        for key in sorted(homes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, expected)
            if name not in expected:
                name, pattern = key, None
            if name in expected:
                entry = stored.setdefault(name, _Stored(by_pattern[pattern] if pattern else None, name=name))
                entry.pieces.append((homes[key], key, pattern))
        return {own: stored[name] for name, own in self.part.names.items() if name in stored} if self.part else stored

    def _check_shape(self, name: str, stored: _Stored, expected: tuple[int, ...]) -> None:
        try:
            shape = tuple(self._assemble(stored, meta=True).shape)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{self.name}: the pieces of {name} do not fit together; some are missing.") from error
        if shape != expected:
            raise UserError(f"{self.name}: {name} has shape {shape}, but its config.json implies {expected}.")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _ends(stored: _Stored) -> Tensor:
    (first, first_key, _), (last, last_key, _) = stored.pieces[0], stored.pieces[-1]
    count = min((_SAMPLE, *first.layouts[first_key].shape[-1:]))
    # A read may dequantise the whole weight, so a single piece is read only once.
    head = first.read(first_key).flatten()
    tail = head if len(stored.pieces) == 1 else last.read(last_key).flatten()
    return torch.cat([head[:count], tail[-count:]]).float()
