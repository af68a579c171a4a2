"""Softmax attention for kept heads and for the teacher. It builds no T x T mask, so memory is linear in T."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.common.backend import wide
from linconvert.linattn.exact.types import Attended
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
    chunked: bool = False
    """Whether a query sees only those recent tokens that lie in its own chunk of `recent` positions."""

    @classmethod
    def of(cls, spec: Spec, layer: int) -> "Span":
        """A kept head's span. Softmax collapses at distances that it was not trained on, so it has none of them."""
        return cls.of_teacher(spec, layer) if spec.layers[layer].reach else cls(spec.context, spec.sinks)

    @classmethod
    def of_teacher(cls, spec: Spec, layer: int) -> "Span":
        return cls(spec.layers[layer].reach or _UNLIMITED, chunked=spec.layers[layer].chunk is not None)

    @property
    def size(self) -> int:
        return self.sinks + self.recent

    def covers(self, t: Tensor, s: Tensor) -> Tensor:
        """Whether a query at position t sees a key at a position s <= t."""
        return s >= t - t % self.recent if self.chunked else (s > t - self.recent) | (s < self.sinks)


class _Keys(NamedTuple):
    """Keys after RoPE and their values [B, H, S, D]; positions [B, S], negative where there is no token."""

    keys: Tensor
    values: Tensor
    positions: Tensor

    def between(self, first: int, last: int) -> "_Keys":
        return _Keys(self.keys[:, :, first:last], self.values[:, :, first:last], self.positions[:, first:last])


