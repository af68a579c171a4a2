"""How log-linear attention's kernels are launched: the rule for their tiles, their grids and their constants."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.common.backend import Gpu, dot_precision, gpu_of, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.loglinear.types import Chunking

GROUP = 8
"""Chunks in a group. forward.py is written for this number."""
_MERGE_WIDTH = 1024
_DECAY_CHUNKS = 32


class Tile(NamedTuple):
    """The widest slices of the head dimensions that a program takes, and how it is launched."""

    outer: int
    """Of the dimension that it writes. For a program that writes a node: of K."""
    inner: int
    """Of the dimension that it sums over. For a program that writes a node: of V."""
    warps: int
    stages: int
    registers: int | None = None


class Tiles(NamedTuple):
    chunk: int
    nodes: Tile
    outputs: Tile
    node_gradients: Tile
    gradients: Tile


def choose_tiles(dtype: torch.dtype, key_size: int, value_size: int, gpu: Gpu) -> Tiles:
    if dtype == torch.float32:
        # Exact products do not use the tensor cores and are unrolled, so larger tiles spill and compile slowly.
        return Tiles(32, *[Tile(32, 32, 4, 1)] * 4)
    size = max(key_size, value_size)
    if dtype == torch.float16 or size > 128 or (size > 64 and gpu.shared_memory < 160 * 1024):
        return Tiles(64, Tile(64, 64, 4, 2), Tile(64, 64, 4, 1), Tile(64, 64, 4, 2), Tile(64, 64, 4, 1))
    if size <= 64:
        return Tiles(64, Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 3, 168))
    return Tiles(64, Tile(64, 128, 4, 3), Tile(128, 128, 4, 2), Tile(128, 128, 4, 2), Tile(128, 128, 4, 2))


class Sizes(NamedTuple):
    """The kernels' compile-time constants. None depends on a length."""

    HQ: int
    """Heads of q, k and v, of the state (H) and of the output (HO)."""
    HK: int
    HV: int
    H: int
    HO: int
    K: int
    V: int
    L: int
    BLOCK: int
    C: int
    """This and the next three are a `Chunking`."""
    SPAN: int
    HALVINGS: int
    SHIFT: int
    NORMALIZER: bool
    NODE: int
    """Elements in a node: the state [K, V], then the normalizer z [K], then padding."""
    PRECISION: str
    FLOAT32: bool


def fit_tiles(size: int, widest: int) -> tuple[int, int]:
    """The width and the number of the tiles that cover `size` columns."""
    # Below 64, one kernel's products get different instructions, and Triton 3.6 fails to compile the mixture.
    width = min(max(padded(size), 64), widest)
    return width, cdiv(size, width)


def precision_for(*tensors: Tensor) -> str:
    """For products of float32 tiles. TF32 is as exact as any half-precision tensor that takes part."""
    return dot_precision() if all(x.dtype == torch.float32 for x in tensors) else "tf32"


class Launch(NamedTuple):
    """One kernel's grid, trailing arguments and options."""

    programs: int
    arguments: tuple[Any, ...]
    """Those that follow the tensors and the scale."""
    options: dict[str, int]

    def __call__(self, kernel: Any, *leading: Tensor | float | None) -> None:
        if self.programs:
            kernel[(self.programs,)](*leading, *self.arguments, **self.options)


