"""Decoding on a GPU: one CUDA graph, and no waiting for the device."""

import warnings

import pytest
import torch
from transformers import CompileConfig

from support import bundled
from support.numerics import assert_close
from support.students import VARIANTS, cache_of, make_student, padded, random_ids
from support.tiny import make_teacher

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]

NEW = 24


def decode(student, **options):
    """The logits of `generate`, and those of one pass over what it wrote."""
    ids, mask = (x.cuda() for x in padded([random_ids(1, n, seed=n)[0] for n in (21, 6)], "left"))
    options |= {"max_new_tokens": NEW, "min_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True}
    output = student.generate(ids, attention_mask=mask, do_sample=True, **options)
    whole = student(output.sequences, attention_mask=torch.nn.functional.pad(mask, (0, NEW), value=1)).logits
    return torch.stack(output.logits, 1), whole[:, -NEW - 1 : -1]


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *(("llama", variant) for variant in VARIANTS),
        ("gemma2", "gated-kept"),
        ("gemma3_text", "gated"),
        ("gpt2", "gated"),
        ("glm4", "gated-kept"),
        ("gemma4_text", "gated"),
        ("qwen3_5_text", "gated"),
        ("gemma3", "gated"),
        ("qwen3_vl", "gated"),
    ],
)
def test_generate_replays_one_graph(family, variant, replays):
    assert_close("logits", *decode(make_student(family, variant).cuda()), 1e-4)
    # The prompt gives the first token, and an ordinary step the second.
    assert len(replays) == NEW - 2
    assert len(set(replays)) == 1


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_learned_sinks_and_chunks_decode_as_they_prefill(family):
    assert_close("logits", *decode(make_student(family, "gated-kept").cuda()), 1e-4)


def test_heads_too_wide_for_the_kernels_decode_without_a_graph(replays):
    student = make_student(teacher=make_teacher("llama", head_dim=512)).cuda()
    assert_close("logits", *decode(student), 1e-4)
    assert not replays


def test_mixers_in_bfloat16_train():
    """FSDP needs them so."""
    student, ids = make_student(hold=0).cuda().train(), random_ids(2, 40).cuda()
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        with torch.enable_grad():
            loss = student.to(dtype)(ids, labels=ids).loss
        weights = [weight for name, weight in student.named_parameters() if ".mixer." in name]
        gradients.append(torch.cat([part.flatten().float() for part in torch.autograd.grad(loss, weights)]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.95


def test_growing_kept_heads_are_captured_anew(replays, monkeypatch):
    monkeypatch.setattr(bundled.model, "_GROWTH", 8)
    assert_close("logits", *decode(make_student("llama", "gated-kept").cuda()), 1e-4)
    assert 1 < len(set(replays)) < 5


def test_beams_match_decoding_without_a_cache():
    student, ids = make_student().cuda(), random_ids(1, 20).cuda()
    options = {"num_beams": 3, "max_new_tokens": 8}
    assert torch.equal(student.generate(ids, **options), student.generate(ids, **options, use_cache=False))


def test_disable_compile_turns_the_graph_off(replays):
    assert_close("logits", *decode(make_student().cuda(), disable_compile=True), 1e-4)
    assert not replays


def test_a_step_that_waits_for_the_device_runs_without_a_graph(replays):
    student = make_student().cuda()
    student.model.norm.register_forward_hook(lambda _, __, output: output * bool(output.isfinite().all()))
    assert_close("logits", *decode(student), 1e-4)
    assert not replays


def test_a_compile_config_compiles_the_whole_step():
    compiled = decode(make_student().cuda(), compile_config=CompileConfig(fullgraph=True))
    assert_close("logits", *compiled, 1e-4)


def synchronisations(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


@pytest.mark.parametrize("variant", ["gated", "loglinear", "gated-4bit"])
def test_a_forward_call_waits_for_the_device_at_most_once(variant):
    student = make_student("llama", variant).cuda()
    ids, mask = (x.cuda() for x in padded([random_ids(1, n)[0] for n in (40, 9)], "left"))
    cache = cache_of(student(ids))
    for allowed, call in (
        (0, lambda: student(ids)),
        (0, lambda: student(ids[:, :1], past_key_values=cache)),
        (1, lambda: student(ids, attention_mask=mask, past_key_values=cache)),
    ):
        call()
        assert len(found := synchronisations(call)) == allowed, found
