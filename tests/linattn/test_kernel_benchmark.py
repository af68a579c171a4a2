"""benchmarks/kernels.py runs, notices a wrong result, and computes its ratios as it says."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("kernels_cases")


@pytest.mark.parametrize("operation", ["loglinear", "scalar", "key", "delta", "exact"])
def test_the_check_passes_ours_and_fails_a_wrong_gradient(cases, operation):
    kind = "main" if operation == "delta" else "mixer"
    case = cases.Case(cases.Implementation(operation, "ours"), cases.Shape(kind, 1, 2048, 2, 1, 16))
    assert case.error() < 1e-2
    case.inputs[1].register_hook(lambda gradient: gradient * 1.05)
    assert case.error() > 4e-2


def test_the_block_mask_is_the_one_that_torch_would_make(cases):
    ours, theirs = cases.block_mask(1024), create_block_mask(cases._sees, None, None, 1024, 1024, device=cases.DEVICE)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name


def test_ratios_are_geometric_means_over_each_shapes_fastest_peer(cases, tmp_path):
    def record(name, shape, forward, both, peak):
        times = {"forward_ms": forward, "both_ms": both, "floor_forward_ms": 0.5, "floor_both_ms": 1}
        about = {"phase": "time", "operation": "scalar", "name": name, "shape": shape, "machine": "a GPU"}
        return json.dumps(about | times | {"peak_bytes": peak, "error": 0}) + "\n"

    a, b = cases.MAIN[:2]
    rows = [("ours", a, 9, 9, 9), ("ours", a, 1, 4, 50), ("chunk", a, 2, 2, 100), ("fused", a, 3, 9, 1)]
    rows += [("ours", b, 1, 4, 50), ("chunk", b, 9, 8, 100), ("fused", b, 8, 9, 1)]
    (tmp_path / "records").write_text("".join(record(*row) for row in rows))
    report = import_module("kernels_report")
    results = report.Results(tmp_path / "records")
    summary = ["scalar decay", "2", "4.00 / 1.00", "2.00 / 0.50", "2.00 / 4.00", "0.50", "-"]
    assert report.tables(results)[0].rows == [summary]
    report.draw(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_whole_run_survives_an_absent_peer(tmp_path):
    command = [BENCHMARKS / "kernels.py", "--tiny", "--operation=loglinear", "--operation=softmax", "--out", tmp_path]
    subprocess.run([sys.executable, *command], check=True)
    records = json.loads((tmp_path / "kernels.json").read_text())
    assert sum(record["name"] == "ours" and record.get("both_ms", 0) > 0 for record in records) == 6
    assert sum(record["name"] == "chunk_log_linear_attn" for record in records) == 2
    assert any("seconds" in record for record in records)
    assert "| log-linear |" in (tmp_path / "kernels.md").read_text()
