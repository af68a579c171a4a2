"""What a forward pass owes its caller, in every family."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from linconvert.linattn.modeling.attention import attention_modules
from linconvert.methods import get_method
from support import bundled
from support.students import (
    CASES,
    RECURRENT_VARIANTS,
    TOY_VARIANTS,
    assert_same,
    cache_of,
    make_student,
    padded,
    random_ids,
    save_student,
    spec_of,
)
from support.tiny import SHAPE, make_teacher

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.parametrize(("family", "variant"), CASES)]


def test_equals_the_teacher_until_a_token_leaves_the_window(family, variant):
    ids = random_ids(2, 60)
    model = make_student(family, variant)
    student, teacher, spec = model(ids).logits, make_teacher(family)(ids).logits, spec_of(model)
    exact = get_method(spec.kind).exact_length(spec)
    assert exact == (0 if variant in TOY_VARIANTS | RECURRENT_VARIANTS else SHAPE["sinks"] + SHAPE["window"])
    assert_same(student[:, :exact], teacher[:, :exact])
    assert (student - teacher)[:, exact:].abs().max() > 1e-2


def test_teacher_mode_is_the_teacher_at_any_length(family, variant):
    if variant in ("toy-attention", *RECURRENT_VARIANTS):
        pytest.skip("this student does not have its teacher's projections")
    student, ids = make_student(family, variant), random_ids(2, 60)
    for attention in attention_modules(student):
        attention.controller.mode = "teacher"
    assert_same(student(ids).logits, make_teacher(family)(ids).logits)


def tolerance_in_parts(family):
    """Read in parts, a Qwen3.5 teacher itself differs from one pass by up to 9e-5."""
    return 2e-4 if family.startswith("qwen3_5") else None


def test_a_cache_continues_by_any_number_of_tokens(family, variant):
    student, ids = make_student(family, variant), random_ids(2, 70)
    cache = DynamicCache()
    parts = [student(part, past_key_values=cache).logits for part in ids.split([1, 1, 5, 1, 30, 1, 1, 1, 28, 1], 1)]
    assert_same(torch.cat(parts, 1), student(ids, use_cache=False).logits, tolerance_in_parts(family))
    assert cache.get_seq_length() == 70


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_padding_gives_each_row_what_it_gives_alone(family, variant, side):
    student = make_student(family, variant)
    hybrid = bundled.model.text_model(student).hooks.hybrid
    if side == "middle" and hybrid:
        pytest.skip("the teacher's own recurrent layers count padding between tokens")
    rows = [random_ids(1, length, seed=length)[0] for length in (50, 3, 27)]
    ids, mask = padded(rows, side)
    whole = student(ids, attention_mask=mask).logits

    # Here some chunks hold nothing but padding for a row. transformers' recurrent layers do not mask a lone token.
    cache, parts = None, []
    for first, last in itertools.pairwise([0, 10, 40, 50] if hybrid else [0, 10, 11, 40, 41, 50]):
        output = student(ids[:, first:last], attention_mask=mask[:, :last], past_key_values=cache)
        cache = cache_of(output)
        parts.append(output.logits)

    assert whole.isfinite().all()
    for i, row in enumerate(rows):
        alone = student(row[None]).logits[0]
        assert_same(whole[i, mask[i].bool()], alone)
        assert_same(torch.cat(parts, 1)[i, mask[i].bool()], alone, tolerance_in_parts(family))


def test_packed_documents_do_not_leak(family, variant):
    student, ids = make_student(family, variant), random_ids(2, 50)
    lengths = [[30, 1, 19], [5, 39]]
    position_ids, mask = padded([torch.cat([torch.arange(n) for n in row]) for row in lengths], "right")
    if bundled.model.text_model(student).hooks.hybrid:
        with pytest.raises(ValueError, match="would not keep packed documents apart"):
            student(ids, attention_mask=mask, position_ids=position_ids)
        return
    packed = student(ids, attention_mask=mask, position_ids=position_ids).logits
    for i, row in enumerate(lengths):
        alone = [student(document[None]).logits[0] for document in ids[i, : sum(row)].split(row)]
        assert_same(packed[i, : sum(row)], torch.cat(alone))
    assert_same(student(ids[:1], position_ids=position_ids[:1]).logits, packed[:1])


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_long_prompt_is_taken_in_chunks(family, variant, use_cache, monkeypatch):
    student = make_student(family, variant)
    ids, mask = padded([random_ids(1, length)[0] for length in (49, 20)], "left")
    whole = student(ids, attention_mask=mask).logits

    monkeypatch.setattr(bundled.model.BaseHooks, "chunk_elements", 0)
    monkeypatch.setattr(bundled.model.BaseHooks, "shortest_chunk", 16)
    lengths = []
    attention_modules(student)[0].register_forward_hook(lambda _, __, output: lengths.append(output[0].shape[1]))
    output = student(ids, attention_mask=mask, use_cache=use_cache)
    assert lengths == [16, 16, 16, 1]
    assert len(output) == 1 + use_cache
    assert_same(output.logits[mask.bool()], whole[mask.bool()])
    assert_same(student(ids, attention_mask=mask, logits_to_keep=18).logits, whole[:, -18:])


def test_saving_and_loading_keeps_the_logits(family, variant, tmp_path):
    student, ids = make_student(family, variant), random_ids(2, 40)
    loaded = type(student).from_pretrained(save_student(student, tmp_path), attn_implementation="sdpa")
    assert_same(loaded(ids).logits, student(ids).logits)
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
