"""A peft adapter as a teacher. peft merges it onto its base model, in host memory."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from linconvert.common.errors import UserError
from linconvert.convert.shards import WEIGHT_FILES, Layout, Shard
from linconvert.convert.source import PEFT_CONFIG, Source

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY_WEIGHTS = tuple(
    f".{module}.{name}" for module in ("embed_tokens", "wte", "lm_head") for name in ("weight", "base_layer.weight")
)


def is_adapter(source: Source) -> bool:
    """Whether it holds an adapter and no model of its own."""
    return source.has(PEFT_CONFIG) and not any(map(source.has, WEIGHT_FILES))


@dataclass(frozen=True)
class Merged:
    """A model's weights in memory, read like a shard."""

    weights: dict[str, Tensor]

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        return {name: Layout.of(weight) for name, weight in self.weights.items()}

    def read(self, key: str) -> Tensor:
        return self.weights[key].clone()


class PeftAdapter:
    def __init__(self, source: Source) -> None:
        self.source, settings = source, source.json(PEFT_CONFIG)
        base = settings.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise UserError(f'{source.name} holds a peft adapter with no "base_model_name_or_path" in {PEFT_CONFIG}.')
        if settings.get("num_virtual_tokens"):
            raise UserError(f"{source.name} is a learned prompt ({settings.get('peft_type')}), which cannot be merged.")
        try:
            self.base = Source.resolve(base, settings.get("revision"))
        except UserError as error:
            advice = f'If it has moved, correct "base_model_name_or_path" in {PEFT_CONFIG}.'
            raise UserError(f"{source.name} is a peft adapter whose base cannot be read: {error} {advice}") from error
        if is_adapter(self.base):
            raise UserError(f"{source.name} is a peft adapter on another adapter. Merge that one first, with peft.")

    @cached_property
    def weights(self) -> Path:
        return self.source.fetch(next(filter(self.source.has, _WEIGHTS), _WEIGHTS[0]))

    @property
    def vocab_size(self) -> int | None:
        """An adapter that was trained with added tokens brings its own embeddings."""
        shapes = Shard(self.weights).shapes
        return next((shape[0] for key, shape in shapes.items() if key.endswith(_VOCABULARY_WEIGHTS)), None)

    def merged(self, model: PreTrainedModel) -> Merged:
        """The weights of the base `model` with the adapter merged in. `model` is changed."""
        from peft import PeftConfig, PeftModel
        from peft.tuners.tuners_utils import BaseTunerLayer

        if self.vocab_size is not None:
            model.resize_token_embeddings(self.vocab_size, mean_resizing=False)
        folder, dtype, head = str(self.weights.parent), model.dtype, model.get_output_embeddings()
        try:
            wrapped = PeftModel(model, PeftConfig.from_pretrained(folder))
            loaded = wrapped.load_adapter(folder, wrapped.active_adapter, torch_device="cpu")
            if strays := loaded.unexpected_keys + loaded.missing_keys:
                raise ValueError(f"only one of the two has a place for {strays[0]}")
            # An adapter on a tied head must not change the embeddings too. `Checkpoint` ties equal weights again.
            head.weight = nn.Parameter(head.weight.detach().clone())
            # In float64 every machine rounds the sum alike, so that the teacher's checksum does not depend on it.
            layer: Any
            for layer in [module for module in model.modules() if isinstance(module, BaseTunerLayer)]:
                layer.to(torch.float64).merge()
                layer.to(dtype)
            # This takes over the modules that the adapter replaces whole. It warns that the others are merged already.
            with warnings.catch_warnings(action="ignore"):
                return Merged(wrapped.merge_and_unload().state_dict())
        except (ValueError, RuntimeError, KeyError, TypeError, NotImplementedError) as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"{self.source.name} cannot be merged onto {self.base.name}: {cause}") from error
