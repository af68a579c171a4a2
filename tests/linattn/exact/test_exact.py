import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from linconvert.linattn import exact_attention
from linconvert.linattn.batch import Batch
from linconvert.linattn.exact import choose_held
from linconvert.linattn.exact.reference import exact_reference, visible
from linconvert.linattn.exact.types import BlockTables
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Rotation
from support.numerics import DEVICE, DTYPES, TOLERANCE, assert_close

COUNTED = "kernels.select.COUNTED"


def check(lengths, heads, group, size, dtype, backend, *, softcap=None, reach=None, offset=0, **shape):
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)

    def draw(*dimensions):
        """Not contiguous, and with NaN all around."""
        padded = torch.full([n + 2 for n in dimensions], torch.nan, dtype=dtype, device=DEVICE)
        return padded[(slice(1, -1),) * len(dimensions)].copy_(torch.randn(dimensions, generator=generator))

    q, k, v = (draw(tokens, h, size).requires_grad_() for h in (heads * group, heads, heads))
    if offset:
        q.data[::5, :, 0], k.data[..., 0] = offset / 0.2, 1
    priority = draw(tokens, heads).float().mul(3).round() + 0.0  # Many ties, and no negative zero.
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)
    options = {"scale": 0.2, "softcap": softcap, "reach": reach, "cu_seqlens": offsets, "backend": backend}
    actual = [x[0] for x in exact_attention(q[None], k[None], v[None], priority[None], **shape, **options)]
    rows = [row for row in zip(*(x.split(lengths) for x in (q, k, v, priority)), strict=True) if len(row[0])]
    expected = [exact_reference(*row[:3], visible(row[3], reach=reach, **shape), 0.2, softcap) for row in rows]
    expected = [torch.cat(parts) for parts in zip(*expected, strict=True)]

    weights = [draw(*x.shape) for x in actual]
    for results in (actual, expected):
        results += torch.autograd.grad(sum((x * w).sum() for x, w in zip(results, weights, strict=True)), (q, k, v))
    for name, got, wanted in zip(("o", "lse", "dq", "dk", "dv"), actual, expected, strict=True):
        assert_close(name, got, wanted, TOLERANCE[dtype] * max(abs(offset) / 20, 1))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_reference(dtype, backend):
    check([65, 0, 1, 129], 1, 3, 24, dtype, backend, window=48, sinks=3, hold=13)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_softcap_and_reach(backend):
    check([63, 64], 2, 1, 8, torch.float32, backend, window=16, sinks=2, hold=8, softcap=2.0, reach=40)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter reports the overflow of the first attempt.
@pytest.mark.parametrize("offset", [-200, -70, -50, 50, 70, 200])
def test_scores_whose_exponentials_leave_the_range_of_float32(offset):
    """Some queries add `offset` to all their scores, and every score's rounding error grows with it."""
    check([70, 40], 1, 2, 8, torch.float32, "triton", window=16, sinks=2, hold=8, offset=offset)


