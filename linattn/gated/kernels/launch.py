"""Launches the forward and backward passes of gated attention, and joins them to autograd and `torch.compile`."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from linconvert.linattn.common.backend import (
    apply,
    contiguous,
    dot_precision,
    gpu_of,
    on_device,
    padded,
    torch_operator,
    with_absent,
)
from linconvert.linattn.common.checks import repeat_heads, sum_heads
from linconvert.linattn.common.chunks import cdiv, count_segments
from linconvert.linattn.gated.kernels.channel_decay import apply_decay_kernel
from linconvert.linattn.gated.kernels.chunk import chunk_scan_kernel
from linconvert.linattn.gated.kernels.config import (
    FEW_SPLITS,
    Scan,
    assign_roles,
    gated_problem,
    plan_scan,
    side_by_side,
    split_span,
)
from linconvert.linattn.gated.kernels.splits import reduce_splits_kernel
from linconvert.linattn.gated.types import Inputs, Outputs

States = tuple[Tensor | None, Tensor | None]
"""A state and its normalizer z. None stands for zeros."""

Starts = tuple[Tensor | None, Tensor | None, Tensor | None]
"""What a scan starts from: the splits' slots and totals (see splits.py), where a fused scan has its `States`."""

Roles = tuple[Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any]


class Operands(NamedTuple):
    """The tensors of one scan, by role (see chunk.py)."""

    query: Tensor | None
    key: Tensor
    value: Tensor
    dg_factor: Tensor | None
    g: Tensor | None
    g_gamma: Tensor | None
    inner_decay: Tensor | None
    outer_decay: Tensor | None
    """Both hold cumulative sums. With either, the four tensors above are decayed and those below are not."""
    raw_query: Tensor | None
    raw_key: Tensor | None
    raw_value: Tensor | None
    raw_dg_factor: Tensor | None
    denom: Tensor | None = None
    """Per token: the denominator, or in a transposed scan its gradient."""
    out: Tensor | None = None
    state_in: Tensor | None = None
    z_in: Tensor | None = None
    totals: Tensor | None = None
    state_out: Tensor | None = None
    z_out: Tensor | None = None
    dg_partials: Tensor | None = None
    chunk_states: Tensor | None = None
    chunk_z: Tensor | None = None
    d_decay: Tensor | None = None


Job = tuple[Scan, Operands]
ScanPair = tuple[Job | None, Job]


class Side(NamedTuple):
    """q and k, or do and v: as the scans multiply them and, if they have a decay per channel, as they came."""

    reader: Tensor | None
    writer: Tensor
    g_cumsum: Tensor | None = None
    raw_reader: Tensor | None = None
    raw_writer: Tensor | None = None


