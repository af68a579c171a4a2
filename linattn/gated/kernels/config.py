"""The rules that choose a schedule and tile sizes for gated attention. Nothing that is compiled depends on a length."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from linconvert.linattn.common.backend import INTERPRETED, Gpu, padded
from linconvert.linattn.common.checks import Heads
from linconvert.linattn.common.chunks import cdiv

T = TypeVar("T")

# A per-channel decay is safe to factorise while a chunk's total -g is below this. Then exp(-g / 2) costs the dtype
# neither range nor precision.
_FACTOR_LIMITS = {torch.bfloat16: 100.0, torch.float32: 16.0, torch.float16: 4.0}
# A training step's scans of this many steps are over before the host could launch the sums of splits.
_BRIEF_STEPS = 16
FEW_SPLITS = 8
"""Up to this many in a sequence, adding up their slots in each program is quicker than a launch that reduces them."""


# Problems and scans are cached, so comparing by identity is enough, and makes the look-ups at each launch quick.
@dataclass(frozen=True, eq=False)
class GatedProblem:
    """What the kernels are compiled for."""

    heads: Heads
    key_size: int
    value_size: int
    dtype: torch.dtype
    precision: str
    scalar_decay: bool
    key_decay: bool
    value_decay: bool
    normalizer: bool
    gpu: Gpu


@functools.cache
def gated_problem(q_heads: int, k_heads: int, v_heads: int, *fields: Any) -> GatedProblem:
    """The one `GatedProblem` with these heads and further fields."""
    return GatedProblem(Heads(q_heads, k_heads, v_heads), *fields)


class Tiling(NamedTuple):
    chunk: int
    tile: int
    """The most columns of the state that one program holds."""
    warps: int
    stages: int
    prefetch: bool = False
    """Ask the L2 cache for what the pipeline does not fetch a chunk ahead."""
    registers: int | None = None
    """A limit per thread, so that more programs fit on a processor."""


@dataclass(frozen=True, eq=False)
class Scan:
    """The compile-time constants of one chunk scan (see chunk.py)."""

    reverse: bool
    transposed: bool
    sums_only: bool
    """There are no queries: the result is what each split adds to the state."""
    decay_grad: bool
    """The scan computes terms of a decay's gradient."""
    anchor_period: int
    """One chunk in this many is an anchor of dg, whatever its decay."""
    split_diagonal: bool
    """A token's term with itself is kept out of dg's partial sums. It cancels there, but costs float32 its digits."""
    normalizer: bool
    scalar_decay: bool
    inner_decay: bool
    outer_decay: bool
    factor_limit: float
    """See `_FACTOR_LIMITS`."""
    float32: bool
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
    group: int
    """Heads of keys and values that each program loops over."""
    out_heads: int
    state_heads: int
    query_heads: int
    key_heads: int
    value_heads: int
    dg_factor_heads: int


def tiling(problem: GatedProblem) -> Tiling:
    """Tile sizes for all of a problem's scans."""
    width = padded(max(problem.key_size, problem.value_size))
    vector = problem.key_decay or problem.value_decay
    if problem.dtype == torch.float32:
        return Tiling(16, 32, 4 if width <= 64 else 8, 1)
    if width > 128:
        return Tiling(32, 32, 8, 1)
    if vector or problem.gpu.shared_memory < 160 * 1024:
        return Tiling(64, 64, 4, 1, prefetch=True)
    return Tiling(64, 64, 4, 3 if width <= 64 else 2, prefetch=True)


def assign_roles(q: T, k: T, v: T, do: T, reverse: bool, transposed: bool) -> tuple[T, T, T, T]:
    """A scan's query, key and value, and the tensor that multiplies its output in dg: q for dq, do for o, and so on."""
    query, key, value, dg_factor = (do, v, k, q) if transposed else (q, k, v, do)
    return (key, query, dg_factor, value) if reverse else (query, key, value, dg_factor)


