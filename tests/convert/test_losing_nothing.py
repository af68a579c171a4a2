"""What an unlucky user meets: a teacher that changes, edits, refusals after much work, and damaged files."""

import errno
import gzip
import json
import os
import random
import resource
import shutil
import signal
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from linconvert import api
from linconvert.convert.card import published_card
from linconvert.convert.folder import is_finished
from linconvert.convert.integrity import require_unedited
from linconvert.convert.load import find_teacher
from linconvert.convert.provenance import saved_recipe, training_text_is_recorded
from linconvert.data import open_corpus, open_evaluation
from linconvert.distill import resume
from support.converting import BRIEF, SHAPE_FLAGS, contents, edit_json, linconvert, refusal, swap_tiny
from support.runs import assert_same, exported, prepared, write_text
from support.tiny import SHAPE, save_teacher

SETTINGS = {"tokens": 512, "seq_len": 64, "step_tokens": 128, "checkpoint_seconds": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "text.jsonl")


@pytest.fixture(scope="module")
def _trained(llama, data, tmp_path_factory):
    return api.convert(llama, out=tmp_path_factory.mktemp("trained") / "model", data=data, **SHAPE, **SETTINGS).folder


@pytest.fixture
def trained(_trained, tmp_path):
    return shutil.copytree(_trained, tmp_path / "trained")


def nudge(folder, name="model.layers.0.mlp.up_proj.weight"):
    """Changes one value in the middle of a weight."""
    weights = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    weights[name].view(-1)[weights[name].numel() // 2] += 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def error_line(*words, status):
    *_, line = linconvert(*words, status=status).stderr.splitlines()
    assert line.startswith("Error: ")
    return line


CHANGES = {
    "weights": nudge,
    "config": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
    "moved": lambda folder: folder.rename(folder.with_name("moved")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_teacher_that_changed_after_the_swap_is_refused(change, teacher, data, tmp_path):
    folder = swap_tiny(teacher, tmp_path / "student")
    CHANGES[change](teacher)
    before = contents(folder)
    for command in (("distill", folder, "--data", data, *BRIEF), ("eval", folder, "--data", data)):
        assert "--teacher" in refusal(*command)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ("moved", "layerwise"),
        ("weights", "export"),
        *(pytest.param(name, "layerwise", marks=pytest.mark.slow) for name in ("weights", "config")),
    ],
)
def test_a_teacher_that_changes_during_a_run_costs_no_work(change, stage, teacher, llama, data, _trained, tmp_path):
    folder, pending = swap_tiny(teacher, tmp_path / "student"), [CHANGES[change]]
    before = (folder / "model.safetensors").read_bytes()

    def strike(update):
        if update.stage == stage and update.done > update.total / 2 and pending:
            pending.pop()(teacher)

    with pytest.raises(api.UserError, match=r"changed or moved .* --teacher"):
        api.distill(folder, data=data, progress=strike, **SETTINGS)
    assert (folder / "model.safetensors").read_bytes() == before
    assert resume.read_position(folder) is not None

    assert_same(exported(api.distill(folder, teacher=llama).folder), exported(_trained))
    assert find_teacher(folder).source.folder == llama


@pytest.mark.parametrize("overwrite", [pytest.param(False, marks=pytest.mark.slow), True])
def test_convert_resumes_from_the_teachers_new_place(overwrite, teacher, data, tmp_path, capsys):
    def move(update):
        if update.stage == "layerwise" and update.done == update.total:
            CHANGES["moved"](teacher)

    settings = {"out": tmp_path / "student", "data": data, "overwrite": overwrite, **SHAPE, **SETTINGS}
    with pytest.raises(api.UserError, match="changed or moved"):
        api.convert(teacher, progress=move, **settings)
    assert is_finished(api.convert(tmp_path / "moved", **settings).folder)
    assert "Resuming the layerwise stage" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["model.embed_tokens.weight", "model.norm.weight", "model.layers.0.self_attn.v_proj.weight"]
)
def test_one_edited_value_anywhere_is_not_undone(name, trained):
    require_unedited(trained, find_teacher(trained))
    nudge(trained, name)
    assert f"would undo its {name}" in refusal("distill", trained)


