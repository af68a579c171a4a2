"""What a forward pass owes its caller, in every family."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from linconvert.convert.families import finish_logits, student_family
from linconvert.linattn.modeling.attention import attention_modules
from linconvert.methods import get_method
from support import bundled
from support.students import CASES, TOY_VARIANTS, assert_same, cache_of, make_student, padded, random_ids, save_student
from support.tiny import SHAPE, make_teacher

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.parametrize(("family", "variant"), CASES)]


def test_equals_the_teacher_until_a_token_leaves_the_window(family, variant):
    ids = random_ids(2, 60)
    model = make_student(family, variant)
    student, teacher, spec = model(ids).logits, make_teacher(family)(ids).logits, model.base_model.hooks.spec
    exact = get_method(spec.kind).exact_length(spec)
    assert exact == (0 if variant in TOY_VARIANTS else SHAPE["sinks"] + SHAPE["window"])
    assert_same(student[:, :exact], teacher[:, :exact])
    assert (student - teacher)[:, exact:].abs().max() > 1e-2


def test_teacher_mode_is_the_teacher_at_any_length(family, variant):
    if variant == "toy-attention":
        pytest.skip("this student does not have its teacher's projections")
    student, ids = make_student(family, variant), random_ids(2, 60)
    for attention in attention_modules(student):
        attention.controller.mode = "teacher"
    assert_same(student(ids).logits, make_teacher(family)(ids).logits)


def test_the_family_row_names_every_part(family, variant):
    student, ids = make_student(family, variant), random_ids(2, 30)
    row, whole = student_family(student.config), student(ids, output_hidden_states=True)
    hidden = whole.hidden_states[0]
    for block in student.get_submodule(row.blocks):
        hidden = block(hidden)
    logits = student.get_submodule(row.head)(student.get_submodule(row.final_norm)(hidden))
    assert_same(finish_logits(student.config, logits), whole.logits)


def test_a_cache_continues_by_any_number_of_tokens(family, variant):
    student, ids = make_student(family, variant), random_ids(2, 70)
    cache = DynamicCache()
    parts = [student(part, past_key_values=cache).logits for part in ids.split([1, 1, 5, 1, 30, 1, 1, 1, 28, 1], 1)]
    assert_same(torch.cat(parts, 1), student(ids, use_cache=False).logits)
    assert cache.get_seq_length() == 70


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_padding_gives_each_row_what_it_gives_alone(family, variant, side):
    student = make_student(family, variant)
    rows = [random_ids(1, length, seed=length)[0] for length in (50, 3, 27)]
    ids, mask = padded(rows, side)
    whole = student(ids, attention_mask=mask).logits

    # Here some pieces hold nothing but padding for a row.
    cache, parts = None, []
    for first, last in [(0, 10), (10, 11), (11, 40), (40, 41), (41, 50)]:
        output = student(ids[:, first:last], attention_mask=mask[:, :last], past_key_values=cache)
        cache = cache_of(output)
        parts.append(output.logits)

    assert whole.isfinite().all()
    for i, row in enumerate(rows):
        alone = student(row[None]).logits[0]
        assert_same(whole[i, mask[i].bool()], alone)
        assert_same(torch.cat(parts, 1)[i, mask[i].bool()], alone)


def test_packed_documents_do_not_leak(family, variant):
    student, ids = make_student(family, variant), random_ids(2, 50)
    lengths = [[30, 1, 19], [5, 39]]
    position_ids, mask = padded([torch.cat([torch.arange(n) for n in row]) for row in lengths], "right")
    packed = student(ids, attention_mask=mask, position_ids=position_ids).logits
    for i, row in enumerate(lengths):
        alone = [student(document[None]).logits[0] for document in ids[i, : sum(row)].split(row)]
        assert_same(packed[i, : sum(row)], torch.cat(alone))
    assert_same(student(ids[:1], position_ids=position_ids[:1]).logits, packed[:1])


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_long_prompt_is_taken_in_pieces(family, variant, use_cache, monkeypatch):
    student = make_student(family, variant)
    ids, mask = padded([random_ids(1, length)[0] for length in (49, 20)], "left")
    whole = student(ids, attention_mask=mask).logits

    monkeypatch.setattr(bundled.model.BaseHooks, "piece_values", 0)
    monkeypatch.setattr(bundled.model.BaseHooks, "shortest_piece", 16)
    columns = []
    attention_modules(student)[0].register_forward_hook(lambda _, __, output: columns.append(output[0].shape[1]))
    output = student(ids, attention_mask=mask, use_cache=use_cache)
    assert columns == [16, 16, 16, 1]
    assert len(output) == 1 + use_cache
    assert_same(output.logits[mask.bool()], whole[mask.bool()])
    assert_same(student(ids, attention_mask=mask, logits_to_keep=18).logits, whole[:, -18:])


def test_saving_and_loading_keeps_the_logits(family, variant, tmp_path):
    student, ids = make_student(family, variant), random_ids(2, 40)
    loaded = type(student).from_pretrained(save_student(student, tmp_path), attn_implementation="sdpa")
    assert_same(loaded(ids).logits, student(ids).logits)
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
