"""The Python API: its inputs, its results, and conversions on the Hub."""

import itertools
import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from linconvert import api
from linconvert.convert.provenance import saved_recipe
from linconvert.data import in_memory
from support.converting import contents, linconvert, logits, refusal
from support.runs import assert_same, exported, write_text
from support.tiny import SHAPE

BRIEF = {"tokens": 512, "seq_len": 64, "step_tokens": 128, "device": "cpu"}
QUICK = {"seq_len": 64, "texts": "0", "device": "cpu"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "text.jsonl")


@pytest.fixture(scope="module")
def texts(data):
    return [json.loads(line)["text"] for line in data.read_text().splitlines()]


@pytest.fixture(scope="module")
def converted(llama, data, tmp_path_factory):
    """A conversion that no test changes, and the updates that it reported."""
    updates, out = [], tmp_path_factory.mktemp("converted") / "tiny-gated"
    return api.convert(llama, out=out, data=data, progress=updates.append, **SHAPE, **BRIEF), updates


def test_convert_returns_its_report_and_tells_the_callback(converted):
    result, updates = converted
    assert result.report == json.loads((result.folder / "evaluation.json").read_text())
    assert result.report["held_out"]
    last = {update.stage: update for update in updates}
    assert {"export", "layerwise", "budgets", "evaluating the student"} <= last.keys()
    assert all(update.done == update.total for update in last.values())
    # Half of the tokens come before the budgets stage, and half after it.
    assert (last["layerwise"].done, last["layerwise"].unit) == (256, "tokens")
    assert last["layerwise"].metrics["loss"] > 0


def test_a_loaded_model_and_a_generator_give_what_their_files_give(converted, teacher, texts, here, capsys):
    (teacher / "LICENSE").write_text("Some terms.")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(teacher), AutoTokenizer.from_pretrained(teacher)
    before = logits(model)

    with torch.inference_mode():
        result = api.convert(model, tokenizer=tokenizer, data=iter(texts), **SHAPE, **BRIEF)

    assert result.folder == Path("teacher-gated")
    assert_same(exported(result.folder), exported(converted[0].folder))
    assert (result.folder / "LICENSE").read_text() == "Some terms."
    assert torch.equal(logits(model), before)
    assert capsys.readouterr().out == ""
    assert api.evaluate(result, teacher=model, **QUICK)["student"]["kl"] > 0


def test_a_loaded_model_keeps_sampling_settings_that_transformers_would_not_save(llama, here):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    model.generation_config.temperature, model.generation_config.do_sample = 0.6, False
    folder = api.swap(model, tokenizer=tokenizer, **SHAPE).folder
    assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0.6
    assert model.generation_config.temperature == 0.6
    with pytest.raises(api.UserError, match="meta device"):
        api.swap(model.to("meta"), tokenizer=tokenizer, out="other")


def test_an_error_in_the_callback_stops_a_run_that_the_same_call_resumes(converted, llama, texts, here, capsys):
    def stop(update):
        if update.stage == "layerwise" and update.done == update.total:
            raise InterruptedError

    settings = {"data": texts, "checkpoint_seconds": 0, **SHAPE, **BRIEF}
    with pytest.raises(InterruptedError):
        api.convert(llama, progress=stop, **settings)
    assert_same(exported(api.convert(llama, **settings).folder), exported(converted[0].folder))
    assert "Resuming the layerwise stage after step 1" in capsys.readouterr().err


def test_a_thread_under_autocast_resumes_and_trains_as_any_other(converted, llama, texts, here):
    def stop(update):
        if update.stage == "layerwise" and update.done == update.total:
            raise InterruptedError

    @torch.autocast("cpu", torch.bfloat16)
    def work():
        with pytest.raises(InterruptedError):
            api.convert(llama, progress=stop, data=texts, checkpoint_seconds=0, **SHAPE, **BRIEF)
        return api.distill("tiny-gated"), torch.is_autocast_enabled("cpu")

    with ThreadPoolExecutor(1) as thread:
        result, still_on = thread.submit(work).result()
    assert_same(exported(result.folder), exported(converted[0].folder))
    assert still_on


