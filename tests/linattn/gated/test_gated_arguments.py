"""A wrong argument gets an error that names it."""

import pytest
import torch

from linconvert.linattn import gated_attention
from linconvert.linattn.gated import gated_step
from support.gated import draw
from support.numerics import DEVICE

WRONG = [
    ("q", lambda x: x[0], "q must have shape"),
    ("q", lambda x: x.long(), "q must have a floating-point dtype"),
    ("q", lambda x: x[:, :, :3], "q, k and v have 3, 2 and 2 heads"),
    ("k", lambda x: x[..., :4], "k has head size 4"),
    ("k", lambda x: x.half(), "k has dtype torch.float16"),
    ("v", lambda x: x[:, 1:], r"v has \[batch, time\] = \[1, 4\]"),
    ("v", lambda x: x.to("meta"), "v is on device meta"),
    ("g", lambda x: x.mT, "g must have shape"),
    ("g", lambda x: x.long(), "g must have a floating-point dtype"),
    ("gk", lambda x: x[..., 0], "gk must have shape"),
    ("gv", lambda x: x[..., :8], "gv must have shape"),
    ("g_gamma", lambda x: x[:1], "g_gamma must have shape"),
    ("g_gamma", lambda x: x.to("meta"), "g_gamma is on device meta"),
    ("initial_state", lambda x: x.mT, "initial_state must have shape"),
    ("initial_state", lambda x: x[:1], "initial_state must have shape"),
    ("initial_state", lambda x: x.half(), "initial_state must have dtype torch.float32"),
    ("cu_seqlens", lambda x: x.float(), "cu_seqlens must have dtype"),
    ("cu_seqlens", lambda x: x[None], "cu_seqlens must have shape"),
    ("cu_seqlens", lambda x: x[:1], "cu_seqlens must have at least two entries"),
    ("schedule", lambda _: "chunk", "schedule must be"),
    ("schedule", lambda _: "fused", "not gk or gv"),
    ("backend", lambda _: "cuda", "backend must be"),
]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("name", "spoil", "message"), WRONG, ids=[message for *_, message in WRONG])
def test_a_wrong_argument_is_named(backend, name, spoil, message):
    x = draw([2, 3], (4, 2, 2), (8, 12), ("g", "gk", "gv", "g_gamma")) | {"backend": backend}
    with pytest.raises(ValueError, match=message):
        gated_attention(**x | {name: spoil(x.get(name))})


@pytest.mark.parametrize(
    ("name", "value"), [("q", None), ("g", -0.1), ("cu_seqlens", [0, 5]), ("scale", torch.ones(1))]
)
def test_a_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"{name} must be a"):
        gated_attention(**draw(5) | {name: value})


@pytest.mark.parametrize("offsets", [[1, 5], [0, 4], [0, 6], [0, 4, 2, 5]], ids=str)
def test_offsets_on_the_cpu_are_checked(offsets):
    x = {name: tensor.cpu() for name, tensor in draw(5, state=False).items()}
    with pytest.raises(ValueError, match="cu_seqlens must"):
        gated_attention(**x, cu_seqlens=torch.tensor(offsets))


def test_packing_needs_a_batch_of_one():
    with pytest.raises(ValueError, match="batch size must be 1, not 2"):
        gated_attention(**draw(5, batch=2, state=False), cu_seqlens=torch.tensor([0, 5], device=DEVICE))


def test_heads_too_wide_for_the_kernels_use_torch_unless_triton_is_demanded():
    x = draw(5, sizes=(300, 8))
    assert torch.equal(gated_attention(**x)[0], gated_attention(**x, backend="torch")[0])
    with pytest.raises(ValueError, match="head sizes up to 256, not 300"):
        gated_attention(**x, backend="triton")


def test_a_step_refuses_a_state_that_it_cannot_update_in_place():
    x = draw(1)
    token, slots = [x[name][:, 0] for name in "qkvg"], torch.zeros(1, dtype=torch.long, device=DEVICE)
    with pytest.raises(ValueError, match="state must be contiguous within each slot"):
        gated_step(*token, x["initial_state"].mT, slots=slots, backend="triton")
