"""The short causal convolution of Mamba-2 and Gated DeltaNet, for packed sequences and for decoding."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import HAS_TRITON, torch_operator, use_triton, wide

if HAS_TRITON:
    from linconvert.linattn.mixer.kernels.convolution import convolution_step_triton, convolve_triton


class DecodeBatch(NamedTuple):
    """One new token for each of N sequences."""

    slots: Tensor
    """[N]: each one's place in the cache. A negative one is skipped."""
    positions: Tensor


def initial_state(cache: Tensor | None, batch: Batch) -> Tensor | None:
    """What each sequence of `batch` continues from in `cache` [slots, ...]: zeros at position 0, None if all are."""
    if cache is None or batch.starts is None:
        return None
    return cache[batch.places].masked_fill_((batch.before == 0).view(-1, *[1] * (cache.dim() - 1)), 0)


class ShortConvolution(nn.Module):
    """silu(depthwise causal convolution), cut into parts of `sizes` channels. The weights are `nn.Conv1d`'s."""

    def __init__(self, sizes: tuple[int, ...], width: int, bias: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.weight = nn.Parameter(torch.empty(sum(sizes), 1, width))
        self.bias = nn.Parameter(torch.empty(sum(sizes))) if bias else None
        self.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        bound = self.weight.shape[2] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound, generator=generator)

    def forward(self, x: Tensor, batch: Batch | DecodeBatch, cache: Tensor | None, backend: str) -> tuple[Tensor, ...]:
        """Parts [T, size] from x [T, channels]. `cache` [slots, width - 1, channels] holds the latest inputs."""
        triton = use_triton(backend, x.device, x.dtype)
        if isinstance(batch, DecodeBatch):
            assert cache is not None
            y, step = x.new_empty(x.shape), convolution_step_triton if triton else convolution_step_torch
            step(x, self.weight, self.bias, cache, batch.slots, batch.positions, y)
            return tuple(y.split(self.sizes, 1))
        history, convolve = initial_state(cache, batch), convolve_triton if triton else convolve_torch
        parts = convolve(x, self.weight, self.bias, history, batch.owners, batch.offsets, self.sizes)
        if cache is not None:
            cache.index_copy_(0, batch.places, _latest_inputs(x.detach(), history, batch, cache.shape[1]).to(cache))
        return parts


def convolve_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, owners: Tensor, offsets: Tensor,
    sizes: tuple[int, ...],
) -> tuple[Tensor, ...]:  # fmt: skip
    """Token t is in sequence `owners[t]`, which starts at its entry of `offsets` after its inputs in `history`."""
    taps, inputs = wide(weight)[:, 0].T.flip(0), wide(x)
    index = torch.arange(len(x), device=x.device) - offsets[owners]
    total = inputs * taps[0] if bias is None else torch.addcmul(wide(bias), inputs, taps[0])
    for lag in range(1, len(taps)):
        earlier = 0 if history is None else history[owners, (index - lag).clamp(max=-1)]
        lagged = torch.where((index >= lag).unsqueeze(1), pad(inputs, (0, 0, lag, 0))[: len(x)], earlier)
        total = torch.addcmul(total, lagged, taps[lag])
    return tuple(silu(total).to(x.dtype).split(sizes, 1))


@torch_operator(mutates=("cache", "y"))
def convolution_step_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor, slots: Tensor, positions: Tensor, y: Tensor
) -> None:
    """Writes y [N, channels] for the new inputs x, and appends those to their slots of `cache`."""
    history = cache[slots.clamp_min(0)].masked_fill_(((positions == 0) | (slots < 0)).view(-1, 1, 1), 0)
    inputs = torch.cat([history, x.unsqueeze(1).to(cache)], 1)
    total = (wide(inputs) * wide(weight)[:, 0].T).sum(1)
    y.copy_(silu(total if bias is None else total + bias))
    cache[slots[slots >= 0]] = inputs[slots >= 0, 1:]


def _latest_inputs(x: Tensor, history: Tensor | None, batch: Batch, count: int) -> Tensor:
    """[sequences, count, channels]. A sequence with fewer tokens in x also keeps some of its `history`."""
    index = batch.offsets.diff().unsqueeze(1) + torch.arange(-count, 0, device=x.device)
    latest = x[(batch.offsets[:-1, None] + index).clamp_min(0)]
    earlier = 0 if history is None else history.take_along_dim((index + count).clamp_max(count - 1)[..., None], 1)
    return torch.where((index >= 0).unsqueeze(2), latest, earlier)
