"""What Mamba-2 and Gated DeltaNet share: projections, a gated norm, a decay, and a cache of two tensors."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import HAS_TRITON, use_triton, wide
from linconvert.linattn.mixer.base import SequenceMixer
from linconvert.linattn.mixer.convolution import DecodeBatch, ShortConvolution
from linconvert.linattn.spec import Layer, Spec

if HAS_TRITON:
    from linconvert.linattn.mixer.kernels.norm import gated_norm_triton


class Projection(nn.Linear):
    """A linear map without bias that computes in its input's dtype, so that its weight can train in float32."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        bound = self.in_features**-0.5
        nn.init.uniform_(self.weight, -bound, bound, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.to(x.dtype))


class GatedNorm(nn.Module):
    """An RMS norm over each group of `group_size` channels. A weight of `group_size` entries serves all groups."""

    def __init__(self, weights: int, group_size: int, eps: float, gate_first: bool) -> None:
        super().__init__()
        self.group_size, self.eps, self.gate_first = group_size, eps, gate_first
        self.weight = nn.Parameter(torch.ones(weights))

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor, backend: str) -> Tensor:
        """weight * norm(x * silu(z)) with `gate_first`, else weight * norm(x) * silu(z). All are [T, channels]."""
        x, z = (torch.unflatten(tensor, 1, (-1, self.group_size)) for tensor in (x, z))
        if use_triton(backend, x.device, x.dtype):
            return gated_norm_triton(x, z, self.weight, self.eps, self.gate_first).flatten(1)
        gate = silu(wide(z))
        y = wide(x) * gate if self.gate_first else wide(x)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps) * self.weight.view(-1, self.group_size)
        return (y if self.gate_first else y * gate).to(z.dtype).flatten(1)


class RecurrentMixer(SequenceMixer):
    """Replaces a whole attention module. Its cache has the convolution's latest inputs, "conv", and the "state"."""

    replaces = "attention"
    float32_weights = ("A_log", "dt_bias", "D", "level_bias", "conv1d", "norm")
    conv1d: ShortConvolution
    norm: GatedNorm
    out_proj: Projection

    def __init__(self, spec: Spec, layer: int, heads: int) -> None:
        super().__init__(spec, layer)
        self.dt_bias, self.A_log = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
        self._reset_decay(None)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """A start for training from scratch."""
        self._reset_decay(generator)
        part: Any
        for part in self.children():
            part.reset_parameters(generator)

    @torch.no_grad()
    def _reset_decay(self, generator: torch.Generator | None) -> None:
        """As in Mamba-2: dt is log-uniform from 0.001 to 0.1, and A uniform from 1 to 16."""
        self.dt_bias.uniform_(math.log(1e-3), math.log(1e-1), generator=generator).exp_().expm1_().log_()
        self.A_log.uniform_(1, 16, generator=generator).log_()

    def decay(self, projected: Tensor) -> tuple[Tensor, Tensor]:
        """The step size dt = softplus(projected + dt_bias) and the log decay -dt * A, both [T, heads] in float32."""
        dt = softplus(wide(projected) + self.dt_bias)
        return dt, dt * -wide(self.A_log).exp()

    def features(self, x: Tensor, batch: Batch | DecodeBatch, cache: dict[str, Tensor]) -> Tensor:
        """The output projection's input, from x [T, hidden]. `cache` may be empty."""
        raise NotImplementedError

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, x: Tensor, q: Any = None, k: Any = None, v: Any = None, batch: Batch | None = None, memory: Any = None
    ) -> Tensor:
        """Maps x [B, T, hidden] to the same shape, or with `batch` the packed x [T, hidden]."""
        if x.dim() != (3 if batch is None else 2) or x.shape[-1] != self.spec.hidden_size:
            layout = "batch, time" if batch is None else "tokens"
            raise ValueError(f"x must be [{layout}, {self.spec.hidden_size}], not {list(x.shape)}")
        batch = Batch.dense(len(x), x.shape[1], x.device) if batch is None else batch.to(x.device)
        if batch.starts is not None and memory is None:
            raise ValueError("a batch with starts needs the memory that it continues from")
        if not batch.tokens:
            return torch.empty_like(x)
        output: Tensor = self.out_proj(self.features(x.flatten(0, -2), batch, memory or {}))
        return output.view(x.shape)

    def step(self, x: Tensor, q: Any, k: Any, v: Any, memory: Any, slots: Tensor, positions: Tensor) -> Tensor:
        with torch.no_grad():
            output: Tensor = self.out_proj(self.features(x, DecodeBatch(slots, positions), memory))
        return output


def as_sequences(batch: Batch, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """Packed `tensors` [T, ...] with the batch dimension that the operations take, and their `cu_seqlens`."""
    size, cu_seqlens = (batch.sequences, None) if batch.is_dense else (1, batch.cu_seqlens)
    return [torch.unflatten(x, 0, (size, -1)) for x in tensors], cu_seqlens


def store_state(cache: Tensor | None, batch: Batch, state: Tensor | None) -> None:
    if cache is not None and state is not None:
        cache.index_copy_(0, batch.places, state.detach().to(cache.dtype))


def standalone_spec(kind: str, hidden_size: int, **options: float) -> Spec:
    """The spec of a single layer that replaces no teacher's."""
    if small := [name for name, value in options.items() if value <= 0 or (name == "conv_size" and value < 2)]:
        raise ValueError(f"{small[0]} cannot be {options[small[0]]}")
    return Spec(kind, hidden_size, 1, 1, hidden_size, 0, 0, rotations=(), layers=(Layer(1.0),), options=options)
