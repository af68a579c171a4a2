"""Kept heads over a paged cache compute what they do in transformers."""

from itertools import accumulate

import pytest
import torch

from linconvert.linattn.batch import AttentionMetadata, Batch
from linconvert.linattn.exact.types import Attended
from linconvert.linattn.mixer.softmax import Softmax, Span
from linconvert.serve.paged import PagedCache, kernels, paged_attention
from linconvert.serve.runtime import Requests
from support.compiling import compile_for
from support.mixers import random_inputs, small_spec
from support.numerics import DEVICE

CASES = {
    "beyond the context": {"context": 24},
    "sliding, with a softcap": {"reach": 7, "softcap": 2.0, "rotated": 4, "head_size": 24},
    "within the context": {"query_heads": 2},
}


def whole(spec, q, k, v, sinks):
    softmax = Softmax(spec.layers[0], spec.rotations[0], Span.of(spec, 0))
    q, k, v = (x[None].float() for x in (q, k, v))
    extra = None if sinks is None else Attended(torch.zeros_like(q), sinks.float().expand(q.shape[:3]))
    return softmax(q, k, v, AttentionMetadata.dense(1, q.shape[1], q.device), None, extra)[0]


def empty_cache(spec, lengths, page_size, dtype, device=DEVICE):
    """Shuffled pages full of NaN, with keys and values interleaved and other layers' heads beside ours."""
    per_row = -(-max(lengths) // page_size)
    pages = per_row * len(lengths)
    store = torch.full((pages, spec.kv_heads + 1, page_size, 2, spec.head_size), torch.nan, dtype=dtype, device=device)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).int().view(-1, per_row).to(device)
    return PagedCache(*store[:, 1:].transpose(1, 2).unbind(3), table)


def check(spec, schedule, backend, page_size, dtype=torch.float32, tolerance=2e-5, sinks=None):
    """Each pass of `schedule` gives the requests their new tokens. Those with one decode, beside a row of padding."""
    lengths = [sum(counts) for counts in zip(*schedule, strict=True)]
    inputs = [random_inputs(spec, length, seed, dtype)[1:] for seed, length in enumerate(lengths)]
    expected, cache = [whole(spec, *qkv, sinks) for qkv in inputs], empty_cache(spec, lengths, page_size, dtype)
    seen = [0] * len(lengths)

    def ints(values):
        return torch.tensor(values, dtype=torch.long, device=DEVICE)

    for counts in schedule:
        decodes = [i for i, count in enumerate(counts) if count == 1]
        prompts = [i for i, count in enumerate(counts) if count > 1]
        sizes = [counts[i] for i in prompts]

        def packed(tensors, padding, counts=counts, order=decodes + prompts):
            new = [tensors[i][seen[i] : seen[i] + counts[i]] for i in order]
            pad = torch.full_like(new[0][:1], padding)
            return torch.cat([pad, *new, pad])

        batch = None
        if prompts:
            batch = Batch(ints([0, *accumulate(sizes)]), sum(sizes), max(sizes), ints([seen[i] for i in prompts]))
        requests = Requests(ints([-1, *decodes]), ints([0, *(seen[i] for i in decodes)]), batch)
        q, k, v = (packed(tensors, torch.nan) for tensors in zip(*inputs, strict=True))
        out = paged_attention(
            q, k, v, cache, requests, spec, 0, rows=ints([0, *decodes, *prompts]), sinks=sinks, backend=backend
        )
        torch.testing.assert_close(out.float(), packed(expected, 0), atol=tolerance, rtol=tolerance)
        seen[:] = [before + count for before, count in zip(seen, counts, strict=True)]


@pytest.mark.parametrize(("backend", "page_size"), [("torch", 1), ("triton", 6)])
@pytest.mark.parametrize("case", CASES)
def test_chunks_and_decoding_give_the_whole_text(case, backend, page_size, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_SPLITS", 2)
    check(small_spec(**CASES[case]), [(23, 1, 0), (1, 2, 40), (1, 0, 1), (13, 1, 1)], backend, page_size)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_learned_sinks_take_their_share(backend, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_SPLITS", 2)
    spec = small_spec(reach=7)
    check(spec, [(11, 1), (1, 2)], backend, 6, sinks=torch.linspace(-2, 3, spec.query_heads, device=DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("head_size", "page_size"), [(64, 1), (80, 656), (128, 16), (256, 1)])
def test_real_sizes(head_size, page_size, dtype):
    spec = small_spec(context=2048, head_size=head_size, query_heads=8)
    check(spec, [(2000, 1, 0), (1, 700, 3000), (1, 1, 1), (300, 1, 1)], "triton", page_size, dtype, 3e-2)


def launches(head_size):
    spec = small_spec(head_size=head_size, query_heads=8)
    q, k, v = (x.cpu() for x in random_inputs(spec, 9, dtype=torch.bfloat16)[1:])
    requests = Requests(torch.tensor([1]), torch.tensor([3]), Batch.dense(1, 8, "cpu"))
    paged_attention(q, k, v, empty_cache(spec, [8, 8], 1, q.dtype, "cpu"), requests, spec, 0, backend="triton")
    cache, sinks = empty_cache(spec, [8, 8], 1, q.dtype, "cpu"), q.new_zeros(8)
    paged_attention(q, k, v, cache, requests, spec, 0, sinks=sinks, backend="triton")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "head_size"), [(90, 128), (89, 128), (89, 256)])
def test_kernels_compile_without_spilling(capability, head_size):
    compiled = compile_for(capability, launches, head_size)
    assert {"write_kernel", "attend_kernel", "join_splits_kernel"} <= {kernel.name for kernel in compiled}
    assert max(kernel.stack for kernel in compiled) < 256, compiled