@functools.cache
def plan_scan(problem: GatedProblem, job: str, *, reverse: bool, transposed: bool, decay_grad: bool = False) -> Scan:
    """The constants for `job`: "forward", "backward" or "sums"."""
    chunk, tile, warps, stages, prefetch, registers = tiling(problem)
    heads, float32 = problem.heads, problem.dtype == torch.float32
    keys, values = (problem.key_size, problem.key_decay), (problem.value_size, problem.value_decay)
    (inner, inner_decay), (outer, outer_decay) = (values, keys) if transposed else (keys, values)
    # A per-channel decay is multiplied into copies of its tensors, which therefore have at least its heads.
    q, k = (heads.out, heads.state) if problem.key_decay else (heads.q, heads.k)
    counts = q, k, heads.state if problem.value_decay else heads.v
    query, key, value, dg_factor = assign_roles(*counts, heads.out, reverse, transposed)
    # With Hopper's 64-row products, ptxas miscompiles some narrower operands (see tests/support/compiling.py).
    narrowest = 64 if chunk >= 64 else 16
    tile = min(tile, padded(max(outer, narrowest)))
    return Scan(
        reverse=reverse,
        transposed=transposed,
        sums_only=job == "sums",
        decay_grad=decay_grad,
        anchor_period=1 if float32 or inner_decay or outer_decay else 4,
        split_diagonal=decay_grad and float32,
        normalizer=problem.normalizer and (transposed or (job != "backward" and not reverse)),
        scalar_decay=problem.scalar_decay,
        inner_decay=inner_decay,
        outer_decay=outer_decay,
        factor_limit=_FACTOR_LIMITS[problem.dtype] / (2 if problem.key_decay and problem.value_decay else 1),
        float32=float32,
        precision=problem.precision,
        inner=inner,
        outer=outer,
        width=padded(max(inner, narrowest)),
        tile=tile,
        tiles=cdiv(outer, tile),
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        warps=warps,
        stages=stages,
        prefetch=prefetch and not INTERPRETED and (stages == 1 or not reverse or (decay_grad and heads.group == 1)),
        registers=registers,
        heads=heads.state if reverse or job == "sums" else heads.out,
        group=heads.group if reverse else 1,
        out_heads=heads.out,
        state_heads=heads.state,
        query_heads=query,
        key_heads=key,
        value_heads=value,
        dg_factor_heads=dg_factor,
    )


def side_by_side(problem: GatedProblem) -> bool:
    """Whether dk and dv share a launch, and so their reads. Pipelined scans would compete for shared memory."""
    return plan_scan(problem, "backward", reverse=True, transposed=False).stages == 1


def split_span(
    problem: GatedProblem, schedule: str, sequences: int, tokens: int, packed: bool, forward_only: bool = False
) -> int | None:
    """The tokens in a split, a whole number of chunks; None for the fused schedule. `tokens` counts all sequences."""
    scan = plan_scan(problem, "backward", reverse=not forward_only, transposed=False)
    chunk, per_split, processors = scan.chunk, scan.heads * scan.tiles, problem.gpu.processors
    vector = problem.key_decay or problem.value_decay
    # Packed sequences can differ widely in length, and the longest decides how long a fused launch takes.
    fills = sequences * per_split >= processors * (8 if packed else 1)
    brief = not (forward_only or packed) and tokens * scan.group <= _BRIEF_STEPS * chunk * sequences
    if schedule == "auto" and (fills or brief) and not vector:
        schedule = "fused"
    if schedule == "fused":
        return None
    if schedule == "parallel":
        return chunk
    if packed or vector or scan.float32:
        span = 1 << (tokens * per_split // ((4 if vector else 2) * processors)).bit_length() >> 1
    else:  # Every split costs a sum, so there are only as many as run at once: two programs on a processor.
        splits = max(2 * processors // max(sequences * per_split, 1), 1)
        span = cdiv(tokens, max(sequences, 1) * splits * chunk) * chunk
    return max(span, chunk if schedule == "auto" else 256)
