"""The sparse softmax branch: softmax over the sinks (StreamingLLM), a sliding window and the held tokens.

Prefill builds a token table (`read_cache`), selects each block's held tokens (`choose_held`), lists the keys that each
block sees (`build_view`) and attends to them (`attend`). Decoding does all of that in `exact_step`.
"""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import HAS_TRITON, apply, torch_operator, use_triton, use_triton_for_heads
from linconvert.linattn.common.checks import check_qkv, count_sequences
from linconvert.linattn.exact.eager import (
    attend_torch,
    build_view_torch,
    choose_held_torch,
    gather_evicted_torch,
    step_torch,
    write_cache_torch,
)
from linconvert.linattn.exact.types import (
    LARGEST_SORT,
    UNLIMITED,
    Attended,
    BlockTables,
    BlockView,
    DecodeConstants,
    DecodeTensors,
    Evicted,
    ExactCache,
    Tokens,
)
from linconvert.linattn.memory import Memory
from linconvert.linattn.rotary import rotate
from linconvert.linattn.rotary.eager import phase_steps
from linconvert.linattn.spec import Layer, Rotation, Spec

if HAS_TRITON:
    from linconvert.linattn.exact.kernels.backward import launch_backward
    from linconvert.linattn.exact.kernels.cache import launch_gather_evicted, launch_write_cache
    from linconvert.linattn.exact.kernels.decode import launch_step
    from linconvert.linattn.exact.kernels.forward import launch_forward
    from linconvert.linattn.exact.kernels.select import (
        counting_is_quicker,
        launch_count,
        launch_filter,
        launch_scan,
        launch_view,
    )


