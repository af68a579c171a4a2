"""Mamba-2 in the form of transformers' GraniteMoeHybrid, and its log-linear variant."""

import torch
from torch import Tensor, nn

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import wide
from linconvert.linattn.gated import gated_attention, gated_step
from linconvert.linattn.loglinear import LogLinearState, loglinear_attention, loglinear_step
from linconvert.linattn.memory import CacheLayout
from linconvert.linattn.mixer.base import register_mixer
from linconvert.linattn.mixer.convolution import DecodeBatch, ShortConvolution, initial_state
from linconvert.linattn.mixer.recurrent import (
    GatedNorm,
    Projection,
    RecurrentMixer,
    as_sequences,
    standalone_spec,
    store_state,
)
from linconvert.linattn.spec import Spec

_MAX_LOG_LEVEL_SCALE = 8.0


@register_mixer("mamba2", "loglinear-mamba2")
class Mamba2Mixer(RecurrentMixer):
    """out_proj(norm((y + D x) * silu(z))), where y_t = C_t S_t and S_t = exp(-dt_t A) S_(t-1) + dt_t B_t x_t^T.

    x, B and C pass through the convolution. The heads of a group share B and C, and are normalized together.
    With `levels`, y is log-linear attention over the same terms, with level scales from a projection of their own.

    `spec.options` are the arguments of `Mamba2`. Stock models join the first three projections into one `in_proj`.
    """

    def __init__(self, spec: Spec, layer: int) -> None:
        options, hidden = spec.options, spec.hidden_size
        super().__init__(spec, layer, options["heads"])
        self.heads, self.groups, self.levels = options["heads"], options["groups"], options.get("levels", 0)
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} groups cannot share {self.heads} heads evenly")
        inner = self.heads * options["head_size"]
        self.in_proj_z = Projection(hidden, inner)
        self.in_proj_xbc = Projection(hidden, sum(_xbc_sizes(spec)))
        self.in_proj_dt = Projection(hidden, self.heads)
        if self.levels:
            self.in_proj_levels = Projection(hidden, self.heads * self.levels)
            self.level_bias = nn.Parameter(torch.zeros(self.heads, self.levels))
        self.conv1d = ShortConvolution(_xbc_sizes(spec), options["conv_size"], bias=True)
        self.D = nn.Parameter(torch.ones(self.heads))
        self.norm = GatedNorm(inner, inner // self.groups, options["norm_eps"], gate_first=True)
        self.out_proj = Projection(inner, hidden)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        super().reset_parameters(generator)
        nn.init.ones_(self.D)
        if self.levels:
            nn.init.zeros_(self.level_bias)

    @classmethod
    def cache_layout(cls, spec: Spec, layer: int, dtype: torch.dtype) -> CacheLayout:
        options = spec.options
        levels = (options["levels"],) if "levels" in options else ()
        return {
            "conv": ((options["conv_size"] - 1, sum(_xbc_sizes(spec))), dtype),
            "state": ((options["heads"], *levels, options["state_size"], options["head_size"]), torch.float32),
        }

    def features(self, x: Tensor, batch: Batch | DecodeBatch, cache: dict[str, Tensor]) -> Tensor:
        values, b, c = self.conv1d(self.in_proj_xbc(x), batch, cache.get("conv"), self.backend)
        values, b, c = (
            values.unflatten(1, (self.heads, -1)),
            b.unflatten(1, (self.groups, -1)),
            c.unflatten(1, (self.groups, -1)),
        )
        dt, g = self.decay(self.in_proj_dt(x))
        operands = c, b, values * dt.to(values.dtype).unsqueeze(2), g
        if self.levels:
            logits = wide(self.in_proj_levels(x)).unflatten(1, (self.heads, -1)) + self.level_bias
            scales = logits.clamp(-_MAX_LOG_LEVEL_SCALE, _MAX_LOG_LEVEL_SCALE).exp()
            y = self._scan_levels(*operands, scales, batch, cache.get("state"))
        else:
            y = self._scan(*operands, batch, cache.get("state"))
        y = torch.addcmul(y, values, self.D.to(y.dtype).unsqueeze(1))
        normed: Tensor = self.norm(y.flatten(1), self.in_proj_z(x), self.backend)
        return normed

    def _scan(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, batch: Batch | DecodeBatch, cache: Tensor | None
    ) -> Tensor:
        if isinstance(batch, DecodeBatch):
            assert cache is not None
            return gated_step(
                q, k, v, g, cache, slots=batch.slots, positions=batch.positions, scale=1.0, backend=self.backend
            )[0]
        (q, k, v, g), cu_seqlens = as_sequences(batch, q, k, v, g)
        y, state = gated_attention(
            q, k, v, g, scale=1.0, initial_state=initial_state(cache, batch),
            output_final_state=cache is not None, cu_seqlens=cu_seqlens, backend=self.backend,
        )  # fmt: skip
        store_state(cache, batch, state)
        return y.flatten(0, 1)

    def _scan_levels(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, batch: Batch | DecodeBatch,
        cache: Tensor | None,
    ) -> Tensor:  # fmt: skip
        if isinstance(batch, DecodeBatch):
            assert cache is not None
            return loglinear_step(
                q, k, v, g, scales, cache, slots=batch.slots, positions=batch.positions, backend=self.backend
            )[0]
        (q, k, v, g, scales), cu_seqlens = as_sequences(batch, q, k, v, g, scales)
        levels = initial_state(cache, batch)
        y, state = loglinear_attention(
            q, k, v, g, scales, initial_state=None if levels is None else LogLinearState(levels, batch.before),
            output_final_state=cache is not None, cu_seqlens=cu_seqlens, backend=self.backend,
        )  # fmt: skip
        store_state(cache, batch, None if state is None else state.levels)
        return y.flatten(0, 1)


def _xbc_sizes(spec: Spec) -> tuple[int, int, int]:
    keys = spec.options["groups"] * spec.options["state_size"]
    return spec.options["heads"] * spec.options["head_size"], keys, keys


class Mamba2(Mamba2Mixer):
    """A Mamba-2 layer for any model: `layer(x)` maps [B, T, hidden_size] to the same shape.

    Args:
        heads, head_size: the shape of x. The layer's inner width is their product.
        groups: how many sets of B and C the heads share.
        state_size: the width of B and C.
        levels: makes the layer log-linear, with this many levels.
    """

    def __init__(
        self, hidden_size: int, heads: int, head_size: int = 64, *, groups: int = 1, state_size: int = 128,
        levels: int | None = None, conv_size: int = 4, norm_eps: float = 1e-5,
    ) -> None:  # fmt: skip
        kind, extra = ("mamba2", {}) if levels is None else ("loglinear-mamba2", {"levels": levels})
        shape = {"heads": heads, "head_size": head_size, "groups": groups, "state_size": state_size, **extra}
        super().__init__(standalone_spec(kind, hidden_size, **shape, conv_size=conv_size, norm_eps=norm_eps), 0)
