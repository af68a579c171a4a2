"""Gated DeltaNet, in the form and with the weight names of transformers' Qwen3.5."""

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import wide
from linconvert.linattn.delta import delta_attention, delta_step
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


@register_mixer("delta")
class DeltaMixer(RecurrentMixer):
    """out_proj(norm(y) * silu(z)), where y is the gated delta rule with decay exp(-dt A) and beta = sigmoid(b).

    q, k and v pass through the convolution, and q and k are then scaled to unit length. Each head is normalized alone.
    `spec.options` are the arguments of `GatedDeltaNet`.
    """

    def __init__(self, spec: Spec, layer: int) -> None:
        options, hidden, sizes = spec.options, spec.hidden_size, _qkv_sizes(spec)
        super().__init__(spec, layer, heads := options["value_heads"])
        if heads % options["key_heads"]:
            raise ValueError(f"{options['key_heads']} key heads cannot share {heads} value heads evenly")
        self.head_size = options["head_size"]
        self.in_proj_qkv = Projection(hidden, sum(sizes))
        self.in_proj_z = Projection(hidden, sizes[2])
        self.in_proj_b = Projection(hidden, heads)
        self.in_proj_a = Projection(hidden, heads)
        self.conv1d = ShortConvolution(sizes, options["conv_size"], bias=False)
        self.norm = GatedNorm(self.head_size, self.head_size, options["norm_eps"], gate_first=False)
        self.out_proj = Projection(sizes[2], hidden)

    @classmethod
    def cache_layout(cls, spec: Spec, layer: int, dtype: torch.dtype) -> CacheLayout:
        options = spec.options
        return {
            "conv": ((options["conv_size"] - 1, sum(_qkv_sizes(spec))), dtype),
            "state": ((options["value_heads"], options["head_size"], options["head_size"]), torch.float32),
        }

    def features(self, x: Tensor, batch: Batch | DecodeBatch, cache: dict[str, Tensor]) -> Tensor:
        parts = self.conv1d(self.in_proj_qkv(x), batch, cache.get("conv"), self.backend)
        q, k, v = (part.unflatten(1, (-1, self.head_size)) for part in parts)
        (_, g), beta = self.decay(self.in_proj_a(x)), wide(self.in_proj_b(x)).sigmoid()
        if isinstance(batch, DecodeBatch):
            y = delta_step(
                q, k, v, g, beta, cache["state"], slots=batch.slots, positions=batch.positions,
                use_qk_l2norm_in_kernel=True, backend=self.backend,
            )  # fmt: skip
        else:
            (q, k, v, g, beta), cu_seqlens = as_sequences(batch, q, k, v, g, beta)
            y, state = delta_attention(
                q, k, v, g, beta, initial_state=initial_state(cache.get("state"), batch),
                output_final_state=bool(cache), use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens,
                backend=self.backend,
            )  # fmt: skip
            store_state(cache.get("state"), batch, state)
        normed: Tensor = self.norm(y.reshape(len(x), -1), self.in_proj_z(x), self.backend)
        return normed


def _qkv_sizes(spec: Spec) -> tuple[int, int, int]:
    keys = spec.options["key_heads"] * spec.options["head_size"]
    return keys, keys, spec.options["value_heads"] * spec.options["head_size"]


class GatedDeltaNet(DeltaMixer):
    """A Gated DeltaNet layer for any model: `layer(x)` maps [B, T, hidden_size] to the same shape.

    Args:
        value_heads, head_size: the shape of v. Queries and keys have the same head size.
        key_heads: how many queries and keys the value heads share; by default each has its own.
    """

    def __init__(
        self, hidden_size: int, value_heads: int, head_size: int = 128, *, key_heads: int | None = None,
        conv_size: int = 4, norm_eps: float = 1e-6,
    ) -> None:  # fmt: skip
        shape = {"key_heads": key_heads or value_heads, "value_heads": value_heads, "head_size": head_size}
        super().__init__(standalone_spec("delta", hidden_size, **shape, conv_size=conv_size, norm_eps=norm_eps), 0)
