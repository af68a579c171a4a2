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

SLOT_DTYPE = torch.float32
"""SGLang only clears and copies slots, so their dtype means nothing."""


class KeptPlace(NamedTuple):
    pool_layer: int
    heads: slice


class _SlotShape(NamedTuple):
    temporal: tuple[int, int, int]
    conv: tuple[()] = ()


@dataclass(kw_only=True, frozen=True)
class _SlotParams(BaseLinearStateParams):  # type: ignore[misc]
    shape: _SlotShape


class PoolLayout:
    """The places of all layers. To SGLang it is the config of a hybrid model, from which it builds the pools."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self.spec = config, spec_of(config)
        self.kept: dict[int, KeptPlace] = {}
        filled: list[int] = []
        for index, layer in enumerate(self.spec.layers):
            if heads := len(layer.kept):
                place = next((i for i, used in enumerate(filled) if used + heads <= self.spec.kv_heads), len(filled))
                if place == len(filled):
                    filled.append(0)
                self.kept[index] = KeptPlace(place, slice(filled[place], filled[place] + heads))
                filled[place] += heads
        self.full_attention_layer_ids = list(range(len(filled)))

    def pages(self, dtype: torch.dtype) -> list[slice]:
        """Each layer's bytes within a slot, for a model that runs in `dtype`."""
        sizes = [page_bytes(self.spec, layer, dtype) for layer in range(len(self.spec.layers))]
        return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def slot_bytes(self, dtype: torch.dtype) -> int:
        return int(self.pages(dtype)[-1].stop)

    def token_bytes(self, dtype: torch.dtype) -> int:
        """What the KV pool takes for each token."""
        return len(self.full_attention_layer_ids) * 2 * self.spec.kv_heads * self.spec.head_size * dtype.itemsize

    @property
    def mamba2_cache_params(self) -> _SlotParams:
        assert isinstance(self.config.dtype, torch.dtype)
        shape = _SlotShape((1, 1, self.slot_bytes(self.config.dtype) // SLOT_DTYPE.itemsize))
        return _SlotParams(shape=shape, layers=[0], dtype=Mamba2StateDType(conv=SLOT_DTYPE, temporal=SLOT_DTYPE))
