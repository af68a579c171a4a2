"""Chooses the held tokens of every block, as a scan: the best of the last held set and the last block."""

import torch
from torch import Tensor

from .exact_layout import Layout

NOBODY = -(2**63) + 2**32 - 1
"""Ranks below every token, and its low half reads as row -1."""

LARGEST_SORT = 2048  # Beyond this a sort in registers spills and takes minutes to compile.


def rank(priority: Tensor, order: Tensor) -> Tensor:
    """An int64 that sorts by float32 `priority` and then by `order`, which is its low half and at least 0."""
    bits = priority.float().view(torch.int32)
    return torch.add(order, (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long(), alpha=2**32)


def _scan(first: Tensor, candidates: Tensor, layout: Layout) -> Tensor:
    blocks = len(candidates)
    # Sequences that have run out of blocks write to a spare one.
    held = first.new_full((blocks + 1, *first.shape[1:]), NOBODY)
    best, block, end = first, layout.block_offsets[:-1], layout.block_offsets[1:]
    held[block] = best
    for _ in range(layout.most_blocks - 1):
        block = block + 1
        best = torch.cat([best, candidates[block.clamp_max(blocks - 1)]], -1).topk(layout.hold).values
        held[torch.where(block < end, block, blocks)] = best
    return held[:blocks]


@torch.no_grad()
def choose_held(priority: Tensor, layout: Layout, triton: bool) -> Tensor:
    """[blocks, H, hold]: the rows that each block holds, those in use first, given each row's priority [rows, H].

    Within a sequence a later row is a later position, so the later position wins a tie.
    The kernels, which take up to LARGEST_SORT held and window tokens, list the best first.
    """
    rows, heads = priority.shape
    if not layout.hold:
        return layout.near.new_empty(len(layout.near), heads, 0)
    if triton and layout.hold + layout.window <= LARGEST_SORT:
        from .held_kernels import launch_scan

        return launch_scan(priority, layout)
    ranks = rank(priority, torch.arange(rows, device=priority.device)[:, None])
    ranks = torch.nn.functional.pad(ranks, (0, 0, 0, 1))
    ranks[-1].fill_(NOBODY)
    return _scan(ranks[layout.held_before].mT, ranks[layout.candidates].mT, layout).int().long()
