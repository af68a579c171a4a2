"""`torch.compile(fullgraph=True)` on the whole model."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.numerics import DEVICE, assert_close
from support.students import cache_of, make_student, padded, random_ids
from support.tiny import make_teacher

BACKENDS = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture(scope="module")
def student():
    # A copy, which must run on its own mixers.
    return copy.deepcopy(make_student(teacher=make_teacher("llama", num_hidden_layers=1), variant="gated-kept")).to(
        DEVICE
    )


@BACKENDS
def test_training_on_padded_and_packed_sequences(student, backend):
    position_ids, mask = padded([torch.arange(24) % 15, torch.arange(17)], "right")
    ids = random_ids(2, 24)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": position_ids, "labels": ids}

    def gradients(model):
        student.zero_grad()
        loss = model(**{name: x.to(DEVICE) for name, x in inputs.items()}).loss
        loss.backward()
        return {name: w.grad for name, w in student.named_parameters() if w.grad is not None} | {"loss": loss}

    expected, actual = gradients(student), gradients(torch.compile(student, fullgraph=True, backend=backend))
    assert any(".mixer." in name for name in expected)
    for name, wanted in expected.items():
        assert_close(name, actual[name], wanted, 1e-4)


@BACKENDS
@torch.no_grad()
def test_prefill_and_decoding_through_a_cache(student, backend):
    compiled, ids = torch.compile(student, fullgraph=True, backend=backend), random_ids(2, 30).to(DEVICE)
    cache, parts = None, []
    for part in ids.split([18, 9, 1, 1, 1], 1):
        output = compiled(part, past_key_values=cache)
        cache = cache_of(output)
        parts.append(output.logits)
    assert_close("logits", torch.cat(parts, 1), student(ids).logits, 1e-4)


def test_a_plain_call_with_gradients_left_on(student):
    ids = random_ids(1, 20).to(DEVICE)
    assert_close(
        "logits", torch.compile(student, fullgraph=True, backend="aot_eager")(ids).logits, student(ids).logits, 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("gemma2", "loglinear-kept"),
        ("gpt_oss", "gated-kept"),
        ("gemma3", "gated"),
        ("qwen3_vl", "gated"),
        ("gpt2", "mamba2"),
        ("llama", "gated-4bit"),
    ],
)
@torch.no_grad()
def test_other_families_and_kinds(family, variant):
    student = make_student(family, variant)
    if family == "gpt_oss":  # Its eager experts loop on the host.
        student.set_experts_implementation("batched_mm")
    ids, mask = padded([random_ids(1, length)[0] for length in (24, 17)], "left")
    compiled = torch.compile(student, fullgraph=True, backend="aot_eager")
    assert_close("logits", compiled(ids, attention_mask=mask).logits, student(ids, attention_mask=mask).logits, 1e-4)


@pytest.mark.slow
def test_dropout_in_a_mixer_drops_the_same_values_in_the_backward_pass():
    student = make_student(teacher=make_teacher("llama", num_hidden_layers=1), variant="delta")
    model = get_peft_model(student, LoraConfig(lora_dropout=0.5, init_lora_weights=False)).train()
    compiled, ids = torch.compile(model, fullgraph=True, backend="aot_eager"), random_ids(1, 20)
    weight = student.model.layers[0].self_attn.mixer.out_proj.lora_A.default.weight

    def loss():
        torch.manual_seed(0)
        return compiled(ids, labels=ids).loss

    before = loss()
    (gradient,) = torch.autograd.grad(before, weight)
    weight.data += 1e-3 * gradient / gradient.norm()
    assert (loss() - before).item() == pytest.approx(1e-3 * gradient.norm().item(), rel=0.05)