class LogLinearProblem(NamedTuple):
    """All that the launches depend on."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    levels: int
    packed: int | None
    """How many sequences `cu_seqlens` has."""
    continued: bool
    block: int
    with_z: bool
    dtype: torch.dtype
    precision: str
    gpu: Gpu

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, v: Tensor, scales: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None,
        block: int, with_z: bool,
    ) -> "LogLinearProblem":  # fmt: skip
        packed = None if cu_seqlens is None else cu_seqlens.shape[0] - 1
        shapes = q.shape, k.shape, v.shape, scales.shape[3], packed
        return cls(*shapes, starts is not None, block, with_z, q.dtype, precision_for(q), gpu_of(q))


class BufferSizes:
    """The sizes of the buffers. Under torch.compile, those that follow the lengths are symbolic."""

    def __init__(self, problem: LogLinearProblem) -> None:
        batch, self.length, *_ = problem.q
        q_heads, key_size, k_heads, v_heads, value_size = map(int, (*problem.q[2:], problem.k[2], *problem.v[2:]))
        self.number = batch if problem.packed is None else problem.packed
        self.packed, self.continued = problem.packed is not None, problem.continued
        self.tiles = choose_tiles(problem.dtype, key_size, value_size, problem.gpu)
        self.chunking = Chunking.of(int(problem.block), self.tiles.chunk)
        heads = q_heads, k_heads, v_heads, max(k_heads, v_heads), max(q_heads, k_heads, v_heads)
        node = cdiv(key_size * (value_size + problem.with_z), 64) * 64
        self.sizes = Sizes(
            *heads, key_size, value_size, problem.levels, problem.block, *self.chunking, problem.with_z, node,
            problem.precision, problem.dtype == torch.float32,
        )  # fmt: skip
        # The buffers have a row for each chunk, and one for each group of chunks.
        self.rows, self.groups = self.segments(1), self.segments(GROUP)

    def segments(self, chunks: int) -> int:
        return self.chunking.max_count(self.number, self.length, self.packed, self.continued, chunks)


class LaunchPlan(BufferSizes):
    """Every launch of a forward and a backward pass. Working them out costs the host more than making them."""

    def __init__(self, problem: LogLinearProblem) -> None:
        super().__init__(problem)
        sizes, tiles, rows, groups = self.sizes, self.tiles, self.rows, self.groups
        self.partials = partials = self._count_partials()

        tile = tiles.nodes
        (bk, nk), (bv, nv) = fit_tiles(sizes.K, tile.outer), fit_tiles(sizes.V, tile.inner)
        self.nodes = self._launch(groups * sizes.H * nk * nv, tile, rows, bk, bv)

        (bk, nk), (bv, nv) = fit_tiles(sizes.K, min(tile.outer, 64)), fit_tiles(sizes.V, min(tile.inner, 64))
        self.final_state = self._launch(self.number * sizes.H * sizes.L * nk * nv, None, bk, bv)

        programs = groups * sizes.H * cdiv(sizes.K * (sizes.V + sizes.NORMALIZER), _MERGE_WIDTH) if partials else 0
        self.merge = self._launch(programs, None, rows, partials, False, _MERGE_WIDTH)
        self.merge_gradients = self._launch(programs, None, rows, partials, True, _MERGE_WIDTH)

        tile = tiles.outputs
        (bk, _), (bv, nv) = fit_tiles(sizes.K, tile.inner), fit_tiles(sizes.V, tile.outer)
        self.outputs = self._launch(rows * sizes.HO * nv, tile, bk, bv)

        tile = tiles.node_gradients
        (bk, nk), (bv, nv) = fit_tiles(sizes.K, tile.outer), fit_tiles(sizes.V, tile.inner)
        programs = groups * sizes.H * (GROUP - 1 + partials) * nk * nv
        self.node_gradients = self._launch(programs, tile, rows, partials, bk, bv, tile.stages)

        tile = tiles.gradients
        (bk, self.key_tiles), (bv, nv) = fit_tiles(sizes.K, tile.outer), fit_tiles(sizes.V, tile.outer)
        inner = fit_tiles(sizes.K, tile.inner)[0], fit_tiles(sizes.V, tile.inner)[0]
        self.partials_per_chunk = (sizes.HO // sizes.H + 1) * self.key_tiles
        self.gradients = self._launch(
            rows * sizes.H * (self.partials_per_chunk + nv), tile, bk, bv, *inner, padded(sizes.L)
        )
        self.decay_gradients = self._launch(self.segments(_DECAY_CHUNKS) * sizes.H, None, _DECAY_CHUNKS, self.key_tiles)

    def _count_partials(self) -> int:
        """At how many levels a chunk can read nodes from before its own group."""
        chunks = self.chunking.max_count(1, self.length, False, self.continued)
        by_length = ((chunks - 1) // GROUP).bit_length() + self.continued
        return min(by_length, max(self.sizes.L - GROUP.bit_length() - self.sizes.SHIFT, 1))

    def _launch(self, programs: int, tile: Tile | None, *arguments: int) -> Launch:
        warps, stages, registers = (4, 1, None) if tile is None else tile[2:]
        options = {"num_warps": warps, "num_stages": stages} | ({"maxnreg": registers} if registers else {})
        return Launch(programs, (self.number, self.length, *arguments, self.sizes), options)


plan_launches = functools.lru_cache(maxsize=256)(LaunchPlan)
