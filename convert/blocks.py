"""A model that holds only the weights in use: the others stay in the checkpoint."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from linconvert.convert.checkpoint import Checkpoint


class Blocks:
    """Fills parts of a model from `empty_model` with a checkpoint's weights, frozen, and frees them again.

    Parameters that the checkpoint lacks (new mixers, adapters) are left alone. Make this before adding adapters:
    it remembers each module's weights under the names that they have now.
    """

    def __init__(self, checkpoint: Checkpoint, model: PreTrainedModel, device: torch.device | str) -> None:
        self.checkpoint, self.model, self.device = checkpoint, model, torch.device(device)
        self._names: dict[nn.Module, dict[str, str]] = {}
        for path, module in model.named_modules():
            names = {field: f"{path}.{field}" for field, _ in module.named_parameters(recurse=False)}
            if stored := {field: name for field, name in names.items() if name in checkpoint}:
                self._names[module] = stored
            for field, buffer in module.named_buffers(recurse=False):
                # Some buffers are learned, such as a router's bias. They are small, and stay.
                value = checkpoint.read(name).to(buffer.dtype) if (name := f"{path}.{field}") in checkpoint else buffer
                setattr(module, field, value.to(self.device))

    def fill(self, module: nn.Module) -> None:
        """Read the weights of `module` and all below it. Tied weights share their memory."""
        tied, done = self.model.all_tied_weights_keys, dict[str, nn.Parameter]()
        for owner, field, name in self._weights(module):
            name = name if name in self.checkpoint.layouts else tied[name]
            if getattr(owner, field).is_meta:
                if name not in done:
                    done[name] = self._read(name, getattr(owner, field).dtype)
                setattr(owner, field, done[name])

    def free(self, module: nn.Module) -> None:
        for owner, field, _ in self._weights(module):
            setattr(owner, field, _frozen(torch.empty_like(getattr(owner, field), device="meta")))

    @contextmanager
    def filled(self, *modules: nn.Module) -> Iterator[None]:
        try:
            for module in modules:
                self.fill(module)
            yield
        finally:
            for module in modules:
                self.free(module)

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Let the model run forward with one module's weights in memory at a time, such as one linear map's."""
        # Recurrent layers read their convolution's weights without calling it.
        convolving = [m for m in self.model.modules() if any(isinstance(child, nn.Conv1d) for child in m.children())]
        with ExitStack() as hooks:
            for module in dict.fromkeys([*self._names, *convolving]):
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(self._looking_up(module))
                else:
                    hooks.enter_context(module.register_forward_pre_hook(lambda module, _: self.fill(module)))
                    hooks.enter_context(module.register_forward_hook(lambda module, *_: self.free(module)))
            yield

    @contextmanager
    def _looking_up(self, table: nn.Embedding) -> Iterator[None]:
        """Give an embedding only the rows that its input names: the whole table can be gigabytes."""
        empty, padding = table.weight, table.padding_idx

        def gather(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            rows, ids = inputs[0].unique(return_inverse=True)
            stored = self.checkpoint.read(self._names[table]["weight"])
            table.weight, table.padding_idx = _frozen(stored[rows.cpu()].to(self.device, empty.dtype)), None
            return cast(Tensor, ids.to(self.device))

        try:
            # Llama 4 moves its input to the device of this weight.
            table.weight = _frozen(torch.empty_like(empty[:0], device=self.device))
            with table.register_forward_pre_hook(gather):
                yield
        finally:
            table.weight, table.padding_idx = empty, padding

    def _weights(self, module: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
        for owner in module.modules():
            for field, name in self._names.get(owner, {}).items():
                yield owner, field, name

    def _read(self, name: str, dtype: torch.dtype) -> nn.Parameter:
        return _frozen(self.checkpoint.read(name).to(self.device).to(dtype))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class ReadAhead(Blocks):
    """Reads the next block from disk while the GPU works on this one."""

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
        # A new thread starts on the first GPU, which may be another process's.
        with torch.cuda.device(self.device):
            return self.checkpoint.read(name).pin_memory()

    def _read(self, name: str, dtype: torch.dtype) -> nn.Parameter:
        if name not in self._coming:
            return super()._read(name, dtype)
        weight = self._coming.pop(name).result().to(self.device, non_blocking=True)
        return _frozen(weight.to(dtype))
