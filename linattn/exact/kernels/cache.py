"""Fused prefill kernels: write K/V to the cache, and gather the tokens that the window evicts into the state."""

import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import kernel, load_tile, store_tile
from linconvert.linattn.exact.types import BlockTables, Evicted, Tokens
from linconvert.linattn.memory import Memory

_ENTRIES = 32


@kernel()
def write_cache_kernel(
    new_keys: tl.tensor, new_values: tl.tensor, new_gates: tl.tensor, new_priority: tl.tensor, new_position: tl.tensor,
    sinks: tl.tensor, held: tl.tensor, ring: tl.tensor, block_offsets: tl.tensor, slots: tl.tensor,
    keys: tl.tensor, values: tl.tensor, gates: tl.tensor, priority: tl.tensor, position: tl.tensor,
    s_keys: tl.tensor, s_values: tl.tensor, s_gates: tl.tensor, s_priority: tl.tensor, s_position: tl.tensor,
    ROW_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, BE: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The two strides are those of `new_position`, which heads may share."""
    FAR: tl.constexpr = SINKS + HOLD
    i_n, i_h = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H
    slot, o_e = tl.load(slots + i_n), tl.program_id(1) * BE + tl.arange(0, BE)
    m_held, m_ring = (o_e >= SINKS) & (o_e < FAR), (o_e >= FAR) & (o_e < FAR + W)
    b_row = tl.load(ring + i_n * W + o_e - FAR, m_ring, -1)
    if SINKS > 0:
        b_row = tl.maximum(b_row, tl.load(sinks + i_n * SINKS + o_e, o_e < SINKS, -1))
    if HOLD > 0:
        last = tl.load(block_offsets + i_n + 1) - 1
        b_row = tl.maximum(b_row, tl.load(held + (last * H + i_h) * HOLD + o_e - SINKS, m_held, -1))

    m_e, o_from, o_to, o_d = b_row >= 0, b_row * H + i_h, i_h * (FAR + W) + o_e, tl.arange(0, BD)
    store_tile(keys + slot * s_keys, o_to, m_e, D, o_d, D, load_tile(new_keys, o_from, m_e, D, o_d, D))
    store_tile(values + slot * s_values, o_to, m_e, D, o_d, D, load_tile(new_values, o_from, m_e, D, o_d, D))
    o_two = tl.arange(0, 2)
    b_gates = load_tile(new_gates, o_from, m_e & m_ring, 2, o_two, 2)
    store_tile(gates + slot * s_gates, i_h * W + o_e - FAR, m_e & m_ring, 2, o_two, 2, b_gates)
    if HOLD > 0:
        b_priority = tl.load(new_priority + o_from, m_e, 0)
        tl.store(priority + slot * s_priority + i_h * (HOLD + W) + o_e - SINKS, b_priority, m_e & (o_e >= SINKS))
        b_position = tl.load(new_position + b_row * ROW_STRIDE + i_h * HEAD_STRIDE, m_e & m_held, 0)
        tl.store(position + slot * s_position + i_h * HOLD + o_e - SINKS, b_position, m_e & m_held)


def launch_write_cache(memory: Memory, slots: Tensor, tables: BlockTables, tokens: Tokens, held: Tensor) -> None:
    """`write_cache` in Triton."""
    (_, heads, size), (sinks, ring) = tokens.keys.shape, tables.rows_to_cache
    hold, cache = held.shape[-1], (memory.keys, memory.values, memory.gates, memory.priority, memory.position)
    with on_device(held):
        write_cache_kernel[len(ring) * heads, cdiv(memory.keys.shape[2], _ENTRIES)](
            *(x.contiguous() for x in (tokens.keys, tokens.values, tokens.gates, tokens.priority)), tokens.position,
            *(x.contiguous() for x in (sinks, held, ring, tables.block_offsets, slots)),
            *cache, *(x.stride(0) for x in cache), *tokens.position.stride(), H=heads, D=size,
            SINKS=tables.sinks, HOLD=hold, W=tables.window, BE=_ENTRIES, BD=padded(size),
        )  # fmt: skip


@kernel("count")
def gather_evicted_kernel(
    new_keys: tl.tensor, new_values: tl.tensor, new_gates: tl.tensor, rows: tl.tensor, evicts: tl.tensor,
    keys: tl.tensor, values: tl.tensor, decay: tl.tensor, beta: tl.tensor, count: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, BE: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """`count` is tokens times heads."""
    o_to, o_d = tl.program_id(0).to(tl.int64) * BE + tl.arange(0, BE), tl.arange(0, BD)
    m_e = o_to < count
    o_from = tl.load(rows + o_to // H, m_e, 0) * H + o_to % H
    store_tile(keys, o_to, m_e, D, o_d, D, load_tile(new_keys, o_from, m_e, D, o_d, D))
    store_tile(values, o_to, m_e, D, o_d, D, load_tile(new_values, o_from, m_e, D, o_d, D))
    m_evicts = tl.load(evicts + o_to // H, m_e, 0) != 0
    tl.store(decay + o_to, tl.load(new_gates + 2 * o_from, m_evicts, 0), m_e)
    tl.store(beta + o_to, tl.load(new_gates + 2 * o_from + 1, m_evicts, 0), m_e)


def empty_evicted(count: int, keys: Tensor, gates: Tensor) -> Evicted:
    """For `count` tokens like these. Each of the two gates is contiguous and aligned, as the state's kernels need."""
    shape, by_gate = (count, *keys.shape[1:]), gates.new_empty(2, 4 * cdiv(count, 4), keys.shape[1])[:, :count]
    return Evicted(keys.new_empty(shape), keys.new_empty(shape), by_gate.permute(1, 2, 0))


def launch_gather_evicted(tokens: Tokens, tables: BlockTables) -> Evicted:
    """`gather_evicted` in Triton."""
    length, (_, heads, size) = len(tables.evicted), tokens.keys.shape
    keys, values, gates = evicted = empty_evicted(length, tokens.keys, tokens.gates)
    with on_device(keys):
        gather_evicted_kernel[(cdiv(length * heads, _ENTRIES),)](
            *(x.contiguous() for x in (tokens.keys, tokens.values, tokens.gates)),
            tables.evicted, tables.evicts, keys, values, *gates.unbind(-1),
            length * heads, H=heads, D=size, BE=_ENTRIES, BD=padded(size),
        )  # fmt: skip
    return evicted