class GatedLauncher:
    """One pass's contiguous inputs, and how its sequences are split. The backward pass also has o's gradient `do`."""

    def __init__(
        self,
        x: Inputs,
        cu_seqlens: Tensor | None,
        scale: float,
        with_z: bool,
        schedule: str,
        do: Tensor | None = None,
        forward_only: bool = False,
    ) -> None:
        self.x, self.cu_seqlens, self.scale = x, cu_seqlens, scale
        (self.batch, self.length, q_heads, key_size), (_, _, v_heads, value_size), dtype = (
            x.q.shape,
            x.v.shape,
            x.q.dtype,
        )
        self.packed = cu_seqlens is not None
        self.sequences = self.batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        precision = dot_precision() if dtype == torch.float32 else "ieee"
        decays = x.g is not None or x.g_gamma is not None, x.gk is not None, x.gv is not None
        self.problem = gated_problem(
            q_heads, x.k.shape[2], v_heads, key_size, value_size, dtype, precision, *decays, with_z, gpu_of(x.q)
        )
        span = split_span(self.problem, schedule, self.sequences, self.batch * self.length, self.packed, forward_only)
        self.fused, self.span = span is None, span or self.length + 1
        self.splits = count_segments(self.sequences, self.length, self.span, self.packed)
        self.reduces = self.length > FEW_SPLITS * self.span
        self.keys, self.values = self._side_of(x.gk, x.q, x.k), self._side_of(x.gv, do, x.v)

    def starts(self) -> Starts:
        starts, sums = self._sums(False, (self.x.state, self.x.z), None)
        self._launch(sums)
        return starts

    def forward(self, starts: Starts, with_state: bool) -> Outputs:
        scan = plan_scan(self.problem, "forward", reverse=False, transposed=False)
        o = self._per_token(scan.heads, scan.outer, self.problem.dtype)
        denom = o.new_empty((self.batch, self.length, scan.heads), dtype=torch.float32) if scan.normalizer else None
        final = self._new_states(self.sequences) if with_state else (None, None)
        self._launch((scan, Operands(*self._roles(scan), denom, o, *starts, *final)))
        return Outputs(o, denom, *final)

    def backward(self, starts: Starts, d: Outputs, needs: Sequence[bool]) -> tuple[Any, ...]:
        """The gradients of `Inputs`, from those of `Outputs`. `needs` says which decays want one."""
        x, heads = self.x, self.problem.heads
        needs_g, needs_gk, needs_gv, needs_gamma = needs[3:7]
        d_initial = (None, None) if x.state is None and x.z is None else self._new_states(self.sequences)
        ends, sums = self._sums(True, (d.state, d.z), d.denom)
        keys = True, needs_g or needs_gk or needs_gamma, d, starts, ends, d_initial
        values = False, needs_gv, d, (starts[0], None, starts[2]), (ends[0], None, ends[2]), (None, None)
        if side_by_side(self.problem):
            results = self._run_pairs(sums, self._scan_pair(*keys), self._scan_pair(*values))
        else:  # dv takes the memory of the first pair's chunk states.
            results = self._run_pairs(sums, self._scan_pair(*keys)) + self._run_pairs(None, self._scan_pair(*values))
        (dq, dk, d_decay), (_, dv, d_value_decay) = results
        dg = None
        if d_decay is not None and (needs_g or needs_gamma):
            dg = d_decay.squeeze(-1) if d_decay.shape[-1] == 1 else d_decay.sum(-1)
        return (
            sum_heads(dq, heads.q),
            sum_heads(dk, heads.k),
            sum_heads(dv, heads.v),
            dg if needs_g else None,
            d_decay if needs_gk else None,
            d_value_decay,
            dg.sum((0, 1)) if dg is not None and needs_gamma else None,
            None if x.state is None else d_initial[0],
            None if x.z is None else d_initial[1],
        )

    def _run_pairs(self, sums: Job | None, *pairs: ScanPair) -> list[tuple[Any, Any, Any]]:
        """The forward scans, then the reverse ones, which need `sums`. For each pair: both outputs, and the decay's."""
        forwards, reverses = zip(*pairs, strict=True)
        self._launch(*forwards, sums)
        self._launch(*reverses)
        return [(forward and forward[1].out, reverse[1].out, reverse[1].d_decay) for forward, reverse in pairs]

    def _scan_pair(
        self, keys: bool, decay_grad: bool, d: Outputs, starts: Starts, ends: Starts, d_initial: States
    ) -> ScanPair:
        """The forward and reverse scans for dq and dk, or for o and dv. Only `decay_grad` needs the one for o."""
        x, dtype = self.x, self.problem.dtype
        forward = plan_scan(self.problem, "backward", reverse=False, transposed=keys, decay_grad=decay_grad)
        reverse = plan_scan(self.problem, "backward", reverse=True, transposed=keys, decay_grad=decay_grad)
        between: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
        d_decay = None
        if decay_grad:
            columns = forward.outer if forward.outer_decay else forward.tiles
            chunks = count_segments(self.sequences, self.length, forward.chunk, self.packed)
            # A state can outgrow float16.
            states = self._new_states(chunks, dtype if dtype == torch.bfloat16 else torch.float32)
            partials = x.q.new_empty((chunks * forward.chunk, forward.heads, columns), dtype=torch.float32)
            between = partials, states[0], states[1] if keys else None
            decay = (x.g if x.gk is None else x.gk) if keys else x.gv
            summed = keys and (x.g_gamma is not None or (x.g is not None and columns > 1))
            d_decay = self._per_token(reverse.heads, columns, torch.float32 if summed or decay is None else decay.dtype)
        denom = d.denom if keys else None
        dq = self._per_token(forward.heads, forward.outer, dtype) if keys else None
        out = self._per_token(reverse.heads, reverse.outer, dtype)
        p_reverse = Operands(*self._roles(reverse), denom, out, *ends, *d_initial, *between, d_decay)
        if not keys and not decay_grad:
            return None, (reverse, p_reverse)
        p_forward = Operands(*self._roles(forward), denom, dq, *starts, None, None, *between)
        return (forward, p_forward), (reverse, p_reverse)

    def _roles(self, scan: Scan) -> Roles:
        """The `Operands` that are inputs."""
        keys, values, reverse, transposed = self.keys, self.values, scan.reverse, scan.transposed
        query, key, value, dg_factor = assign_roles(
            keys.reader, keys.writer, values.writer, values.reader, reverse, transposed
        )
        inner, outer = (values, keys) if transposed else (keys, values)
        decays = self.x.g, self.x.g_gamma, inner.g_cumsum, outer.g_cumsum
        if scan.sums_only:
            return None, key, value, None, *decays, None, None, None, None
        raw = assign_roles(keys.raw_reader, keys.raw_writer, values.raw_writer, values.raw_reader, reverse, transposed)
        return query, key, value, dg_factor if scan.decay_grad else None, *decays, *raw

    def _sums(self, reverse: bool, initial: States, d_denom: Tensor | None) -> tuple[Starts, Job | None]:
        """What the scans in one direction start from, and the scan that must fill it first."""
        if self.fused:  # A sole split reads no totals. With a stand-in for them, it needs no kernels of its own.
            return (*initial, initial[0]), None
        scan = plan_scan(self.problem, "sums", reverse=reverse, transposed=reverse)
        slots = self._new_states(self.splits)
        totals = self.x.q.new_empty((self.splits, scan.heads, scan.inner + scan.outer), dtype=torch.float32)
        return (*slots, totals), (scan, Operands(*self._roles(scan), d_denom, None, *initial, totals, *slots))

    def _launch(self, *jobs: Job | None) -> None:
        """Scans that do not depend on each other. Two with as many heads share a launch."""
        waiting, sizes = [job for job in jobs if job], (self.cu_seqlens, self.sequences, self.length, self.span)
        while waiting:
            scan, operands = last = waiting.pop(0)
            other, other_operands = None, None
            if waiting and waiting[0][0].heads == scan.heads:
                other, other_operands = last = waiting.pop(0)
            grid = (self.splits * scan.heads * (scan.tiles + (other.tiles if other else 0)),)
            chunk_scan_kernel[grid](
                operands, other_operands, *sizes, int(self.reduces), self.scale, scan, other,
                num_warps=scan.warps, num_stages=scan.stages, maxnreg=scan.registers,
            )  # fmt: skip
            if self.reduces and last[0].sums_only:
                self._reduce(*last)

    def _reduce(self, scan: Scan, p: Operands) -> None:
        key_size, value_size = self.problem.key_size, self.problem.value_size
        rows = min(padded(key_size), 1024 // padded(value_size))
        sizes = scan.heads, key_size, value_size, rows, padded(value_size), scan.reverse
        grid = (self.sequences * scan.heads * cdiv(key_size, rows),)
        reduce_splits_kernel[grid](p.state_out, p.z_out, p.totals, self.cu_seqlens, self.length, self.span, *sizes)

    def _side_of(self, decay: Tensor | None, reader: Tensor | None, writer: Tensor) -> Side:
        if decay is None:
            return Side(reader, writer)
        scan, heads = plan_scan(self.problem, "forward", reverse=False, transposed=False), self.problem.heads
        raw = None if reader is None else repeat_heads(reader, heads.out), repeat_heads(writer, heads.state)
        decayed = None if raw[0] is None else raw[0].new_empty(raw[0].shape), writer.new_empty(decay.shape)
        # Differences of cumulative sums lose digits that float32 inputs cannot spare.
        sums = decay.new_empty(decay.shape, dtype=torch.float64 if scan.float32 else torch.float32)
        size, tile = decay.shape[-1], min(padded(decay.shape[-1]), 64)
        grid = (count_segments(self.sequences, self.length, scan.chunk, self.packed) * heads.state * cdiv(size, tile),)
        sizes = self.sequences, self.length, heads.state, heads.group, size, tile, scan.chunk, scan.factor_limit
        apply_decay_kernel[grid](decay, *raw, sums, *decayed, self.cu_seqlens, *sizes)
        return Side(*decayed, sums, *raw)

    def _per_token(self, heads: int, size: int, dtype: torch.dtype) -> Tensor:
        return self.x.q.new_empty((self.batch, self.length, heads, size), dtype=dtype)

    def _new_states(self, count: int, dtype: torch.dtype = torch.float32) -> States:
        q, shape = self.x.q, (count, self.problem.heads.state, self.problem.key_size)
        z = q.new_empty(shape, dtype=torch.float32) if self.problem.normalizer else None
        return q.new_empty((*shape, self.problem.value_size), dtype=dtype), z


def _gated_outputs_present(with_z: bool, with_state: bool) -> list[bool]:
    return [True, with_z, with_state, with_z and with_state]


def _fake_gated_forward(
    tensors: Sequence[Any], cu_seqlens: Tensor | None, scale: float, with_z: bool, with_state: bool, *_: object
) -> list[Tensor]:
    x = Inputs(*tensors)
    sequences = x.q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    o = x.q.new_empty(*x.q.shape[:2], x.heads.out, x.v.shape[-1])
    state = o.new_empty(sequences, x.heads.state, x.q.shape[-1], x.v.shape[-1], dtype=torch.float32)
    outputs = o, state.new_empty(o.shape[:-1]), state, state.new_empty(state.shape[:-1])
    return list(compress(outputs, _gated_outputs_present(with_z, with_state)))


@torch_operator(_fake_gated_forward)
def _gated_forward(
    tensors: Sequence[Tensor | None], cu_seqlens: Tensor | None, scale: float, with_z: bool, with_state: bool,
    schedule: str, keep_starts: bool,
) -> list[Tensor]:  # fmt: skip
    """The `Outputs` that are present. With `keep_starts`, they are followed by the splits' `Starts`, if any."""
    x = Inputs._make(tensors)
    with on_device(x.q):
        launcher = GatedLauncher(x, cu_seqlens, scale, with_z, schedule, forward_only=not keep_starts)
        starts = launcher.starts()
        outputs = launcher.forward(starts, with_state)
    return [y for y in (*outputs, *(starts if keep_starts and not launcher.fused else ())) if y is not None]


@torch_operator(lambda tensors, needs, *_: [x.new_empty(x.shape) for x in compress(tensors, needs)])
def _gated_backward(
    tensors: Sequence[Tensor | None], needs: Sequence[bool], cu_seqlens: Tensor | None, starts: Sequence[Tensor],
    d_outputs: Sequence[Tensor | None], scale: float, with_z: bool, schedule: str,
) -> list[Tensor]:  # fmt: skip
    """The gradients of those `Inputs` that `needs` marks. Without `starts`, the splits' states are recomputed."""
    x, (do, d_denom, d_state, d_z) = Inputs._make(tensors), contiguous(d_outputs)
    if do is None:
        do = x.q.new_zeros(*x.q.shape[:2], x.heads.out, x.v.shape[-1])
    if d_denom is None and with_z:
        d_denom = do.new_zeros(do.shape[:-1], dtype=torch.float32)
    with on_device(do):
        launcher = GatedLauncher(x, cu_seqlens, scale, with_z, schedule, do)
        states = (starts[0], starts[1] if with_z else None, starts[-1]) if starts else launcher.starts()
        gradients = launcher.backward(states, Outputs(do, d_denom, d_state, d_z), needs)
    pairs: Iterable[tuple[Any, Any]] = compress(zip(gradients, tensors, strict=True), needs)
    return [d if d.dtype == y.dtype else d.to(y.dtype) for d, y in pairs]


class _GatedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, gk: Tensor | None, gv: Tensor | None,
        g_gamma: Tensor | None, state: Tensor | None, z: Tensor | None, cu_seqlens: Tensor | None, scale: float,
        with_z: bool, with_state: bool, schedule: str, training: bool,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        x, present = [q, k, v, g, gk, gv, g_gamma, state, z], _gated_outputs_present(with_z, with_state)
        # The number of splits is no simple function of the length, so traced code cannot give their states a shape.
        eager = not torch.compiler.is_compiling()
        results = _gated_forward(x, cu_seqlens, scale, with_z, with_state, schedule, eager and training)
        ctx.save_for_backward(*x, cu_seqlens, *results[sum(present) :])
        ctx.options = scale, with_z, schedule
        if eager:
            ctx.set_materialize_grads(False)
        return tuple(with_absent(results, present))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(Inputs._fields)
        x, cu_seqlens, starts = list(saved[:count]), saved[count], list(saved[count + 1 :])
        gradients = _gated_backward(
            x, list(ctx.needs_input_grad[:count]), cu_seqlens, starts, list(d_outputs), *ctx.options
        )
        return tuple(with_absent(gradients, ctx.needs_input_grad))


def gated_triton(
    x: Inputs, cu_seqlens: Tensor | None, scale: float, with_z: bool, with_state: bool, schedule: str
) -> Outputs:
    """`gated_attention` on checked inputs."""
    options = scale, with_z, with_state, schedule, torch.is_grad_enabled()
    return Outputs(*apply(_GatedAttention, *contiguous([*x, cu_seqlens]), *options))
