import io
import json
import math
from types import SimpleNamespace

import pytest
from rich.console import Console

from linconvert.common import metrics as metrics_module
from linconvert.common import progress as progress_module
from linconvert.common.errors import UserError
from linconvert.common.metrics import Metrics
from linconvert.common.progress import Progress


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_without_a_terminal_progress_is_a_few_plain_lines(monkeypatch, capsys, tmp_path):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress_module, "time", clock)
    with Metrics(tmp_path / "m.jsonl") as metrics, Progress("layerwise", 9000, done=4000, metrics=metrics) as progress:
        for step in range(1, 6):
            clock.now = 90 + 10 * step
            progress.update(4000 + 1000 * step, step=step, loss=math.nan if step == 2 else 0.5)
    assert capsys.readouterr().err.splitlines() == [
        "layerwise: 5K/9K tokens, 10 tokens/s, loss 0.5, 6:40 left",
        "layerwise: 7K/9K tokens, 100 tokens/s, loss 0.5, 0:20 left",
        "layerwise: 9K/9K tokens, 100 tokens/s, loss 0.5, took 2:20",
    ]
    logged = [(r["format"], r["stage"], r["step"], r["tokens"], r["loss"]) for r in records(tmp_path / "m.jsonl")]
    assert logged[:2] == [(1, "layerwise", 1, 5000, 0.5), (1, "layerwise", 2, 6000, None)]


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=80)
    monkeypatch.setattr(progress_module, "console", terminal)
    with Progress("[red]stage", 4_000_000) as progress:
        progress.update(1_200_000, loss=0.25)
    assert "[red]stage" in terminal.file.getvalue()
    assert "1.2M/4M tokens" in terminal.file.getvalue()


def test_other_processes_are_silent(capsys, tmp_path):
    with Metrics(tmp_path / "m.jsonl", enabled=False) as metrics, Progress("a", 2, metrics=metrics, enabled=False) as p:
        p.update(1, loss=1.0)
    assert capsys.readouterr().err == ""
    assert not list(tmp_path.iterdir())


def test_a_resumed_run_appends_after_the_last_whole_line(tmp_path):
    (tmp_path / "m.jsonl").write_text('{"step": 1}\n{"ste')
    with Metrics(tmp_path / "m.jsonl") as metrics:
        metrics.log("a", 2, {})
    assert [record["step"] for record in records(tmp_path / "m.jsonl")] == [1, 2]


def test_a_missing_tracker_is_refused_and_a_broken_one_is_dropped(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(metrics_module.importlib.util, "find_spec", {"tensorboard": True}.get)
    with pytest.raises(UserError, match="pip install wandb"):
        Metrics(tmp_path / "m.jsonl", ["wandb"])
    (tmp_path / "tensorboard").write_text("a file in the folder's place")
    with Metrics(tmp_path / "m.jsonl", ["tensorboard"]) as metrics:
        metrics.log("a", 1, {"loss": 1.0})
    assert "tensorboard failed" in capsys.readouterr().err
    assert len(records(tmp_path / "m.jsonl")) == 1


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with Metrics(tmp_path / "m.jsonl", ["tensorboard"]) as metrics:
        metrics.log("layerwise", 7, {"loss": 0.25})
    (point,) = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("layerwise/loss")
    assert (point.step, point.value) == (7, 0.25)


def test_wandb_offline(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": "", "CACHE_DIR": ""}.items():
        monkeypatch.setenv(f"WANDB_{name}", value or str(tmp_path))
    wandb = pytest.importorskip("wandb")
    with Metrics(tmp_path / "m.jsonl", ["wandb"], "model") as metrics:
        metrics.log("layerwise", 7, {"loss": 0.25})
        metrics.log("end to end", 1, {"loss": 0.5})
    wandb.teardown()
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"layerwise/loss" in stored.read_bytes()
    assert b"end to end/loss" in stored.read_bytes()
