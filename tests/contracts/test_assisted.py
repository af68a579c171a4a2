"""Assisted and prompt-lookup decoding, and the `crop` that they rest on."""

import copy

import pytest
import torch

from support import bundled
from support.numerics import DEVICE
from support.students import VARIANTS, assert_same, make_student, padded, random_ids, spec_of
from support.tiny import make_teacher

pytestmark = pytest.mark.usefixtures("no_grad")

NEW = {"max_new_tokens": 16, "min_new_tokens": 16}


@pytest.fixture(scope="module", params=VARIANTS)
def student(request):
    return make_student("llama", request.param).to(DEVICE)


@pytest.fixture
def crops(monkeypatch):
    """How many tokens each rewind takes back."""
    counts, rewind = [], bundled.model.History.rewind
    monkeypatch.setattr(bundled.model.History, "rewind", lambda *args: counts.append(args[2]) or rewind(*args))
    return counts


def drafting(model):
    model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    return model


@pytest.mark.parametrize("role", ["target", "draft", "lookup"])
def test_assisted_decoding_gives_the_greedy_tokens(student, role, crops):
    teacher, ids = make_teacher("llama").to(DEVICE), random_ids(1, 7).repeat(1, 2).to(DEVICE)
    target, options = {
        "target": (student, {"assistant_model": drafting(teacher)}),
        "draft": (teacher, {"assistant_model": drafting(student)}),
        "lookup": (student, {"prompt_lookup_num_tokens": 4}),
    }[role]
    assert torch.equal(target.generate(ids, **NEW, **options), target.generate(ids, **NEW))
    assert max(crops) > 1


@pytest.mark.parametrize(
    "family",
    [
        "gemma2",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma4", "gpt_oss", "llama4_text", "qwen3_vl")),
    ],
)
def test_one_student_drafts_for_another(family):
    target, draft = (make_student(family, "gated", seed=seed) for seed in (0, 1))
    ids = random_ids(1, 20)
    assert torch.equal(target.generate(ids, **NEW, assistant_model=drafting(draft)), target.generate(ids, **NEW))


def test_a_cropped_cache_is_as_if_the_tokens_had_never_come(student, monkeypatch):
    monkeypatch.setattr(bundled.model, "MAX_ROLLBACK", 10)
    monkeypatch.setattr(bundled.model, "_ROLLBACK_MARGIN", 2)
    ids, mask = (x.to(DEVICE) for x in padded([random_ids(1, length)[0] for length in (60, 41)], "middle"))
    expected, cache = (
        student(ids, attention_mask=mask).logits,
        bundled.model.StudentCache(spec_of(student)),
    )
    cache.activate_past_recording()
    for start, stop, wrong in [(0, 0, 3), (0, 30, 9), (30, 31, 0), (31, 31, 1), (31, 45, 10), (45, 60, 2)]:
        part = torch.cat([ids[:, start:stop], random_ids(2, wrong, seed=stop).to(DEVICE)], 1)
        part_mask = torch.nn.functional.pad(mask[:, :stop], (0, wrong), value=1)
        logits = student(part, attention_mask=part_mask, past_key_values=cache).logits[:, : stop - start]
        real = mask[:, start:stop].bool()
        assert_same(logits[real], expected[:, start:stop][real])
        cache = copy.deepcopy(cache)
        cache.crop(-wrong)
        assert cache.get_seq_length() == stop

    with pytest.raises(ValueError, match="cannot be cropped by 30 tokens"):
        cache.crop(-30)
    assert cache.get_seq_length() == 60
