import json
import os
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch
from accelerate import cpu_offload
from torch.nn.functional import cross_entropy, kl_div

from linconvert.common.errors import UserError
from linconvert.convert.families import make_spec
from linconvert.convert.folder import TRAINING
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.convert.tables import LABELS, PLOTS, REPORT_NAME
from linconvert.distill.run import distill
from linconvert.evaluate import evaluate
from linconvert.evaluate.metrics import measure_perplexity, predict
from linconvert.evaluate.report import print_report
from linconvert.evaluate.variants import make_window, student_variants, teacher_variants, window_tokens
from linconvert.linattn.modeling.cache import cache_bytes, teacher_cache_bytes
from linconvert.linattn.spec import Spec
from support.numerics import DEVICE
from support.students import make_student, random_ids
from support.tiny import SHAPE, make_teacher, save_teacher, teacher_config

device = torch.device(DEVICE)


@pytest.fixture(scope="module")
def conversion(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("evaluate"), Random(0)
    words = ["".join(random.choices("abcdefgh", k=4)) + random.choice(["", "", "."]) for _ in range(1500)]
    (root / "text.txt").write_text(" ".join(words))
    recipe = Recipe(
        str(save_teacher("llama", root / "teacher")), data=(str(root / "text.txt"),), dtype="float32", **SHAPE
    )
    return swap(recipe, root / "student"), recipe


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("granite", {}), ("gemma2", {"final_logit_softcapping": 1.0}), ("phi", {}), ("gpt2", {})],
)
def test_perplexity_and_kl_are_those_of_the_models_own_logits(family, config):
    teacher, ids = make_teacher(family, **config), random_ids(3, 40)
    student, teacher = make_student(teacher=teacher).to(device), teacher.to(device)
    with torch.no_grad():
        theirs, ours = (
            m(ids.to(device)).logits[:, :-1].log_softmax(-1).flatten(0, 1).cpu() for m in (teacher, student)
        )

    figures = measure_perplexity(predict(student, ids, device), device, predict(teacher, ids, device))
    assert figures["perplexity"] == pytest.approx(cross_entropy(ours, ids[:, 1:].flatten()).exp().item(), rel=1e-4)
    assert figures["kl"] == pytest.approx(kl_div(ours, theirs, reduction="batchmean", log_target=True).item(), rel=1e-3)
    first = cross_entropy(ours.unflatten(0, (3, 39))[:, :3].flatten(0, 1), ids[:, 1:4].flatten())
    assert figures["perplexity_by_position"]["3"] == pytest.approx(first.exp().item(), rel=1e-4)


@pytest.mark.parametrize(("offloaded", "bits"), [(False, 16), (True, 16), (False, 4)])
def test_the_plain_window_is_the_teacher_behind_a_mask(offloaded, bits):
    teacher, ids, t = make_teacher("llama").to(device), random_ids(2, 60), torch.arange(60, device=device)
    hidden = (t > t[:, None]) | ((t >= 2) & (t <= t[:, None] - 19))
    mask = torch.zeros(60, 60, device=device).masked_fill(hidden, -torch.inf).expand(2, 1, -1, -1)
    with torch.no_grad():
        expected = teacher(ids.to(device), attention_mask=mask).logits[:, :-1].flatten(0, 1)
    spec = make_spec(teacher.config, **SHAPE, hold_bits=bits).keeping({0: (1,)})
    spec = spec.holding({1: (1, 7)} if bits < 16 else {})
    if offloaded:
        cpu_offload(teacher.cpu(), device)

    make_window(teacher, spec, 30)
    make_window(teacher, spec, 21)
    logits = torch.cat([chunk for _, chunk in predict(teacher, ids, device).logits(device)])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("kept", [{}, {1: (0,)}])
def test_the_window_is_the_longest_that_the_students_bytes_buy(family, kept):
    spec = make_spec(teacher_config(family), **SHAPE).keeping(kept)
    tokens, budget = window_tokens(spec, 400, torch.bfloat16), cache_bytes(spec, 400, torch.bfloat16)
    fits, exceeds = (teacher_cache_bytes(spec, n, torch.bfloat16) for n in (tokens, tokens + 1))
    assert fits <= budget < exceeds


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_reported_cache_is_what_a_student_with_budgets_allocates(bits):
    teacher = make_teacher("llama")
    spec = make_spec(teacher.config, **SHAPE, hold_bits=bits).holding({0: (40, 3), 1: (1, 16)})
    student = make_student(teacher=teacher, hold_bits=bits, layers=spec.layers).to(device)
    spec = Spec.from_dict(student.config.linconvert)
    with torch.no_grad():
        layers = student(random_ids(1, 90).to(device), use_cache=True).past_key_values.layers
    allocated = Counter()
    for layer in layers:
        allocated.update({name: tensor.nbytes for name, tensor in layer.tensors.items()})
    whole, stateless = (variant.cache_bytes(90) for variant in student_variants(spec, torch.float32))
    assert whole == allocated.total() and whole - stateless == sum(allocated[x] for x in ("state", "mass", "gates"))
    window = teacher_variants(spec, torch.float32)[1].cache_bytes(90)
    assert window <= whole < window + teacher_cache_bytes(spec, 1, torch.float32)


