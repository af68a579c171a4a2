"""A layer's cache: tensors of fixed shape, addressed by slot and updated in place."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.spec import Spec

CacheLayout = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""By name, each tensor's shape within one slot, and its dtype."""


def allocate(layout: CacheLayout, slots: int, device: torch.device | str) -> dict[str, Tensor]:
    """Uninitialised tensors [slots, ...]."""
    return {name: torch.empty(slots, *shape, dtype=dtype, device=device) for name, (shape, dtype) in layout.items()}


def slot_bytes(layout: CacheLayout) -> int:
    """The size of one sequence's cache."""
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


@dataclass(eq=False)
class Memory:
    """The hybrid mixer's view of its cache. Every tensor is [slots, KV heads, ...], and contiguous within a slot.

    There is no counter: the caller knows each sequence's length n, and n says which entries are in use. They are the
    first min(n, sinks) sinks, the window's entry p % window for each of the last `window` positions p, and as many
    held entries, from the front, as there are positions in [sinks, n // window * window). The others may hold anything.

    In a ragged cache the first five tensors have no entries for held tokens. Those lie in the last four, which have no
    dimension of heads: each head's entries follow the previous head's. Otherwise those four are None.
    """

    keys: Tensor
    """[sinks + hold + window, head size], before RoPE."""
    values: Tensor
    gates: Tensor
    """[window, 2]: the log decay and input gate, which a token needs when it enters the state."""
    priority: Tensor
    """[hold + window]: retention scores."""
    position: Tensor
    """[hold]: the held tokens' positions."""
    state: Tensor
    """[features, head size], or [levels, features, head size]. A mixer without a state has no features."""
    mass: Tensor
    """[features], or [levels, features]: the state's normalizer."""
    held_codes: Any = None
    """[entries, key and value, head size], or as many bytes as that takes once it is quantised."""
    held_scales: Any = None
    """[entries, key and value] if they are quantised, else [entries, 0]."""
    held_priority: Any = None
    held_position: Any = None

    @staticmethod
    def layout(spec: Spec, layer: int, dtype: torch.dtype) -> CacheLayout:
        """Each tensor's shape within a slot, and its dtype, for a model that runs in `dtype`."""
        heads, hold = len(spec.mixed_heads(layer)), 0 if spec.is_ragged(layer) else spec.hold
        tokens = (heads, spec.sinks + hold + spec.window, spec.head_size)
        mass = (heads, spec.levels, spec.feature_size) if spec.kind == "loglinear" else (heads, spec.feature_size)
        mass = mass if spec.state else (heads, 0)
        layout: CacheLayout = {
            "keys": (tokens, dtype),
            "values": (tokens, dtype),
            "gates": ((heads, spec.window, 2), torch.float32),
            "priority": ((heads, hold + spec.window if spec.hold else 0), torch.float32),
            "position": ((heads, hold), torch.int32),
            "state": ((*mass, spec.head_size), torch.float32),
            "mass": (mass, torch.float32),
        }
        return layout | _ragged_layout(spec, layer, dtype) if spec.is_ragged(layer) else layout

    @classmethod
    def empty(cls, spec: Spec, layer: int, slots: int, dtype: torch.dtype, device: torch.device | str) -> "Memory":
        """An uninitialised cache of `layer` for `slots` sequences."""
        return cls(**allocate(cls.layout(spec, layer, dtype), slots, device))

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: tensor for field in fields(self) if (tensor := getattr(self, field.name)) is not None}


def _ragged_layout(spec: Spec, layer: int, dtype: torch.dtype) -> CacheLayout:
    entries, quantized = sum(spec.holds(layer)), spec.hold_bits < 16
    width, kind = (spec.head_size * spec.hold_bits // 8, torch.uint8) if quantized else (spec.head_size, dtype)
    return {
        "held_codes": ((entries, 2, width), kind),
        "held_scales": ((entries, 2 * quantized), torch.float32),
        "held_priority": ((entries,), torch.float32),
        "held_position": ((entries,), torch.int32),
    }