def exact_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    priority: Tensor,
    *,
    window: int,
    sinks: int,
    hold: int,
    scale: float | None = None,
    softcap: float | None = None,
    reach: int | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Causal softmax attention over the first `sinks` tokens, the last `window` tokens and `hold` held tokens.

    With W the window, the queries in [jW, (j + 1)W) hold the tokens of highest priority among positions [sinks, jW).

    Args:
        q: [B, T, Hq, D], after RoPE.
        k: [B, T, H, D], after RoPE. H divides Hq.
        v: [B, T, H, D].
        priority: [B, T, H], each token's retention score, compared in float32. The later token wins a tie.
            It gets no gradient.
        window: how many of the latest tokens a query sees, itself included. At least 1.
        sinks: how many of a sequence's first tokens every query sees.
        hold: how many older tokens each KV head holds.
        scale: the positive factor on q . k. By default D ** -0.5.
        softcap: if given, a score s becomes softcap * tanh(s / softcap).
        reach: the teacher's sliding window. If given, no key is seen at this distance or beyond.
        cu_seqlens: [N + 1], int32 or int64: the offsets of N sequences packed along T. B must be 1.
        backend: "auto", "triton" or "torch". The kernels take D up to 256.

    Returns:
        The output [B, T, Hq, D], and the scores' log-sum-exp [B, T, Hq] in float32. Both are differentiable.
    """
    _check_exact_tensors(q, k, v, priority)
    _check_exact_options(window, sinks, hold, scale, softcap, reach)
    count_sequences(cu_seqlens, q)
    triton = use_triton_for_heads(backend, q, v)
    batch_size, seq_len, heads, size = k.shape
    if not batch_size * seq_len:
        return q.clone(), q.new_empty(q.shape[:3], dtype=torch.float32)
    batch = Batch.shared(batch_size, seq_len, q.device) if cu_seqlens is None else Batch(cu_seqlens, seq_len, seq_len)
    tables = BlockTables.of(batch, window, sinks, hold)
    held = choose_held(priority.flatten(0, 1), tables, triton)
    view = build_view(tables, held, batch.positions.unsqueeze(1).expand(-1, heads), reach, triton)
    scale = size**-0.5 if scale is None else scale
    if triton:  # The kernels need no flat views, whose autograd nodes would cost a short call as much as a launch.
        result: tuple[Tensor, Tensor] = apply(_ExactAttention, q, k, v, view, scale, softcap)
        return result
    o, lse = attend_torch(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), view, scale, softcap)
    return o.view(q.shape), lse.view(q.shape[:3])


def _check_exact_tensors(q: Tensor, k: Tensor, v: Tensor, priority: Tensor) -> None:
    heads = check_qkv(q, k, v)
    if v.shape != k.shape:
        raise ValueError(f"v must have k's shape {list(k.shape)}, not {list(v.shape)}")
    if heads.q % heads.k:
        raise ValueError(f"q has {heads.q} heads, which is not a multiple of k's {heads.k}")
    if not isinstance(priority, Tensor):
        raise TypeError(f"priority must be a tensor, not {type(priority).__name__}")
    if priority.shape != k.shape[:3]:
        raise ValueError(
            f"priority must have shape [batch, time, KV heads] = {list(k.shape[:3])}, not {list(priority.shape)}"
        )
    if priority.device != q.device:
        raise ValueError(f"priority is on device {priority.device}, but q is on {q.device}")


def _check_exact_options(
    window: int, sinks: int, hold: int, scale: float | None, softcap: float | None, reach: int | None
) -> None:
    counts = [("window", window, 1), ("sinks", sinks, 0), ("hold", hold, 0)]
    for name, count, least in counts if reach is None else [*counts, ("reach", reach, 1)]:
        if not isinstance(count, (int, Integral)) or not least <= count <= UNLIMITED:
            raise ValueError(f"{name} must be an integer from {least} to 2**30, not {count!r}")
    # The kernels take the running maximum before they scale, and divide by both. A softcap of 0 means none.
    for name, factor in (("scale", scale), ("softcap", softcap or None)):
        if factor is not None and not 0 < factor < torch.inf:
            raise ValueError(f"{name} must be positive and finite, not {factor!r}")


def choose_held(priority: Tensor, tables: BlockTables, triton: bool) -> Tensor:
    """[blocks, H, hold]: the rows that each block holds, those in use first, given each row's priority [rows, H].

    Within a sequence a later row is a later position, so the later position wins a tie.
    They are listed best first, except that the torch path leaves those of a sequence's first block in their order.
    """
    if not tables.hold:
        return tables.near.new_empty(len(tables.near), priority.shape[1], 0)
    if triton and counting_is_quicker(tables, priority.shape[1]):
        return launch_count(priority, tables)
    if triton:
        return (launch_scan if tables.hold + tables.window <= LARGEST_SORT else launch_filter)(priority, tables)
    return choose_held_torch(priority.detach(), tables)


def build_view(
    tables: BlockTables, held: Tensor, position: Tensor, sliding_window: int | None, triton: bool,
    max_age: int | None = None, far_shift: int = 0, clamped: bool = False,
) -> BlockView:  # fmt: skip
    """Every block's keys, given its `held` rows [blocks, H, hold] and each row's `position` [rows, H].

    With `max_age`, it leaves out the keys that stand further than that before their block or, if `clamped`, all the
    others. The far keys' rows are then moved by `far_shift`.
    """
    return (launch_view if triton else build_view_torch)(
        tables, held, position, sliding_window or UNLIMITED, max_age, far_shift, clamped
    )


def clamp_rope_distance(
    tokens: Tokens, view: BlockView, earliest: Tensor, rotation: Rotation, backend: str
) -> tuple[Tensor, Tensor, BlockView]:
    """Gives every block its own copy of its far keys, rotated as if none stood before its position `earliest` [blocks].

    Returns the rows to append to the rotated keys and to the values, and the view that names them.
    """
    (blocks, heads, _), far = view.rows.shape, view.far
    rows = view.rows[..., :far].clamp_min(0).mT
    entry = (rows * heads + torch.arange(heads, device=rows.device)).flatten()
    keys, values, position = (
        x.flatten(0, 1).index_select(0, entry).unflatten(0, (-1, heads))
        for x in (tokens.keys, tokens.values, tokens.position)
    )
    keys = rotate(keys, torch.maximum(position.view(blocks, -1), earliest[:, None]).view(-1, heads), rotation, backend)
    copies = len(tokens.keys) + torch.arange(blocks * far, device=rows.device, dtype=torch.int32).view(blocks, 1, far)
    renamed = torch.cat([torch.where(view.rows[..., :far] < 0, -1, copies), view.rows[..., far:]], -1)
    return keys, values, view._replace(rows=renamed, paired=False)


class _ExactAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, view: BlockView, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        o, lse = launch_forward(q, k, v, view, scale, softcap)
        ctx.save_for_backward(q, k, v, o, lse, *view.tensors)
        ctx.constants = view.window, view.paired, view.near, view.fresh, scale, softcap
        return o, lse

    @staticmethod
    def backward(ctx: Any, do: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, o, lse, *indices = ctx.saved_tensors
        *settings, scale, softcap = ctx.constants
        view = BlockView._make([*indices, *settings])
        return *launch_backward(q, k, v, o, lse, do, dlse, view, scale, softcap), None, None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, view: BlockView, scale: float, softcap: float | None, triton: bool
) -> Attended:
    """Attention of q [T, Hq, D] to the rows of k, v [rows, H, D] that `view` names. q and k come after RoPE."""
    if triton:
        return Attended(*apply(_ExactAttention, q, k, v, view, scale, softcap))
    return Attended(*attend_torch(q, k, v, view, scale, softcap))


def write_cache(memory: Memory, slots: Tensor, tables: BlockTables, tokens: Tokens, held: Tensor, triton: bool) -> None:
    """Writes each sequence's sinks, window and the `held` rows [blocks, H, hold] of its last block to its slot."""
    (launch_write_cache if triton else write_cache_torch)(memory, slots, tables, tokens, held)


