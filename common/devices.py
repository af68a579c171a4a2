"""Devices and dtypes by name, and their memory."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

from linconvert.common.errors import UserError


def release_memory() -> None:
    """Free what only reference cycles keep alive, and hand the GPU's unused memory back."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
}


def parse_device(name: str | None) -> tuple[str, str]:
    """--device as its kind and its index, which may be empty. The device need not be here."""
    kind, _, index = (name or "auto").lower().partition(":")
    if kind.isdecimal():
        kind, index = "cuda", kind
    if kind not in ("auto", "cpu", "mps", "cuda") or (index and not index.isdecimal()):
        raise UserError(f"--device {name}: expected auto, cpu, mps, cuda or cuda:N.")
    return kind, index


def pick_device(name: str | None = None) -> torch.device:
    """The device that --device names; for "auto", the best one here."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    kind, index = parse_device(name)
    if kind == "auto":
        kind = next(kind for kind, count in counts.items() if count)
    if int(index or 0) >= counts[kind]:
        raise UserError(f"--device {name}: PyTorch finds {counts[kind]} {kind} devices here.")
    if kind == "cuda":
        return torch.device(kind, int(index) if index else torch.cuda.current_device())
    return torch.device(kind)


def pick_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """The dtype that --dtype names; for "auto", bf16 on a GPU that has it, fp16 on others, and else float32."""
    spelled = (name or "auto").lower().removeprefix("torch.")
    if spelled != "auto" and spelled not in _DTYPES:
        raise UserError(f"--dtype {name}: expected auto, float32, bfloat16 or float16.")
    if spelled != "auto":
        return _DTYPES[spelled]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate, within any cap from `set_per_process_memory_fraction`."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    index = torch.cuda.current_device() if device.index is None else device.index
    free, total = torch.cuda.mem_get_info(index)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free + torch.cuda.memory_reserved(index), cap) - torch.cuda.memory_allocated(index)


@contextmanager
def default_torch_modes() -> Iterator[None]:
    """Gradients on and autocast off, whatever a notebook or a calling program has set."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as modes:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield
