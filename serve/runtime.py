"""One pass over vLLM's running requests: those with a single new token come first, then the prompts.

A layer's `Memory`, laid out in the pages that vLLM gives each request.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.mixer import SequenceMixer, cache_layout, mixer_class
from linconvert.linattn.spec import Spec


@dataclass(frozen=True)
class Requests:
    slots: Tensor
    """[decodes]: the slot of each request with one new token, and -1 in the rows that pad a CUDA graph."""
    positions: Tensor
    """[decodes]"""
    prompts: Batch | None

    def mix(self, mixer: SequenceMixer, memory: Any, x: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        """Writes the mixer's output to `out` [T, Hq, D], and updates the slots. Any tokens left over are padding."""
        done = len(self.slots)
        if done:
            out[:done] = mixer.step(x[:done], q[:done], k[:done], v[:done], memory, self.slots, self.positions)
        if self.prompts is not None:
            rows = slice(done, done + self.prompts.tokens)
            out[rows] = mixer(x[rows], q[rows], k[rows], v[rows], self.prompts, memory)
            done = rows.stop
        if done < len(out):
            out[done:] = 0


ALIGNMENT = 128
"""Every tensor starts at a multiple of this many bytes, so that kernels can load whole lines."""


def _spans(spec: Spec, layer: int, dtype: torch.dtype) -> tuple[dict[str, slice], int]:
    """Each tensor's bytes in a page, and the size of the page."""
    spans, start = {}, 0
    for name, (shape, kind) in cache_layout(spec, layer, dtype).items():
        size = math.prod(shape) * kind.itemsize
        spans[name] = slice(start, start + size)
        start += math.ceil(size / ALIGNMENT) * ALIGNMENT
    return spans, start


def page_bytes(spec: Spec, layer: int, dtype: torch.dtype) -> int:
    return _spans(spec, layer, dtype)[1]


def memory_in(pages: Tensor, spec: Spec, layer: int, dtype: torch.dtype) -> Any:
    """Views of `pages` [slots, page bytes] uint8, whose rows may be any aligned distance apart."""
    spans, _ = _spans(spec, layer, dtype)
    layout = cache_layout(spec, layer, dtype).items()
    return mixer_class(spec).cache_view(
        {name: pages[:, spans[name]].view(kind).unflatten(1, shape) for name, (shape, kind) in layout}
    )
