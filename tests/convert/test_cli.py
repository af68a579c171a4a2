import json
import shutil
import subprocess
import sys

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file

from linconvert.chat import Conversation
from linconvert.cli import app
from linconvert.convert.folder import update_state
from linconvert.convert.integrity import require_unedited
from linconvert.convert.load import find_teacher, load_student, load_tokenizer, read_spec
from linconvert.convert.provenance import saved_recipe
from linconvert.convert.recipe import Recipe, flag
from linconvert.distill import run
from support.converting import BRIEF, CPU, SHAPE_FLAGS, contents, edit_json, linconvert, logits, refusal, swap_tiny
from support.runs import write_text
from support.tiny import save_teacher

HOLD_LOCK = """
import pathlib, sys
from linconvert.convert.folder import lock
with lock(pathlib.Path(sys.argv[1])):
    input("locked\\n")
"""


@pytest.fixture
def data(tmp_path):
    return write_text(tmp_path / "text.jsonl")


def test_help_loads_nothing_heavy(here):
    command = [sys.executable, "-X", "importtime", "-m", "linconvert.cli", "convert", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--keep-layers" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "numpy"}


def test_every_flag_of_a_conversion_reaches_the_recipe():
    """They are passed by name, so a misspelt one would be ignored in silence."""
    commands = typer.main.get_command(app).commands
    for name in ("convert", "swap", "distill"):
        flags = {p.name: p.opts[0] for p in commands[name].params if p.name not in ("model", "folder", "recipe")}
        assert flags == {field: flag(field) for field in Recipe.__dataclass_fields__ if field in flags}


def test_flags_override_the_recipe_file_and_the_saved_recipe_repeats_the_swap(here, llama):
    (here / "mine.yaml").write_text(f"model: {llama}\nwindow: 16\nhold: 6\nto: loglinear\nseed: 3\n")
    result = linconvert("swap", "--recipe", "mine.yaml", "--hold", "0", "--keep-layers", "1", "--decay", "constant")
    assert result.stdout == ""
    spec = read_spec(here / "tiny-loglinear")
    assert (spec.kind, spec.window, spec.hold, spec.decay, spec.layers[1].kept) == (
        "loglinear",
        16,
        0,
        "constant",
        (0, 1),
    )
    linconvert("swap", llama, "--recipe", "tiny-loglinear/recipe.yaml", "--out", "again")
    assert contents(here / "again") == contents(here / "tiny-loglinear")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--to", "mamba"], "--to"),
        (["--window", "-1"], "--window"),
        (["--keep", "1.5"], "--keep"),
        (["--keep-layers", "2"], "layer 2"),
        (["--to", "loglinear", "--decay", "key"], "--decay key"),
        (["--tokens", "lots"], "--tokens"),
        (["--tokens", "1e12"], "Free some space"),
        (["--device", "tpu"], "--device"),
        (["--device", "cuda:99"], "--device"),
        (["--dtype", "int4"], "--dtype"),
        (["--max-shard-size", "big"], "--max-shard-size"),
        (["--data", "missing.txt"], "no such file"),
        (["--data", "empty.txt"], "no text"),
        (["--recipe", "missing.yaml"], "missing.yaml"),
        (["--out", "empty.txt/model"], "is a file"),
        (["--push-to-hub", "not a name"], "not a repository id"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(flags, cause, here, llama, hub):
    (here / "empty.txt").touch()
    assert cause in refusal("convert", llama, *flags)
    assert [path.name for path in here.iterdir()] == ["empty.txt"]


@pytest.mark.parametrize(("flags", "cause"), [(["--keep", "1"], "keep all"), (["--device", "tpu"], "--device")])
def test_swap_records_nothing_that_distill_would_refuse(flags, cause, here, llama):
    assert cause in refusal("swap", llama, *flags)
    assert not list(here.iterdir())


def test_a_folder_name_may_hold_a_tilde_and_spaces(here, teacher):
    teacher.rename(here / "~my model")
    assert "distill '~my model-gated'" in linconvert("swap", "~my model", *SHAPE_FLAGS).stderr
    assert read_spec(here / "~my model-gated").window == 8


def test_a_damaged_folder_is_named_before_any_work(student, data, hub):
    weights = student / "model.safetensors"
    commands = (("eval", student, "--data", data), ("push", student, "someone/tiny"))
    for damage, cause in (
        (lambda: weights.write_bytes(weights.read_bytes()[:-9]), "damaged or incomplete"),
        (weights.unlink, "has no weights"),
        (lambda: (student / "config.json").write_text("{"), "not valid JSON"),
    ):
        damage()
        assert all(cause in refusal(*command) for command in commands)
    assert not hub.repos


def test_a_folder_that_is_no_conversion_is_named(here, llama):
    assert "Name a model" in refusal("swap")
    assert "has no config.json" in refusal("swap", here)
    assert "is a file" in refusal("swap", llama / "config.json")
    for command in ("distill", "eval", "chat"):
        assert "no such folder" in refusal(command, "missing")
        assert "holds no converted model" in refusal(command, llama)
    assert not (llama / ".linconvert").exists()


def test_a_newer_format_asks_for_an_upgrade(student):
    edit_json(student / "config.json", linconvert={"format": 99})
    assert "upgrade linconvert" in refusal("chat", student, "--prompt", "Hello")


def test_overwrite_replaces_only_what_linconvert_wrote(student, teacher, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.tex").write_text("mine")
    (student / "LICENSE").write_text("mine")
    (student / ".linconvert/checkpoint").write_text("of the old model")
    (student / "evaluation.json").write_text("{}")
    before = contents(tmp_path)
    assert "Pass --overwrite" in refusal("swap", teacher, "--out", student)
    assert "did not write" in refusal("swap", teacher, "--out", tmp_path / "papers", "--overwrite")
    for out in (teacher, tmp_path, teacher / ".." / "teacher"):
        assert "holds the teacher" in refusal("swap", teacher, "--out", out, "--overwrite")
    assert contents(tmp_path) == before

    linconvert("swap", teacher, "--out", student, "--overwrite", "--to", "loglinear", *SHAPE_FLAGS)

    assert read_spec(student).kind == "loglinear"
    assert {"LICENSE", ".linconvert/checkpoint", "evaluation.json"} & contents(student).keys() == {"LICENSE"}


def test_a_second_run_is_refused_until_the_first_dies(student, llama, data, hub):
    replace = ("swap", llama, "--out", student, "--overwrite", *SHAPE_FLAGS)
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_LOCK, student], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        for command in (replace, ("distill", student, "--data", data), ("push", student, "someone/tiny")):
            assert "in use by another linconvert run" in refusal(*command)
        first.kill()
    linconvert(*replace)


@pytest.mark.parametrize("command", ["swap", "convert"])
def test_a_dry_run_plans_for_a_gpu_that_is_not_here(here, llama, command):
    plan = linconvert(command, llama, *SHAPE_FLAGS, "--dry-run", "--device", "cuda:9", "--max-memory", "24GB").stdout
    assert "a GPU of 24GB that is not here" in plan


def test_distill_finds_its_folder(here, student, monkeypatch):
    assert "no conversion here" in refusal("distill", "--dry-run")
    for name in ("a", "b"):
        shutil.copytree(student, here / name)
    assert "Name the one to distil: a, b." in refusal("distill", "--dry-run")
    update_state(here / "a", finished=True)
    assert " for b," in linconvert("distill", "--dry-run").stdout
    update_state(here / "b", finished=True)
    assert "Every conversion here is finished" in refusal("distill", "--dry-run")
    monkeypatch.chdir(here / "a")
    assert " for .," in linconvert("distill", "--dry-run").stdout


@pytest.mark.parametrize("flags", [[], pytest.param(["--overwrite"], marks=pytest.mark.slow)])
def test_convert_resumes_its_own_run_and_no_other(flags, here, llama, teacher, data, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = ["convert", llama, "--data", data, *SHAPE_FLAGS, *BRIEF]
    with monkeypatch.context() as patch:
        patch.setattr(run, "export", interrupt)
        linconvert(*command, *flags, status=130)
    assert "--window 8, not 16" in refusal(*command, "--window", "16")
    assert "already holds a conversion" in refusal("convert", teacher, "--out", "tiny-gated")

    shown = linconvert(*command, *flags).stderr

    assert "Resuming" in shown
    assert "Swapping" not in shown
    assert "already holds a conversion" in refusal(*command)


def test_a_download_is_distilled_further_and_evaluated(here, llama, data):
    shutil.copy(data, "text.jsonl")
    linconvert("convert", llama, "--data", "text.jsonl", *SHAPE_FLAGS, *BRIEF)
    folder = here / "tiny-gated"
    assert saved_recipe(folder).data == (str(here / "text.jsonl"),)
    shutil.rmtree(folder / ".linconvert")
    before = logits(folder, 40)
    assert "Pass --teacher" in refusal("distill", folder, "--data", data)

    linconvert("distill", folder, "--data", data, "--teacher", llama)

    assert not torch.equal(logits(folder, 40), before)
    report = json.loads(linconvert("eval", folder, "--json", "--seq-len", 64, "--texts", 0, "--teacher", llama).stdout)
    assert report["teacher"]["perplexity"] > 1
    assert report["student"]["perplexity"] != report["teacher"]["perplexity"]
    assert 0 < report["student"]["cache_bytes"] < report["teacher"]["cache_bytes"]


def test_later_commands_do_not_need_the_training_data_or_its_field(here, student, data):
    posts, quick = here / "posts.jsonl", ("--seq-len", 64, "--texts", 0)
    posts.write_text(write_text(posts, seed=1).read_text().replace('"text"', '"body"'))
    linconvert("distill", student, "--data", posts, "--text-field", "body", *BRIEF)
    posts.unlink()

    assert "teacher's own" not in linconvert("eval", student, *quick).stderr
    assert "60 rows (text)" in linconvert("eval", student, "--data", data, *quick).stderr
    assert "60 rows (text)" in linconvert("distill", student, "--data", data).stderr


def test_distill_does_not_undo_a_fine_tuning(student, data):
    weights = {name: tensor.clone() for name, tensor in load_file(student / "model.safetensors").items()}
    weights["model.layers.1.self_attn.v_proj.weight"] += 1e-4
    save_file(weights, student / "model.safetensors")
    before = contents(student)
    assert "was fine-tuned" in refusal("distill", student, "--data", data, *BRIEF)
    assert contents(student) == before


@pytest.mark.parametrize("family", ["gpt2", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_merged_adapters_are_not_taken_for_a_fine_tuning(family, tmp_path, data):
    teacher = save_teacher(family, tmp_path / "teacher", dtype=torch.bfloat16)
    folder = swap_tiny(teacher, tmp_path / "student", data=(str(data),), tokens=512, seq_len=64, step_tokens=64)
    run.distill(folder, saved_recipe(folder), report=False)
    require_unedited(folder, find_teacher(folder))
    shutil.rmtree(folder / "adapters")
    assert "lost its adapters/" in refusal("distill", folder)


def test_chat_refuses_what_it_cannot_read_and_stops_at_the_last_position(tmp_path):
    folder = swap_tiny(save_teacher("gpt2", tmp_path / "teacher"), tmp_path / "student")
    assert "not valid UTF-8" in refusal("chat", folder, "--prompt", "caf\udce9")
    assert "at most 512 tokens" in linconvert("chat", folder, "--prompt", "a" * 600, status=2).stderr
    conversation = Conversation(
        load_student(folder, CPU, torch.float32), load_tokenizer(folder), None, max_new_tokens=99, eos_token_id=None
    )
    conversation.answer("a" * 485)
    assert len(conversation.cached) + 1 == 512


def test_chat_answers_each_line_of_stdin(student):
    command = ["chat", student, "--max-new-tokens", 12, "--temperature", 0]
    first = linconvert(*command, "--prompt", "Who are you?").stdout
    both = linconvert(*command, stdin="Who are you?\n\nAnd why?\n").stdout
    assert both.startswith(first)
    assert len(both) > len(first) > 1


def test_chat_reads_each_turn_once_and_answers_as_without_a_cache(student):
    model, tokenizer, fed = load_student(student, CPU, torch.float32), load_tokenizer(student), []
    # Random bytes are no UTF-8, and would not encode back to the same tokens.
    letters = set(tokenizer.encode("abcdefghijklmnopqrstuvwxyz"))
    settings = {"max_new_tokens": 6, "suppress_tokens": sorted(set(range(model.config.vocab_size)) - letters)}
    cached, fresh = (Conversation(model, tokenizer, "Be brief.", **settings) for _ in range(2))
    questions = ["Who are you?", "And why?", "Really?"]
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel())):
        answers = [cached.answer(question) for question in questions]
    assert sum(fed) == len(cached.cached)
    for question, answer in zip(questions, answers, strict=True):
        fresh.cache = None
        assert fresh.answer(question) == answer
