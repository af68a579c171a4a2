import json
import random
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from linconvert.common.errors import UserError
from linconvert.convert.folder import is_finished, lock
from linconvert.convert.load import load_student
from linconvert.convert.provenance import saved_recipe
from linconvert.convert.training_record import read_runs
from linconvert.distill import loop, resume, run
from support.runs import (
    assert_same,
    copy_of,
    distill_alone,
    distill_until,
    exit_code,
    expect_refusal,
    exported,
    prepared,
    start,
    swapped,
    trained,
    write_text,
)

IDS = torch.randint(3, 259, (1, 48), generator=torch.Generator().manual_seed(0))


def logits_of(folder):
    return load_student(folder, torch.device("cpu"), torch.float32)(IDS).logits


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A swapped folder, its recipe, the same folder after all four stages, and the files that this run changed."""
    root = tmp_path_factory.mktemp("unbroken")
    folder, recipe = swapped(root, keep=0.25, lengths=(32, 64), checkpoint_seconds=0, budgets="learned")
    finished = copy_of(folder, root / "finished")
    assert exit_code(start(distill_until, finished, recipe, "SIGKILL", 0, 0, root / "changes")) == 0
    return folder, recipe, finished, (root / "changes").read_text().split("\n")


@pytest.fixture
def unfinished(unbroken, tmp_path, monkeypatch):
    """A folder whose run got Ctrl-C during its second step, long before a checkpoint was due."""
    folder, recipe = copy_of(unbroken[0], tmp_path / "student"), replace(unbroken[1], checkpoint_seconds=1e6)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Progress, "update", lambda *_, step, **__: step == 2 and signal.raise_signal(signal.SIGINT))
        run.distill(folder, recipe, report=False)
    return folder, recipe


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))])
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(unbroken, tmp_path, seed):
    original, recipe, finished, changes = unbroken
    folder, chance = copy_of(original, tmp_path / "student"), random.Random(seed)
    recipe = replace(recipe, placement="streamed", activation_memory="70kB") if seed % 2 else recipe
    models, codes = [logits_of(original), logits_of(finished)], []
    for disaster in chance.sample(["SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "SIGINT", "full disk"], 6):
        moment = chance.randint(1, len(changes) // 4), chance.choice([0, 0.05 * chance.random()])
        codes.append(exit_code(start(distill_until, folder, recipe, disaster, *moment)))
        assert any(torch.equal(logits_of(folder), model) for model in models), (disaster, moment)
        if is_finished(folder) and resume.read_position(folder) is None:
            break
    else:
        assert exit_code(start(distill_alone, folder, recipe)) == 0
    assert -signal.SIGKILL in codes
    assert_same(exported(folder), exported(finished))
    assert resume.read_history(folder) == resume.read_history(finished)


@pytest.mark.parametrize("moment", ["while staging", "before the switch", "after the switch", "at the end"])
def test_a_run_that_is_killed_while_exporting_does_not_train_again(unbroken, tmp_path, capsys, moment):
    original, recipe, finished, changes = unbroken
    folder, staged = copy_of(original, tmp_path / "student"), changes.index("staged") + 1
    switch = changes.index("config.json", staged) + 1
    event, expected = {
        "while staging": (staged, original),
        "before the switch": (switch, original),
        "after the switch": (switch + 1, finished),
        "at the end": (len(changes), finished),
    }[moment]
    assert exit_code(start(distill_until, folder, recipe, "SIGKILL", event, 0)) == -signal.SIGKILL
    assert torch.equal(logits_of(folder), logits_of(expected))
    run.distill(folder, recipe, report=False)
    assert "Resuming at the export" in capsys.readouterr().err
    assert read_runs(folder) == read_runs(finished) != []
    assert_same(exported(folder), exported(finished))


def test_a_resumed_fp16_run_keeps_the_loss_scale_that_it_had_found(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("linconvert.distill.optimizer._FP16_SCALE", 2.0**22)
    folder = copy_of(unbroken[0], tmp_path / "student")
    recipe = replace(unbroken[1], dtype="float16", keep=0, budgets="equal", layerwise_share=0, checkpoint_seconds=1e6)
    expected = trained(folder, recipe)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Progress, "update", lambda *_, step, **__: step == 6 and signal.raise_signal(signal.SIGINT))
        trained(folder, recipe)
    (scale,) = (tensor for name, tensor in resume.read_tensors(folder, "state").items() if "loss_scale" in name)
    assert 1 < scale < 2.0**22
    resumed = prepared(folder, recipe)
    run.train(folder, resumed)
    assert_same(resumed.job.student.state(), expected)


def test_ctrl_c_saves_the_step_in_hand_and_the_saved_recipe_resumes(unfinished, capsys):
    folder, _ = unfinished
    assert (resume.read_position(folder).stage, resume.read_position(folder).step) == (0, 2)
    run.distill(folder, saved_recipe(folder), report=False)
    assert "Resuming the layerwise stage after step 2" in capsys.readouterr().err
    records = [json.loads(line) for line in (folder / ".linconvert/metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if record["stage"] == "layerwise"] == [3, 4]


def test_changed_settings_are_named_and_nothing_is_lost(unfinished, tmp_path, capsys):
    folder, recipe = unfinished
    other, checkpoint = str(write_text(tmp_path / "other.jsonl", seed=1)), folder / ".linconvert" / resume.NAME
    stored = checkpoint.read_bytes()
    for changes, message in [
        ({"tokens": 2048, "seed": 3}, "tokens was 1024 and is now 2048; seed was 0 and is now 3"),
        ({"data": (other,)}, "data was .*text.jsonl and is now .*other.jsonl"),
        ({"window": 16}, "--window 8, not 16"),
    ]:
        with pytest.raises(UserError, match=message):
            run.distill(folder, replace(recipe, **changes))
    assert checkpoint.read_bytes() == stored and saved_recipe(folder) == recipe

    moved = str(shutil.copy(recipe.data[0], tmp_path / "moved.jsonl"))
    assert prepared(folder, replace(recipe, data=(moved,), dtype="bfloat16")).position.step == 2
    assert "began on cpu in float32" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"the text of .*text\.jsonl has changed"):
        resume.check_data(resume.read_position(folder), recipe, "another fingerprint")
    assert prepared(folder, replace(recipe, tokens=2048, restart=True)).position.step == 0


def test_a_checkpoint_from_the_future_or_a_damaged_one_is_refused(unfinished):
    folder, recipe = unfinished
    path = folder / ".linconvert" / resume.NAME
    with safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["linconvert"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"linconvert": json.dumps(stored | {"format": 99})})
    with pytest.raises(UserError, match="has format 99"):
        run.distill(folder, recipe)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"damaged.*--restart"):
        run.distill(folder, recipe)


def test_a_second_run_in_the_same_folder_is_refused(unbroken):
    with lock(unbroken[0]):
        assert exit_code(start(expect_refusal, *unbroken[:2])) == 0


def test_a_finished_model_goes_on_from_its_weights_on_new_rows(unbroken, tmp_path):
    original, recipe, finished, _ = unbroken
    folder = copy_of(finished, tmp_path / "student")
    recipe = replace(recipe, layerwise_share=None)
    further = prepared(folder, recipe)
    stored = {name.removeprefix("base_model.model."): tensor for name, tensor in exported(finished).items()}
    state = further.job.student.state()
    assert_same(state, {name: stored[name] for name in state})
    assert [(stage.name, stage.first) for stage in further.position.schedule.stages] == [("end to end", 24)]
    run.distill(folder, recipe, report=False)
    assert resume.read_history(folder).steps == 32
    assert not any(torch.equal(logits_of(folder), logits_of(model)) for model in (original, finished))
    with pytest.raises(UserError, match="have rank 16"):
        run.distill(folder, replace(recipe, lora_rank=4))


def test_too_little_disk_is_found_before_any_work(unbroken, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 10**6))
    with pytest.raises(UserError, match="for checkpoints and the new weights"):
        run.distill(*unbroken[:2])
    assert not (unbroken[0] / ".linconvert/corpus").exists()
