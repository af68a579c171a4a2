"""Random inputs for the gated delta rule, and the comparison of a call with its reference."""

import torch
from torch.nn.functional import normalize

from linconvert.linattn import delta_attention
from linconvert.linattn.delta.reference import delta_reference
from support import gated
from support.gated import results
from support.numerics import TOLERANCE, assert_close

BACKENDS = ["torch", "triton"]


def draw(length=70, heads=(1, 1, 1), sizes=(16, 16), dtype=torch.float32, *, unit_keys=True, **options):
    """Keyword arguments of one call, with the options of `support.gated.draw`."""
    x = gated.draw(length, heads, sizes, ("g",), dtype, **options)
    beta = torch.randn(x["g"].shape, generator=torch.Generator().manual_seed(2)).sigmoid()
    return x | {"beta": beta.to(x["g"]), "k": normalize(x["k"].float(), dim=-1).to(dtype) if unit_keys else x["k"]}


def attend(**arguments):
    return delta_attention(**arguments, output_final_state=True)


def in_float64(**arguments):
    """The torch path: for lengths at which the reference's loop is too slow."""
    return attend(**arguments, backend="torch")


def check(x, backend, *, reference=delta_reference, outputs=None, **options):
    """Every output and gradient is within its dtype's tolerance of the reference."""
    actual = results(attend, x, outputs=outputs, backend=backend, **options)
    expected = results(reference, x, torch.float64, outputs, **options)
    assert actual["o"].dtype == x["q"].dtype and actual["state"].dtype == torch.float32
    failures = []
    for name, value in expected.items():
        try:
            assert_close(name, actual[name], value, TOLERANCE[x["q"].dtype])
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "; ".join(failures)
