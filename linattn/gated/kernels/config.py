"""The rules that choose a schedule and tile sizes for gated attention. Nothing that is compiled depends on a length."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from linconvert.linattn.common.backend import INTERPRETED, Gpu, padded
from linconvert.linattn.common.checks import Heads
from linconvert.linattn.common.chunks import cdiv

T = TypeVar("T")

# The nats that a channel may lose within a chunk while exp(nats / 2) costs the dtype neither range nor precision.
_GENTLE = {torch.bfloat16: 100.0, torch.float32: 16.0, torch.float16: 4.0}


class Problem(NamedTuple):
    """What the kernels are compiled for."""

    heads: Heads
    key_size: int
    value_size: int
    dtype: torch.dtype
    precision: str
    scalar_decay: bool
    key_decay: bool
    value_decay: bool
    mass: bool
    card: Gpu


class Tiling(NamedTuple):
    chunk: int
    tile: int
    """The most columns of the state that one program holds."""
    warps: int
    stages: int
    prefetch: bool = False
    """Ask the L2 cache for the next chunk."""
    registers: int | None = None
    """A limit per thread, so that more programs fit on a processor."""


# Plans are cached, so comparing by identity is enough, and makes Triton's look-up at each launch quick.
@dataclass(frozen=True, eq=False)
class Walk:
    """The constants of one walk (see gated_walk)."""

    reverse: bool
    transposed: bool
    sums_only: bool
    """There are no queries: the result is what each split adds to the state."""
    shares: bool
    """The walk takes part in a decay's gradient."""
    apart: bool
    """The terms of that gradient are never added to larger ones and then subtracted again, as float32 needs."""
    mass: bool
    scalar_decay: bool
    inner_decay: bool
    outer_decay: bool
    gentle: float
    exact: bool
    """The inputs are float32."""
    precision: str

    inner: int
    outer: int
    width: int
    """The inner size, padded."""
    tile: int
    tiles: int
    chunk: int
    levels: int
    warps: int
    stages: int
    prefetch: bool
    registers: int | None

    heads: int
    """Heads that get programs of their own."""
    members: int
    """Heads of keys and values that each program loops over."""
    out_heads: int
    state_heads: int
    query_heads: int
    key_heads: int
    value_heads: int
    partner_heads: int


def tiling(problem: Problem, job: str) -> Tiling:
    """Tile sizes for the "forward" or "backward" walks, or for the "sums" of the splits. All have one chunk size."""
    width = padded(max(problem.key_size, problem.value_size))
    vector = problem.key_decay or problem.value_decay
    if problem.dtype == torch.float32:
        return Tiling(16, 32, 4 if width <= 64 else 8, 1)
    if width > 128:
        return Tiling(32, 32, 8, 1)
    if vector or problem.card.shared_memory < 160 * 1024:
        return Tiling(64, 64, 4, 1, prefetch=True)
    return Tiling(64, 64, 4, 3 if width <= 64 and job == "forward" else 2)


def assign_roles(q: T, k: T, v: T, do: T, reverse: bool, transposed: bool) -> tuple[T, T, T, T]:
    """A walk's query, key and value, and the partner that its output is the gradient of (for o: the gradient)."""
    query, key, value, partner = (do, v, k, q) if transposed else (q, k, v, do)
    return (key, query, partner, value) if reverse else (query, key, value, partner)


@functools.cache
def plan_walk(problem: Problem, job: str, *, reverse: bool, transposed: bool, shares: bool = False) -> Walk:
    chunk, tile, warps, stages, prefetch, registers = tiling(problem, job)
    heads, exact = problem.heads, problem.dtype == torch.float32
    inner, outer = (problem.key_size, problem.key_decay), (problem.value_size, problem.value_decay)
    if transposed:
        inner, outer = outer, inner
    # Tensors that a decay per channel fades have a head for each of its heads.
    q, k = (heads.out, heads.state) if problem.key_decay else (heads.q, heads.k)
    counts = q, k, heads.state if problem.value_decay else heads.v
    query, key, value, partner = assign_roles(*counts, heads.out, reverse, transposed)
    # With Hopper's 64-row products, ptxas miscompiles some narrower operands (see tests/support/compiling.py).
    narrowest = 64 if chunk >= 64 else 16
    tile = min(tile, padded(max(outer[0], narrowest)))
    return Walk(
        reverse=reverse,
        transposed=transposed,
        sums_only=job == "sums",
        shares=shares,
        apart=shares and exact,
        mass=problem.mass and (transposed or (job != "backward" and not reverse)),
        scalar_decay=problem.scalar_decay,
        inner_decay=inner[1],
        outer_decay=outer[1],
        gentle=_GENTLE[problem.dtype] / (2 if problem.key_decay and problem.value_decay else 1),
        exact=exact,
        precision=problem.precision,
        inner=inner[0],
        outer=outer[0],
        width=padded(max(inner[0], narrowest)),
        tile=tile,
        tiles=cdiv(outer[0], tile),
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        warps=warps,
        stages=stages,
        prefetch=prefetch and not INTERPRETED,
        registers=registers,
        heads=heads.state if reverse or job == "sums" else heads.out,
        members=heads.group if reverse else 1,
        out_heads=heads.out,
        state_heads=heads.state,
        query_heads=query,
        key_heads=key,
        value_heads=value,
        partner_heads=partner,
    )


def split_span(problem: Problem, schedule: str, sequences: int, tokens: int, packed: bool) -> int | None:
    """The tokens in a split, a whole number of chunks; None for the fused schedule. `tokens` counts all sequences."""
    walk = plan_walk(problem, "backward", reverse=True, transposed=False)
    chunk, per_split = walk.chunk, walk.heads * walk.tiles
    # Packed sequences can differ widely in length, and the longest decides how long a fused launch takes.
    enough = problem.card.processors * (8 if packed else 1)
    if schedule == "auto" and sequences * per_split >= enough and not (problem.key_decay or problem.value_decay):
        schedule = "fused"
    if schedule == "fused":
        return None
    if schedule == "parallel":
        return chunk
    span = 1 << (tokens * per_split // (4 * problem.card.processors)).bit_length() >> 1
    return max(span, chunk if schedule == "auto" else 256)
