"""Softmax attention for kept heads. Transformers builds no mask for us, and nothing here is tokens x tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.common.backend import wide
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Layer, Rotation, Spec

_QUERY_BLOCK = 256
_GROWTH = 256
_UNLIMITED = 2**62


@dataclass(frozen=True)
class Span:
    """A query sees the `recent` tokens that end with its own, and the first `sinks`."""

    recent: int
    sinks: int = 0

    @classmethod
    def of(cls, spec: Spec, layer: int) -> "Span":
        """A kept head's span. Softmax collapses at distances that it was not trained on, so it has none of them."""
        reach = spec.layers[layer].reach
        return cls(reach) if reach else cls(spec.context, spec.sinks)

    @classmethod
    def of_teacher(cls, spec: Spec, layer: int) -> "Span":
        return cls(spec.layers[layer].reach or _UNLIMITED)

    @property
    def size(self) -> int:
        return self.sinks + self.recent


class _Keys(NamedTuple):
    """Keys after RoPE and their values [rows, H, S, D]; positions [rows, S], negative where there is no token."""

    keys: Tensor
    values: Tensor
    positions: Tensor

    def between(self, first: int, last: int) -> "_Keys":
        return _Keys(self.keys[:, :, first:last], self.values[:, :, first:last], self.positions[:, first:last])


