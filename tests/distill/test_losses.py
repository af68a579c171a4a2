from dataclasses import replace

import numpy as np
import pytest
import torch

from linconvert.convert.families import make_spec
from linconvert.distill import losses
from linconvert.distill.losses_kernels import kl_triton
from linconvert.distill.optimizer import Optimizer
from linconvert.distill.stages.head_selection import project
from linconvert.linattn.mixer.hybrid import Mixer
from linconvert.linattn.rotary import rotate
from linconvert.methods.base import Preconditioner, Rates
from linconvert.methods.hybrid import retention
from linconvert.methods.hybrid.kernels import pool_triton
from linconvert.methods.hybrid.retention import (
    Queries,
    retention_loss,
    retention_target,
    sample_queries,
    with_questions,
)
from support.compiling import compile_for
from support.numerics import DEVICE, DTYPES, TOLERANCE, assert_close
from support.tiny import SHAPE, teacher_config


def far_attention(q, k, spec):
    """[rows, H, group, T, T]: the teacher's attention to tokens that have left the window."""
    layer, t = spec.layers[0], torch.arange(q.shape[1])
    q, k = (torch.stack([rotate(row, t, spec.rotations[layer.rotation]) for row in x]) for x in (q, k))
    scores = torch.einsum("bthgd,bshd->bhgts", q.unflatten(2, (-1, spec.group)), k) * layer.scale
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    age = t[:, None] - t
    attention = scores.masked_fill((age < 0) | (age >= (layer.reach or len(t))), -torch.inf).softmax(-1)
    return attention * ((age >= spec.window) & (t >= spec.sinks))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("family", "kept", "scores"), [("llama", (), 2**25), ("gemma2", (), 1), ("gpt2", (1,), 2**25)])
def test_the_retention_loss_is_a_cross_entropy_over_the_teachers_far_attention(
    monkeypatch, backend, family, kept, scores
):
    monkeypatch.setattr(retention, "_SCORES", scores)
    torch.manual_seed(0)
    spec, length = make_spec(teacher_config(family), **SHAPE).keeping({0: kept}), 150
    mixer, first = Mixer(spec, 0), spec.sinks + spec.window
    torch.nn.init.normal_(mixer.priority.weight)
    x, q = torch.randn(2, length, 64), torch.randn(2, length, spec.query_heads, spec.head_size)
    k, v = torch.randn(2, 2, length, spec.kv_heads, spec.head_size)
    weights, t = 1 + 10.0 * (torch.rand(2, length) < 0.2), torch.arange(length)

    p = far_attention(q, k, spec) ** 2 * weights[:, None, None, :, None]
    sizes = v.square().sum(-1).mT.unsqueeze(2)
    p = (p.sum(2) * sizes)[:, list(spec.mixed_heads(0)), first:]
    hidden = (t[first:, None] - t < spec.window) | (t < spec.sinks)
    log_q = mixer.priority(x, 2 * t.expand(2, -1)).mT.unsqueeze(2).masked_fill(hidden, -1e9).log_softmax(-1)
    expected = -(p * log_q).sum((1, 2, 3)) / p.sum((1, 2, 3))
    learned = mixer.priority.weight, mixer.priority.ageing
    expected_gradients = torch.autograd.grad(expected.sum(), learned)

    everyone = t[first:].expand(2, -1), weights[:, first:], torch.ones(2, length - first)
    queries, (x, q, k, v) = Queries(*(y.to(DEVICE) for y in everyone)), (y.to(DEVICE) for y in (x, q, k, v))
    loss = retention_loss(mixer.to(DEVICE), x, queries, retention_target(q, k, queries, spec, 0, backend, v))
    assert_close("loss", loss, expected, 1e-5)
    for gradient, wanted in zip(torch.autograd.grad(loss.sum(), learned), expected_gradients, strict=True):
        assert_close("gradient", gradient, wanted, 1e-4)


@pytest.mark.parametrize("answers", [0, 5, 150, 190])
def test_sampled_queries_stand_for_the_whole_row(answers):
    weights = torch.ones(200)
    weights[200 - answers :] = 11
    queries = sample_queries(weights, 10, np.random.default_rng(0))
    assert len(queries.positions.unique()) == 50 and queries.positions.min() >= 10
    assert (queries.weights > 1).sum() >= min(answers, 25)
    assert (queries.weights * queries.stands_for).sum() == pytest.approx(weights[10:].sum().item())


@pytest.mark.parametrize(("answers", "plain"), [([], 200), ([150, 151, 180], 118), ([20], 0)])
def test_queries_weigh_more_from_the_first_question_on(answers, plain):
    weights = torch.ones(200)
    weights[answers] = 11
    assert with_questions(weights).tolist() == [1] * plain + [44] * (200 - plain)
    assert (weights > 1).sum() == len(answers)


