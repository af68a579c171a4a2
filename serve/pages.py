"""A layer's `Memory`, laid out in the pages that vLLM gives each request."""

import math

import torch
from torch import Tensor

from linconvert.linattn.memory import Memory
from linconvert.linattn.spec import Spec

ALIGNMENT = 128
"""Every tensor starts at a multiple of this many bytes, so that kernels can load whole lines."""


def _spans(spec: Spec, layer: int, dtype: torch.dtype) -> tuple[dict[str, slice], int]:
    """Each tensor's bytes in a page, and the size of the page."""
    spans, start = {}, 0
    for name, (shape, kind) in Memory.layout(spec, layer, dtype).items():
        size = math.prod(shape) * kind.itemsize
        spans[name] = slice(start, start + size)
        start += math.ceil(size / ALIGNMENT) * ALIGNMENT
    return spans, start


def page_bytes(spec: Spec, layer: int, dtype: torch.dtype) -> int:
    return _spans(spec, layer, dtype)[1]


def memory_in(pages: Tensor, spec: Spec, layer: int, dtype: torch.dtype) -> Memory:
    """Views of `pages` [slots, page bytes] uint8, whose rows may be any aligned distance apart."""
    spans, _ = _spans(spec, layer, dtype)
    layout = Memory.layout(spec, layer, dtype).items()
    return Memory(**{name: pages[:, spans[name]].view(kind).unflatten(1, shape) for name, (shape, kind) in layout})
