"""Chooses between Triton and torch, registers launchers as torch operators, and describes the GPU."""

import functools
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    HAS_TRITON = False
else:
    HAS_TRITON = True

    @triton.jit  # type: ignore[untyped-decorator]
    def _probe_kernel(out: tl.tensor) -> None:
        tl.store(out, 1.0)


P = ParamSpec("P")
R = TypeVar("R")

MAX_HEAD_SIZE = 256
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# Operators are global to the process, and each export brings its own copy of this module.
_NAMESPACE = f"linattn_{zlib.crc32(__name__.encode()):08x}"
_probed_gpus: dict[int | None, bool] = {}


def torch_operator(
    fake: Callable[..., Any] | None = None, *, mutates: Sequence[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates an annotated launcher so that `torch.compile` calls it as one opaque operator.

    Eager code still calls the launcher directly: dispatching an operator costs as much as a small kernel.
    For gradients, call the decorated launchers from the two methods of a `torch.autograd.Function`.

    Args:
        fake: takes the launcher's arguments and allocates its outputs. Not needed if the launcher returns None.
        mutates: the names of the arguments that the launcher writes to.
    """

    def decorate(launcher: Callable[P, R]) -> Callable[P, R]:
        name = f"{_NAMESPACE}::{launcher.__name__.strip('_')}"
        registered = torch.library.custom_op(name, launcher, mutates_args=tuple(mutates))
        if fake is not None:
            registered.register_fake(fake)

        def launch(*args: P.args, **kwargs: P.kwargs) -> R:
            result: R = (registered if torch.compiler.is_compiling() else launcher)(*args, **kwargs)
            return result

        return launch

    return decorate


def with_absent(tensors: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    """Puts back the Nones that an operator cannot return: the next of `tensors` for each true entry of `present`."""
    remaining = iter(tensors)
    return [next(remaining) if there else None for there in present]


def contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def one_of(tensors: Sequence[Tensor], i: int) -> Sequence[Tensor]:
    """Entry i of tensors [N, ...], as views [1, ...]. If N is 1 it takes no call to torch."""
    return tensors if i == 0 and tensors[0].shape[0] == 1 else [x.narrow(0, i, 1) for x in tensors]


def multiply_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    """Writes `bmm(a, b)` to a contiguous `out` of any shape and dtype. Autocast leaves such a product alone."""
    product = out if out.dtype == a.dtype else torch.empty_like(out, dtype=a.dtype)
    torch.bmm(a, b, out=product.view(*a.shape[:2], -1))
    if product is not out:
        out.copy_(product)


class _NoBackward:
    def save_for_backward(self, *_: object) -> None:
        pass

    def set_materialize_grads(self, _: bool) -> None:
        pass


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply` for an autograd function. Without gradients it skips the bookkeeping, which costs a launch."""
    if not torch.is_grad_enabled():
        return function.forward(_NoBackward(), *arguments)
    if torch.compiler.is_compiling():
        # torch.compile refuses an autograd function that gets one tensor twice, as with q = k.
        return function.apply(*(x.view_as(x) if isinstance(x, Tensor) else x for x in arguments))
    return function.apply(*arguments)


def _probe(device: torch.device) -> bool:
    # Before sm80 there is no bf16, and Triton does not use the tensor cores.
    if not HAS_TRITON or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        with torch.cuda.device(device):
            _probe_kernel[(1,)](torch.empty(1, device=device))
    except Exception as error:  # A missing C compiler, header or driver library each raises its own type.
        warnings.warn(f"Triton cannot compile here ({error}); using the slower torch path.", stacklevel=2)
        return False
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gpu_runs_triton(device: torch.device) -> bool:
    if device.index not in _probed_gpus:
        _probed_gpus[device.index] = _probe(device)
    return _probed_gpus[device.index]


def use_triton(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `backend` means the Triton kernels for such tensors. "triton" raises rather than fall back."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f'backend must be "auto", "triton" or "torch", not {backend!r}')
    if backend == "auto":
        return device.type == "cuda" and dtype != torch.float64 and bool(_gpu_runs_triton(device))
    if backend == "triton":
        if not HAS_TRITON:
            raise RuntimeError('backend="triton" needs the triton package')
        if device.type != "cuda" and not INTERPRETED:
            raise ValueError(f'backend="triton" needs CUDA tensors or TRITON_INTERPRET=1, but these are on {device}')
        if dtype == torch.float64:
            raise ValueError('backend="triton" takes float32, bfloat16 or float16, not float64')
    return backend == "triton"


def use_triton_for_heads(backend: str, q: Tensor, v: Tensor) -> bool:
    """`use_triton` for kernels that hold a whole head in one tile, which limits its size."""
    size = max(q.shape[-1], v.shape[-1])
    if backend == "triton" and size > MAX_HEAD_SIZE:
        raise ValueError(f'backend="triton" takes q, k and v with head sizes up to {MAX_HEAD_SIZE}, not {size}')
    return use_triton(backend, q.device, q.dtype) and size <= MAX_HEAD_SIZE


def on_device(x: torch.Tensor) -> AbstractContextManager[Any]:
    """Makes x's GPU the current one, which is where Triton launches."""
    return torch.cuda.device(x.device) if x.is_cuda and x.get_device() != torch.cuda.current_device() else nullcontext()


def without_autocast(x: torch.Tensor) -> AbstractContextManager[Any]:
    device = x.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def dot_precision() -> str:
    """Triton's `input_precision` for float32 products, following torch's own TF32 switch."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


class Gpu(NamedTuple):
    """What the choice of tile sizes depends on."""

    processors: int
    """Streaming multiprocessors."""
    shared_memory: int
    """The most bytes that one program may use."""
    capability: int


# Under the interpreter there is no GPU, and tile sizes are chosen as for an H100.
assumed_gpu = Gpu(132, 227 * 1024, 90)


@functools.cache
def _cuda_gpu(index: int) -> Gpu:
    gpu = torch.cuda.get_device_properties(index)
    shared_memory = getattr(gpu, "shared_memory_per_block_optin", gpu.shared_memory_per_block)
    return Gpu(gpu.multi_processor_count, shared_memory, gpu.major * 10 + gpu.minor)


def gpu_of(x: torch.Tensor) -> Gpu:
    return _cuda_gpu(x.get_device()) if x.is_cuda else assumed_gpu


def padded(size: int) -> int:
    """The narrowest tile that holds `size` columns: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())


def wide(x: Tensor) -> Tensor:
    """x in float32, or in float64 if it is already."""
    return x if x.element_size() >= 4 else x.float()
