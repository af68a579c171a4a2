"""What one attention module computes: its heads go to the mixer or to softmax, and are joined again."""

from collections.abc import Callable
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.exact.types import Attended
from linconvert.linattn.mixer.softmax import Softmax, Span
from linconvert.linattn.modeling.cache import CacheLayer, LayerInputs
from linconvert.linattn.modeling.compiled import TracedLayer
from linconvert.linattn.rotary.eager import apply_rope, deinterleave
from linconvert.linattn.spec import Spec

METADATA = "linconvert_metadata"
"""The keyword under which the `AttentionMetadata` travels from the text model down to each attention module."""
LAYER_INPUT, LAYER_CACHE = "linconvert_input", "linconvert_cache"
"""The keywords under which an attention module's input and its `CacheLayer` travel through the family's forward."""


class Controller(TracedLayer):
    """Runs one attention layer. Only distillation and evaluation change `mode`, `blend` and `observer`."""

    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.mode: Literal["student", "teacher", "blend"] = "student"
        """The teacher is softmax on every head, and a blend lies between the two. Only the student has a cache."""
        self.blend: Tensor | None = None
        """[KV heads]: each head's weight on softmax in "blend" mode."""
        self.observer: Callable[..., None] | None = None
        """Is shown the module's input [B, T, hidden] and, where they are computed, q, k and v [B, T, heads, D]."""
        self.query_scaling: tuple[float, float] | None = None
        """Llama 4's (beta, period): a query at position t is multiplied by 1 + beta * log(1 + (t + 1) // period)."""
        self.layer = layer
        self.follow(spec)

    def follow(self, spec: Spec) -> None:
        """Takes this layer's kept heads and constants from `spec`."""
        settings = spec.layers[self.layer]
        rotation = spec.rotations[settings.rotation]
        self.spec = spec
        self.softmax = Softmax(settings, rotation, Span.of(spec, self.layer))
        self.teacher = Softmax(settings, rotation, Span.of_teacher(spec, self.layer))
        # Heads are split by slicing, since an index tensor would have to be copied to the device.
        runs = groupby(range(spec.kv_heads), lambda head: head in settings.kept)
        self.runs = [(kept, len(list(heads))) for kept, heads in runs]

    def attend(self, attention: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """[B, T, Hq, D] from the family's q, k and v [B, heads, T, D], before RoPE.

        Every export in a process is called through the attention function of the last one loaded, so this signature
        must not change.
        """
        if (missing := q.shape[-1] - v.shape[-1]) > 0:
            # Latent attention's values are narrower than its keys, and mixers know one head size.
            return self.attend(attention, q, k, torch.nn.functional.pad(v, (0, missing)), kwargs)[..., :-missing]
        x, sinks = kwargs[LAYER_INPUT], kwargs.get("s_aux")
        metadata = metadata_of(x, kwargs)
        inputs = self._layer_inputs(x, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), metadata)
        if self.observer is not None:
            self.observer(*inputs)
        if self.mode == "teacher":
            return self._teacher(inputs, sinks, metadata)
        o = self.student(attention.mixer, inputs, sinks, metadata, kwargs.get(LAYER_CACHE))
        if self.mode == "student":
            return o
        if self.mode != "blend" or self.blend is None:
            raise ValueError(f'mode must be "student", "teacher", or "blend" with a blend, not {self.mode!r}')
        weight = self.blend.repeat_interleave(self.spec.group).unsqueeze(-1)
        return (o + weight * (self._teacher(inputs, sinks, metadata) - o)).to(o.dtype)

    def _layer_inputs(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, metadata: AttentionMetadata) -> LayerInputs:
        """Brings the family's q and k into the one form that mixers know: they then lack only plain RoPE."""
        if offset := self.softmax.rotation.offset:
            q, k = q.roll(-offset, -1), k.roll(-offset, -1)
        q, k = deinterleave(q, self.softmax.rotation), deinterleave(k, self.softmax.rotation)
        if metadata.rope_shift is not None:
            q, k = apply_rope(q, *metadata.rope_shift.unbind()), apply_rope(k, *metadata.rope_shift.unbind())
        if self.query_scaling is not None:
            beta, period = self.query_scaling
            q = q * (1 + beta * ((metadata.positions + 1) // period).float().log1p())[..., None, None]
        # Under autocast, norms widen q and k.
        return LayerInputs(x, q.to(v.dtype), k.to(v.dtype), v)

    def _extra(self, inputs: LayerInputs, sinks: Tensor | None, metadata: AttentionMetadata) -> Attended | None:
        """The terms of the softmax that are not past tokens: learned `sinks` [Hq], and the rest of an image."""
        q, extra = inputs.q, None
        if metadata.images is not None and q is not None and self.teacher.layer.bidirectional:
            extra = self.teacher.lookahead(q, inputs.k, inputs.v, metadata)
        if sinks is None:
            return extra
        return Attended(q.new_zeros(()).expand(q.shape), sinks.float().expand(q.shape[:3])).merged(extra)

    def _teacher(self, inputs: LayerInputs, sinks: Tensor | None, metadata: AttentionMetadata) -> Tensor:
        return self.teacher(inputs.q, inputs.k, inputs.v, metadata, None, self._extra(inputs, sinks, metadata))

    def student(
        self,
        mixer: Any,
        inputs: LayerInputs,
        sinks: Tensor | None,
        metadata: AttentionMetadata,
        cache: CacheLayer | None,
    ) -> Tensor:
        """The student's heads [B, T, Hq, D], or the layer's output [B, T, hidden] if `inputs` has no q."""
        if metadata.is_traced:
            return self.trace(mixer, inputs, sinks, metadata, cache)
        if cache is not None and cache.record_past:
            # A lambda, which a deep copy of the cache shares. A bound method would copy the mixer.
            cache.record(inputs, metadata, lambda *arguments: self._replay(mixer, *arguments))
        extra, kept = self._extra(inputs, sinks, metadata), cache.kept if cache else None
        if mixer is None:
            return self.softmax(inputs.q, inputs.k, inputs.v, metadata, kept, extra)
        if len(self.runs) == 1:
            return _mix(mixer, inputs, extra, metadata, cache)
        (q, q_kept), (k, k_kept), (v, v_kept) = self._split(inputs.q), self._split(inputs.k), self._split(inputs.v)
        extra_kept = None
        if extra is not None:
            extra, extra_kept = map(Attended, self._split(extra.output), self._split(extra.lse))
        mixed = _mix(mixer, LayerInputs(inputs.x, q, k, v), extra, metadata, cache)
        return self._join(mixed, self.softmax(q_kept, k_kept, v_kept, metadata, kept, extra_kept))

    def _replay(self, mixer: Any, inputs: LayerInputs, metadata: AttentionMetadata, cache: CacheLayer) -> None:
        """Changes the cache as `student` would, without computing the kept heads' attention."""
        k_kept, v_kept = inputs.k, inputs.v
        if len(self.runs) > 1:
            (q, _), (k, k_kept), (v, v_kept) = self._split(inputs.q), self._split(inputs.k), self._split(inputs.v)
            inputs = LayerInputs(inputs.x, q, k, v)
        if mixer is not None:
            _mix(mixer, inputs, None, metadata, cache)
        if cache.kept is not None:
            self.softmax.write(k_kept, v_kept, metadata, cache.kept)

    def kept_keys(self, inputs: LayerInputs) -> Tensor:
        keys: Tensor = inputs.k
        return keys if len(self.runs) == 1 else self._split(keys)[1]

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mixer's heads of x [B, T, heads, ...], and the kept ones."""
        group = x.shape[2] // self.spec.kv_heads
        parts = x.split([count * group for _, count in self.runs], 2)
        first_kept = int(not self.runs[0][0])
        return torch.cat(parts[1 - first_kept :: 2], 2), torch.cat(parts[first_kept::2], 2)

    def _join(self, mixed: Tensor, kept: Tensor) -> Tensor:
        parts = [
            list(x.split([count * self.spec.group for is_kept, count in self.runs if is_kept == side], 2))
            for side, x in enumerate((mixed, kept))
        ]
        # torch.compile in torch 2.11 cannot index a list by a bool.
        return torch.cat([parts[int(is_kept)].pop(0) for is_kept, _ in self.runs], 2)


def metadata_of(x: Tensor, kwargs: dict[str, Any]) -> AttentionMetadata:
    """The metadata for an attention module's input x. A block that is called alone gets fresh, unpadded sequences."""
    return (
        kwargs[METADATA].on(x.device)
        if METADATA in kwargs
        else AttentionMetadata.dense(x.shape[0], x.shape[1], x.device)
    )


def _mix(
    mixer: Any, inputs: LayerInputs, extra: Attended | None, metadata: AttentionMetadata, cache: CacheLayer | None
) -> Tensor:
    """Runs the mixer on padded inputs [B, T, ...]."""
    memory = cache.memory_for(inputs) if cache else None
    pack = _only_token if metadata.is_decode else metadata.pack
    options = {} if extra is None else {"extra": Attended(pack(extra.output), pack(extra.lse))}
    graphed = metadata.graphed_prefill
    if graphed is not None and extra is None and metadata.batch is not None and graphed.takes(mixer, metadata.batch):
        return metadata.unpack(graphed(mixer, inputs.map(pack), cache))
    if not metadata.is_decode:
        return metadata.unpack(mixer(*inputs.map(pack), metadata.batch, memory, **options))
    output: Tensor = mixer.step(*inputs.map(pack), memory, metadata.slots, pack(metadata.positions), **options)
    return output.unsqueeze(1)


def _only_token(x: Tensor) -> Tensor:
    return x.select(1, 0)
