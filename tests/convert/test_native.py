"""`export --format native`: stock transformers classes give the conversion's logits."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from linconvert import api
from linconvert.common.errors import Failure, UserError
from linconvert.convert.config import read_spec, teacher_config
from linconvert.convert.families import make_spec
from linconvert.convert.targets.fit import export_warnings, find_host
from linconvert.convert.targets.qwen3_5 import Qwen3_5
from support import tiny
from support.converting import contents, linconvert, logits, refusal
from support.stock import CASES, LLAMA_3, convert_case


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    return convert_case(CASES["llama as qwen3.5"], tmp_path_factory.mktemp("delta"), torch.bfloat16)


@pytest.mark.parametrize("case", CASES)
def test_the_stock_model_is_the_conversion(case, tmp_path):
    folder = convert_case(CASES[case], tmp_path)
    out = api.export(folder, out=tmp_path / "out")

    assert not list(out.rglob("*.py"))
    model, loading = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert type(model).__module__.startswith("transformers.models.")
    assert not any(loading.values())
    find_host(teacher_config(folder), read_spec(folder), False).prepare_reference(model)
    torch.testing.assert_close(logits(model, 80), logits(folder, 80), rtol=1e-3, atol=1e-3)
    ids = AutoTokenizer.from_pretrained(out)("two kites", return_tensors="pt").input_ids
    assert ids[0].tolist() == tiny.make_tokenizer().encode("two kites")
    greedy = {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(ids, **greedy).tolist() == api.load(folder, dtype="float32").generate(ids, **greedy).tolist()


def test_the_config_has_the_keys_that_other_engines_read(delta, tmp_path):
    granite = api.export(convert_case(CASES["llama 3.1 as granite"], tmp_path), out=tmp_path / "granite")
    expected = {
        "layer_types": ["mamba", "attention"],
        "rope_theta": 5e5,
        "embedding_multiplier": 1,
        "logits_scaling": 1,
    }
    assert json.loads((granite / "config.json").read_text()).items() >= expected.items()
    card = (granite / "README.md").read_text()
    assert all(words in card for words in ("before 5.23", "0.5.23", "--mamba-ssm-cache-dtype float32"))
    assert "trust_remote_code" not in card
    qwen = json.loads((api.export(delta, out=tmp_path / "qwen") / "config.json").read_text())
    assert qwen.items() >= {"full_attention_interval": 2, "partial_rotary_factor": 1, "dtype": "bfloat16"}.items()


def test_bfloat16_holds_qwens_norms_exactly_however_small(delta, tmp_path):
    weights = load_file(api.export(delta, out=tmp_path / "out") / "model.safetensors")
    norms = torch.cat([tensor for name, tensor in weights.items() if "layernorm" in name or "q_norm" in name])
    assert torch.equal(norms.bfloat16().float(), norms)


def test_uneven_layers_make_sglang_fail_and_are_named(tmp_path):
    folder = convert_case(CASES["qwen3 as qwen3.5"]._replace(keep=(0,)), tmp_path)
    out = api.export(folder, out=tmp_path / "out")
    assert "full_attention_interval" not in (out / "config.json").read_text()
    assert "evenly spaced" in (out / "README.md").read_text()


def test_a_wrong_export_is_not_kept_and_replaces_nothing(delta, tmp_path, monkeypatch):
    out = api.export(delta, out=tmp_path / "out")
    before = contents(out)
    monkeypatch.setattr(Qwen3_5, "final_norm", lambda _, weight: weight.float() - 0.98)
    for target in (out, tmp_path / "new"):
        with pytest.raises(Failure, match="logits differ"):
            api.export(delta, out=target, overwrite=True)
    assert contents(out) == before
    assert not (tmp_path / "new").exists()


def test_only_an_earlier_export_is_replaced(delta, student, here):
    assert "Wrote tiny-native" in linconvert("export", delta).stderr
    (here / "tiny-native/notes.txt").write_text("mine")
    assert "--overwrite" in refusal("export", delta)
    assert "is in use" in refusal("export", delta, "--out", delta, "--overwrite")
    assert "native or gguf" in refusal("export", delta, "--format", "onnx")
    assert "--to mamba2 or --to delta" in refusal("export", student)
    linconvert("export", delta, "--format", "gguf", "--out", "tiny-native", "--overwrite")
    names = set(contents(here / "tiny-native"))
    assert {"notes.txt", "linconvert-gguf.json"} <= names
    assert not {"config.json", "model.safetensors", "linconvert-native.json"} & names


@pytest.mark.parametrize(
    ("family", "config", "kind", "expected"),
    [
        ("qwen3", {}, "mamba2", "no norm on queries and keys. --to delta would fit"),
        ("qwen2", {}, "delta", "no biases. --to mamba2 would fit"),
        ("llama", LLAMA_3, "delta", "--format gguf` will refuse.*llama3 RoPE.*--to mamba2 would fit"),
        ("llama", {"head_dim": 32}, "mamba2", "fill the hidden size exactly. --to delta would fit"),
        ("mistral", {"sliding_window": 400}, "mamba2", "no sliding window. It would fit with no softmax layer"),
        ("smollm3", {}, "mamba2", "the same RoPE"),
        ("phi3", {}, "delta", "longrope"),
        ("qwen3_moe", {"norm_topk_prob": False}, "delta", "renormalises.*No kind would fit"),
        ("gemma", {}, "delta", "not of its form. No kind would fit"),
        ("gpt2", {}, "mamba2", "not of its form"),
        ("qwen3", {}, "delta", "SGLang.*may refuse.*3::4"),
        ("llama", LLAMA_3, "mamba2", None),
        ("gemma", {}, "loglinear-mamba2", None),
    ],
)
def test_what_a_host_cannot_hold_is_known_from_the_config(family, config, kind, expected):
    teacher = tiny.teacher_config(family, **config)
    warnings = export_warnings(teacher, make_spec(teacher, kind), undecided=True)
    assert re.search(expected, warnings[0]) if expected else not warnings


def test_swap_tells_a_teacher_that_does_not_fit_and_export_refuses_it(tmp_path, here):
    teacher = tiny.save_teacher("qwen3", tmp_path / "teacher")
    for flags in (["--dry-run"], []):
        told = linconvert("swap", teacher, "--to", "mamba2", "--keep-layers", "1", *flags).stderr
        assert "--to delta would fit" in told
    assert "--to delta would fit" in refusal("export", "teacher-mamba2")


def test_each_format_is_pushed_to_a_repository_of_its_own(delta, hub, tmp_path):
    native, gguf = (api.export(delta, format=name, out=tmp_path / name) for name in ("native", "gguf"))
    for folder in (native, gguf):
        api.push(folder, f"someone/{folder.name}")
        files = hub.repos[f"someone/{folder.name}"].files
        assert files.keys() == contents(folder).keys()
        assert f"someone/{folder.name}" in files["README.md"].decode()
        assert "OWNER" not in files["README.md"].decode()
        assert not [name for name, content in files.items() if str(delta.parent).encode() in content]
    for folder in (gguf, delta):
        with pytest.raises(UserError, match="in another format"):
            api.push(folder, "someone/native")
    api.push(gguf, "someone/native", overwrite=True)
    assert hub.repos["someone/native"].files.keys() == contents(gguf).keys()
    for folder, name in ((gguf, "model-Q8_0.gguf"), (native, "tokenizer.json")):
        damaged = shutil.copytree(folder, tmp_path / f"damaged-{folder.name}")
        (damaged / name).write_bytes((folder / name).read_bytes()[:-9])
        with pytest.raises(UserError, match=r"cut short|no tokenizer"):
            api.push(damaged, f"someone/{folder.name}")
