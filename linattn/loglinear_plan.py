"""What log-linear attention's kernels are compiled for: sizes, and the rule for their tiles."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import dot_precision
from .loglinear_layout import Chunking
from .ops_card import Card, card_of, padded
from .ops_chunks import cdiv


class Tile(NamedTuple):
    """The widest slices of the head dimensions that a program takes, and how it is launched."""

    outer: int
    """Of the dimension that it writes. For a program that writes a node: of K."""
    inner: int
    """Of the dimension that it sums over. For a program that writes a node: of V."""
    warps: int
    stages: int
    registers: int | None = None

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Tiles(NamedTuple):
    chunk: int
    nodes: Tile
    outputs: Tile
    node_gradients: Tile
    gradients: Tile


def choose_tiles(dtype: torch.dtype, key_size: int, value_size: int, card: Card) -> Tiles:
    if dtype == torch.float32:
        # Exact products do not use the matrix units and are unrolled, so larger tiles spill and compile slowly.
        return Tiles(32, *[Tile(32, 32, 4, 1)] * 4)
    size = max(key_size, value_size)
    if dtype == torch.float16 or size > 128 or (size > 64 and card.shared_memory < 160 * 1024):
        return Tiles(64, Tile(64, 64, 4, 2), Tile(64, 64, 4, 1), Tile(64, 64, 4, 2), Tile(64, 64, 4, 1))
    if size <= 64:
        return Tiles(64, Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 64, 4, 3), Tile(64, 64, 4, 2, 168))
    return Tiles(64, Tile(64, 128, 4, 3), Tile(128, 128, 4, 2), Tile(128, 128, 4, 2), Tile(128, 128, 4, 2))


class Sizes(NamedTuple):
    """The kernels' compile-time constants. None depends on a length."""

    HQ: int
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
    MASS: bool
    NODE: int
    """Elements in a node: the state [K, V], then the mass [K], then padding."""
    PRECISION: str


class Plan(NamedTuple):
    sizes: Sizes
    chunking: Chunking
    tiles: Tiles


def fitted(size: int, widest: int) -> tuple[int, int]:
    """The width and the number of the tiles that cover `size` columns."""
    # Below 64, one kernel's products get different instructions, and Triton 3.6 fails to compile the mixture.
    width = min(max(padded(size), 64), widest)
    return width, cdiv(size, width)


def precision_for(*tensors: Tensor) -> str:
    """For products of float32 tiles. TF32 is as exact as any half-precision tensor that takes part."""
    return dot_precision() if all(x.dtype == torch.float32 for x in tensors) else "tf32"


def plan_for(q: Tensor, k: Tensor, v: Tensor, scales: Tensor, block: int, mass: bool) -> Plan:
    # Under torch.compile these may be symbolic, and a cache needs numbers.
    shape = tuple(map(int, (q.shape[2], k.shape[2], *v.shape[2:], q.shape[3], *scales.shape[2:], block)))
    return _plan(shape, mass, q.dtype, precision_for(q), card_of(q))


@functools.cache
def _plan(shape: tuple[int, ...], mass: bool, dtype: torch.dtype, precision: str, card: Card) -> Plan:
    q_heads, k_heads, v_heads, value_size, key_size, out_heads, levels, block = shape
    tiles = choose_tiles(dtype, key_size, value_size, card)
    chunking = Chunking.of(block, tiles.chunk)
    heads = q_heads, k_heads, v_heads, max(k_heads, v_heads), out_heads
    node = cdiv(key_size * (value_size + mass), 64) * 64
    return Plan(Sizes(*heads, key_size, value_size, levels, block, *chunking, mass, node, precision), chunking, tiles)
