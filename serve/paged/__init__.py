"""Softmax attention of kept heads over an engine's paged KV cache.

The engines' own kernels want the same heads in every layer, and have no sinks. This computes what kept heads do in
transformers (`linattn.mixer.softmax`), at any length: the sinks, and as many recent tokens as the teacher's context.
"""

import torch
from torch import Tensor

from linconvert.linattn.common.backend import HAS_TRITON, use_triton
from linconvert.linattn.mixer.softmax import Span
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Spec
from linconvert.serve.paged.eager import attend_pages
from linconvert.serve.paged.types import PagedCache, Queries
from linconvert.serve.runtime import Requests

if HAS_TRITON:
    from linconvert.serve.paged.kernels import launch_attend_pages

__all__ = ["PagedCache", "paged_attention"]


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: PagedCache,
    requests: Requests,
    spec: Spec,
    layer: int,
    *,
    rows: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Writes k and v [T, H, D] to `cache`, and returns the attention [T, Hq, D] of q. q and k come before RoPE.

    Request i has the page table's row `rows[i]`, by default i. Tokens after the last request's are padding, and give 0.
    `sinks` [Hq] are the teacher's learned ones. Nothing waits for the GPU, so decoding can be captured in a CUDA graph.
    """
    settings, span = spec.layers[layer], Span.of(spec, layer)
    rotation, out = spec.rotations[settings.rotation], q.new_zeros(q.shape)
    attend = launch_attend_pages if use_triton(backend, q.device, q.dtype) else attend_pages
    decodes, prompts = len(requests.slots), requests.prompts
    if rows is None:
        rows = torch.arange(decodes + (prompts.sequences if prompts else 0), device=q.device)

    def run(
        part: slice, positions: Tensor, token_rows: Tensor, offsets: Tensor | None, longest: int, far: bool
    ) -> None:
        q_sinks = q_near = rotate(q[part], positions, rotation, backend)
        if far and span.sinks:
            q_sinks = rotate(q[part], positions.clamp_max(span.recent - 1), rotation, backend)
        queries = Queries(q_near, q_sinks, positions, token_rows, offsets, longest, sinks)
        attend(queries, rotate(k[part], positions, rotation, backend), v[part], cache, span, settings, out[part])

    if decodes:
        far = cache.table.shape[1] * cache.keys.shape[1] > span.recent
        run(slice(decodes), requests.positions, rows[:decodes].masked_fill(requests.slots < 0, -1), None, 1, far)
    if prompts is not None and prompts.tokens:
        part, token_rows = slice(decodes, decodes + prompts.tokens), rows[decodes:][prompts.owners]
        run(part, prompts.positions, token_rows, prompts.offsets, prompts.longest, prompts.may_exceed(span.recent))
    return out