def gather_evicted(tokens: Tokens, tables: BlockTables, triton: bool) -> Evicted:
    """The token that each new token evicts from the window. One that evicts none gets itself, with gates of 0."""
    if triton and not torch.is_grad_enabled():
        return launch_gather_evicted(tokens, tables)
    if triton and not tables.cached_rows:
        return Evicted(*apply(_GatherEvicted, tables, *tokens))
    return gather_evicted_torch(tokens, tables)


class _GatherEvicted(torch.autograd.Function):
    """Without a cache the gradients just move back by a window, which is several times quicker than scattering them.

    Gates of 0 must keep the gradients from their key and value.
    """

    @staticmethod
    def forward(ctx: Any, tables: BlockTables, *tokens: Tensor) -> tuple[Tensor, ...]:
        ctx.tables = tables
        return tuple(launch_gather_evicted(Tokens(*tokens), tables))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        window, moved = ctx.tables.window, [d.new_empty(d.shape) for d in gradients]
        for d, out in zip(gradients, moved, strict=True):
            torch.where(ctx.tables.evicts[window:], d[window:], d.new_zeros(()), out=out[:-window])
            out[-window:].zero_()
        return None, *moved, None, None


def exact_step(
    q: Tensor, new: Tokens, memory: Memory, slots: Tensor, spec: Spec, layer: Layer, backend: str
) -> tuple[Attended, Evicted]:
    """Decodes one token for each of `slots` [N]: slides the window, attends, and reselects at the end of a block.

    q [N, Hq, D] comes before RoPE, and `new.position` is [N]. Where nothing is evicted, the evicted token is zero.
    Where the slot is negative, all results are.
    """
    arguments = (
        q, *new, slots, memory.keys, memory.values, memory.gates, memory.priority, memory.position,
        *decode_constants(spec, layer, q.device), use_triton(backend, q.device, q.dtype),
    )  # fmt: skip
    o, lse, *evicted = _exact_step(*arguments)
    return Attended(o, lse), Evicted(*evicted)


def decode_constants(spec: Spec, layer: Layer, device: torch.device) -> DecodeConstants:
    rotation, reach = spec.rotations[layer.rotation], layer.reach or UNLIMITED
    steps = phase_steps(rotation.frequencies, device)
    return DecodeConstants(steps, rotation.gain, layer.scale, layer.softcap or 0.0, reach, spec.max_age)


def fake_exact_step(q: Tensor, k: Tensor, v: Tensor, new_gates: Tensor, *_: object) -> DecodeTensors:
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return q.new_empty(q.shape), lse, k.new_empty(k.shape), v.new_empty(v.shape), new_gates.new_empty(new_gates.shape)


@torch_operator(fake_exact_step, mutates=ExactCache._fields)
def _exact_step(
    q: Tensor, k: Tensor, v: Tensor, new_gates: Tensor, new_priority: Tensor, positions: Tensor, slots: Tensor,
    keys: Tensor, values: Tensor, gates: Tensor, priority: Tensor, position: Tensor,
    steps: Tensor, rope_scale: float, scale: float, softcap: float, sliding_window: int, max_age: int, triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    new, cache = Tokens(k, v, new_gates, new_priority, positions), ExactCache(keys, values, gates, priority, position)
    constants = DecodeConstants(steps, rope_scale, scale, softcap, sliding_window, max_age)
    if triton:
        return launch_step(q, new, slots, cache, constants)
    return step_torch(q, new, slots, cache, constants)