def test_rows_of_every_form_are_saved_as_they_are(tmp_path, monkeypatch):
    def saved(rows):
        return [json.loads(line) for line in in_memory.save_rows(rows, tmp_path, 1).read_bytes().splitlines()]

    chat = [{"role": "user", "content": "Hi"}]
    assert saved(["é\n", chat, {"body": "b"}]) == [{"text": "é\n"}, {"messages": chat}, {"body": "b"}]
    monkeypatch.setattr(in_memory, "_SPARE_BYTES", 1000)
    assert 50 < len(saved(map(str, itertools.count()))) < 100
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"text": [f"row {i:04}" for i in range(1000)]})
    assert saved(dataset.select(range(2))) == [{"text": "row 0000"}, {"text": "row 0001"}]
    assert max(row["text"] for row in saved(dataset)) > "row 0900"
    assert saved(dataset.select(range(2)).to_pandas()) == saved(dataset.select(range(2)))


def test_a_list_is_sources_only_if_it_names_them(data, texts):
    assert in_memory.as_sources([f"{data}:2", "owner/name", "typo.jsonl"]) == (f"{data}:2", "owner/name", "typo.jsonl")
    assert in_memory.as_sources([data, "missing"]) == (str(data), "missing")
    assert in_memory.as_sources(texts) is None
    assert in_memory.as_sources(["and/or", "See notes.txt"]) is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"windwo": 4}, 'Did you mean "window"'),
        ({"data": []}, "no rows"),
        ({"data": ["text", 3]}, r"data\[1\] is of type int"),
        ({"data": {"train": ["text"]}}, "one split"),
        ({"data": 3}, "not int"),
        ({"model": torch.nn.Linear(1, 1), "tokenizer": object()}, "not Linear"),
        ({"model": torch.nn.Linear(1, 1)}, "needs tokenizer="),
        ({"data": Path(__file__).parent.glob("*.py")}, "files in a list"),
        ({"data": [__file__, "bookz/"]}, "bookz/: no such file"),
        ({"progress": True}, "takes a function"),
        ({"recipe": {"window": 4}}, "not dict"),
        ({"out": "a\0b"}, "null character"),
    ],
)
def test_bad_arguments_raise_our_error(settings, cause, llama, here):
    with pytest.raises(api.UserError, match=cause):
        api.convert(**{"model": llama} | settings)
    assert not list(here.iterdir())


def test_numbers_mean_what_they_mean_as_flags(student, here, monkeypatch):
    assert {row["length"] for row in api.bench(student, lengths=32, device="cpu")["measurements"]} == {32}
    with pytest.raises(api.UserError, match="not a whole number"):
        api.evaluate(student, texts=1.5)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for function in (api.load, api.bench):
        with pytest.raises(api.UserError, match="0 cuda devices"):
            function(student, device=0)


def test_a_push_without_a_repository_raises_our_error(student, hub):
    with pytest.raises(api.UserError, match="not a repository id"):
        api.push(student, None)


def test_a_dry_run_returns_its_plan_and_writes_nothing(llama, texts, here, monkeypatch):
    monkeypatch.setenv("LINCONVERT_CACHE", str(here / "cache"))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    plan = api.convert(model, tokenizer=tokenizer, data=texts, dry_run=True, **SHAPE, **BRIEF).plan
    assert plan.parameters == model.num_parameters()
    assert not list(here.iterdir())


def test_a_recipe_takes_the_spellings_of_keywords_and_a_plan_says_if_it_does_not_fit(llama, data):
    recipe = api.Recipe(model=llama, data=(data,), tokens="4k", device="cuda", dry_run=True)
    assert "not fit in memory" in str(api.convert(recipe=recipe, max_memory="1MB").plan)
    assert "not fit in memory" not in str(api.convert(recipe=recipe, max_memory="24GB").plan)


def test_a_hub_that_does_not_list_a_conversion_leaves_no_half_copy(converted, here, hub):
    hub.publish("someone/tiny", converted[0].folder)
    for call in (api.distill, api.load, api.load_tokenizer):
        hub.failures["/tree/"] = 400  # Newer clients retry a 5xx by themselves.
        with pytest.raises(api.Failure, match="did not list"):
            call("someone/tiny")
    assert not list(here.iterdir())

    assert api.load_tokenizer("someone/tiny").chat_template
    assert not [name for name in hub.downloaded() if name.endswith(".safetensors")]


