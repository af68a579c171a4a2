import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from linconvert.common.errors import UserError
from linconvert.convert.load import read_spec
from linconvert.convert.recipe import Recipe, write_recipe
from linconvert.distill import run
from linconvert.distill.parallel import local_gpu
from support.runs import LOOPBACK, copy_of, distance, exit_code, exported, one_of_two, start, swapped
from support.tiny import SHAPE


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A swapped folder, its recipe, and the folder after one process has run all four stages."""
    root = tmp_path_factory.mktemp("alone")
    folder, recipe = swapped(root, keep=0.25, lengths=(32, 64), budgets="learned")
    run.distill(copy_of(folder, root / "finished"), recipe, report=False)
    return folder, recipe, root / "finished"


def assert_like_one_process(folder, finished):
    assert read_spec(folder) == read_spec(finished) and read_spec(folder).layers[0].holds
    actual, expected = ({n: t for n, t in exported(f).items() if "lora_B" in n} for f in (folder, finished))
    assert distance(actual, expected, dict.fromkeys(expected, 0)) < 1e-3
    assert distance(exported(folder), exported(finished), dict.fromkeys(exported(finished), 0)) < 1e-4
    assert (folder / ".linconvert/metrics.jsonl").read_text().count('"stage": "end to end"') == 4


@pytest.mark.parametrize("placement", ["resident", "sharded"])
def test_two_processes_give_what_one_does(alone, tmp_path, placement):
    folder, recipe, port = copy_of(alone[0], tmp_path / "student"), replace(alone[1], placement=placement), free_port()
    processes = [start(one_of_two, folder, recipe, rank, port, placement == "sharded") for rank in range(2)]
    assert [exit_code(process) for process in processes] == [0, 0]
    assert_like_one_process(folder, alone[2])


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["resident", "sharded"])
def test_two_processes_calibrate_select_and_train_mamba2_as_one_does(tmp_path, placement):
    shape = {name: getattr(Recipe(), name) for name in SHAPE}
    folder, recipe = swapped(tmp_path, to="mamba2", lengths=(32, 64), placement=placement, **shape)
    run.distill(copy_of(folder, tmp_path / "alone"), replace(recipe, placement="resident"), report=False)
    port = free_port()
    processes = [start(one_of_two, folder, recipe, rank, port, placement == "sharded") for rank in range(2)]
    assert [exit_code(process) for process in processes] == [0, 0]
    assert read_spec(folder) == read_spec(tmp_path / "alone")
    expected = exported(tmp_path / "alone")
    assert distance(exported(folder), expected, dict.fromkeys(expected, 0)) < 1e-3


@pytest.mark.parametrize(("visible", "expected"), [(1, 0), (4, 3), (2, None)])
def test_a_process_that_sees_one_gpu_takes_it_whatever_its_local_rank(monkeypatch, visible, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr("torch.cuda.device_count", lambda: visible)
    if expected is None:
        with pytest.raises(UserError, match="sees only 2 GPUs"):
            local_gpu()
    else:
        assert local_gpu() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port",
        "accelerate.commands.launch --use_fsdp --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port",
    ],
)
def test_the_launchers_run_the_command_line(alone, tmp_path, launcher):
    folder = copy_of(alone[0], tmp_path / "student")
    write_recipe(tmp_path / "recipe.yaml", alone[1])
    command = [*launcher.split(), free_port(), "-m", "linconvert.cli", "distill", folder, "--recipe", "recipe.yaml"]
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Training on") == 1 and ("blocks sharded" in done.stderr) == ("fsdp" in launcher)
    assert_like_one_process(folder, alone[2])
