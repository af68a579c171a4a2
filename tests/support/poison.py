"""Surrounds tensors with NaN, so that a kernel that reads or writes outside them is caught."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import torch

GUARD = 4096


def among_nans(shape, dtype, device):
    """A tensor of NaN, and the larger one of NaN that it lies in."""
    memory = torch.full([math.prod(shape) + 2 * GUARD], math.nan, dtype=dtype, device=device)
    return memory[GUARD:-GUARD].view(shape), memory


@contextmanager
def poisoned_memory():
    """Fresh tensors hold NaN and lie among NaN, which nothing may overwrite."""
    allocations, plain = [], torch.Tensor.new_empty

    def new_empty(self, *shape, dtype=None, **options):
        if options:  # The interpreter's own call.
            return plain(self, *shape, **options)
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        tensor, memory = among_nans(shape, dtype or self.dtype, self.device)
        allocations.append(memory)
        return tensor

    with patch.object(torch.Tensor, "new_empty", new_empty):
        yield allocations
    for memory in allocations:
        assert memory[:GUARD].isnan().all() and memory[-GUARD:].isnan().all()
