"""Computes a step's gradients in micro-batches, and makes them smaller when memory runs out."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from linconvert.distill.batches import StepRows
from linconvert.distill.budget import Fit, Relief, release_memory
from linconvert.distill.graphs import Graphs

Compute = Callable[[StepRows, Relief], Tensor]
"""Adds a micro-batch's gradients to those there are, and returns its losses."""


class Stepper:
    """`guess` gives the first fit for a step of (rows, length). `most` relief may follow; None allows no retry."""

    def __init__(
        self, compute: Compute, guess: Callable[[int, int], Fit], most: Relief | None, device: torch.device
    ) -> None:
        self._compute, self._guess, self._most, self._device = compute, guess, most, device
        self._fits: dict[int, Fit] = {}
        self._graphs: Graphs | None = None

    def __call__(self, rows: StepRows, begin: Callable[[], None]) -> Tensor:
        """The step's losses. `begin` clears the gradients, before each attempt."""
        count, length = rows.inputs.shape[:2]
        if length not in self._fits:
            self._fits[length] = self._guess(count, length)
        while True:
            try:
                begin()
                return torch.stack([self._run(part, length) for part in rows.split(self._fits[length].rows)]).sum(0)
            except torch.OutOfMemoryError:
                if not self._retreat(length):
                    raise
            # Only out here has the traceback let go of the failed attempt's tensors.
            release_memory()

    def _run(self, rows: StepRows, length: int) -> Tensor:
        fit = self._fits[length]
        if not fit.graph:
            return self._compute(rows.to(self._device), fit.relief)
        if self._graphs is None:
            self._graphs = Graphs(partial(_without_relief, self._compute), self._device)
        return self._graphs(rows)

    def _retreat(self, length: int) -> bool:
        """Give up the next thing that costs memory, if any is left."""
        fit = self._fits[length]
        if self._most is None:
            return False
        if self._graphs is not None:
            self._graphs = None
            self._fits = {length: fit._replace(graph=False) for length, fit in self._fits.items()}
        elif fit.rows > 1:
            self._fits[length] = fit._replace(rows=(fit.rows + 1) // 2)
        elif fit.relief < self._most:
            self._fits[length] = fit._replace(relief=Relief(fit.relief + 1))
        else:
            return False
        return True


def _without_relief(compute: Compute, rows: StepRows) -> Tensor:
    return compute(rows, Relief.NONE)
