"""The models that a report compares, made from two sets of weights."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from linconvert.linattn.memory import slot_bytes
from linconvert.linattn.mixer import cache_layout
from linconvert.linattn.modeling import attach
from linconvert.linattn.modeling.attention import attention_modules
from linconvert.linattn.modeling.cache import cache_bytes, teacher_cache_bytes
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method
from linconvert.methods.base import Ablation
from linconvert.methods.hybrid import WITHOUT_STATE, window_spec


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


def _switch(model: PreTrainedModel, part: Ablation, on: bool) -> None:
    for attention in attention_modules(model):
        if attention.mixer is not None:
            part.switch(attention.mixer, on)


def make_window(teacher: PreTrainedModel, spec: Spec, tokens: int) -> None:
    """From now on the teacher sees only `tokens` tokens: a few sinks, and the latest ones."""
    attach(teacher, window_spec(spec, tokens))
    _switch(teacher, WITHOUT_STATE, False)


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
    """The whole student, and then the student without each part that its method can switch off."""
    ablations = get_method(spec.kind).ablations(spec)
    layouts = [cache_layout(spec, layer, dtype) for layer in range(len(spec.layers))]

    def variant(name: str, unused: tuple[str, ...]) -> Variant:
        def prepare(model: PreTrainedModel, length: int) -> None:
            for other, part in ablations.items():
                _switch(model, part, other != name)

        saved = sum(slot_bytes({key: layout[key] for key in unused if key in layout}) for layout in layouts)
        return Variant(name, prepare, lambda length: cache_bytes(spec, length, dtype) - saved)

    return [variant("student", ()), *(variant(name, part.cache) for name, part in ablations.items())]