def test_a_batch_that_does_not_fit_is_halved():
    teacher, ids = make_teacher("llama").to(device), random_ids(7, 20)
    expected = predict(teacher, ids, device).hidden

    def fill_up(module, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError

    teacher.get_input_embeddings().register_forward_pre_hook(fill_up)
    torch.testing.assert_close(predict(teacher, ids, device).hidden, expected, atol=1e-4, rtol=1e-4)


def test_the_full_report_reaches_the_terminal_and_the_card(conversion, capsys):
    folder, recipe = conversion
    report = evaluate(folder, recipe, length=256, texts=11)
    assert capsys.readouterr().out == ""
    teacher, window, stateless, student = (report[name] for name in LABELS)

    assert teacher["kl"] == 0 and min(window["kl"], student["kl"]) > 0 and stateless["kl"] != student["kl"]
    assert teacher["cache_bytes"] == 256 * 2 * 2 * 2 * 16 * 4
    assert stateless["cache_bytes"] < window["cache_bytes"] <= student["cache_bytes"] < teacher["cache_bytes"]
    assert student["recall"]["256"]["texts"] == 11
    assert len(student["error_by_layer"]) == 2 and min(student["error_by_layer"]) > 0
    assert json.loads((folder / REPORT_NAME).read_text()) == report

    print_report(report)
    card = (folder / "README.md").read_text()
    printed = capsys.readouterr().out
    assert printed.endswith(report["verdict"] + "\n")
    for shown in (printed, card):
        assert f"{student['kl']:.4f}" in shown and "licence plates" in shown
    assert all((folder / plot).read_bytes().startswith(b"\x89PNG") and plot in card for plot in PLOTS)

    quick = evaluate(folder, recipe, quick=True)
    assert "student_without_state" not in quick and "recall" not in quick["student"]
    assert [plot for plot in PLOTS if (folder / plot).exists()] == ["plots/perplexity.png"]


def test_the_closing_report_reads_the_longest_trained_length_with_recall(conversion, tmp_path, capsys):
    recipe = replace(conversion[1], tokens=576, step_tokens=64, lengths=(64, 512), layerwise_share=1)
    recipe = replace(recipe, fact_share=0, repeat_share=0, hard_share=1, budgets="equal")
    distill(swap(recipe, tmp_path / "student"), recipe)
    report = json.loads((tmp_path / "student" / REPORT_NAME).read_text())
    assert report["length"] == 512 and report["student"]["recall"]["512"]["texts"] >= 11
    printed = capsys.readouterr().out
    assert printed.endswith(report["verdict"] + "\n")
    for shown in (printed, (tmp_path / "student" / "README.md").read_text()):
        assert "one among many (too hard for the teacher)" in shown

    # The card states every run's tokens and data, and keeps that through a later evaluation.
    distill(tmp_path / "student", replace(recipe, tokens=128, lengths=(64,)), report=False)
    evaluate(tmp_path / "student", recipe, quick=True, length=64)
    card = (tmp_path / "student" / "README.md").read_text()
    assert "on 704 tokens" in card and "| 576 | 512 | 1 local source |\n| 128 | 64 | 1 local source |" in card
    assert "text.txt" not in card + (tmp_path / "student" / TRAINING).read_text()


def test_a_student_whose_window_covers_the_text_scores_as_its_teacher(conversion, tmp_path):
    recipe = replace(conversion[1], window=64)
    report = evaluate(swap(recipe, tmp_path / "student"), recipe, length=64, texts=0)
    for name in LABELS:
        assert report[name]["perplexity"] == pytest.approx(report["teacher"]["perplexity"], rel=1e-5)
        assert report[name]["kl"] < 1e-6 and max(report[name].get("error_by_layer", [0])) < 1e-8


def test_a_read_only_folder_is_left_alone(conversion, tmp_path, monkeypatch):
    folder = swap(conversion[1], tmp_path / "student")
    # Root may write anywhere, whatever the mode.
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not (mode == os.W_OK and path == folder))
    assert evaluate(folder, conversion[1], quick=True, length=64)["student"]["kl"] > 0
    assert not (folder / REPORT_NAME).exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"length": 3}, "--seq-len must be"), ({"texts": -1}, "--texts"), ({"limit": 5}, "with --tasks")],
)
def test_bad_flags_are_named(conversion, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(*conversion, **options)


def test_a_length_beyond_learned_positions_is_refused(conversion, tmp_path):
    recipe = replace(conversion[1], model=str(save_teacher("gpt2", tmp_path / "teacher")))
    with pytest.raises(UserError, match="512 positions"):
        evaluate(swap(recipe, tmp_path / "student"), recipe, length=513)


def test_tasks_run_from_local_files(conversion, tmp_path, capsys):
    pytest.importorskip("lm_eval")
    # Each further token costs a random model about five nats, so it always takes the shorter choice.
    rows = [{"query": f"Number {i} is", "choices": ["a", "much longer"], "gold": int(i == 0)} for i in range(5)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "short",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "short.yaml").write_text(json.dumps(task))
    report = evaluate(*conversion, quick=True, length=32, tasks=["short"], include_path=tmp_path, limit=4)
    assert capsys.readouterr().out == ""
    assert report["teacher"]["tasks"] == report["student"]["tasks"] == {"short": {"acc": 0.75}}
    print_report(report)
    assert "short acc" in capsys.readouterr().out


@pytest.mark.slow
def test_an_unknown_task_is_named(conversion):
    pytest.importorskip("lm_eval")
    with pytest.raises(UserError, match="no task 'piqua'"):
        evaluate(*conversion, tasks=["piqua"])
