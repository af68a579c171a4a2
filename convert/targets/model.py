"""A conversion's folder read as its host's model, one block at a time, and the check that the two agree."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from linconvert.common.errors import Failure
from linconvert.convert.blocks import Blocks
from linconvert.convert.checkpoint import Checkpoint, empty_model
from linconvert.convert.shards import Layout, write_weights
from linconvert.convert.targets.host import Fields, Host, Tensors, read_block

EMBEDDINGS, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


class Student(Checkpoint):
    """A conversion with its mixers' projections in the model's dtype, as they are once it is loaded."""

    @cached_property
    def model_dtype(self) -> torch.dtype:
        return self.layouts[EMBEDDINGS].dtype

    def read(self, name: str) -> Tensor:
        tensor = super().read(name)
        return tensor.to(self.model_dtype) if ".mixer." in name and "_proj" in name else tensor


class StockModel:
    """The host's config and weights. It reads like a `Checkpoint`, and holds one block's weights at a time."""

    def __init__(self, folder: Path, host: Host) -> None:
        self.student, self.host = Student(folder), host
        self.tied = HEAD not in self.student.layouts
        self.fields: Fields = host.config(self.student.model_dtype, self.tied)
        self._current: tuple[int, Tensors] = (-1, {})

    @cached_property
    def config(self) -> PreTrainedConfig:
        config: PreTrainedConfig = CONFIG_MAPPING[self.fields["model_type"]].from_dict(dict(self.fields))
        return config

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        blocks = (f"model.layers.{i}.{name}" for i in range(len(self.host.is_attention)) for name in self._block(i))
        names = (name for part in ([EMBEDDINGS], blocks, [FINAL_NORM, *[HEAD] * (not self.tied)]) for name in part)
        return {name: Layout.of(self.read(name)) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self.layouts or name == HEAD

    def read(self, name: str) -> Tensor:
        if name.startswith("model.layers."):
            _, _, index, inner = name.split(".", 3)
            return self._block(int(index))[inner]
        tensor = self.student.read(name)
        return self.host.final_norm(tensor) if name == FINAL_NORM else tensor

    def write_weights(self, folder: Path, shard_size: int) -> None:
        names = {self.host.stored_name(name): name for name in self.layouts}
        layouts = {stored: self.layouts[name] for stored, name in names.items()}
        write_weights(folder, layouts, lambda stored: self.read(names[stored]), shard_size)

    def gguf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor under llama.cpp's name."""
        yield "token_embd.weight", self.student.read(EMBEDDINGS)
        yield from self.host.gguf_extras().items()
        for i, attention in enumerate(self.host.is_attention):
            block = self.host.gguf_block(read_block(self.student, self.host, i), attention)
            yield from ((f"blk.{i}.{name}", tensor) for name, tensor in block.items())
        yield "output_norm.weight", self.student.read(FINAL_NORM)
        if not self.tied:
            yield "output.weight", self.student.read(HEAD)

    def own_logits(self, ids: list[int]) -> Tensor:
        """The conversion's logits [len(ids), vocabulary], in float32."""
        return _logits(self.student, empty_model(self.student.config, torch.float32), ids)

    def host_logits(self, ids: list[int], written: Path | None = None) -> Tensor:
        """Those of transformers' class for the host, from the files in `written` if there are any."""
        weights = Checkpoint(written) if written else cast(Checkpoint, self)
        model = empty_model(weights.config, torch.float32, getattr(transformers, self.fields["architectures"][0]))
        self.host.prepare_reference(model)
        return _logits(weights, model, ids)

    def _block(self, index: int) -> Tensors:
        if self._current[0] != index:
            weights = read_block(self.student, self.host, index)
            self._current = index, self.host.block(weights, self.host.is_attention[index])
        return self._current[1]


def require_close(found: Tensor, expected: Tensor, tolerance: float, engine: str) -> float:
    """The RMS error of logits over their standard deviation. Raises `Failure` beyond `tolerance`."""
    error = float((found - expected).square().mean().sqrt() / expected.std())
    if not error <= tolerance:
        raise Failure(
            f"In {engine}, the exported model's logits differ from the conversion's by {error:.1e} of their spread, "
            "so it was not kept. The teacher may have a feature that the stock architecture lacks."
        )
    return error


@torch.no_grad()
def _logits(weights: Checkpoint, model: PreTrainedModel, ids: list[int]) -> Tensor:
    with Blocks(weights, model, "cpu").streaming():
        logits: Tensor = model(torch.tensor([ids]), use_cache=False).logits[0]
    return logits
