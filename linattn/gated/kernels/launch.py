"""Allocates and launches the forward and backward passes of gated attention. Tensors are contiguous."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, gpu_of, padded
from linconvert.linattn.common.checks import repeat_heads, sum_heads
from linconvert.linattn.common.chunks import cdiv, count_pieces
from linconvert.linattn.gated.kernels.channel_decay import fade_kernel
from linconvert.linattn.gated.kernels.chunk import scan_kernel, walk_kernel
from linconvert.linattn.gated.kernels.config import Problem, Walk, assign_roles, plan_walk, split_span
from linconvert.linattn.gated.types import Inputs, Outputs

States = tuple[Tensor | None, Tensor | None]
"""A state and its mass. None stands for zeros."""

Roles = tuple[Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any]


class Operands(NamedTuple):
    """The tensors of one walk, by role (see gated_walk)."""

    query: Tensor | None
    key: Tensor
    value: Tensor
    partner: Tensor | None
    g: Tensor | None
    g_gamma: Tensor | None
    inner_decay: Tensor | None
    outer_decay: Tensor | None
    """Both hold running sums. With either, the four tensors above are faded and those below are not."""
    raw_query: Tensor | None
    raw_key: Tensor | None
    raw_value: Tensor | None
    raw_partner: Tensor | None
    mass: Tensor | None = None
    """Per token: the mass, or in a transposed walk its gradient."""
    out: Tensor | None = None
    state_in: Tensor | None = None
    mass_in: Tensor | None = None
    state_out: Tensor | None = None
    mass_out: Tensor | None = None
    totals: Tensor | None = None
    shares: Tensor | None = None
    chunk_states: Tensor | None = None
    chunk_masses: Tensor | None = None
    d_decay: Tensor | None = None


class Side(NamedTuple):
    """q and k, or do and v: as the walks multiply them and, if they have a decay per channel, as they came."""

    late: Tensor | None
    early: Tensor
    running_sums: Tensor | None = None
    raw_late: Tensor | None = None
    raw_early: Tensor | None = None


class Launcher:
    """One pass's inputs, and how its sequences are split. The backward pass also has `do`, the gradient of o."""

    def __init__(
        self,
        x: Inputs,
        cu_seqlens: Tensor | None,
        scale: float,
        with_mass: bool,
        schedule: str,
        do: Tensor | None = None,
    ) -> None:
        self.x, self.cu_seqlens, self.scale = x, cu_seqlens, scale
        batch, self.length, _, key_size = x.q.shape
        self.packed = cu_seqlens is not None
        self.sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        precision = dot_precision() if x.q.dtype == torch.float32 else "ieee"
        decays = x.g is not None or x.g_gamma is not None, x.gk is not None, x.gv is not None
        self.problem = Problem(x.heads, key_size, x.v.shape[-1], x.q.dtype, precision, *decays, with_mass, gpu_of(x.q))
        span = split_span(self.problem, schedule, self.sequences, batch * self.length, self.packed)
        self.fused, self.span = span is None, span or self.length + 1
        self.splits = count_pieces(self.sequences, self.length, self.span, self.packed)
        self.keys, self.values = self._side_of(x.gk, x.q, x.k), self._side_of(x.gv, do, x.v)

    def starts(self) -> States:
        """The states that the splits start from."""
        walk = plan_walk(self.problem, "sums", reverse=False, transposed=False)
        return self._scan(walk, (self.x.state, self.x.mass), None)

    def forward(self, starts: States, with_state: bool) -> Outputs:
        walk = plan_walk(self.problem, "forward", reverse=False, transposed=False)
        o = self._per_token(walk.heads, walk.outer, self.problem.dtype)
        mass = o.new_empty(o.shape[:-1], dtype=torch.float32) if walk.mass else None
        final = self._new_states(self.sequences) if with_state else (None, None)
        self._launch((walk, Operands(*self._roles(walk), mass, o, *starts, *final)))
        return Outputs(o, mass, *final)

    def backward(self, starts: States, d: Outputs, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        """The gradients of `Inputs`, from those of `Outputs`. `needs` says which decays want one."""
        x, heads = self.x, self.problem.heads
        needs_g, needs_gk, needs_gv, needs_gamma = needs[3:7]
        sums = plan_walk(self.problem, "sums", reverse=True, transposed=True)
        d_initial = (None, None) if x.state is None and x.mass is None else self._new_states(self.sequences)
        ends = self._scan(sums, d[2:], d.mass)
        dq, dk = self._walk_pair(True, needs_g or needs_gk or needs_gamma, d, starts, ends, d_initial)
        again, dv = self._walk_pair(False, needs_gv, d, (starts[0], None), (ends[0], None), (None, None))
        self._launch(dq, again if needs_gv else None)
        self._launch(dk, dv)

        (_, p_q), (_, p_k), (_, p_v) = dq, dk, dv
        assert p_q.out is not None and p_k.out is not None and p_v.out is not None
        dg = None
        if p_k.d_decay is not None and (needs_g or needs_gamma):
            dg = p_k.d_decay.squeeze(-1) if p_k.d_decay.shape[-1] == 1 else p_k.d_decay.sum(-1)
        return (
            sum_heads(p_q.out, heads.q),
            sum_heads(p_k.out, heads.k),
            sum_heads(p_v.out, heads.v),
            dg if needs_g else None,
            p_k.d_decay if needs_gk else None,
            p_v.d_decay,
            dg.sum((0, 1)) if dg is not None and needs_gamma else None,
            None if x.state is None else d_initial[0],
            None if x.mass is None else d_initial[1],
        )

    def _walk_pair(
        self, keys: bool, shares: bool, d: Outputs, starts: States, ends: States, d_initial: States
    ) -> tuple[tuple[Walk, Operands], tuple[Walk, Operands]]:
        """The forward and reverse walks for dq and dk, or for o and dv. With `shares` they make a decay's gradient."""
        x, dtype = self.x, self.problem.dtype
        forward = plan_walk(self.problem, "backward", reverse=False, transposed=keys, shares=shares)
        reverse = plan_walk(self.problem, "backward", reverse=True, transposed=keys, shares=shares)
        between: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
        d_decay = None
        if shares:
            columns = forward.outer if forward.outer_decay else forward.tiles
            chunks = count_pieces(self.sequences, self.length, forward.chunk, self.packed)
            # A state can outgrow float16.
            states = self._new_states(chunks, dtype if dtype == torch.bfloat16 else torch.float32)
            between = self._per_token(forward.heads, columns, torch.float32), states[0], states[1] if keys else None
            decay = (x.g if x.gk is None else x.gk) if keys else x.gv
            summed = keys and (x.g_gamma is not None or (x.g is not None and columns > 1))
            d_decay = self._per_token(reverse.heads, columns, torch.float32 if summed or decay is None else decay.dtype)
        mass = d.mass if keys else None
        dq = self._per_token(forward.heads, forward.outer, dtype) if keys else None
        out = self._per_token(reverse.heads, reverse.outer, dtype)
        p_forward = Operands(*self._roles(forward), mass, dq, *starts, None, None, None, *between)
        p_reverse = Operands(*self._roles(reverse), mass, out, *ends, *d_initial, None, *between, d_decay)
        return (forward, p_forward), (reverse, p_reverse)

    def _roles(self, walk: Walk) -> Roles:
        """The `Operands` that are inputs."""
        keys, values, reverse, transposed = self.keys, self.values, walk.reverse, walk.transposed
        query, key, value, partner = assign_roles(keys.late, keys.early, values.early, values.late, reverse, transposed)
        inner, outer = (values, keys) if transposed else (keys, values)
        decays = self.x.g, self.x.g_gamma, inner.running_sums, outer.running_sums
        if walk.sums_only:
            return None, key, value, None, *decays, None, None, None, None
        raw = assign_roles(keys.raw_late, keys.raw_early, values.raw_early, values.raw_late, reverse, transposed)
        return query, key, value, partner if walk.shares else None, *decays, *raw

    def _scan(self, walk: Walk, initial: States, d_mass: Tensor | None) -> States:
        """The states that the splits start from, in the direction of `walk`."""
        if self.fused:
            return initial
        heads, key_size, value_size = self.problem.heads.state, self.problem.key_size, self.problem.value_size
        sums, starts = self._new_states(self.splits), self._new_states(self.splits)
        totals = self.x.q.new_empty(self.splits, heads, key_size + value_size, dtype=torch.float32)
        self._launch((walk, Operands(*self._roles(walk), d_mass, None, None, None, *sums, totals)))
        rows = min(padded(key_size), 1024 // padded(value_size))
        sizes = heads, key_size, value_size, rows, padded(value_size), walk.reverse
        grid = (self.sequences * heads * cdiv(key_size, rows),)
        scan_kernel[grid](*initial, *sums, totals, *starts, self.cu_seqlens, self.length, self.span, *sizes)
        return starts

    def _launch(self, job: tuple[Walk, Operands], beside: tuple[Walk, Operands] | None = None) -> None:
        (walk, operands), (other, other_operands) = job, beside or (None, None)
        grid = (self.splits * walk.heads * (walk.tiles + (other.tiles if other else 0)),)
        sizes = self.cu_seqlens, self.sequences, self.length, self.span
        options = {"num_warps": walk.warps, "num_stages": walk.stages, "maxnreg": walk.registers}
        walk_kernel[grid](operands, other_operands, *sizes, self.scale, walk, other, **options)

    def _side_of(self, decay: Tensor | None, late: Tensor | None, early: Tensor) -> Side:
        if decay is None:
            return Side(late, early)
        walk, heads = plan_walk(self.problem, "forward", reverse=False, transposed=False), self.problem.heads
        raw = None if late is None else repeat_heads(late, heads.out), repeat_heads(early, heads.state)
        faded = None if raw[0] is None else raw[0].new_empty(raw[0].shape), early.new_empty(decay.shape)
        # Differences of running sums lose digits that float32 inputs cannot spare.
        sums = decay.new_empty(decay.shape, dtype=torch.float64 if walk.exact else torch.float32)
        size, tile = decay.shape[-1], min(padded(decay.shape[-1]), 64)
        grid = (count_pieces(self.sequences, self.length, walk.chunk, self.packed) * heads.state * cdiv(size, tile),)
        sizes = self.sequences, self.length, heads.state, heads.group, size, tile, walk.chunk, walk.gentle
        fade_kernel[grid](decay, *raw, sums, *faded, self.cu_seqlens, *sizes)
        return Side(*faded, sums, *raw)

    def _per_token(self, heads: int, size: int, dtype: torch.dtype) -> Tensor:
        return self.x.q.new_empty(self.x.q.shape[0], self.length, heads, size, dtype=dtype)

    def _new_states(self, count: int, dtype: torch.dtype = torch.float32) -> States:
        q, shape = self.x.q, (count, self.problem.heads.state, self.problem.key_size)
        mass = q.new_empty(shape, dtype=torch.float32) if self.problem.mass else None
        return q.new_empty(*shape, self.problem.value_size, dtype=dtype), mass
