"""benchmarks/conversion.py counts keys, seconds and FLOPs as it says."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def conversion(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("conversion")


def test_a_query_sees_the_keys_up_to_itself_within_the_limit(conversion):
    assert conversion.mean_keys([(1, 4)], 100) == 2.5
    assert conversion.mean_keys([(2, 1), (1, 4)], 2) == (2 + 7) / 6


def test_a_stage_pays_for_its_start_and_its_warm_share_does_not(conversion):
    marks = [("swap", 2, 1), ("layerwise", 8, 10), ("layerwise", 10, 20), ("layerwise", 12, 30)]
    timeline = conversion.Timeline([conversion.Mark(*mark) for mark in marks], 7, 15)
    assert conversion.stage_figures(timeline, {"layerwise": 4}, peak=40) == [
        {"stage": "start-up and swap", "seconds": 2},
        {"stage": "layerwise", "seconds": 10, "tokens": 30, "share": 0.3, "warm share": 0.5},
        {"stage": "the rest", "seconds": 3},
    ]


@pytest.mark.slow
def test_a_whole_run_accounts_for_all_its_time(tmp_path):
    command = [BENCHMARKS / "conversion.py", "--tiny", "--data=random", "--json", tmp_path / "figures.json"]
    subprocess.run([sys.executable, *command], check=True)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert sum(row["seconds"] for row in figures["stages"]) == pytest.approx(figures["seconds"])
    assert 0 < figures["first step"] < figures["seconds"]
    assert [row["stage"] for row in figures["stages"] if "share" in row] == ["layerwise", "end to end"]