def test_an_edit_of_the_mixers_during_a_run_is_not_undone(student, data):
    name = next(name for name in load_file(student / "model.safetensors") if ".mixer." in name)
    with pytest.raises(api.UserError, match="edited after it began"):
        api.distill(student, data=data, progress=lambda _: nudge(student, name), **SETTINGS)
    assert "edited after it began" in refusal("distill", student)
    assert not (student / "adapters").exists()


def test_the_old_model_stays_until_the_new_run_has_passed_its_checks(trained, llama, tmp_path):
    chance = random.Random(0)
    rows = "".join(json.dumps({"text": chance.randbytes(400).hex(" ", 3)}) + "\n" for _ in range(1500))
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(rows.encode())[:-1000])
    before, flags = contents(trained), ["--data", tmp_path / "cut.jsonl.gz", "--overwrite", *SHAPE_FLAGS, *BRIEF]
    for out in (trained, tmp_path / "new/model"):
        shown = linconvert("convert", llama, "--out", out, *flags, status=2).stderr
        assert "Self-check passed" in shown
        assert "cut.jsonl.gz" in shown.splitlines()[-1]
    assert contents(trained) == before
    assert not (tmp_path / "new").exists()


def test_a_wrong_teacher_is_refused_before_the_old_model_is_replaced(trained, llama, teacher, data):
    nudge(teacher)
    before = contents(trained)
    with pytest.raises(api.UserError, match="other weights"):
        api.convert(llama, out=trained, data=data, teacher=teacher, overwrite=True, **SHAPE, **SETTINGS)
    assert contents(trained) == before


def stop_at_the_last_step(update):
    if update.stage == "layerwise" and update.done == update.total:
        raise InterruptedError


def test_the_same_command_with_the_moved_teacher_resumes_every_time(teacher, data, tmp_path, capsys):
    settings = {"out": tmp_path / "student", "data": data, "progress": stop_at_the_last_step, **SHAPE, **SETTINGS}
    with pytest.raises(InterruptedError):
        api.convert(teacher, **settings)
    moved = CHANGES["moved"](teacher)
    for _ in range(2):
        with pytest.raises(InterruptedError):
            api.convert(teacher, teacher=moved, **settings)
    assert capsys.readouterr().err.count("Resuming the layerwise stage") == 2


def test_an_incomplete_checkpoint_is_named(student, data):
    with pytest.raises(InterruptedError):
        api.distill(student, data=data, progress=stop_at_the_last_step, **SETTINGS)
    position = resume.read_position(student)
    weights, state = (deepcopy(resume.read_tensors(student, part)) for part in ("weights", "state"))
    for parts in ((position, {}, state), (position, weights, {}), (replace(position, stage=9), weights, state)):
        resume.save(student, *parts)
        assert "checkpoint.safetensors is damaged" in error_line("distill", student, status=2)


def test_text_counts_as_held_out_only_if_all_training_is_recorded(trained, student, data, tmp_path):
    assert training_text_is_recorded(student)
    assert training_text_is_recorded(trained)
    api.load(trained, device="cpu").save_pretrained(tmp_path / "saved")
    assert not training_text_is_recorded(tmp_path / "saved")

    shutil.rmtree(trained / ".linconvert/corpus")
    prepared(trained, saved_recipe(trained))
    assert not training_text_is_recorded(trained)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder, llama: shutil.copy(llama / "model.safetensors", folder), "mixer"),
        (lambda folder, _: edit_json(folder / "config.json", intermediate_size=8), "has shape"),
        (lambda folder, _: (folder / "adapters/adapter_model.safetensors").unlink(), "needs both"),
        (lambda folder, _: (folder / "chat_template.jinja").write_text(""), "template .* is empty"),
    ],
)
def test_files_that_do_not_make_a_model_together_are_not_pushed(damage, cause, trained, llama, hub):
    damage(trained, llama)
    with pytest.raises(api.UserError, match=cause):
        api.push(trained, "someone/tiny")
    assert not hub.requests


