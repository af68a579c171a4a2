"""Kept heads against their reference, and the memory that a forward call needs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.modeling.attention import attention_modules
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Layer, Rotation
from support import bundled
from support.numerics import DEVICE, assert_close
from support.students import assert_same, make_student, random_ids
from support.tiny import make_teacher

KeptTokens, Softmax, Span = bundled.model.KeptTokens, bundled.model.Softmax, bundled.model.Span

ROTATION = Rotation((1.0, 0.3, 0.05, 0.01), gain=1.1)
LENGTH = 45


def reference(q, k, v, span, softcap):
    """One sequence, [T, heads, D], a query at a time."""
    positions = torch.arange(len(q))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (rotate(k, positions, ROTATION), v))
    rows = []
    for t in range(len(q)):
        seen = [s for s in range(t + 1) if s < span.sinks or s > t - span.recent]
        places = torch.tensor([min(t, span.recent - 1) if s < span.sinks else t for s in seen])
        scores = 0.3 * (rotate(q[t].expand(len(seen), -1, -1), places, ROTATION) * k[seen]).sum(-1, keepdim=True)
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        rows.append((scores.softmax(0) * v[seen]).sum(0))
    return torch.stack(rows)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("span", [Span(100, 2), Span(12, 2), Span(12)], ids=["all", "past context", "sliding"])
def test_softmax_matches_its_reference(span, softcap, monkeypatch):
    monkeypatch.setattr(bundled.model, "_QUERY_BLOCK", 8)
    monkeypatch.setattr(bundled.model, "_GROWTH", 4)
    torch.manual_seed(0)
    exact = [torch.randn(LENGTH, heads, 16, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    inputs = [x.detach().float().to(DEVICE)[None].requires_grad_() for x in exact]
    attend = Softmax(Layer(0.3, softcap=softcap), ROTATION, span)

    expected, whole = reference(*exact, span, softcap), attend(*inputs, AttentionMetadata.dense(1, LENGTH, DEVICE))[0]
    assert_close("output", whole, expected, 1e-5)
    gradients = (torch.autograd.grad(o.square().sum(), xs) for o, xs in ((whole, inputs), (expected, exact)))
    for name, actual, wanted in zip("qkv", *gradients, strict=True):
        assert_close(name, actual[0], wanted, 1e-5)

    kept, seen, parts = KeptTokens(span, None), 0, []
    for count in (3, 1, 26, 1, 1, 12, 1):
        real, before = torch.ones(1, count, dtype=torch.bool, device=DEVICE), torch.tensor([seen], device=DEVICE)
        metadata = (
            AttentionMetadata.step(None, before, seen + 1) if count == 1 else AttentionMetadata.read(real, None, before)
        )
        parts.append(attend(*(x.detach()[:, seen : seen + count] for x in inputs), metadata, kept)[0])
        seen += count
    assert_close("cached", torch.cat(parts), expected, 1e-5)
    assert kept.capacity <= span.size


def test_a_blend_runs_from_the_student_to_the_teacher():
    student, ids = make_student("gpt_neox", "gated-kept"), random_ids(1, 40)
    plain = student(ids).logits

    def blended(blend):
        for attention in attention_modules(student):
            attention.controller.mode, attention.controller.blend = "blend", blend
        return student(ids).logits

    assert_same(blended(torch.zeros(4)), plain)
    assert_same(blended(torch.ones(4)), make_teacher("gpt_neox")(ids).logits)
    blend = torch.full((4,), 0.5, requires_grad=True)
    assert torch.autograd.grad(blended(blend).square().sum(), blend)[0].abs().min() > 0


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        self.size = max([self.size, *(x.numel() for x in tree_leaves(output) if isinstance(x, torch.Tensor))])
        return output


@pytest.mark.parametrize(("family", "variant"), [("gemma2", "gated-kept"), ("llama", "loglinear-kept")])
def test_memory_is_linear_in_the_length(family, variant):
    student = make_student(teacher=make_teacher(family, max_position_embeddings=2048), variant=variant, window=32)

    def measure(length):
        mask, saved = torch.ones(1, length), []
        mask[0, 0] = 0
        keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
        with keep, LargestTensor() as largest:
            student(random_ids(1, length), attention_mask=mask, use_cache=False)
        return torch.tensor([largest.size, sum(saved)])

    assert (measure(1024) / measure(512) < 2.1).all()
