"""Log-linear attention in plain torch, a chunk at a time.

Chunks are aligned to positions, and their states form a Fenwick array: node j sums the `lowbit(j)` chunks before
chunk j, so a chunk reads one node for each set bit of its number.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from linconvert.linattn.common.backend import multiply_into, one_of
from linconvert.linattn.common.checks import repeat_heads
from linconvert.linattn.loglinear.types import Chunking, LogLinearOps, Sequences, bit_length, level_between

LOGLINEAR_CHUNK = 64


class _AlignedChunks:
    """Moves packed tokens into zero-padded chunks that are aligned to positions, and back."""

    def __init__(self, sequences: Sequences, chunking: Chunking, device: torch.device) -> None:
        bounds = sequences.bounds(device)
        lengths = bounds.diff()
        starts = torch.zeros_like(lengths) if sequences.starts is None else sequences.starts
        first = chunking.chunk(starts)
        counts = torch.where(lengths > 0, chunking.chunk(starts + lengths - 1) - first + 1, 0)
        ends = counts.cumsum(0)
        if device.type == "cpu" and not torch.compiler.is_compiling():
            used, longest = int(ends[-1]), int(counts.max())
        else:
            packed, continued = sequences.cu_seqlens is not None, sequences.starts is not None
            used = chunking.max_count(sequences.number, sequences.longest, packed, continued)
            longest = chunking.max_count(1, sequences.longest, False, continued)
        self.depth = 0
        while 1 << self.depth < longest:
            self.depth += 1

        # One more row stays empty. It stands in for absent nodes, since a zero weight would let another's NaN through.
        self.rows = torch.arange(used + 1, device=device)
        self.sequence = torch.searchsorted(ends[:-1], self.rows, right=True)
        self.rank = torch.where(self.rows < ends[-1], self.rows - (ends - counts)[self.sequence], 0)
        self.number = first[self.sequence] + self.rank

        sequence, position = sequences.locate(bounds)
        chunk = chunking.chunk(position)
        self.token_index = (
            ((ends - counts - first)[sequence] + chunk) * LOGLINEAR_CHUNK + position - chunking.start(chunk)
        )

    def cut(self, x: Tensor, heads: int) -> Tensor:
        """[T, any divisor of heads, D] -> [rows, heads, CHUNK, D], in at least float32."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        x = x.new_zeros(len(self.rows) * LOGLINEAR_CHUNK, *x.shape[1:]).index_copy(0, self.token_index, x)
        x = x.unflatten(0, (-1, LOGLINEAR_CHUNK)).transpose(1, 2)
        return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2).contiguous()

    def join(self, x: Tensor) -> Tensor:
        """[rows, H, CHUNK, D] -> [T, H, D]."""
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.token_index)

    def back(self, distance: Tensor | int, wanted: Tensor | bool = True) -> Tensor:
        """The row `distance` chunks earlier in the same sequence, or else the empty row."""
        return torch.where((self.rank >= distance) & wanted, self.rows - distance, len(self.rows) - 1)


def _grouped(x: Tensor, y: Tensor) -> Tensor:
    """x @ y, where each head of y [rows, H, M, N] serves a group of the heads of x [rows, Hout, I, M]."""
    with torch.autocast(x.device.type, enabled=False):
        return torch.matmul(x.unflatten(1, (y.shape[1], -1)).flatten(2, 3), y).view(*x.shape[:-1], y.shape[-1])


def _fenwick(nodes: Tensor, totals: Tensor, chunks: _AlignedChunks) -> tuple[Tensor, Tensor]:
    """Sums each chunk's own state [rows, H, K, V] and log decay [rows, H, 1, 1] into the node that ends with it."""
    for bit in range(chunks.depth):
        child = chunks.back(1 << bit, (chunks.number + 1) % (2 << bit) == 0)
        nodes = torch.addcmul(nodes, totals.exp(), nodes.index_select(0, child))
        totals = totals + totals.index_select(0, child)
    return nodes, totals