@pytest.mark.gpu
def test_a_query_that_sees_one_key_gets_its_value_unrounded():
    q, k, v = torch.randn(3, 1, 200, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    o, _ = exact_attention(q, k, v, k[..., 0], window=1, sinks=0, hold=0, backend="triton")
    assert torch.equal(o, v)


def test_the_backward_pass_reads_no_sums_that_it_has_not_cleared(monkeypatch):
    def poisoned(*arguments, allocate=torch.Tensor.new_empty, **options):
        x = allocate(*arguments, **options)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    check([70, 0, 33], 2, 1, 8, torch.float32, "triton", window=8, sinks=10, hold=5)


@pytest.mark.parametrize("scores", [1, 2000])
def test_the_torch_path_in_several_tiles(monkeypatch, scores):
    monkeypatch.setattr("linconvert.linattn.exact.eager._SCORES", {torch.device(DEVICE).type: scores})
    check([70, 0, 5, 33], 3, 2, 8, torch.float32, "torch", window=8, sinks=2, hold=30, softcap=2.0, reach=50)


def test_autocast_leaves_the_torch_path_in_float32():
    q, k, v = (torch.randn(1, 20, heads, 8, device=DEVICE, requires_grad=True) for heads in (2, 1, 1))
    results = []
    for enabled in (True, False):
        with torch.autocast(q.device.type, enabled=enabled):
            o, lse = exact_attention(q, k, v, k[..., 0], window=8, sinks=1, hold=3, backend="torch")
        results.append([o, lse, *torch.autograd.grad(o.square().sum() + lse.sum(), (q, k, v))])
    for name, actual, expected in zip(("o", "lse", "dq", "dk", "dv"), *results, strict=True):
        assert_close(name, actual, expected, TOLERANCE[torch.float32])


def test_no_tokens_give_no_output():
    x = torch.zeros(1, 0, 2, 8, device=DEVICE)
    o, lse = exact_attention(x, x, x, x[..., 0], window=4, sinks=1, hold=2)
    assert (o.shape, lse.shape) == (x.shape, (1, 0, 2))


@pytest.mark.parametrize(
    ("message", "wrong"),
    [
        ("priority must have shape", {"priority": torch.zeros(1, 2, 6)}),
        ("priority must have shape", {"priority": torch.zeros(1, 6, 1)}),
        ("priority must be a tensor", {"priority": None}),
        ("q must have shape", {"q": torch.zeros(6, 4, 8)}),
        ("not a multiple", {"q": torch.zeros(1, 6, 1, 8)}),
        ("v must have k's shape", {"v": torch.zeros(1, 6, 2, 4)}),
        ("v has dtype", {"v": torch.zeros(1, 6, 2, 8).half()}),
        ("window must be", {"window": 0}),
        ("sinks must be", {"sinks": -1}),
        ("hold must be", {"hold": 1.5}),
        ("reach must be", {"reach": 0}),
        ("scale must be", {"scale": -1.0}),
        ("softcap must be", {"softcap": torch.nan}),
        ("cu_seqlens must run from 0 to 6", {"cu_seqlens": torch.tensor([0, 5])}),
        ("backend must be", {"backend": "cuda"}),
    ],
)
def test_a_wrong_argument_is_named(message, wrong):
    q, k = torch.zeros(1, 6, 4, 8), torch.zeros(1, 6, 2, 8)
    arguments = {"q": q, "k": k, "v": k, "priority": k[..., 0], "window": 2, "sinks": 1, "hold": 1}
    with pytest.raises((ValueError, TypeError), match=message):
        exact_attention(**arguments | wrong)


@pytest.mark.parametrize("reach", [None, 100])
def test_far_keys_that_fill_whole_tiles(reach):
    check([160, 16], 1, 1, 8, torch.float32, "triton", window=16, sinks=2, hold=70, reach=reach)


@pytest.mark.parametrize("starts", [None, (9, 0, 3, 22)])
@pytest.mark.parametrize(
    "limits",
    [{}, {COUNTED: 0}, {COUNTED: 0, "kernels.select.SEGMENT": 3}, {COUNTED: 0, "LARGEST_SORT": 3}],
    ids=["count if fresh", "scan", "scan in segments", "sort and filter"],
)
def test_every_way_of_selecting_holds_the_same_tokens(monkeypatch, limits, starts):
    for name, limit in limits.items():
        monkeypatch.setattr(f"linconvert.linattn.exact.{name}", limit)
    monkeypatch.setattr("linconvert.linattn.exact.kernels.select.FILTERED", 16)
    offsets, starts = (x and torch.tensor(x, device=DEVICE) for x in ((0, 41, 41, 53, 76), starts))
    tables = BlockTables.of(Batch(offsets, 76, 41, starts), window=4, sinks=1, hold=6)
    torch.manual_seed(0)
    priority = torch.randn(tables.cached_rows + 76, 2, device=DEVICE).round(decimals=1)
    actual, expected = (choose_held(priority, tables, triton)[: tables.block_offsets[-1]] for triton in (True, False))
    assert torch.equal(actual.sort().values, expected.sort().values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "sinks", "hold", "reach"), [(3, 7, 2, None), (4, 0, 5, 11), (5, 2, 0, None), (8, 2, 3, 5)]
)
def test_keys_that_serve_two_blocks(window, sinks, hold, reach):
    check([21, 12], 1, 2, 8, torch.float32, "triton", window=window, sinks=sinks, hold=hold, reach=reach)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=4).filter(any),
    st.integers(1, 3),
    st.fixed_dictionaries({"window": st.integers(1, 20), "sinks": st.integers(0, 6), "hold": st.integers(0, 30)}),
    st.none() | st.integers(2, 40),
)
def test_any_shape(lengths, group, shape, reach):
    check(lengths, 2, group, 8, torch.float32, "torch", reach=reach, **shape)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "group", "size"), [(3, 3, 64), (8, 4, 128), (2, 1, 80), (1, 2, 256)])
def test_every_launch_configuration_on_the_gpu(heads, group, size, dtype):
    softcap = 50.0 if size == 256 else None
    check([1500, 129, 2700], heads, group, size, dtype, "triton", window=128, sinks=4, hold=384, softcap=softcap)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rotation_depends_on_distance_alone(backend):
    rotation = Rotation(tuple(10_000 ** (-i / 8) for i in range(8)))
    x = torch.randn(2, 3, 20, device=DEVICE)
    near, far = (rotate(x, torch.tensor([p, p + 37], device=DEVICE), rotation, backend) for p in (0, 5_000_000))
    assert_close("scores", far.prod(0).sum(-1), near.prod(0).sum(-1), 1e-5)
    assert_close("position 0", near[0], x[0], 1e-7)


def test_the_backends_agree_on_a_batch():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 20, heads, 8, device=DEVICE, requires_grad=True) for heads in (2, 1, 1))
    results = []
    for backend in ("triton", "torch"):
        o, lse = exact_attention(q, k, v, k[..., 0], window=8, sinks=1, hold=3, backend=backend)
        results.append([o, lse, *torch.autograd.grad(o.square().sum() + lse.sum(), (q, k, v))])
    for name, actual, expected in zip(("o", "lse", "dq", "dk", "dv"), *results, strict=True):
        assert actual.shape == expected.shape
        assert_close(name, actual, expected, TOLERANCE[torch.float32])
