"""The self-check passes a family that we read correctly, and refuses every way of misreading one."""

from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from linconvert.common.errors import UserError
from linconvert.convert import families
from linconvert.convert.check import TOLERANCE, check_swap
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.families import make_spec
from linconvert.linattn.mixer.hybrid import Mixer
from linconvert.linattn.spec import Rotation
from support.converting import swap_tiny
from support.tiny import SHAPE, make_teacher, make_tokenizer, save_teacher, teacher_config


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Freshly initialised, so that on text its logits are near 0, far from its softcap, and hide every mistake."""
    folder = tmp_path_factory.mktemp("gemma")
    config = teacher_config("gemma2", attn_logit_softcapping=50.0, sliding_window=300)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return Checkpoint(folder)


def with_layer(spec, index, **changes):
    return replace(spec, layers=tuple(replace(x, **changes) if i == index else x for i, x in enumerate(spec.layers)))


def with_rotation(spec, change, gain=1.0):
    return replace(spec, rotations=(Rotation(tuple(change(spec.rotations[0].frequencies)), gain),))


MISREADINGS = {
    "scale": (1, lambda spec: with_layer(spec, 1, scale=spec.layers[1].scale * 1.05)),
    "no softcap": (1, lambda spec: with_layer(spec, 1, softcap=None)),
    "other softcap": (1, lambda spec: with_layer(spec, 1, softcap=30.0)),
    "no sliding window": (0, lambda spec: with_layer(spec, 0, reach=None)),
    "sliding window on a full layer": (1, lambda spec: with_layer(spec, 1, reach=300)),
    "no rotation": (0, lambda spec: with_rotation(spec, lambda _: ())),
    "partial rotation": (0, lambda spec: with_rotation(spec, lambda f: f[:4])),
    "slowest frequency": (0, lambda spec: with_rotation(spec, lambda f: (*f[:-1], f[-1] * 8))),
    "rotation's gain": (0, lambda spec: with_rotation(spec, lambda f: f, gain=1.05)),
}


@pytest.mark.parametrize("shape", [SHAPE, {"window": 0}, SHAPE | {"kind": "loglinear", "keep_layers": [0]}])
def test_a_correct_reading_passes(gemma, shape):
    assert check_swap(gemma, make_spec(gemma.config, **shape), make_tokenizer()) < 1e-4


@pytest.mark.parametrize("name", MISREADINGS)
def test_a_misreading_is_refused(gemma, name):
    layer, misread = MISREADINGS[name]
    with pytest.raises(UserError, match=f"layer {layer}'s attention"):
        check_swap(gemma, misread(make_spec(gemma.config, **SHAPE)), make_tokenizer())


def test_a_teacher_that_magnifies_rounding_passes_but_its_misreading_does_not(tmp_path):
    model = make_teacher("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    # A large bias on dimensions that hardly turn adds the same huge number to every logit.
    for projection in (model.model.layers[1].self_attn.q_proj, model.model.layers[1].self_attn.k_proj):
        projection.bias.data.view(-1, 16)[:, 7] = 1500
        projection.weight.data.view(-1, 16, 64)[:, 7] = 0
    model.save_pretrained(tmp_path)
    teacher = Checkpoint(tmp_path)
    spec = make_spec(teacher.config, **SHAPE)
    rounded, misread = (with_layer(spec, 1, scale=spec.layers[1].scale * factor) for factor in (1 + 2e-7, 1.3))
    assert check_swap(teacher, rounded, make_tokenizer()) > TOLERANCE
    with pytest.raises(UserError, match="layer 1's attention"):
        check_swap(teacher, misread, make_tokenizer())


def test_a_setting_that_the_family_ignores_does_not_fail_the_check(tmp_path):
    teacher = Checkpoint(save_teacher("llama4_text", tmp_path, sliding_window=400))
    assert check_swap(teacher, make_spec(teacher.config, **SHAPE), make_tokenizer()) < 1e-4


def test_the_check_runs_the_mixer_even_without_a_window(gemma, monkeypatch):
    forward = Mixer.forward
    monkeypatch.setattr(Mixer, "forward", lambda *arguments, **named: 1.01 * forward(*arguments, **named))
    with pytest.raises(UserError, match=r"layer 0's attention is 1\.0% off"):
        check_swap(gemma, make_spec(gemma.config, window=0), make_tokenizer())


@pytest.mark.parametrize("mistake", [{"sliding": "never"}, {"rotary": None}])
def test_a_family_whose_row_is_wrong_is_never_exported(mistake, tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "mistral", replace(families.FAMILIES["mistral"], **mistake))
    folder = save_teacher("mistral", tmp_path / "teacher")
    with pytest.raises(UserError, match="cannot be converted: after the swap, layer 0's attention"):
        swap_tiny(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
