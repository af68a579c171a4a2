"""Computes a step's gradients in micro-batches, and makes them smaller when memory runs out."""

from collections.abc import Callable

import torch
from torch import Tensor

from linconvert.distill.batches import StepRows
from linconvert.distill.budget import Fit, Relief, release_memory
from linconvert.distill.graphs import Graphs

Compute = Callable[[StepRows, Fit], Tensor]
"""Adds a micro-batch's gradients to those there are, and returns its losses."""


class Stepper:
    """`guess` gives the first fit for a step of (rows, length). `most` relief may follow; None allows no retry."""

    def __init__(
        self, compute: Compute, guess: Callable[[int, int], Fit], most: Relief | None, device: torch.device
    ) -> None:
        self._compute, self._guess, self._most, self._device = compute, guess, most, device
        self._fits: dict[int, Fit] = {}
        self._graphs: Graphs | None = None

    def outdate_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.outdate()

    def __call__(
        self, rows: StepRows, begin: Callable[[], None], after: Callable[[StepRows], None] | None = None
    ) -> Tensor:
        """The step's losses. `begin` clears the gradients before each attempt, and `after` follows each micro-batch."""
        count, length = rows.inputs.shape[:2]
        if length not in self._fits:
            self._fits[length] = self._guess(count, length)
        while True:
            try:
                begin()
                losses = []
                for part in rows.split(self._fits[length].rows):
                    losses.append(self._run(part, length))
                    if after:
                        after(part)
                return torch.stack(losses).sum(0)
            except torch.OutOfMemoryError:
                if not self._retreat(length):
                    raise
            # Only out here has the traceback let go of the failed attempt's tensors.
            release_memory()

    def _run(self, rows: StepRows, length: int) -> Tensor:
        fit = self._fits[length]
        if not fit.graph:
            return self._compute(rows.to(self._device), fit)
        if self._graphs is None:
            self._graphs = Graphs(self._compute_for_graph, self._device)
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

    def _compute_for_graph(self, rows: StepRows) -> Tensor:
        return self._compute(rows, self._fits[rows.inputs.shape[1]])
