"""A stand-in for a CUDA graph under Triton's interpreter."""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor


class Tape(TorchDispatchMode):
    """Repeats operators and kernels on the same tensors, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not all(isinstance(x, torch.Tensor) for x in tree_leaves(result)):
            raise RuntimeError(f"{operator} would wait for the device")
        if not operator.is_view:
            self.launches.append(partial(_repeat, operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for launch in self.launches:
            launch()

    def pool(self):
        return None


def _repeat(operator, args, kwargs, result):
    for kept, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
        kept.copy_(new)


def record(run, *_):
    """As `capture`: no kernel runs."""
    tape, launch = Tape(), GridExecutor.__call__

    def note(*args, **kwargs):
        tape.launches.append(partial(launch, *args, **kwargs))

    with tape, patch.object(GridExecutor, "__call__", note):
        return tape, run()
