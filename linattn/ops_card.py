"""What the rules for tile sizes know about the card."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    processors: int
    shared_memory: int
    """The most bytes that one program may use."""
    capability: int


# Under the interpreter there is no card, and the rules act as they would on an H100.
without_card = Card(132, 227 * 1024, 90)


@functools.cache
def _cuda_card(index: int) -> Card:
    card = torch.cuda.get_device_properties(index)
    shared_memory = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
    return Card(card.multi_processor_count, shared_memory, card.major * 10 + card.minor)


def card_of(x: torch.Tensor) -> Card:
    return _cuda_card(x.get_device()) if x.is_cuda else without_card


def padded(size: int) -> int:
    """The narrowest tile that holds `size` columns: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())
