"""Random inputs for log-linear attention, and one check that holds a path to the float64 reference."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import logsigmoid

from linconvert.linattn.loglinear import LogLinearState, loglinear_attention, loglinear_attention_with_mass
from linconvert.linattn.loglinear.reference import loglinear_reference, loglinear_state_reference
from support.numerics import DEVICE, TOLERANCE, assert_close

BACKENDS = ["torch", "triton"]
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
NAMES = ("q", "k", "v", "g", "level_scales")


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...] = (100,)
    heads: tuple[int, int, int] = (1, 1, 1)
    sizes: tuple[int, int] = (16, 16)
    levels: int = 9
    block: int = 1
    scale: float = 0.7
    decay: float = 0.01
    """The typical log decay of a token, negated. A small one lets distant chunks matter."""
    dtype: torch.dtype = torch.float32
    mass: bool = False
    packed: bool = False
    before: tuple[int, ...] | None = None
    """Tokens of each sequence that come in through the initial state."""
    final: bool = False
    seed: int = 0

    def inputs(self, *size):
        """q, k, v, g and level_scales with these leading dimensions."""
        generator = torch.Generator().manual_seed(self.seed + sum(size))
        (hq, hk, hv), (dk, dv) = self.heads, self.sizes
        shapes = [(hq, dk), (hk, dk), (hv, dv), (max(hk, hv),), (max(self.heads), self.levels)]
        q, k, v, g, scales = (torch.randn(*size, *shape, generator=generator).to(DEVICE) for shape in shapes)
        qkv = [x.to(self.dtype) for x in (q * dk**-0.5, k, v)]
        return [*qkv, logsigmoid(g) * self.decay, scales.sigmoid() * 2]


def with_gradients(results, leaves):
    """`results`, and the gradients that a fixed random projection of them gives `leaves`."""
    generator = torch.Generator().manual_seed(1)
    # Weights that bfloat16 holds exactly reach every dtype unrounded.
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results.values()]
    gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), weights, materialize_grads=True)
    return results | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def _state_of(case, sequences):
    """By the reference, with a last column for the normalizer."""
    options = {"levels": case.levels, "block": case.block}
    return torch.cat([loglinear_state_reference(k, _with_ones(v), g, **options) for _, k, v, g, _ in sequences])


def _with_ones(v):
    return torch.nn.functional.pad(v, (0, 1), value=1)


def _split(case, inputs):
    """Whole sequences, each as five [1, T, ...] tensors."""
    totals = [a + b for a, b in zip(case.before or [0] * len(case.lengths), case.lengths, strict=True)]
    return list(zip(*(x.split(totals, dim=1) for x in inputs), strict=True))


def _results(case, o, mass, levels, mass_levels):
    results = {"o": o} | ({"mass": mass} if case.mass else {})
    if case.final:
        results |= {"levels": levels} | ({"mass levels": mass_levels} if case.mass else {})
    return results


def expected(case, inputs):
    sequences, outputs = _split(case, inputs), []
    for (q, k, v, g, scales), length in zip(sequences, case.lengths, strict=True):
        o = loglinear_reference(q, k, _with_ones(v), g, scales, scale=case.scale, block=case.block)
        outputs.append(o[:, o.shape[1] - length :])
    o, state = torch.cat(outputs, dim=1), _state_of(case, sequences)
    return _results(case, o[..., :-1], o[..., -1], state[..., :-1], state[..., -1])


def actual(case, inputs, backend, prepare=lambda x: x):
    sequences, before, initial = _split(case, inputs), case.before or [0] * len(case.lengths), None
    if case.before:
        state = _state_of(case, [[x[:, :n] for x in xs] for xs, n in zip(sequences, before, strict=True)]).float()
        initial = LogLinearState(state[..., :-1], torch.tensor(before, device=DEVICE), state[..., -1])
    new = [[x[:, n:] for x in xs] for xs, n in zip(sequences, before, strict=True)]
    packed = case.packed or len(set(case.lengths)) > 1
    offsets = torch.tensor([0, *accumulate(case.lengths)], dtype=torch.int32, device=DEVICE) if packed else None
    o, *mass, state = (loglinear_attention_with_mass if case.mass else loglinear_attention)(
        *(prepare(torch.cat(parts, dim=int(packed))) for parts in zip(*new, strict=True)),
        scale=case.scale,
        block=case.block,
        initial_state=initial,
        output_final_state=case.final,
        cu_seqlens=offsets,
        backend=backend,
    )
    assert o.dtype == case.dtype and all(x.dtype == torch.float32 for x in mass)
    assert (state is not None) == case.final
    if case.final:
        assert state.position.tolist() == [a + b for a, b in zip(before, case.lengths, strict=True)]
        assert state.levels.dtype == torch.float32 and (state.mass is not None) == case.mass
    o, *mass = (x.flatten(0, 1)[None] for x in (o, *mass))
    return _results(case, o, mass[0] if mass else None, state and state.levels, state and state.mass)


def check(case, backend, inputs=None, prepare=lambda x: x):
    """Outputs, final states and all gradients match the reference. The initial state passes its own on."""
    inputs = inputs or case.inputs(1, sum(case.lengths) + sum(case.before or ()))
    narrow = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    found = with_gradients(actual(case, narrow, backend, prepare), dict(zip(NAMES, narrow, strict=True)))
    wanted = with_gradients(expected(case, wide), dict(zip(NAMES, wide, strict=True)))
    if backend == "triton" and (case.before or case.final):
        # Without gradients, states take kernels of their own.
        with torch.no_grad():
            for name, value in actual(case, narrow, backend, prepare).items():
                found[f"inferred {name}"], wanted[f"inferred {name}"] = value, wanted[name]
    failures = []
    for name, value in wanted.items():
        try:
            assert_close(name, found[name], value, TOLERANCE[case.dtype])
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, f"{case}: {'; '.join(failures)}"
