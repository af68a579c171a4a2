"""Loading an export: its other heads, overrides of its config, and what it leaves as it was."""

import cProfile
import sys

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from support import bundled
from support.students import assert_same, make_student, padded, random_ids, save_student
from support.tiny import FAMILIES, FAMILY_CASES, make_teacher

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize(
    "family",
    [pytest.param(family, marks=() if family in ("llama", "gpt2") else pytest.mark.slow) for family in FAMILIES],
)
def test_a_backbone_and_a_classifier_run_the_mixers(family, tmp_path):
    student = make_student(family, "gated-kept")
    if "AutoModelForSequenceClassification" not in student.config.auto_map:
        assert family == "llama4"  # transformers has no such class for its teacher either.
        return
    folder, rows = save_student(student, tmp_path / "student"), [random_ids(1, length)[0] for length in (30, 21)]
    ids, mask = padded(rows, "left")
    hidden = bundled.model.text_model(student)(input_ids=ids, attention_mask=mask).last_hidden_state

    backbone = AutoModel.from_pretrained(folder, trust_remote_code=True)
    assert_same(backbone(ids, attention_mask=mask).last_hidden_state, hidden)
    classifier = AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True, num_labels=3)
    scores = classifier(ids, attention_mask=mask).logits
    assert scores.shape == (2, 3)
    assert_same(scores, classifier.score(hidden[:, -1]))

    classifier.save_pretrained(tmp_path / "reward")
    again = AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward", trust_remote_code=True)
    assert_same(again(ids, attention_mask=mask).logits, scores)


@pytest.mark.parametrize(
    ("family", "named", "override"),
    [
        ("qwen2", "rope_parameters", {"rope_parameters": FAMILIES["qwen2"]["rope_parameters"] | {"factor": 16.0}}),
        ("llama", "rope_parameters", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("mistral", "sliding_window", {"sliding_window": None}),
        ("mixtral", "sliding_window", {"sliding_window": 30}),
        ("gemma2", "attn_logit_softcapping", {"attn_logit_softcapping": None}),
        ("gemma2", "scale", {"query_pre_attn_scalar": 7}),
    ],
)
def test_an_override_is_refused_and_an_edit_is_not_ignored_in_silence(family, named, override, tmp_path):
    student = make_student(family)
    with pytest.raises(ValueError, match=f"{next(iter(override))} cannot be overridden"):
        type(student).from_pretrained(save_student(student, tmp_path), **override)
    student.config.update(override)
    with pytest.warns(UserWarning, match=f"{named} in this model's config is not what"):
        type(student)(student.config)


@pytest.mark.filterwarnings("error:.*is not what it was converted with")
@pytest.mark.parametrize("family", FAMILY_CASES)
def test_an_unchanged_config_gives_no_warning_in_half_precision(family):
    student = make_student(family)
    with torch.device("meta"):
        narrow = type(student)._from_config(student.config, dtype=torch.float16)
    assert len({bundled.model.text_model(model).hooks.mrope_axes for model in (narrow, student)}) == 1


def test_a_kept_layer_of_a_yarn_teacher_sees_its_whole_range():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
    teacher, ids = make_teacher("qwen2", max_position_embeddings=16, rope_parameters=yarn), random_ids(1, 64)
    student = make_student(teacher=teacher, keep_layers=[0], max_distance=64)
    assert_same(*(model(ids, output_hidden_states=True).hidden_states[1] for model in (student, teacher)))


def test_loading_patches_nothing_of_the_family(tmp_path):
    teacher = make_teacher("olmo2")
    family, attention = sys.modules[type(teacher).__module__], type(teacher.model.layers[0].self_attn)
    folder = save_student(make_student("olmo2"), tmp_path)
    AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)(random_ids(1, 12))
    for function in (family.apply_rotary_pos_emb, attention.forward):
        assert function.__globals__["__name__"].startswith("transformers.")


@pytest.mark.parametrize("family", ["llama", "gpt_neox", pytest.param("gemma4_text", marks=pytest.mark.slow)])
def test_the_familys_rope_is_skipped_in_the_student_alone(family):
    def calls(model):
        with cProfile.Profile() as profile:
            model(random_ids(1, 12))
        return {getattr(entry.code, "co_name", None) for entry in profile.getstats()}

    assert "rotate_half" not in calls(make_student(family))
    assert "rotate_half" in calls(make_teacher(family))
