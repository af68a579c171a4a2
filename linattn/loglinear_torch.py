"""Log-linear attention's four sums in plain torch, a chunk at a time. `loglinear_triton` has their twins.

Chunks are aligned to positions, and their states form a Fenwick array: node j sums the `lowbit(j)` chunks before
chunk j, so a chunk reads one node for each set bit of its number.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .loglinear_layout import Chunking, Sequences, bit_length, level_between
from .loglinear_state import Sums

CHUNK = 64


class _Chunks:
    """Moves packed tokens into zero-padded rows, one for each chunk, and back."""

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
            used = chunking.most(sequences.number, sequences.longest, packed, continued)
            longest = chunking.most(1, sequences.longest, False, continued)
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
        self.place = ((ends - counts - first)[sequence] + chunk) * CHUNK + position - chunking.start(chunk)

    def cut(self, x: Tensor, heads: int) -> Tensor:
        """[T, any divisor of heads, D] -> [rows, heads, CHUNK, D], in at least float32."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        x = x.new_zeros(len(self.rows) * CHUNK, *x.shape[1:]).index_copy(0, self.place, x)
        x = x.unflatten(0, (-1, CHUNK)).transpose(1, 2)
        return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2).contiguous()

    def join(self, x: Tensor) -> Tensor:
        """[rows, H, CHUNK, D] -> [T, H, D]."""
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.place)

    def back(self, distance: Tensor | int, wanted: Tensor | bool = True) -> Tensor:
        """The row `distance` chunks earlier in the same sequence, or else the empty row."""
        return torch.where((self.rank >= distance) & wanted, self.rows - distance, len(self.rows) - 1)


def _grouped(x: Tensor, y: Tensor) -> Tensor:
    """x @ y, where each head of y [rows, H, M, N] serves a group of the heads of x [rows, Hout, I, M]."""
    with torch.autocast(x.device.type, enabled=False):
        return torch.matmul(x.unflatten(1, (y.shape[1], -1)).flatten(2, 3), y).view(*x.shape[:-1], y.shape[-1])


def _fenwick(nodes: Tensor, totals: Tensor, chunks: _Chunks) -> tuple[Tensor, Tensor]:
    """Sums each chunk's own state [rows, H, K, V] and log decay [rows, H, 1, 1] into the node that ends with it."""
    for bit in range(chunks.depth):
        child = chunks.back(1 << bit, (chunks.number + 1) % (2 << bit) == 0)
        nodes = torch.addcmul(nodes, totals.exp(), nodes.index_select(0, child))
        totals = totals + totals.index_select(0, child)
    return nodes, totals


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scales: Tensor,
    sequences: Sequences,
    scale: float,
    block: int,
    mass: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output [B, T, Hout, V] and the mass [B, T, Hout] that these tokens give each other."""
    dtype, size, heads, (out_heads, levels) = q.dtype, q.shape[:2], g.shape[2], scales.shape[2:]
    q, k, v, g, scales = (x.flatten(0, 1) for x in (q, k, v, g, scales))
    chunking = Chunking.of(block, CHUNK)
    chunks = _Chunks(sequences, chunking, q.device)
    q, k, v = chunks.cut(q, out_heads), chunks.cut(k, heads), chunks.cut(pad(v, (0, 1), value=1) if mass else v, heads)
    g, scales = chunks.cut(g.unsqueeze(-1), heads).to(q.dtype), chunks.cut(scales, out_heads).to(q.dtype) * scale

    # Each pair's decay is summed on its own: a difference of running sums loses the small ones after a large one.
    decays = g.expand(-1, -1, -1, CHUNK).tril(-1).cumsum(2).exp().tril()
    scores = (_grouped(q, k.mT).unflatten(1, (heads, -1)) * decays.unsqueeze(2)).flatten(1, 2)
    if chunking.shift > 0:
        offsets = torch.arange(CHUNK, device=q.device)
        level = level_between(offsets.unsqueeze(1), offsets, block, levels)
        o = _grouped(scores * scales.gather(-1, level.expand_as(scores)), v)
    else:
        o = _grouped(scores, v) * scales[..., :1]

    gone = g.cumsum(2)
    nodes, totals = _fenwick(_grouped(k.mT * decays[:, :, -1:], v), gone[:, :, -1:], chunks)
    node = chunks.number
    for _ in range(chunks.depth):
        row, width = chunks.back(chunks.number - node + 1), node & -node
        level = (bit_length(width, 62) + chunking.shift).clamp(0, levels - 1)
        weight = scales.gather(-1, level.view(-1, 1, 1, 1).expand(-1, out_heads, CHUNK, 1))
        weight = weight * gone.exp().repeat_interleave(out_heads // heads, dim=1)
        o = torch.addcmul(o, weight, _grouped(q, nodes.index_select(0, row)))
        gone, node = gone + totals.index_select(0, row), node - width
    o = chunks.join(o).unflatten(0, size)
    return (o[..., :-1].to(dtype).contiguous(), o[..., -1].contiguous()) if mass else (o.to(dtype), None)


def running_sum(g: Tensor, sequences: Sequences, later: bool) -> Tensor:
    """The sum of g [T, H] over a token's sequence: up to and including that token, or over the `later` ones."""
    sequence = sequences.locate(sequences.bounds(g.device))[0].unsqueeze(1)

    def moved(x: Tensor, distance: int) -> Tensor:
        padding = (0, 0, -distance, distance) if later else (0, 0, distance, -distance)
        return torch.where(pad(sequence, padding, value=-1) == sequence, pad(x, padding), 0)

    total, distance = moved(g, 1) if later and len(g) else g, 1
    while distance < sequences.longest:
        total, distance = total + moved(total, distance), distance * 2
    return total


def read(x: Tensor, matrices: Tensor, weights: Tensor, sequences: Sequences) -> Tensor:
    """The sum over l of weights[t, h, l] * x[t, h] @ matrices[sequence of t, h, l], as [T, Hout, V]."""
    chunks = _Chunks(sequences._replace(starts=None), Chunking.of(1, CHUNK), x.device)
    x, weights = chunks.cut(x, weights.shape[1]), chunks.cut(weights, weights.shape[1])
    y = x.new_zeros(())
    for weight, matrix in zip(weights.split(1, dim=-1), matrices.unbind(2), strict=True):
        y = torch.addcmul(y, weight, _grouped(x, matrix.index_select(0, chunks.sequence)))
    return chunks.join(y)


def write(x: Tensor, y: Tensor, weights: Tensor, sequences: Sequences) -> Tensor:
    """The sum over each sequence of weights[t, h, l] * outer(x[t, h], y[t, h]), as [N, H, L, K, V]."""
    chunks = _Chunks(sequences._replace(starts=None), Chunking.of(1, CHUNK), x.device)
    x, y, weights = (chunks.cut(tensor, weights.shape[1]) for tensor in (x, y, weights))
    empty = x.new_zeros(sequences.number, x.shape[1], x.shape[-1], y.shape[-1])
    products = (_grouped((x * weight).mT, y) for weight in weights.split(1, dim=-1))
    return torch.stack([empty.index_add(0, chunks.sequence, product) for product in products], dim=2)


TORCH_SUMS = Sums(attend, running_sum, read, write)
