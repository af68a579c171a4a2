"""Downloads and pushes, through the real client, against the stand-in."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from linconvert import api
from linconvert.common.errors import Failure, UserError
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.hub import push
from linconvert.convert.load import find_teacher
from support.converting import BRIEF, SHAPE_FLAGS, contents, edit_json, linconvert, logits, refusal, swap_tiny
from support.hub import TOKEN
from support.runs import write_text
from support.tiny import make_teacher, save_teacher


def test_a_sharded_teacher_is_pinned_to_its_commit_and_found_again_offline(hub, here, tmp_path, monkeypatch):
    folder = save_teacher("llama", tmp_path / "teacher", max_shard_size="150KB")
    for other_format in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx", "train.py"):
        (folder / other_format).write_text("unused")
    first = hub.publish("maker/tiny", folder).head

    linconvert("swap", "maker/tiny", *SHAPE_FLAGS)

    out = here / "tiny-gated"
    torch.testing.assert_close(logits(out), logits(make_teacher("llama")))
    assert not {"pytorch_model.bin", "consolidated.safetensors", "model.onnx", "train.py"} & set(hub.downloaded())
    assert f"revision: {first}" in (out / "recipe.yaml").read_text()
    hub.publish("maker/tiny", save_teacher("llama", tmp_path / "retrained", seed=1))
    assert find_teacher(out).source.revision == first
    hub.publish("maker/other", tmp_path / "retrained")
    linconvert("swap", "maker/other", "--recipe", out / "recipe.yaml", "--dry-run")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_teacher(out).source.revision == first
    assert "missing from the cache" in linconvert("swap", "maker/tiny", "--out", "again", *SHAPE_FLAGS).stderr
    assert (here / "again/model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "encoder"),
        ({"model_type": "deepseek_v32", "kv_lora_rank": 16}, "latent attention"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}, "not supported"),
    ],
)
def test_a_model_is_refused_from_its_config_alone(changes, reason, hub, here, teacher):
    edit_json(teacher / "config.json", **changes)
    hub.publish("maker/tiny", teacher)
    assert reason in refusal("swap", "maker/tiny")
    assert hub.downloaded() == ["config.json"]
    assert not list(here.iterdir())


def test_a_conversion_is_not_converted_again(hub, here, student):
    hub.publish("maker/done", student)
    assert "already converted" in refusal("convert", "maker/done")
    assert hub.downloaded() == ["config.json"]


def test_a_dry_run_reads_only_the_config(hub, here, llama):
    hub.publish("maker/tiny", llama)
    plan = linconvert("convert", "maker/tiny", "--dry-run", "--push-to-hub", "someone/x", *SHAPE_FLAGS).stdout
    assert "Parameters: 78.7K" in plan
    assert hub.downloaded() == ["config.json"]
    assert list(hub.repos) == ["maker/tiny"]
    assert not list(here.iterdir())


def test_too_little_disk_is_found_before_the_weights_are_downloaded(hub, here, llama, monkeypatch):
    hub.publish("maker/tiny", llama)
    usage = shutil.disk_usage(here)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "for the teacher's weights" in refusal("swap", "maker/tiny")
    assert hub.downloaded() == ["config.json"]


def test_what_the_hub_will_not_give_is_named(hub, here, llama, monkeypatch):
    hub.publish("maker/tiny", llama)
    hub.publish("maker/gated", llama, gated=True)
    hub.publish("maker/empty", here)
    hub.publish("maker/seen", llama)
    linconvert("swap", "maker/seen", "--dry-run", *SHAPE_FLAGS)
    assert "no such folder or Hub model" in refusal("swap", "maker/unknown")
    assert "is gated" in refusal("swap", "maker/gated")
    assert 'no revision "v9"' in refusal("swap", "maker/tiny", "--revision", "v9")
    assert "has no config.json" in refusal("swap", "maker/empty")
    assert "neither a folder nor an id" in refusal("swap", "./models/tiny/")
    hub.failures["/resolve/"] = 403
    assert "the Hub answered 403" in refusal("swap", "maker/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal("swap", "maker/tiny")
    assert "no weights in the cache" in refusal("swap", "maker/seen")
    assert not list(here.iterdir())


def test_a_push_sends_the_model_and_nothing_of_this_machine(hub, teacher, tmp_path):
    edit_json(teacher / "config.json", _name_or_path=str(teacher), trained_in=str(tmp_path / "runs"), token=TOKEN)
    edit_json(teacher / "tokenizer_config.json", special_tokens_map_file=str(tmp_path / "map.json"), token=TOKEN)
    data, out = write_text(tmp_path / "private-diary.jsonl"), tmp_path / "out"
    linconvert("convert", teacher, "--out", out, "--data", data, *SHAPE_FLAGS, *BRIEF)
    ours = {name for name in contents(out) if not name.startswith(".linconvert/")}
    for name in ("notes.txt", "upload.py", ".env", "data.json", "plots/mine.png", "adapters/notes.md"):
        (out / name).write_text(TOKEN)

    assert linconvert("push", out, "someone/tiny", "--private").stdout == f"{hub.url}/someone/tiny\n"

    repo = hub.repos["someone/tiny"]
    assert repo.private
    assert (
        set(repo.files) == ours >= {"adapters/adapter_model.safetensors", "plots/perplexity.png", "linconvert_model.py"}
    )
    text = json.loads(data.read_text().splitlines()[0])["text"][:30]
    for secret in (str(tmp_path), "private-diary", TOKEN, text):
        assert not [name for name, content in repo.files.items() if secret.encode() in content]
    card = repo.files["README.md"].decode()
    assert 'model="someone/tiny"' in card
    assert "| student |" in card


def test_a_failed_push_is_repeated_without_sending_the_weights_twice(hub, student):
    hub.failures["/blobs/"] = 418
    assert "repeat `linconvert push`" in linconvert("push", student, "someone/tiny", status=1).stderr
    hub.failures["/commit/"] = 418
    linconvert("push", student, "someone/tiny", status=1)
    assert hub.repos["someone/tiny"].files == {}
    hub.requests.clear()
    linconvert("push", student, "someone/tiny")
    assert hub.repos["someone/tiny"].files["model.safetensors"] == (student / "model.safetensors").read_bytes()
    assert "PUT" not in dict(hub.requests)


def test_old_files_do_not_shadow_new_ones(hub, student, llama, tmp_path):
    (student / "LICENSE").write_text("Added by the user.")
    linconvert("push", student, "tiny")
    hub.repos["someone/tiny"].files.update(dict.fromkeys(["paper.pdf", "added_tokens.json"], b"{}"))
    linconvert("push", swap_tiny(llama, tmp_path / "sharded", max_shard_size="200KB"), "someone/tiny")
    files = hub.repos["someone/tiny"].files
    assert not {"model.safetensors", "added_tokens.json"} & files.keys()
    assert {"model.safetensors.index.json", "paper.pdf", "LICENSE"} <= files.keys()


def test_a_push_that_would_do_harm_is_refused(hub, here, student, llama):
    repo = hub.publish("someone/tiny", llama)
    linconvert("swap", "someone/tiny", *SHAPE_FLAGS)
    assert "is the teacher" in refusal("push", "tiny-gated", "someone/tiny", "--overwrite")
    assert "not a conversion" in refusal("push", student, "someone/tiny")
    assert "is public" in refusal("push", student, "someone/tiny", "--private", "--overwrite")
    assert "not a repository id" in refusal("push", student, "a/b/c")
    assert "holds no converted model" in refusal("push", llama, "someone/new")
    assert len(repo.commits) == 1


def test_a_missing_token_is_found_before_the_work(hub, here, llama, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "hf auth login" in refusal("convert", llama, "--push-to-hub", "someone/tiny", *SHAPE_FLAGS)
    assert not list(here.iterdir())


def test_missing_write_access_is_found_before_the_work(hub, here, llama):
    hub.publish("other/tiny", here, writable=False)
    assert "may not write to other/tiny" in refusal("swap", llama, "--push-to-hub", "other/tiny", *SHAPE_FLAGS)
    assert not list(here.iterdir())


def test_a_busy_hub_is_tried_again_and_named(hub, student, monkeypatch):
    monkeypatch.setattr("linconvert.convert.hub.RETRY_SECONDS", (0, 0))
    for status, name in [(429, "rate limit was reached .429"), (503, "server error .503")]:
        hub.failures["/commit/"] = [status] * 3
        with pytest.raises(Failure, match=name):
            push(student, "someone/tiny")
    hub.failures |= {"/repos/create": [429, 500], "/auth-check": 502, "/commit/": [503, 429]}
    push(student, "someone/tiny")
    assert "model.safetensors" in hub.repos["someone/tiny"].files
    assert not hub.failures


def _cut(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tokenizer.json", Path.unlink, "no tokenizer"),
        ("tokenizer.json", _cut, "no tokenizer"),
        ("tokenizer_config.json", Path.unlink, "no tokenizer"),
        ("chat_template.jinja", _cut, "chat template"),
        ("generation_config.json", _cut, "not valid JSON"),
        ("modeling_student.py", Path.unlink, "is missing"),
        ("linconvert_kernels.py", Path.unlink, "is missing"),
        ("linconvert_torch.py", _cut, "cut short"),
        ("linconvert_torch.py", lambda path: path.write_text("# Nothing.\n"), "does not define"),
        ("linconvert_model.py", lambda path: path.write_text(path.read_text() + "<<<<<<< HEAD\n"), "not valid Python"),
        ("config.json", lambda path: edit_json(path, auto_map=None), "auto_map"),
        ("README.md", lambda path: path.write_text("Zoë", encoding="cp1252"), "not UTF-8"),
    ],
)
def test_a_damaged_model_never_reaches_the_hub(name, damage, message, hub, student):
    damage(student / name)
    with pytest.raises(UserError, match=message):
        push(student, "someone/tiny")
    assert not hub.requests


def test_a_push_removes_all_that_a_loader_or_an_engine_would_prefer(hub, student):
    old = (
        "mixer.py pytorch_model.bin pytorch_model.bin.index.json consolidated.safetensors params.json tekken.json "
        "tokenizer.model.v3 adapter_config.json adapter_model.safetensors hf_quant_config.json q4/old.gguf onnx/m.onnx"
    )
    others = {".gitattributes", "handler.py", "scripts/train.py", "training_args.bin", "results.json", "logo.png"}
    push(student, "someone/tiny")
    ours = set(hub.repos["someone/tiny"].files)
    hub.repos["someone/tiny"].files.update(dict.fromkeys([*old.split(), *others], b"old"))
    push(student, "someone/tiny")
    assert set(hub.repos["someone/tiny"].files) == ours | others


def test_no_form_of_local_path_is_published(hub, teacher, tmp_path):
    paths = [
        "/SECRET",
        "~SECRET/a",
        "C:/SECRET",
        "\\\\host\\SECRET",
        "s3://SECRET/a",
        "run --out=/SECRET",
        ["a", "/SECRET"],
    ]
    private = {f"a{i}": path for i, path in enumerate(paths)} | {"output_dir": "SECRET/run"}
    public = {"site": "https://example.org/a/b", "base": "owner/name", "stop_strings": ["/think"], "ratio": "1/2"}
    nested = {"stages": [{"data": "/SECRET", "steps": 3}], "weights": {"/SECRET/a": 1}}
    edit_json(teacher / "config.json", **private, **public, **nested)
    out = swap_tiny(teacher, tmp_path / "out")
    assert "SECRET" not in (out / "config.json").read_text()
    # As in a folder that an earlier version wrote.
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        edit_json(out / name, **private)
    push(out, "someone/tiny")
    files = hub.repos["someone/tiny"].files
    assert not [name for name, content in files.items() if b"SECRET" in content]
    assert json.loads(files["config.json"]).items() >= (public | {"stages": [{"steps": 3}]}).items()


@pytest.mark.parametrize(("status", "name"), [(429, "rate limit"), (503, "server error")])
def test_a_download_from_a_busy_hub_is_named_as_such(status, name, hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.failures["config.json"] = [status] * 50
    with pytest.raises(Failure, match=name):
        Checkpoint("someone/model")


def test_a_delta_model_converts_chats_and_is_pushed(hub, here, tmp_path):
    teacher, text = save_teacher("llama", tmp_path / "teacher"), write_text(tmp_path / "text.jsonl")
    linconvert("convert", teacher, "--to", "delta", "--keep-layers", "1::2", "--data", text, *BRIEF, "--out", "model")
    assert linconvert("chat", "model", "--prompt", "Hello", "--max-new-tokens", "4").stdout
    linconvert("push", "model", "someone/delta")
    torch.testing.assert_close(logits(api.load("someone/delta", device="cpu")), logits(here / "model"))