def test_the_learning_rates_and_the_rank_are_the_users(student, data):
    """Adam's first step moves a weight by its rate, less any damping."""
    before = load_file(student / "model.safetensors")
    before = {name: tensor.clone() for name, tensor in before.items() if ".mixer." in name and "quantizer" not in name}
    flags = ["--data", data, "--tokens", 64, "--seq-len", 64, "--step-tokens", 64, "--lora-rank", 3]
    twin = shutil.copytree(student, student.with_name("twin"))
    for folder, stage, share in ((student, "layerwise", 1), (twin, "end-to-end", 0)):
        linconvert(
            "distill", folder, *flags, "--layerwise-share", share, f"--{stage}-lr", 0.07, f"--{stage}-lora-lr", 0.003
        )
        after = exported(folder)
        ups = [tensor for name, tensor in after.items() if "lora_B" in name]
        assert {up.shape[1] for up in ups} == {3}
        assert max(up.abs().max() for up in ups) == pytest.approx(0.003, rel=0.02)
        assert max((after[name] - before[name]).abs().max() for name in before) == pytest.approx(0.07, rel=0.02)


def test_load_runs_none_of_an_exports_code(converted, tmp_path, hub):
    folder = shutil.copytree(converted[0].folder, tmp_path / "copy")
    for code in folder.glob("*.py"):
        code.write_text("raise SystemExit('the code of the export ran')")
    hub.publish("someone/tiny", folder)
    expected = logits(converted[0].folder, 40)
    for name in (folder, "someone/tiny"):
        assert torch.equal(logits(api.load(name, device="cpu"), 40), expected)
        assert api.load_tokenizer(name).chat_template
    assert api.load(folder, device=torch.device("cpu"), dtype=torch.bfloat16).dtype == torch.bfloat16


def test_a_loaded_model_is_saved_with_its_code(converted, tmp_path):
    api.load(converted[0], device="cpu").save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert torch.equal(logits(again, 40), logits(converted[0].folder, 40))


def test_load_opens_format_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1-whole.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = load_file(tmp_path / "expected.safetensors")
    found = api.load(tmp_path / "gated", device="cpu")(expected["ids"]).logits[0, ::10, :64]
    torch.testing.assert_close(found, expected["gated"], atol=1e-4, rtol=1e-4)


def test_the_commands_take_a_conversions_hub_id(converted, llama, data, here, hub):
    api.push(converted[0], "someone/tiny")
    ask = ("--prompt", "Hi", "--max-new-tokens", 4, "--temperature", 0)
    assert linconvert("chat", "someone/tiny", *ask).stdout == linconvert("chat", converted[0].folder, *ask).stdout
    cache = Path(hub.environment["HF_HUB_CACHE"], "models--someone--tiny/snapshots")
    before = contents(cache)

    shown = linconvert("eval", "someone/tiny", "--teacher", llama, "--data", data, "--seq-len", 64, "--texts", 0).stdout
    assert "may overlap the training text" in shown
    assert " for tiny," in linconvert("distill", "someone/tiny", "--dry-run").stdout
    assert not list(here.iterdir())
    assert api.bench("someone/tiny", lengths=[16], device="cpu")["model"] == "tiny"

    assert "Pass --teacher" in linconvert("distill", "someone/tiny", "--data", data, status=2).stderr
    further = api.distill("someone/tiny", teacher=llama, data=data, device="cpu")
    assert further.folder == Path("tiny")
    assert saved_recipe(further.folder).tokens == 512
    assert not torch.equal(logits(further.folder, 40), logits(converted[0].folder, 40))
    assert not further.report["held_out"]
    assert contents(cache) == before

    assert "is in use" in refusal("distill", "someone/tiny", "--out", "tiny-bench")
    hub.publish("someone/teacher", llama)
    assert "is not a converted model" in refusal("chat", "someone/teacher")
    assert "no such folder or Hub model" in refusal("eval", "someone/missing")


def test_the_version_is_the_same_everywhere():
    assert linconvert("--version").stdout == f"linconvert {api.__version__}\n"
