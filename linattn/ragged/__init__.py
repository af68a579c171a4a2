"""The sparse softmax branch on a ragged cache: each KV head has its own budget of held tokens, in 16, 8 or 4 bits.

Sinks and window stay in the model's dtype. A held token is rounded from the moment that it leaves the window, in
training too, where its gradient passes straight through.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import HAS_TRITON, torch_operator, use_triton
from linconvert.linattn.common.streams import Branches
from linconvert.linattn.exact import (
    attend,
    build_view,
    choose_held,
    decode_constants,
    fake_exact_step,
    write_cache,
)
from linconvert.linattn.exact.types import (
    UNLIMITED,
    Attended,
    BlockTables,
    BlockView,
    ClampedKeys,
    DecodeConstants,
    Evicted,
    ExactCache,
    Tokens,
)
from linconvert.linattn.memory import Memory
from linconvert.linattn.ragged.eager import (
    ragged_step_torch,
    read_ragged_cache,
    store_torch,
    write_ragged_cache,
)
from linconvert.linattn.ragged.rounding import near_and_far
from linconvert.linattn.ragged.types import Codes, Quantization, RaggedCache, budgets_on
from linconvert.linattn.rotary import rotate
from linconvert.linattn.rotary.eager import phase_steps
from linconvert.linattn.spec import Layer, Spec

if HAS_TRITON:
    from linconvert.linattn.exact.kernels.forward import launch_forward
    from linconvert.linattn.ragged.kernels.decode import launch_ragged_step
    from linconvert.linattn.ragged.kernels.prefill import launch_write_ragged
    from linconvert.linattn.ragged.kernels.quantize import launch_quantize


def read_ragged(
    memory: Memory, slots: Tensor, tables: BlockTables, holds: tuple[int, ...], new: Tokens
) -> tuple[Tokens, Codes]:
    """`read_ragged_cache` for heads with the budgets `holds`."""
    return read_ragged_cache(*_caches(memory), slots, tables, budgets_on(holds, slots.device), new)


def ragged_prefill(
    q: Tensor, tokens: Tokens, cached: Codes | None, batch: Batch, tables: BlockTables, memory: Memory | None,
    spec: Spec, layer: int, quantization: Quantization | None, triton: bool, branches: Branches,
) -> Attended:  # fmt: skip
    """The branch's output for q [T, Hq, D] before RoPE. In a continued batch, `read_ragged` gives the next two."""
    settings, holds = spec.layers[layer], spec.holds(layer)
    rotation, budgets = spec.rotations[settings.rotation], budgets_on(holds, q.device)
    clamps = bool(rotation.frequencies) and batch.may_exceed((spec.max_age // spec.window + 1) * spec.window)

    def select() -> tuple[Tensor, BlockView, BlockView | None]:
        held = choose_held(tokens.priority, tables, triton)
        if min(holds) < tables.hold:
            held.masked_fill_(budgets.beyond[:, : tables.hold], -1)
        view = partial(build_view, tables, held, tokens.position, settings.reach, triton)
        recent = view(spec.max_age if clamps else UNLIMITED, len(tokens.keys))
        return held, recent, view(spec.max_age, clamped=True) if clamps else None

    def write(memory: Memory) -> None:
        write_cache(memory, batch.places, tables, tokens, held[..., :0], triton)
        (launch_write_ragged if triton else write_ragged_cache)(
            _caches(memory)[1], memory.priority, batch.places, tables, held, budgets, tokens, stored
        )

    selection = branches.start(select, urgent=True)
    stored = _stored(tokens, cached, tables, quantization, triton)
    positions = tokens.position if tables.cached_rows else batch.positions
    k, v, far_keys = near_and_far(tokens, positions, stored, quantization, spec.sinks, rotation, clamps, triton)
    backend, options = "triton" if triton else "torch", (settings.scale, settings.softcap)
    rotated = rotate(q, batch.positions, rotation, backend)
    held, view, clamped = selection.join()
    if memory is not None:
        branches.start(partial(write, memory))
    if far_keys is None or clamped is None:
        return attend(rotated, k, v, view, *options, triton)

    # Keys whose RoPE distance is clamped all stand at one position, so the query is rotated for them. A copy of them
    # for each block would take hold / window times the keys' memory.
    far = far_keys.contiguous(), v[len(far_keys) :], clamped
    if triton and not torch.is_grad_enabled():
        turned = spec.max_age - tables.start, phase_steps(rotation.frequencies, q.device), rotation.gain
        return Attended(*launch_forward(rotated, k, v, view, *options, ClampedKeys(*far, *turned)))
    q = rotate(q, batch.positions % spec.window + spec.max_age, replace(rotation, gain=rotation.gain**2), backend)
    return attend(rotated, k, v, view, *options, triton).merged(attend(q, *far, *options, triton))


def _stored(
    tokens: Tokens, cached: Codes | None, tables: BlockTables, quantization: Quantization | None, triton: bool
) -> Codes:
    """Every row as the cache would store it."""
    if quantization is not None and triton:
        stored = launch_quantize(tokens.keys, tokens.values, quantization)
    else:
        stored = store_torch(tokens.keys, tokens.values, quantization)
    # What the cache holds is rounded already, and would drift if every pass rounded it again.
    for table, old in zip(stored, cached or (), strict=False):
        table[: tables.cached_rows].unflatten(0, (len(old), -1))[:, tables.sinks : -tables.window] = old
    return stored


def held_columns(most: int, batch: Batch) -> int:
    """Fewer than `most` for a batch of short sequences, which hold no more. Each width costs a compilation."""
    return next((width for width in (512, 2048) if width < most and not batch.may_exceed(width)), most)


def _caches(memory: Memory) -> tuple[ExactCache, RaggedCache]:
    near = ExactCache(memory.keys, memory.values, memory.gates, memory.priority, memory.position)
    return near, RaggedCache(memory.held_codes, memory.held_scales, memory.held_priority, memory.held_position)


def ragged_step(
    q: Tensor, new: Tokens, memory: Memory, slots: Tensor,
    spec: Spec, layer: Layer, holds: tuple[int, ...], quantization: Quantization | None, backend: str,
) -> tuple[Attended, Evicted]:  # fmt: skip
    """`exact_step` on a ragged cache, whose heads have the budgets `holds`."""
    cache, ragged = _caches(memory)
    constants = decode_constants(spec, layer, q.device)
    arguments = (
        q, *new, slots, *cache, *ragged, None if quantization is None else quantization.center,
        list(holds), spec.hold_bits, *constants, use_triton(backend, q.device, q.dtype),
    )  # fmt: skip
    o, lse, *evicted = _ragged_step(*arguments)
    return Attended(o, lse), Evicted(*evicted)


@torch_operator(fake_exact_step, mutates=(*ExactCache._fields, *(f"held_{name}" for name in RaggedCache._fields)))
def _ragged_step(
    q: Tensor, k: Tensor, v: Tensor, new_gates: Tensor, new_priority: Tensor, positions: Tensor, slots: Tensor,
    keys: Tensor, values: Tensor, gates: Tensor, priority: Tensor, position: Tensor,
    held_codes: Tensor, held_scales: Tensor, held_priority: Tensor, held_position: Tensor,
    center: Tensor | None, holds: list[int], bits: int,
    steps: Tensor, rope_scale: float, scale: float, softcap: float, sliding_window: int, max_age: int, triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    return (launch_ragged_step if triton else ragged_step_torch)(
        q,
        Tokens(k, v, new_gates, new_priority, positions),
        slots,
        ExactCache(keys, values, gates, priority, position),
        RaggedCache(held_codes, held_scales, held_priority, held_position),
        tuple(holds),
        None if center is None else Quantization(bits, len(steps), center),
        DecodeConstants(steps, rope_scale, scale, softcap, sliding_window, max_age),
    )