def test_damaged_code_is_replaced(student, llama):
    whole = (student / "modeling_student.py").read_bytes()
    (student / "modeling_student.py").write_bytes(b"\xff\xfe")
    api.swap(llama, out=student, overwrite=True, **SHAPE)
    assert (student / "modeling_student.py").read_bytes() == whole


def test_sampling_settings_that_stop_a_model_from_loading_are_named(teacher, student, here, hub):
    for folder in (teacher, student):
        edit_json(folder / "generation_config.json", max_new_tokens=-1)
    for words in (("swap", teacher), ("chat", student, "--prompt", "Hi"), ("push", student, "someone/tiny")):
        assert "generation_config.json" in error_line(*words, status=2)


def test_a_refused_run_leaves_no_trace(student, data, tmp_path):
    with pytest.raises(InterruptedError):
        api.distill(student, data=data, progress=stop_at_the_last_step, **SETTINGS)
    before = contents(student)
    assert "data was" in error_line("distill", student, "--data", write_text(tmp_path / "other.jsonl", 1), status=2)
    assert contents(student) == before

    shutil.rmtree(student / ".linconvert")
    assert "Pass --teacher" in refusal("distill", student, "--data", data)
    assert not (student / ".linconvert").exists()


def test_eval_says_that_it_replaces_results_and_keeps_them(trained):
    before, command = contents(trained), ("eval", trained, "--seq-len", 32, "--texts", 0)
    assert "did not train on" in linconvert(*command, "--keep-card").stdout
    assert contents(trained) == before

    assert "replace those on the model card" in linconvert(*command).stderr
    kept = contents(trained / ".linconvert/evaluations/1")
    assert kept == {name: before[name] for name in ("README.md", "evaluation.json", "plots/perplexity.png")}
    assert json.loads((trained / "evaluation.json").read_text())["length"] == 32


def test_a_teacher_whose_layers_all_slide_writes_its_own_text(tmp_path):
    teacher = save_teacher("mistral", tmp_path / "teacher")
    assert api.convert(teacher, out=tmp_path / "student", **SHAPE, **SETTINGS).report["student"]["kl"] > 0


@pytest.mark.parametrize(
    "words",
    [
        *(("swap", flag, "1B") for flag in ("--window", "--sinks", "--hold", "--seq-len")),
        *(("distill", flag, "1e30") for flag in ("--tokens", "--step-tokens", "--lora-rank", "--layerwise-lr")),
        ("eval", "--seq-len", "1B"),
        ("eval", "--texts", "1000000000"),
        ("bench", "--lengths", "999999999k"),
        ("chat", "--max-new-tokens", str(10**30)),
        *(("chat", "--temperature", value) for value in ("nan", "inf", "-1")),
    ],
    ids=" ".join,
)
def test_a_size_beyond_its_limit_is_refused_at_once(words, llama, student, here):
    command, flag, value = words
    assert flag in refusal(command, llama if command == "swap" else student, flag, value)


def test_extreme_sampling_settings_answer_or_are_named(student):
    ask = ("chat", student, "--prompt", "Hi", "--max-new-tokens", 4)
    assert linconvert(*ask, "--temperature", "1e-45").stdout == linconvert(*ask, "--temperature", 0).stdout
    for settings in ({"temperature": 1e-45}, {"top_k": -3}, {"repetition_penalty": -1.0}, {"bad_words_ids": [[9999]]}):
        (student / "generation_config.json").write_text(json.dumps({"do_sample": True, **settings}))
        assert "generation_config.json" in error_line(*ask, status=2)
    usual = {"do_sample": True, "num_return_sequences": 3, "stop_strings": ["a"]}
    (student / "generation_config.json").write_text(json.dumps(usual))
    assert linconvert(*ask).stdout


