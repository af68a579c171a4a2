"""Data parallelism over the processes that torchrun or accelerate launch started. A lone process is a group of one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from linconvert.common.errors import UserError
from linconvert.common.launcher import world_size

T = TypeVar("T")

# The other ranks wait while the main process downloads the teacher and reads the data.
_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class Processes:
    """This process's place in the group, and the group's collective operations."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process writes files and prints."""
        return self.rank == 0

    def local_indices(self, batch_size: int) -> range:
        """The sequences of a global batch that this process trains on."""
        return range(batch_size * self.rank // self.world_size, batch_size * (self.rank + 1) // self.world_size)

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the processes, in one collective call."""
        if self.world_size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def all_reduce_max(self, value: int) -> int:
        if self.world_size == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def from_main(self, value: T) -> T:
        """The main process's `value`, whose tensors are on the host."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def barrier(self) -> None:
        self.all_reduce_max(0)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The other processes enter the block once the main one has left it, and find its files there."""
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()

    def shard(self, block: nn.Module, trainable: Iterable[nn.Parameter]) -> None:
        """Shards a block's frozen weights with FSDP2. The trainable ones stay replicated."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.world_size,))
        fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=set(trainable))


def launched_with_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def local_gpu() -> int:
    """The index of this process's GPU under a launcher. Slurm and the like show each process only its own."""
    local_rank, visible = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if visible == 1:
        return 0
    if local_rank >= visible:
        raise UserError(f"Process {local_rank} of this machine sees only {visible} GPUs. Start one process for each.")
    return local_rank


@contextmanager
def joining(device: torch.device) -> Iterator[Processes]:
    """Joins the launcher's other processes, if any, each on its own GPU."""
    size = world_size()
    if device.type == "cuda":
        index = local_gpu() if size > 1 else device.index
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        torch.cuda.set_device(device)
    if size == 1:
        yield Processes(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield Processes(device, dist.get_rank(), size)
    # Skipped after an error: it would wait for processes that are waiting for this one.
    dist.destroy_process_group()
