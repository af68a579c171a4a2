"""The processes that torchrun or accelerate launch started. A run on its own is a group of one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn

# The others wait while the first process downloads the teacher and reads the data.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def share(self, rows: int) -> range:
        """This process's rows of a step."""
        return range(rows * self.rank // self.count, rows * (self.rank + 1) // self.count)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def largest(self, value: int) -> int:
        if self.count == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    @contextmanager
    def writer_first(self) -> Iterator[None]:
        """The others enter the block once the writer has left it, and find its files there."""
        if not self.writes:
            self.largest(0)
        yield
        if self.writes:
            self.largest(0)

    def shard(self, block: nn.Module, trainable: Iterable[nn.Parameter]) -> None:
        """Split a block's frozen weights among the processes, with FSDP2. What trains is small, and stays whole."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.count,))
        fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=set(trainable))


def launched_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def launched_with_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


@contextmanager
def joining(device: torch.device) -> Iterator[Processes]:
    """Join the launcher's other processes, if any, each on a card of its own."""
    count = launched_count()
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", "0")) if count > 1 else device.index
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        torch.cuda.set_device(device)
    if count == 1:
        yield Processes(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield Processes(device, dist.get_rank(), count)
    # Not after an error: this would wait for processes that are waiting for us.
    dist.destroy_process_group()