def test_chat_names_a_token_beyond_the_embeddings(student):
    tokenizer = api.load_tokenizer(student)
    tokenizer.add_tokens([f"<new{i}>" for i in range(50)])
    tokenizer.save_pretrained(student)
    assert "<new49>" in error_line("chat", student, "--prompt", "<new49>", status=2)


@pytest.mark.parametrize(
    "path", ["loop", "loop/inside", "x" * 300, "caf\udce9", "file/inside"], ids=lambda p: ascii(p[:12])
)
def test_an_odd_path_gets_one_line(path, llama, student, here, hub):
    (here / "loop").symlink_to("loop")
    (here / "file").touch()
    for words in (
        ("swap", llama, "--out", path),
        ("swap", path),
        ("swap", llama, "--recipe", path),
        ("distill", student, "--teacher", path),
        ("distill", student, "--data", path),
        ("bench", student, "--out", path),
        ("push", path, "someone/tiny"),
        *((command, path) for command in ("distill", "eval", "chat", "bench")),
    ):
        error_line(*words, status=2)


@pytest.mark.parametrize("limit", [10, 3_000, 30_000, 200_000])
def test_a_write_that_fails_gets_one_line_and_loses_nothing(limit, trained, llama, data):
    """A limit on the size of a file fails whichever writer comes first: ours, SQLite, tokenizers or safetensors."""
    before, previous = (trained / "model.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, previous[1]))
    try:
        error_line("swap", llama, "--out", trained, "--overwrite", *SHAPE_FLAGS, status=1)
        error_line("distill", trained, "--data", data, "--seed", 1, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)
    assert (trained / "model.safetensors").read_bytes() == before


def test_a_failing_disk_is_our_failure(llama, here, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(api.Failure, match=os.strerror(errno.EIO)):
        api.swap(llama, **SHAPE)
    assert not list(here.iterdir())


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2 + 1],
    "no keys": lambda content: b"{}",
    "wrong types": lambda content: json.dumps({key: [1] for key in json.loads(content)} | {"format": 1}).encode(),
}


@pytest.mark.parametrize(
    "pattern",
    [
        *(".linconvert/folder.json", ".linconvert/recipe.yaml", "evaluation.json"),
        *(".linconvert/corpus/*/corpus.json", ".linconvert/corpus/*/*.tokens", ".linconvert/corpus/*/*.keys"),
        *("adapters/adapter_config.json", "adapters/*.safetensors"),
    ],
)
def test_a_damaged_file_is_done_without_or_named(pattern, trained):
    recipe, tokenizer = saved_recipe(trained), api.load_tokenizer(trained)
    readers = (
        lambda: published_card(trained, "someone/tiny"),
        lambda: open_evaluation(replace(recipe, data=()), tokenizer, trained / ".linconvert").held_out(32, 2),
        lambda: saved_recipe(trained),
        lambda: resume.read_history(trained),
        lambda: require_unedited(trained, find_teacher(trained)),
        lambda: open_corpus(recipe, tokenizer, trained / ".linconvert", 512, length=64).read(0, 64),
    )
    originals = {path: path.read_bytes() for path in trained.glob(pattern)}
    assert originals
    for damage in list(DAMAGE.values())[: None if pattern.endswith(".json") else -1]:
        for path, content in originals.items():
            path.write_bytes(damage(content))
        for read in readers:
            try:
                read()
            except api.UserError as error:
                assert str(trained) in str(error)


def test_a_damaged_journal_is_named(student):
    (student / ".linconvert/staged").mkdir()
    (student / ".linconvert/staged/journal.json").write_text("{}")
    before = load_file(student / "model.safetensors")
    assert "interrupted export that is damaged" in refusal("distill", student)
    assert torch.equal(load_file(student / "model.safetensors")["model.norm.weight"], before["model.norm.weight"])