def test_chunked_kl_equals_the_whole(monkeypatch):
    monkeypatch.setattr(losses, "LOGITS", 7 * 50)
    torch.manual_seed(0)
    matrix, weights = torch.randn(16, 50, device=DEVICE), torch.rand(3, 11, device=DEVICE)
    teacher, student = torch.randn(3, 11, 16, device=DEVICE), torch.randn(3, 11, 16, device=DEVICE, requires_grad=True)

    def head(hidden):
        return 3 * torch.tanh(hidden @ matrix / 3)

    log_p, log_q = head(teacher).log_softmax(-1), head(student).log_softmax(-1)
    expected = (torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1) * weights).sum()
    actual = losses.backward_kl(student, teacher, weights, head, 50, torch.tensor(4.0, device=DEVICE))
    assert_close("KL", actual, expected, 1e-5)
    assert_close("gradient", student.grad, 4 * torch.autograd.grad(expected, student)[0], 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [50, 9001])
def test_the_kl_kernel_equals_its_torch_twin(dtype, vocabulary):
    torch.manual_seed(0)
    teacher = 4 * torch.randn(5, vocabulary, device=DEVICE) - 60
    arguments = (teacher + torch.randn_like(teacher)).to(dtype), teacher.to(dtype), 50 * torch.rand(5, device=DEVICE)
    (divergence, slope), expected = kl_triton(*arguments), losses.kl_torch(*arguments)
    assert_close("KL", divergence, expected[0], 1e-5)
    assert_close("slope", slope, expected[1], TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 80, 128, 256])
def test_the_retention_kernels_in_bf16_at_real_sizes(size):
    torch.manual_seed(0)
    spec = replace(make_spec(teacher_config("gpt2")), head_size=size, query_heads=6, kv_heads=2)
    q, k, v = (torch.randn(2, 2000, heads, size, device=DEVICE).bfloat16() for heads in (6, 2, 2))
    queries = sample_queries(torch.ones(2000), 132, np.random.default_rng(0))
    queries = Queries(*(field.repeat(2, 1).to(DEVICE) for field in queries))
    actual = retention_target(q, k, queries, spec, 0, "triton", v)
    expected = retention_target(q.float(), k.float(), queries, spec, 0, "torch", v.float())
    assert_close("received", actual.received, expected.received, 1e-3)
    assert_close("given", actual.given, expected.given, 2e-2)


def launch_kernels(shapes):
    for dtype, size, softcap in shapes:
        x = torch.zeros(1, 64, 2, size, dtype=getattr(torch, dtype))
        spec = replace(make_spec(teacher_config("gemma2")), query_heads=2)
        layer = spec.layers[0] if softcap else replace(spec.layers[0], softcap=None)
        pool_triton(x, x, torch.zeros(1, 64, dtype=torch.int64), torch.ones(1, 64), spec, layer)
        kl_triton(*torch.zeros(2, 2, 50257, dtype=x.dtype), torch.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_kernels_compile_without_a_gpu(capability):
    shapes = [("bfloat16", 64, False), ("bfloat16", 128, True), ("float32", 256, False), ("bfloat16", 16, False)]
    names = {kernel.name for kernel in compile_for(capability, launch_kernels, shapes)}
    assert names == {"given_kernel", "received_kernel", "kl_kernel"}


def test_huge_first_tokens_do_not_shrink_the_relative_error():
    teacher = torch.ones(1, 20, 8)
    teacher[:, 0] = 1000
    assert losses.relative_error(teacher + 0.5, teacher).item() == pytest.approx(0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_adam_equals_torchs_with_clipping_and_skips_what_is_not_finite(dtype):
    torch.manual_seed(0)
    ours, theirs = torch.nn.Parameter(torch.ones(9)), torch.nn.Parameter(torch.ones(9, device=DEVICE))
    optimizer = Optimizer(
        {"a.lora_A": ours},
        lambda _: "lora",
        Rates(mixer=9, auxiliary=9, lora=0.4, matrix=9),
        {"a.lora_A": Preconditioner(0.25)},
        dtype,
        clip=1.0,
    )
    optimizer.to(torch.device(DEVICE))
    reference = torch.optim.Adam([theirs], 0.05, (0.9, 0.95))
    for size, loss in [(0.1, 1), (torch.nan, 1), (5, 1), (torch.inf, 1), (1, torch.nan), (0.01, 1)]:
        theirs.grad = size * torch.randn(9, device=DEVICE)
        optimizer.zero()
        ours.grad += theirs.grad * optimizer.scale
        skipped = optimizer.step(0.5, torch.tensor([float(loss)], device=DEVICE))
        assert skipped.item() == (not np.isfinite(size * loss))
        if not skipped:
            torch.nn.utils.clip_grad_norm_(theirs, 1.0)
            reference.step()
        assert_close("weight", ours, theirs, 1e-5)


def test_blends_are_projected_onto_the_budget():
    projected = project(torch.tensor([3.0, 0.9, 0.5, -2.0]), 2)
    assert projected.tolist() == pytest.approx([1.0, 0.7, 0.3, 0.0], abs=1e-6)