def loglinear_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scales: Tensor,
    sequences: Sequences,
    scale: float,
    block: int,
    with_z: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output [B, T, Hout, V] and the denominator [B, T, Hout] that these tokens give each other."""
    dtype, size, heads, (out_heads, levels) = q.dtype, q.shape[:2], g.shape[2], scales.shape[2:]
    q, k, v, g, scales = (x.flatten(0, 1) for x in (q, k, v, g, scales))
    chunking = Chunking.of(block, LOGLINEAR_CHUNK)
    chunks = _AlignedChunks(sequences, chunking, q.device)
    q, k, v = (
        chunks.cut(q, out_heads),
        chunks.cut(k, heads),
        chunks.cut(pad(v, (0, 1), value=1) if with_z else v, heads),
    )
    g, scales = chunks.cut(g.unsqueeze(-1), heads).to(q.dtype), chunks.cut(scales, out_heads).to(q.dtype) * scale

    # Each pair's decay is summed on its own: a difference of cumulative sums loses the small ones after a large one.
    decays = g.expand(-1, -1, -1, LOGLINEAR_CHUNK).tril(-1).cumsum(2).exp().tril()
    scores = (_grouped(q, k.mT).unflatten(1, (heads, -1)) * decays.unsqueeze(2)).flatten(1, 2)
    if chunking.shift > 0:
        offsets = torch.arange(LOGLINEAR_CHUNK, device=q.device)
        level = level_between(offsets.unsqueeze(1), offsets, block, levels)
        o = _grouped(scores * scales.gather(-1, level.expand_as(scores)), v)
    else:
        o = _grouped(scores, v) * scales[..., :1]

    g_cumsum = g.cumsum(2)
    nodes, totals = _fenwick(_grouped(k.mT * decays[:, :, -1:], v), g_cumsum[:, :, -1:], chunks)
    node = chunks.number
    for _ in range(chunks.depth):
        row, width = chunks.back(chunks.number - node + 1), node & -node
        level = (bit_length(width, 62) + chunking.shift).clamp(0, levels - 1)
        weight = scales.gather(-1, level.view(-1, 1, 1, 1).expand(-1, out_heads, LOGLINEAR_CHUNK, 1))
        weight = weight * g_cumsum.exp().repeat_interleave(out_heads // heads, dim=1)
        o = torch.addcmul(o, weight, _grouped(q, nodes.index_select(0, row)))
        g_cumsum, node = g_cumsum + totals.index_select(0, row), node - width
    o = chunks.join(o).unflatten(0, size)
    return (o[..., :-1].to(dtype).contiguous(), o[..., -1].contiguous()) if with_z else (o.to(dtype), None)


def cumsum_torch(g: Tensor, sequences: Sequences, later: bool) -> Tensor:
    """The sum of g [T, H] over a token's sequence: up to and including that token, or over the `later` ones."""
    sequence = sequences.locate(sequences.bounds(g.device))[0].unsqueeze(1)

    def moved(x: Tensor, distance: int) -> Tensor:
        padding = (0, 0, -distance, distance) if later else (0, 0, distance, -distance)
        return torch.where(pad(sequence, padding, value=-1) == sequence, pad(x, padding), 0)

    total, distance = moved(g, 1) if later and len(g) else g, 1
    while distance < sequences.longest:
        total, distance = total + moved(total, distance), distance * 2
    return total


def read_torch(x: Tensor, matrices: Tensor, weights: Tensor, sequences: Sequences) -> Tensor:
    """The sum over l of weights[t, h, l] * x[t, h] @ matrices[sequence of t, h, l], as [T, Hout, V]."""
    chunks = _AlignedChunks(sequences._replace(starts=None), Chunking.of(1, LOGLINEAR_CHUNK), x.device)
    x, weights = chunks.cut(x, weights.shape[1]), chunks.cut(weights, weights.shape[1])
    y = x.new_zeros(())
    for weight, matrix in zip(weights.split(1, dim=-1), matrices.unbind(2), strict=True):
        y = torch.addcmul(y, weight, _grouped(x, matrix.index_select(0, chunks.sequence)))
    return chunks.join(y)


def write_torch(x: Tensor, y: Tensor, weights: Tensor, sequences: Sequences) -> Tensor:
    """The sum over each sequence of weights[t, h, l] * outer(x[t, h], y[t, h]), as [N, H, L, K, V]."""
    chunks = _AlignedChunks(sequences._replace(starts=None), Chunking.of(1, LOGLINEAR_CHUNK), x.device)
    x, y, weights = (chunks.cut(tensor, weights.shape[1]) for tensor in (x, y, weights))
    empty = x.new_zeros(sequences.number, x.shape[1], x.shape[-1], y.shape[-1])
    products = (_grouped((x * weight).mT, y) for weight in weights.split(1, dim=-1))
    return torch.stack([empty.index_add(0, chunks.sequence, product) for product in products], dim=2)


TORCH_OPS = LogLinearOps(loglinear_torch, cumsum_torch, read_torch, write_torch)


def _merge_levels(levels: Tensor, decay: Tensor, position: int, block: int) -> Tensor:
    """Brings `levels` [H, L, K, V] to how the token at `position` sees them, in place. Returns level 0."""
    if position == 0:
        levels.zero_()
    elif position % block == 0:
        number = position // block
        floor = min((number ^ (number - 1)).bit_length(), levels.shape[1] - 1)
        levels[:, floor] = levels[:, : floor + 1].sum(1)
        levels[:, :floor] = 0
    return levels.mul_(decay).select(1, 0)


def loglinear_step_torch(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, state: Tensor, z: Tensor | None,
    o: Tensor, denom: Tensor | None, slots: Tensor, positions: Tensor, scale: float, block: int,
) -> None:  # fmt: skip
    """`loglinear_step` in torch. On a CPU each call costs, so it reads the slots and works in place."""
    (slot_count, heads, levels, key_size, _), dtype = state.shape, state.dtype
    scales = scales.to(dtype) if scale == 1 else scales.to(dtype) * scale
    queries = repeat_heads(q, o.shape[1]).unsqueeze(2) * scales.unsqueeze(3)
    k, v, decay = repeat_heads(k, heads), repeat_heads(v, heads), g.to(dtype).exp()
    for i, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        if not 0 <= slot < slot_count:
            o[i] = 0
            if denom is not None:
                denom[i] = 0
            continue
        query, key, value, factor, out = one_of((queries, k, v, decay, o), i)
        query, factor = query.reshape(heads, -1, levels * key_size).to(dtype), factor.view(heads, 1, 1, 1)
        key, matrices = key.reshape(heads, key_size, 1), state[slot]
        _merge_levels(matrices, factor, position, block).addcmul_(key, value.transpose(0, 1))
        multiply_into(out, query, matrices.flatten(1, 2))
        if z is not None and denom is not None:
            vectors = z[slot].unsqueeze(-1)
            _merge_levels(vectors, factor, position, block).add_(key)
            multiply_into(denom[i], query, vectors.flatten(1, 2))
