"""The four models that a report compares, made from two sets of weights."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from linconvert.linattn.attention import attention_modules
from linconvert.linattn.cache import cache_bytes, teacher_cache_bytes
from linconvert.linattn.memory import Memory
from linconvert.linattn.modeling import attach
from linconvert.linattn.spec import Spec


@dataclass(frozen=True)
class Variant:
    name: str
    """Its key in the report."""
    prepare: Callable[[PreTrainedModel, int], None]
    """Sets the loaded model up for texts of a length."""
    cache_bytes: Callable[[int], int]


def window_tokens(spec: Spec, length: int, dtype: torch.dtype) -> int:
    """How many tokens of the teacher's cache, sinks included, the student's bytes would buy; from 1 to `length`."""
    budget = cache_bytes(spec, length, dtype)
    return max(1, bisect_right(range(1, length + 1), budget, key=lambda n: teacher_cache_bytes(spec, n, dtype)))


def _use_state(model: PreTrainedModel, use: bool) -> None:
    for attention in attention_modules(model):
        if attention.mixer is not None:
            attention.mixer.use_state = use


def make_window(teacher: PreTrainedModel, spec: Spec, tokens: int) -> None:
    """From now on the teacher sees `tokens` tokens: sinks, without which it would collapse, and the latest ones."""
    sinks = min(spec.sinks or Spec.sinks, tokens - 1)
    unkept = spec.keeping(dict.fromkeys(range(len(spec.layers)), ()))
    reach = max(spec.max_distance, 2 * tokens)
    attach(teacher, replace(unkept, window=tokens - sinks, sinks=sinks, hold=0, max_distance=reach))
    _use_state(teacher, False)


def _state_bytes(spec: Spec, dtype: torch.dtype) -> int:
    layouts = (Memory.layout(spec, layer, dtype) for layer in range(len(spec.layers)))
    tensors = (layout[name] for layout in layouts for name in ("state", "mass", "gates"))
    return sum(math.prod(shape) * kind.itemsize for shape, kind in tensors)


def teacher_variants(spec: Spec, dtype: torch.dtype) -> list[Variant]:
    """In this order only: the window cannot be taken off again."""
    return [
        Variant("teacher", lambda model, length: None, lambda length: teacher_cache_bytes(spec, length, dtype)),
        Variant(
            "window",
            lambda model, length: make_window(model, spec, window_tokens(spec, length, dtype)),
            lambda length: teacher_cache_bytes(spec, window_tokens(spec, length, dtype), dtype),
        ),
    ]


def student_variants(spec: Spec, dtype: torch.dtype) -> list[Variant]:
    return [
        Variant("student", lambda model, _: _use_state(model, True), lambda length: cache_bytes(spec, length, dtype)),
        Variant(
            "student_without_state",
            lambda model, _: _use_state(model, False),
            lambda length: cache_bytes(spec, length, dtype) - _state_bytes(spec, dtype),
        ),
    ]