def grown(length: int) -> int:
    """The capacity that kept heads take when they must grow to `length` tokens: with slack, so that they seldom do."""
    return (length + length // 8) // _GROWTH * _GROWTH + _GROWTH


class KeptTokens:
    """The kept heads' cache: the sinks, then a ring of recent tokens that grows until it holds the whole span."""

    def __init__(self, span: Span, max_length: int | None) -> None:
        self.span, self.max_length = span, max_length
        self.store: Tensor | None = None
        """[B, keys and values, H, capacity + 1, D]. What must not be stored is written to the last entry."""

    @property
    def capacity(self) -> int:
        return 0 if self.store is None else self.store.shape[3] - 1

    def reserve(self, length: int) -> bool:
        """Makes room for sequences of `length` tokens. Returns whether the store moved."""
        if self.store is None or min(length, self.span.size) <= self.capacity:
            return False
        wanted = self.max_length if self.max_length and self.max_length >= length else grown(length)
        self._resize(min(wanted, self.span.size))
        return True

    def prepare(self, k: Tensor, end: int | None) -> None:
        """Makes room for new keys k [B, T, H, D] at positions below `end`.

        Under torch.compile `end` is unknown, so without a `max_length` the store grows by T, as a `DynamicCache` does.
        In a CUDA graph, the caller has reserved the room.
        """
        batch_size, seq_len, heads, size = k.shape
        if self.store is None:
            self.store = k.new_zeros(batch_size, 2, heads, 1, size)
        if end is not None or not torch.compiler.is_compiling():
            self.reserve(end or 1)
        elif self.capacity < (capacity := min(self.max_length or self.capacity + seq_len, self.span.size)):
            self._resize(capacity)

    def _resize(self, capacity: int) -> None:
        assert self.store is not None
        store = self.store.new_zeros(*self.store.shape[:3], capacity + 1, self.store.shape[4])
        store[:, :, :, : self.capacity] = self.store[:, :, :, :-1]
        if not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(store, guard=False)
        self.store = store

    def write(self, k: Tensor, v: Tensor, metadata: AttentionMetadata) -> None:
        """Stores k (after RoPE) and v, both [B, T, H, D]."""
        batch_size, seq_len = k.shape[:2]
        self.prepare(k, metadata.end)
        assert self.store is not None
        positions, (recent, sinks) = metadata.positions, (self.span.recent, self.span.sinks)
        entries = torch.where(positions < sinks, positions, sinks + (positions - sinks) % recent)
        if seq_len > recent:
            overwritten = (positions >= sinks) & (positions <= positions[:, -1:] - recent)
            entries = entries.masked_fill(overwritten, self.capacity)
        if metadata.real is not None:
            entries = entries.masked_fill(~metadata.real, self.capacity)
        self.store[torch.arange(batch_size, device=k.device)[:, None], :, :, entries] = torch.stack([k, v], 2).detach()

    def read(self, seen: Tensor, end: int | None) -> _Keys:
        """What is stored of sequences that have had `seen` [B, 1] tokens, at most `end`."""
        assert self.store is not None
        entries = torch.arange(min(end or self.capacity, self.capacity), device=seen.device)
        positions = torch.where(entries < self.span.sinks, entries, seen - 1 - (seen - 1 - entries) % self.span.recent)
        keys, values = self.store[:, :, :, : len(entries)].unbind(1)
        return _Keys(keys, values, positions.masked_fill(entries >= seen, -1))


@dataclass(frozen=True)
class Softmax:
    """One layer's softmax attention."""

    layer: Layer
    rotation: Rotation
    span: Span

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        metadata: AttentionMetadata,
        kept: KeptTokens | None = None,
        extra: Attended | None = None,
    ) -> Tensor:
        """[B, T, Hq, D] from q [B, T, Hq, D] and k, v [B, T, H, D], before RoPE.

        `extra` [B, T, Hq, ...] holds terms of the softmax that are not past tokens, such as learned sinks.
        """
        positions = metadata.positions
        k = self._rotate(k, positions)
        if kept is not None and metadata.is_decode:
            kept.write(k, v, metadata)
            stored = kept.read(positions + 1, metadata.end)
            far = stored.positions.shape[1] > self.span.recent
            visible = stored.positions >= (positions - positions % self.span.recent if self.span.chunked else 0)
            return self._attend(q, positions, stored, visible.unsqueeze(1), far, extra)

        keys = _Keys(k.transpose(1, 2), v.transpose(1, 2), positions)
        if metadata.real is not None:
            keys = keys._replace(positions=positions.masked_fill(~metadata.real, -1))
        if kept is not None:
            if metadata.starts is not None:
                keys = _join(kept.read(metadata.starts.unsqueeze(1), metadata.end), keys)
            kept.write(k, v, metadata)

        assert metadata.end is not None
        far = metadata.end > self.span.recent
        plain = metadata.real is None and metadata.documents is None and metadata.starts is None
        if plain and not far and self.layer.softcap is None and extra is None:
            return self._fused(self._rotate(q, positions), keys, None)
        o = self._in_blocks(q, keys, metadata, far, extra)
        return o if metadata.real is None else o * metadata.real[..., None, None]

    def write(self, k: Tensor, v: Tensor, metadata: AttentionMetadata, kept: KeptTokens) -> None:
        """Only stores k and v, which come before RoPE."""
        kept.write(self._rotate(k, metadata.positions), v, metadata)

    def lookahead(self, q: Tensor, k: Tensor, v: Tensor, metadata: AttentionMetadata) -> Attended:
        """Each image token's attention to the later tokens of its image. For all other tokens it is empty."""
        output, lse = torch.zeros_like(q), wide(q.new_full(q.shape[:3], -torch.inf))
        for sequence, start, stop in metadata.image_spans:
            if stop - start == 1:
                continue
            # With the keys one ahead of the queries, the mask is a triangle in which every query sees a key.
            one, positions = slice(sequence, sequence + 1), metadata.positions
            queries, keys = (one, slice(start, stop - 1)), (one, slice(start + 1, stop))
            k_image = self._rotate(k[keys], positions[keys]).transpose(1, 2)
            scores = self._scores(self._rotate(q[queries], positions[queries]), k_image)
            visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu()[None]
            scores = self._masked(scores, visible)
            output[queries], lse[queries] = _weighted(scores, v[keys].transpose(1, 2)), _lse(scores)
        return Attended(output, lse)

    def _in_blocks(
        self, q: Tensor, keys: _Keys, metadata: AttentionMetadata, far: bool, extra: Attended | None
    ) -> Tensor:
        cached = keys.positions.shape[1] - q.shape[1]
        # Without padding, indices are as far apart as positions, so a sliding layer need not look at older keys.
        slides = metadata.real is None and not self.span.sinks
        outputs = []
        for first in range(0, q.shape[1], _QUERY_BLOCK):
            last = first + _QUERY_BLOCK
            oldest = cached + first - self.span.recent if slides and first > self.span.recent else 0
            documents = None
            if metadata.documents is not None:
                documents = metadata.documents[:, first:last], metadata.documents[:, oldest:last]
            block = q[:, first:last], metadata.positions[:, first:last], keys.between(oldest, cached + last)
            own = extra and Attended(extra.output[:, first:last], extra.lse[:, first:last])
            if torch.is_grad_enabled() and q.shape[1] > _QUERY_BLOCK:
                # Kept for the backward pass, the blocks' masks would add up to the square after all.
                outputs.append(checkpoint(self._block, *block, documents, far, own, use_reentrant=False))
            else:
                outputs.append(self._block(*block, documents, far, own))
        return torch.cat(outputs, 1)

    def _block(
        self,
        q: Tensor,
        positions: Tensor,
        keys: _Keys,
        documents: tuple[Tensor, Tensor] | None,
        far: bool,
        extra: Attended | None,
    ) -> Tensor:
        t, s = positions.unsqueeze(2), keys.positions.unsqueeze(1)
        visible = (s >= 0) & (s <= t)
        if far:
            visible &= self.span.covers(t, s)
        if documents is not None:
            visible &= documents[0].unsqueeze(2) == documents[1].unsqueeze(1)
        # Padding may see nothing, and some fused kernels answer that with NaN.
        return self._attend(q, positions, keys, visible | ~visible.any(2, keepdim=True), far, extra)

    def _attend(
        self, q: Tensor, positions: Tensor, keys: _Keys, visible: Tensor, far: bool, extra: Attended | None
    ) -> Tensor:
        """q [B, T, Hq, D], before RoPE, over the keys that are `visible` [B, T, S].

        `far` says that the sinks may lie beyond the teacher's context. Their RoPE distance is then clamped to it.
        """
        far_sinks = far and self.span.sinks and self.rotation.frequencies
        if self.layer.softcap is None and not far_sinks and extra is None:
            return self._fused(self._rotate(q, positions), keys, visible.unsqueeze(1))

        scores = self._scores(self._rotate(q, positions), keys.keys)
        if far_sinks:
            closer = self._scores(self._rotate(q, positions.clamp_max(self.span.recent - 1)), keys.keys)
            scores = torch.where(keys.positions[:, None, None, None] < self.span.sinks, closer, scores)
        scores = self._masked(scores, visible)
        o = _weighted(scores, keys.values)
        return o if extra is None else Attended(o, _lse(scores)).merged(extra).output

    def _masked(self, scores: Tensor, visible: Tensor) -> Tensor:
        if self.layer.softcap is not None:
            scores = torch.tanh(scores / self.layer.softcap) * self.layer.softcap
        return scores.masked_fill(~visible[:, None, None], -torch.inf)

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        """[B, H, group, T, S], in float32 at least."""
        batch_size, length, _, size = q.shape
        scores = q.transpose(1, 2).reshape(batch_size, k.shape[1], -1, size) @ k.mT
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


def _weighted(scores: Tensor, values: Tensor) -> Tensor:
    """[B, T, Hq, D] from scores [B, H, group, T, S] and values [B, H, S, D]."""
    o = scores.softmax(-1).to(values.dtype).flatten(2, 3) @ values
    return o.view(len(o), -1, scores.shape[3], o.shape[3]).transpose(1, 2)


def _lse(scores: Tensor) -> Tensor:
    """[B, T, Hq] from scores [B, H, group, T, S]."""
    return scores.logsumexp(-1).flatten(1, 2).mT


def _join(old: _Keys, new: _Keys) -> _Keys:
    return _Keys(*(torch.cat(parts, dim) for *parts, dim in zip(old, new, (2, 2, 1), strict=True)))
