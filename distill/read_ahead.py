"""Reads the next block from disk while the card works on this one."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor, nn

from linconvert.convert.blocks import Blocks


class ReadAhead(Blocks):
    @cached_property
    def _reader(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    @cached_property
    def _coming(self) -> dict[str, Future[Tensor]]:
        return {}

    def expect(self, module: nn.Module) -> None:
        """Start to bring the weights of `module` into pinned memory, from where `fill` takes them."""
        if self.device.type == "cuda":
            for _, _, name in self._weights(module):
                self._coming[name] = self._reader.submit(self._pin, name)

    def _pin(self, name: str) -> Tensor:
        # A new thread starts on the first card, which may be another process's.
        with torch.cuda.device(self.device):
            return self.checkpoint.read(name).pin_memory()

    def _read(self, name: str, dtype: torch.dtype) -> nn.Parameter:
        if name not in self._coming:
            return super()._read(name, dtype)
        weight = self._coming.pop(name).result().to(self.device, non_blocking=True)
        return nn.Parameter(weight.to(dtype), requires_grad=False)
