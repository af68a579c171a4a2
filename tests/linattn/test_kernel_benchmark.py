"""benchmarks/kernels.py runs, notices a wrong result, and computes its ratios as it says."""

import json
import subprocess
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from linconvert.linattn import delta_attention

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


def test_the_check_follows_the_levels_at_a_length_that_is_no_power_of_two(cases):
    assert (
        cases.Case(cases.Implementation("loglinear", "ours"), cases.Shape("unusual", 1, 2100, 1, 1, 16)).error() < 1e-2
    )


def test_the_errors_at_length_cover_the_first_tokens_and_name_the_tensor(cases):
    case = cases.Case(cases.Implementation("scalar", "ours"), cases.Shape("drift", 1, 2048, 3, 3, 16))
    assert case.inputs[3].dtype == torch.bfloat16
    case.inputs[3].register_hook(lambda dg: torch.cat([dg[:, :64] * 2, dg[:, 64:]], 1))
    assert [name for name, error in case.whole_errors().items() if error > 1e-2] == ["dg"]


def test_tflas_inputs_stand_for_the_same_decay(cases):
    shape = cases.Shape("main", 1, 128, 2, 2, 16)
    ours, theirs = (cases.Implementation("scalar", name) for name in ("ours", "TFLA"))
    assert all(x.transpose(1, 2).is_contiguous() for x in theirs.inputs(shape))
    outputs = (each.reference(shape)(*(x.double() for x in each.inputs(shape))) for each in (ours, theirs))
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-4)


def test_a_peer_without_gradients_is_checked_on_its_output(cases, monkeypatch):
    def packed_rule(q, k, v, decay, beta, cu_seqlens, **options):
        inputs = (x.unsqueeze(0) for x in (q, k, v, decay.log(), beta))
        return delta_attention(*inputs, cu_seqlens=cu_seqlens, **options)[0][0]

    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", SimpleNamespace(chunk_gated_delta_rule=packed_rule))
    shape = cases.Shape("main", 2, 128, 2, 2, 16)
    ours, theirs = (cases.Case(cases.Implementation("delta", name), shape) for name in ("ours", "FlashInfer"))
    torch.testing.assert_close(theirs.both(), ours.forward(), rtol=0, atol=4e-3)
    assert theirs.error() < 1e-2
    theirs.function = lambda *_: [ours.forward()[0] * 1.05]
    assert theirs.error() > 4e-2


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
    rows += [("ours", b, 1, 4, 50), ("chunk", b, 9, 8, 100), ("fused", b, 8, 9, 100)]
    rows += [("ours, fused", b, 0.5, 1, 1), ("TFLA", b, 3, 1, 200)]
    (tmp_path / "records").write_text("".join(record(*row) for row in rows))
    report = import_module("kernels_report")
    results = report.Results(tmp_path / "records")
    summary = ["scalar decay", "2", "4.00 / 1.00", "2.00 / 0.50", "2.00 / 4.00", "0.50", "-"]
    apart = ["scalar decay, against TFLA", "1", "3.00 / 0.25", "3.00 / 0.25", "2.00 / 4.00", "0.25", "-"]
    means, _, losses = report.tables(results)
    assert means.rows == [summary, apart]
    lost = [["chunk", "2.00 / 0.50", "0.50"], ["fused", "3.00 / 2.25", "50.00"], ["TFLA", "3.00 / 0.25", "0.25"]]
    assert [row[2:] for row in losses.rows] == lost
    report.draw(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("instead", [[], [{"failure": "OutOfMemoryError"}]], ids=["cut short", "failed"])
def test_a_shape_that_lacks_one_of_flas_forms_is_not_compared(cases, tmp_path, instead):
    def record(name, shape, ms):
        times = dict.fromkeys(("forward_ms", "both_ms", "floor_forward_ms", "floor_both_ms"), ms)
        return {"name": name, "shape": shape, "peak_bytes": 1, "error": 0} | times

    a, b = cases.MAIN[:2]
    records = [record("ours", a, 1), record("chunk", a, 2), record("fused", a, 3)]
    records += [record("ours", b, 1), record("fused", b, 8), *({"name": "chunk", "shape": b} | x for x in instead)]
    about = {"phase": "time", "operation": "scalar"}
    (tmp_path / "records").write_text("".join(json.dumps(about | record) + "\n" for record in records))
    report = import_module("kernels_report")
    means = report.tables(report.Results(tmp_path / "records"))[0]
    assert means.rows[0][:3] == ["scalar decay", "1", "2.00 / 2.00"]


def test_a_peer_without_gradients_is_compared_forward_only_and_shows_its_error(cases, tmp_path):
    about = {"phase": "time", "operation": "delta", "shape": cases.MAIN[3], "floor_forward_ms": 1, "floor_both_ms": 1}
    ours = {"name": "ours", "forward_ms": 2, "both_ms": 4, "peak_bytes": 8, "error": 0}
    theirs = {"name": "FlashInfer", "forward_ms": 1, "both_ms": None, "peak_bytes": None, "error": 0.9}
    (tmp_path / "records").write_text("".join(json.dumps(about | record) + "\n" for record in (ours, theirs)))
    report = import_module("kernels_report")
    means, detail, losses = report.tables(report.Results(tmp_path / "records"))
    assert means.rows[1][:3] == ["gated delta rule, against FlashInfer", "1", "0.50 / -"]
    assert detail.rows[0][-1] == "9.0e-01"
    assert losses.rows[0][2:] == ["FlashInfer", "0.50 / -", "-"]


def test_the_command_runs_and_hides_no_package_from_transformers():
    assert "--operation" in subprocess.check_output([sys.executable, BENCHMARKS / "kernels.py", "--help"], text=True)
    assert PathFinder.find_spec("kernels", [str(BENCHMARKS)]) is None


@pytest.mark.slow
def test_a_whole_run_survives_an_absent_peer(tmp_path):
    command = [BENCHMARKS / "kernels.py", "--tiny", "--operation=loglinear", "--operation=softmax", "--out", tmp_path]
    subprocess.run([sys.executable, *command], check=True)
    records = json.loads((tmp_path / "kernels.json").read_text())
    assert sum(record["name"] == "ours" and record.get("both_ms", 0) > 0 for record in records) == 8
    assert sum(record["name"] == "chunk_log_linear_attn" for record in records) == 4
    assert any("seconds" in record for record in records)
    assert "| log-linear |" in (tmp_path / "kernels.md").read_text()
