"""A static KV cache for decoding with the teacher, which sampling and `bench` share.

transformers' dynamic cache copies itself at every step. Its static one attends over its empty part too, and copies the
keys for each query head of a group.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from linconvert.convert.families import FAMILIES, family_of, teacher_spec
from linconvert.linattn.common.backend import HAS_TRITON, use_triton

if HAS_TRITON:
    from linconvert.data.teacher.kernels import decode_triton

_ATTENTION = "linconvert_static"
_LARGEST_HEAD = 256


class StaticLayer(DynamicLayer):
    """Keys and values [B, H, length, D], allocated on first use. A step writes at the index that `position` holds."""

    def __init__(self, length: int, position: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.length, self.position = length, position

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.keys is None or self.values is None:
            shape = (*key_states.shape[:2], self.length)
            self.keys, self.values = (value_states.new_empty(*shape, x.shape[3]) for x in (key_states, value_states))
            self.is_initialized = True
        self.keys.index_copy_(2, self.position, key_states.to(self.keys.dtype))
        return self.keys, self.values.index_copy_(2, self.position, value_states)


def static_cache(teacher: PreTrainedModel, length: int, position: Tensor) -> Cache:
    """`StaticLayer`s for the softmax layers. A hybrid's recurrent layers keep their own, which are static already."""
    layers = DynamicCache(config=teacher.config).layers
    return Cache(layers=[StaticLayer(length, position) if isinstance(x, DynamicLayer) else x for x in layers])


def decodes_statically(teacher: PreTrainedModel) -> bool:
    """Whether `static_decoding` gives the teacher's own logits: it knows only plain softmax on moderate heads."""
    if teacher.config.model_type not in FAMILIES:
        return False
    family, spec = family_of(teacher.config), teacher_spec(teacher.config)
    attention = teacher.get_submodule(family.attention_path(0))
    # Llama 4 has a `floor_scale`, and asks its cache for the position.
    special = any(hasattr(attention, name) for name in ("sinks", "floor_scale", "kv_lora_rank"))
    return not special and spec.head_size <= _LARGEST_HEAD


@dataclass
class Cursor:
    """How far a cache is filled. A model takes it as the keyword `cursor`; without one, its cache counts as full."""

    position: Tensor
    """[1], on the device: the new token's index. The kernel reads only this, so one CUDA graph serves every step."""
    end: int = 1
    """The same plus one, on the host, for the torch path."""


def _attend(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, cursor: Cursor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """[B, 1, Hq, D] from one token's q [B, Hq, 1, D] and the cache."""
    batch_size, heads, length, size = k.shape
    # A group's query heads pose as successive queries of one head, so that its keys are read once.
    q = q.reshape(batch_size, heads, -1, size).to(v.dtype)
    scale, window = float(options.get("scaling") or size**-0.5), options.get("sliding_window") or length
    softcap = float(options.get("softcap") or 0)
    if cursor is None:
        o = scaled_dot_product_attention(q, k, v, scale=scale)
    elif use_triton("auto", q.device, q.dtype):
        o = decode_triton(q, k, v, cursor.position, scale, window, softcap)
    else:
        k, v = (x[:, :, max(0, cursor.end - window) : cursor.end] for x in (k, v))
        if softcap:
            o = (torch.tanh((q @ k.mT).float() * scale / softcap) * softcap).softmax(-1).to(v.dtype) @ v
        else:
            o = scaled_dot_product_attention(q, k, v, scale=scale)
    return o.reshape(batch_size, 1, -1, v.shape[3]), None


AttentionInterface.register(_ATTENTION, _attend)


@contextmanager
def static_decoding(teacher: PreTrainedModel) -> Iterator[None]:
    """Within the block, `teacher` takes one token at a time and a cache of `StaticLayer`s, and builds no mask."""
    config = teacher.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = before


def cache_keyword(model: nn.Module) -> str:
    """Releases of transformers differ in what they call the cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
