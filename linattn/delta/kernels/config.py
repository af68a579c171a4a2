"""The compile-time constants and tile sizes of the gated delta rule's kernels, and when they split a sequence."""

import functools
from typing import NamedTuple

import torch

from linconvert.linattn.common.backend import Gpu, padded
from linconvert.linattn.common.checks import Heads
from linconvert.linattn.common.chunks import cdiv

SPLIT_LENGTH, SHORTEST_SPAN = 8192, 512
FEWEST_SEGMENTS = 4
"""A split scans everything twice, so fewer gain nothing."""
JOINED_VALUES = 16


class DeltaSizes(NamedTuple):
    HQ: int
    """Heads of q, k and v, of the state (H) and of the output (HO)."""
    HK: int
    HV: int
    H: int
    HO: int
    GROUP: int
    """Output heads that read one state."""
    K: int
    V: int
    BK: int
    """K, padded: a program holds whole keys."""
    C: int
    """Tokens in a chunk."""
    LEVELS: int
    """log2(C)."""
    L2NORM: bool
    FLOAT32: bool
    PRECISION: str


class DeltaTiling(NamedTuple):
    values: int
    """How many value channels a program takes at once."""
    warps: int
    stages: int


class DeltaConfig(NamedTuple):
    sizes: DeltaSizes
    solve_warps: int
    forward: DeltaTiling
    backward: DeltaTiling
    gradients: DeltaTiling


@functools.cache
def delta_config(
    heads: Heads, key_size: int, value_size: int, dtype: torch.dtype, l2norm: bool, precision: str, gpu: Gpu
) -> DeltaConfig:
    width = padded(key_size)
    if dtype == torch.float32:
        # Exact products do not use the tensor cores and are unrolled, so larger tiles spill and compile slowly.
        chunk, scan = 16, DeltaTiling(16, 4 if width <= 64 else 8, 1)
        gradients = scan
    elif width > 128:
        chunk, scan = 32, DeltaTiling(32, 8, 1)
        gradients = scan
    else:
        # With Hopper's 64-row products, ptxas miscompiles some narrower operands (see tests/support/compiling.py).
        chunk, width = 64, max(width, 64)
        scan = DeltaTiling(64, 4, 3 if gpu.shared_memory > 200 * 1024 else 2)
        gradients = DeltaTiling(64, 4, 2 if width == 64 and gpu.shared_memory > 160 * 1024 else 1)
    sizes = DeltaSizes(
        *heads, heads.state, heads.out, heads.group, key_size, value_size, width, chunk, chunk.bit_length() - 1,
        l2norm, dtype == torch.float32, precision,
    )  # fmt: skip
    return DeltaConfig(sizes, 4, scan, scan, gradients)


def segment_span(config: DeltaConfig, sequences: int, length: int, packed: bool, gpu: Gpu) -> int | None:
    """The tokens in each segment, so that every processor has one to scan. None leaves the sequences whole."""
    sizes = config.sizes
    segments = gpu.processors // max(1, sequences * sizes.HO * cdiv(sizes.V, config.forward.values))
    # A wider transition does not fit in shared memory.
    if segments < FEWEST_SEGMENTS or length < SPLIT_LENGTH or sizes.BK > 128:
        return None
    # Packed sequences share the length, and each may end in a short segment.
    whole = (segments - 1) * sequences + 1 if packed else segments
    return max(SHORTEST_SPAN, cdiv(length, whole * sizes.C) * sizes.C)
