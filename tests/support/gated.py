"""Random inputs for gated attention, and the comparison of a call with its reference."""

import torch
from torch.nn.functional import logsigmoid

from linconvert.linattn.gated import gated_attention, gated_attention_with_mass
from linconvert.linattn.gated.reference import gated_reference
from support.numerics import DEVICE, TOLERANCE, assert_close

PATHS = {
    "torch": {"backend": "torch"},
    **{schedule: {"backend": "triton", "schedule": schedule} for schedule in ("fused", "split", "parallel")},
}
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def draw(
    length=70,
    heads=(1, 1, 1),
    sizes=(16, 16),
    decays=("g",),
    dtype=torch.float32,
    *,
    batch=1,
    state=True,
    mass=False,
    strength=0.1,
    decay_dtype=torch.float32,
    seed=0,
):
    """Keyword arguments of one call. A list of lengths is packed. `strength` is about the log decay per token."""
    generator = torch.Generator().manual_seed(seed)
    packed = isinstance(length, list)
    sequences, tokens = (len(length), sum(length)) if packed else (batch, length)
    (key_size, value_size), state_heads = sizes, max(heads[1:])

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    x = {
        name: normal(batch, tokens, count, size).to(dtype)
        for name, count, size in zip("qkv", heads, (key_size, key_size, value_size), strict=True)
    }
    per_token = batch, tokens, state_heads
    shapes = {"g": per_token, "gk": (*per_token, key_size), "gv": (*per_token, value_size), "g_gamma": (state_heads,)}
    x |= {name: (logsigmoid(normal(*shapes[name])) * strength).to(decay_dtype) for name in decays}
    if state:
        x["initial_state"] = normal(sequences, state_heads, key_size, value_size)
    if mass:
        x["initial_mass"] = normal(sequences, state_heads, key_size) if state else None
    if packed:
        x["cu_seqlens"] = torch.tensor([0, *length]).cumsum(0).int()
    return {name: None if tensor is None else tensor.to(DEVICE) for name, tensor in x.items()}


def attend(**arguments):
    """(o, state), or (o, mass, state, mass state) if the arguments name an initial normalizer."""
    function = gated_attention_with_mass if "initial_mass" in arguments else gated_attention
    return function(**arguments, output_final_state=True)


def by_reference(**arguments):
    if "initial_mass" not in arguments:
        return gated_reference(**arguments)
    mass = arguments.pop("initial_mass")
    ones = {"v": torch.ones_like(arguments["v"][..., :1]), "initial_state": None if mass is None else mass[..., None]}
    (o, state), (mass, mass_state) = gated_reference(**arguments), gated_reference(**arguments | ones)
    return o, mass[..., 0], state, mass_state[..., 0]


def in_float64(**arguments):
    """The torch path in float64: for lengths at which the reference's loop is too slow."""
    return attend(**arguments, backend="torch")


def results(function, x, dtype=None, outputs=None, **options):
    """A call's outputs and its inputs' gradients by name, for a loss on the `outputs` chosen (all by default)."""
    leaves = {
        name: tensor.detach().to(dtype or tensor.dtype).requires_grad_()
        for name, tensor in x.items()
        if tensor is not None and tensor.is_floating_point()
    }
    returned = function(**x | leaves, **options)
    names = ("o", "state") if len(returned) == 2 else ("o", "mass", "state", "mass state")
    found, generator, loss = dict(zip(names, returned, strict=True)), torch.Generator().manual_seed(1), 0
    for name in outputs or names:
        # Rounded, so that every dtype passes back the same gradient.
        weights = (torch.randn(found[name].shape, generator=generator) * 16).round() / 16
        loss = loss + (found[name] * weights.to(found[name])).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)
    return found | {f"d {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def check(x, *, reference=by_reference, outputs=None, scale=None, **options):
    """Every output and gradient is within its dtype's tolerance of the reference."""
    actual = results(attend, x, outputs=outputs, scale=scale, **options)
    expected = results(reference, x, torch.float64, outputs, scale=scale)
    assert actual["o"].dtype == x["q"].dtype and actual["state"].dtype == torch.float32
    for name, value in expected.items():
        # g_gamma's gradient is one number for each head: a sum over all tokens, whose terms largely cancel.
        assert_close(name, actual[name], value, TOLERANCE[x["q"].dtype] * (2 if name == "d g_gamma" else 1))
