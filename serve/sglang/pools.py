"""Where a converted model's cache lies in SGLang's two pools.

SGLang wants every layer of a pool to have one shape, and ours differ with their kept heads. So the state pool is told
of a single layer, whose slot holds the pages of all mixers, and the kept heads of several layers share a KV layer.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from sglang.srt.configs.mamba_utils import BaseLinearStateParams, Mamba2StateDType
from transformers import PreTrainedConfig

from linconvert.serve.configs import spec_of
from linconvert.serve.runtime import page_bytes
from linconvert.serve.sglang.families import teacher_of
from linconvert.serve.teacher import blocks_of

SLOT_DTYPE = torch.float32
"""SGLang only clears and copies slots, so their dtype means nothing."""


class KeptPlace(NamedTuple):
    pool_layer: int
    channels: slice
    """Of a token's keys or values there, with the heads flattened."""


class _SlotShape(NamedTuple):
    temporal: tuple[int, int, int]
    conv: tuple[()] = ()


@dataclass(kw_only=True, frozen=True)
class _SlotParams(BaseLinearStateParams):  # type: ignore[misc]
    shape: _SlotShape


class PoolLayout:
    """The places of all layers. To SGLang it is the config of a hybrid model, from which it builds the pools."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self.spec, self.blocks = config, spec_of(config), blocks_of(teacher_of(config))
        spec, filled = self.spec, list[int]()
        self.width = max((x.kv_heads or spec.kv_heads) * (x.head_size or spec.head_size) for x in spec.layers)
        self.kept: dict[int, KeptPlace] = {}
        for index, layer in enumerate(spec.layers):
            if size := (layer.kv_heads or len(layer.kept)) * (layer.head_size or spec.head_size):
                place = next((i for i, used in enumerate(filled) if used + size <= self.width), len(filled))
                if place == len(filled):
                    filled.append(0)
                self.kept[index] = KeptPlace(place, slice(filled[place], filled[place] + size))
                filled[place] += size
        self.full_attention_layer_ids = list(range(len(filled)))

    def pages(self, dtype: torch.dtype) -> list[slice]:
        """Each block's bytes within a slot, for a model that runs in `dtype`."""
        sizes = [page_bytes(block.spec, block.layer, dtype) for block in self.blocks]
        return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def slot_bytes(self, dtype: torch.dtype) -> int:
        return int(self.pages(dtype)[-1].stop)

    def token_bytes(self, dtype: torch.dtype) -> int:
        """What the KV pool takes for each token."""
        return len(self.full_attention_layer_ids) * 2 * self.width * dtype.itemsize

    @property
    def mamba2_cache_params(self) -> _SlotParams:
        assert isinstance(self.config.dtype, torch.dtype)
        shape = _SlotShape((1, 1, self.slot_bytes(self.config.dtype) // SLOT_DTYPE.itemsize))
        return _SlotParams(shape=shape, layers=[0], dtype=Mamba2StateDType(conv=SLOT_DTYPE, temporal=SLOT_DTYPE))
