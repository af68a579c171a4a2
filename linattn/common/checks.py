"""Argument checks and head grouping, shared by the operations."""

from typing import NamedTuple

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Heads(NamedTuple):
    """Head counts. Of any two of q, k and v, one divides the other."""

    q: int
    k: int
    v: int

    @classmethod
    def of(cls, q: Tensor, k: Tensor, v: Tensor) -> "Heads":
        return cls(q.shape[-2], k.shape[-2], v.shape[-2])

    @property
    def state(self) -> int:
        """Heads of the state and of the decays."""
        return max(self.k, self.v)

    @property
    def out(self) -> int:
        return max(self.q, self.k, self.v)

    @property
    def group(self) -> int:
        """Output heads that read one state."""
        return self.out // self.state


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """[..., h, D] -> [..., heads, D], as `repeat_interleave` repeats."""
    return x if x.shape[-2] == heads else x.repeat_interleave(heads // x.shape[-2], dim=-2)


def sum_heads(x: Tensor, heads: int) -> Tensor:
    """[..., H, D] -> [..., heads, D]: the gradient of `repeat_heads`."""
    return x if x.shape[-2] == heads else torch.unflatten(x, -2, (heads, -1)).sum(-2)


def follow_autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors as autocast would hand them to a matrix product."""
    device = "cuda" if tensors[0].is_cuda else tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)


def state_dtype(q: Tensor) -> torch.dtype:
    """States are float32, or float64 beside float64 inputs."""
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def check_tensor(name: str, x: Tensor | None, shape: tuple[int, ...], layout: str, q: Tensor) -> None:
    """`x` is absent, or a floating-point tensor of this shape on q's device. `layout` names its dimensions."""
    if x is None:
        return
    _check_place(name, x, q)
    if x.shape != shape:
        raise ValueError(f"{name} must have shape [{layout}] = {list(shape)}, not {list(x.shape)}")
    if x.dtype not in _DTYPES:
        raise ValueError(f"{name} must have a floating-point dtype, not {x.dtype}")


def check_state(name: str, x: Tensor | None, shape: tuple[int, ...], layout: str, q: Tensor) -> None:
    """`check_tensor` for a state, which is float32 (or float64, beside a float64 q)."""
    if x is None:
        return
    check_tensor(name, x, shape, layout, q)
    if x.dtype not in (torch.float32, state_dtype(q)):
        raise ValueError(f"{name} must have dtype torch.float32, not {x.dtype}")


def check_indices(name: str, x: Tensor | None, count: int | None, q: Tensor) -> None:
    """`x` is absent, or an int32 or int64 vector on q's device, with `count` entries if that is given."""
    if x is None:
        return
    _check_place(name, x, q)
    if x.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must have dtype torch.int32 or torch.int64, not {x.dtype}")
    if x.ndim != 1 or (count is not None and x.shape[0] != count):
        raise ValueError(f"{name} must have shape [{'n' if count is None else count}], not {list(x.shape)}")


def check_qkv(q: Tensor, k: Tensor, v: Tensor, leading: tuple[str, ...] = ("batch", "time")) -> Heads:
    """q and k are [*leading, heads, K] and v is [*leading, heads, V], in one dtype on one device."""
    sizes, rank = [], len(leading) + 2
    for name, x in (("q", q), ("k", k), ("v", v)):
        _check_place(name, x, q)
        # Slicing a torch.Size costs several times as much as slicing a tuple, and short calls wait for the host.
        shape = tuple(x.shape)
        sizes.append(shape)
        if len(shape) != rank or shape[-1] == 0 or shape[-2] == 0:
            raise ValueError(f"{name} must have shape [{', '.join(leading)}, heads, dim], not {list(shape)}")
        if shape[:-2] != sizes[0][:-2]:
            raise ValueError(f"{name} has [{', '.join(leading)}] = {list(shape[:-2])}, but q has {list(q.shape[:-2])}")
        if x.dtype not in _DTYPES:
            raise ValueError(f"{name} must have a floating-point dtype, not {x.dtype}")
        if x.dtype != q.dtype:
            raise ValueError(f"{name} has dtype {x.dtype}, but q has {q.dtype}")
    (*_, q_heads, q_size), (*_, k_heads, k_size), (*_, v_heads, _) = sizes
    if k_size != q_size:
        raise ValueError(f"k has head size {k_size}, but q has {q_size}")
    for a, b in ((q_heads, k_heads), (q_heads, v_heads), (k_heads, v_heads)):
        if a % b and b % a:
            raise ValueError(
                f"q, k and v have {q_heads}, {k_heads} and {v_heads} heads: of any two, one must divide the other"
            )
    return Heads(q_heads, k_heads, v_heads)


def count_sequences(cu_seqlens: Tensor | None, q: Tensor) -> int:
    """How many sequences q [B, T, H, K] holds. Offsets are checked only on the CPU, where reading them is free."""
    if cu_seqlens is None:
        return q.shape[0]
    check_indices("cu_seqlens", cu_seqlens, None, q)
    if q.shape[0] != 1:
        raise ValueError(f"cu_seqlens packs sequences along time, so the batch size must be 1, not {q.shape[0]}")
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must have at least two entries, not {cu_seqlens.shape[0]}")
    if cu_seqlens.is_cpu and not torch.compiler.is_compiling():
        offsets = cu_seqlens.tolist()
        if offsets[0] != 0 or offsets[-1] != q.shape[1]:
            raise ValueError(f"cu_seqlens must run from 0 to {q.shape[1]}, not from {offsets[0]} to {offsets[-1]}")
        if offsets != sorted(offsets):
            raise ValueError("cu_seqlens must not decrease")
    return cu_seqlens.shape[0] - 1


def require_tensors(**arguments: object) -> None:
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")


def resolve_scale(scale: float | None, q: Tensor) -> float:
    """`scale` as a number. None means K ** -0.5."""
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number, not a tensor: to learn a scale, multiply q by it")
    return float(q.shape[-1] ** -0.5 if scale is None else scale)


def check_slots_contiguous(**states: Tensor | None) -> None:
    """A state [slots, ...] that is updated in place is contiguous within a slot. Slots may lie any distance apart."""
    for name, x in states.items():
        if x is not None and not x.is_contiguous() and not x[:1].is_contiguous():
            raise ValueError(f"{name} must be contiguous within each slot, but its strides are {x.stride()}")


def _check_place(name: str, x: Tensor, q: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x is not q and x.device != q.device:
        raise ValueError(f"{name} is on device {x.device}, but q is on {q.device}")