def grown(length: int) -> int:
    """The room that kept heads take when they must grow to `length` tokens, so that they seldom do."""
    return (length + length // 8) // _GROWTH * _GROWTH + _GROWTH


class KeptTokens:
    """The kept heads' cache: the sinks, then a ring of recent tokens that grows until it holds the whole span."""

    def __init__(self, span: Span, max_length: int | None) -> None:
        self.span, self.max_length = span, max_length
        self.store: Tensor | None = None
        """[rows, keys and values, H, capacity + 1, D]. What must not be stored is written to the last entry."""

    @property
    def capacity(self) -> int:
        return 0 if self.store is None else self.store.shape[3] - 1

    def reserve(self, length: int) -> bool:
        """Makes room for sequences of `length` tokens. Returns whether the store moved."""
        if self.store is None or min(length, self.span.size) <= self.capacity:
            return False
        wanted = self.max_length if self.max_length and self.max_length >= length else grown(length)
        capacity = min(wanted, self.span.size)
        store = self.store.new_zeros(*self.store.shape[:3], capacity + 1, self.store.shape[4])
        store[:, :, :, : self.capacity] = self.store[:, :, :, :-1]
        if not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(store, guard=False)
        self.store = store
        return True

    def write(self, k: Tensor, v: Tensor, current: AttentionMetadata) -> None:
        """Stores k (after RoPE) and v, both [rows, columns, H, D]."""
        rows, columns, heads, size = k.shape
        if self.store is None:
            self.store = k.new_zeros(rows, 2, heads, 1, size)
        self.reserve(current.end or 1)
        positions, (recent, sinks) = current.positions, (self.span.recent, self.span.sinks)
        places = torch.where(positions < sinks, positions, sinks + (positions - sinks) % recent)
        if columns > recent:
            overwritten = (positions >= sinks) & (positions <= positions[:, -1:] - recent)
            places = places.masked_fill(overwritten, self.capacity)
        if current.real is not None:
            places = places.masked_fill(~current.real, self.capacity)
        self.store[torch.arange(rows, device=k.device)[:, None], :, :, places] = torch.stack([k, v], 2).detach()

    def read(self, seen: Tensor, end: int | None) -> _Keys:
        """What is stored of rows that have had `seen` [rows, 1] tokens, at most `end`."""
        assert self.store is not None
        places = torch.arange(min(end or self.capacity, self.capacity), device=seen.device)
        positions = torch.where(places < self.span.sinks, places, seen - 1 - (seen - 1 - places) % self.span.recent)
        keys, values = self.store[:, :, :, : len(places)].unbind(1)
        return _Keys(keys, values, positions.masked_fill(places >= seen, -1))


@dataclass(frozen=True)
class Softmax:
    """One layer's softmax attention."""

    layer: Layer
    rotation: Rotation
    span: Span

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, current: AttentionMetadata, kept: KeptTokens | None = None
    ) -> Tensor:
        """[rows, columns, Hq, D] from q [rows, columns, Hq, D] and k, v [rows, columns, H, D], before RoPE."""
        positions = current.positions
        k = self._rotate(k, positions)
        if kept is not None and current.batch is None:
            kept.write(k, v, current)
            stored = kept.read(positions + 1, current.end)
            far = stored.positions.shape[1] > self.span.recent
            return self._attend(q, positions, stored, (stored.positions >= 0).unsqueeze(1), far)

        keys = _Keys(k.transpose(1, 2), v.transpose(1, 2), positions)
        if current.real is not None:
            keys = keys._replace(positions=positions.masked_fill(~current.real, -1))
        if kept is not None:
            if current.starts is not None:
                keys = _join(kept.read(current.starts.unsqueeze(1), current.end), keys)
            kept.write(k, v, current)

        assert current.end is not None
        far = current.end > self.span.recent
        plain = current.real is None and current.documents is None and current.starts is None
        if plain and not far and self.layer.softcap is None:
            return self._fused(self._rotate(q, positions), keys, None)
        o = self._in_blocks(q, keys, current, far)
        return o if current.real is None else o * current.real[..., None, None]

    def _in_blocks(self, q: Tensor, keys: _Keys, current: AttentionMetadata, far: bool) -> Tensor:
        remembered = keys.positions.shape[1] - q.shape[1]
        # Without padding a column's distance is its position's, and a sliding layer need not look at the rest.
        slides = current.real is None and not self.span.sinks
        outputs = []
        for first in range(0, q.shape[1], _QUERY_BLOCK):
            last = first + _QUERY_BLOCK
            oldest = remembered + first - self.span.recent if slides and first > self.span.recent else 0
            documents = None
            if current.documents is not None:
                documents = current.documents[:, first:last], current.documents[:, oldest:last]
            block = q[:, first:last], current.positions[:, first:last], keys.between(oldest, remembered + last)
            if torch.is_grad_enabled() and q.shape[1] > _QUERY_BLOCK:
                # Kept for the backward pass, the blocks' masks would add up to the square after all.
                outputs.append(checkpoint(self._block, *block, documents, far, use_reentrant=False))
            else:
                outputs.append(self._block(*block, documents, far))
        return torch.cat(outputs, 1)

    def _block(
        self, q: Tensor, positions: Tensor, keys: _Keys, documents: tuple[Tensor, Tensor] | None, far: bool
    ) -> Tensor:
        t, s = positions.unsqueeze(2), keys.positions.unsqueeze(1)
        visible = (s >= 0) & (s <= t)
        if far:
            visible &= (s > t - self.span.recent) | (s < self.span.sinks)
        if documents is not None:
            visible &= documents[0].unsqueeze(2) == documents[1].unsqueeze(1)
        # Padding may see nothing, and some fused kernels answer that with NaN.
        return self._attend(q, positions, keys, visible | ~visible.any(2, keepdim=True), far)

    def _attend(self, q: Tensor, positions: Tensor, keys: _Keys, visible: Tensor, far: bool) -> Tensor:
        """q [rows, T, Hq, D], before RoPE, over the keys that are `visible` [rows, T, S]."""
        far_sinks = far and self.span.sinks and self.rotation.frequencies
        if self.layer.softcap is None and not far_sinks:
            return self._fused(self._rotate(q, positions), keys, visible.unsqueeze(1))

        scores = self._scores(self._rotate(q, positions), keys.keys)
        if far_sinks:
            closer = self._scores(self._rotate(q, positions.clamp_max(self.span.recent - 1)), keys.keys)
            scores = torch.where(keys.positions[:, None, None, None] < self.span.sinks, closer, scores)
        if self.layer.softcap is not None:
            scores = torch.tanh(scores / self.layer.softcap) * self.layer.softcap
        weights = scores.masked_fill(~visible[:, None, None], -torch.inf).softmax(-1).to(keys.values.dtype)
        o = weights.flatten(2, 3) @ keys.values
        return o.view(len(q), q.shape[2], q.shape[1], -1).transpose(1, 2)

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        """[rows, H, group, T, S], in float32 at least."""
        rows, length, _, size = q.shape
        scores = q.transpose(1, 2).reshape(rows, k.shape[1], -1, size) @ k.mT
        return wide(torch.unflatten(scores, 2, (-1, length))) * self.layer.scale

    def _fused(self, q: Tensor, keys: _Keys, mask: Tensor | None) -> Tensor:
        """Without a mask, causal. SDPA's own `enable_gqa` would fall back to a kernel that holds all scores."""
        k, v, scale = keys.keys, keys.values, self.layer.scale
        if q.shape[1] == 1:
            grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
            return scaled_dot_product_attention(grouped, k, v, mask, scale=scale).reshape(q.shape)
        if (group := q.shape[2] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        o = scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, is_causal=mask is None, scale=scale)
        return o.transpose(1, 2)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(x.flatten(0, 1), positions.flatten(), self.rotation).reshape(x.shape)


def _join(old: _Keys, new: _Keys) -> _Keys:
    return _Keys(*(torch.cat(parts, dim) for *parts, dim in zip(old, new, (2, 2, 1), strict=True)))
