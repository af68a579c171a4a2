"""Hooks around a family's text model: they prepare the cache and the metadata, and prefill long prompts in chunks."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.modeling.attention import IMPLEMENTATION, no_rotation
from linconvert.linattn.modeling.cache import CacheLayer, StudentCache, adopt, is_hybrid, student_layers
from linconvert.linattn.modeling.controller import METADATA, Controller
from linconvert.linattn.modeling.inputs import (
    OFFSET_KEYWORDS,
    document_starts,
    image_tokens,
    mrope_axes,
    mrope_offsets,
    mrope_shift,
    padding_mask,
)
from linconvert.linattn.spec import Spec

KEEP = "linconvert_keep"
"""The keyword under which the language model says how many last tokens it needs; 0 means all."""
RESERVED = "linconvert_reserved"
"""The keyword under which a caller says that it has checked the length and made room for a step."""
_MASK, _IMAGES, _EARLIER = "linconvert_mask", "linconvert_images", "linconvert_earlier"
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits", "return_shared_kv_states")
_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "per_layer_inputs")
_PACKING = ("position_ids", "seq_idx", *OFFSET_KEYWORDS)


class NoRotation(nn.Module):
    """Stands in for the family's rotary embedding, since mixers and kept heads rotate for themselves."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return no_rotation(x)


def cpu_rotary(base: Any) -> Any:
    """A new rotary embedding of the text model `base`, with real frequencies even if that is on the meta device."""
    with torch.device("cpu"):
        return type(base.rotary_emb)(base.config)


def before_multimodal(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Hands the padding mask and the image tokens down to the text model, which would get only finished masks."""
    given = dict(zip(model.forward_arguments, args, strict=False)) | kwargs
    return args, kwargs | {_MASK: given.get("attention_mask"), _IMAGES: image_tokens(given)}


class BaseHooks:
    """`before` and `after` wrap the forward of the text model, which is `base` here."""

    chunk_elements = 2**26
    """Without gradients, a prefill of more elements (tokens x hidden size) runs in chunks. Less would idle a GPU."""
    large_gpu_bytes = 2**36
    """With more memory, twice as many run at once, since each further chunk must read the cache back."""
    cpu_chunk_tokens = 4096
    shortest_chunk = 512

    def __init__(self, base: Any, controllers: list[Controller]) -> None:
        self.controllers = controllers
        self.arguments = list(inspect.signature(type(base).forward).parameters)[1:]
        self.cache_name = "cache" if "cache" in self.arguments else "past_key_values"
        self.longest_text: int | None = base.config.max_position_embeddings if hasattr(base, "wpe") else None
        self.hybrid = is_hybrid(self.spec, base.config)
        has_mrope = hasattr(getattr(base, "rotary_emb", None), "mrope_section")
        self.mrope_axes = mrope_axes(cpu_rotary(base)) if has_mrope else None

    @property
    def spec(self) -> Spec:
        return self.controllers[0].spec

    def before(self, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        kwargs = {**dict(zip(self.arguments, args, strict=False)), **kwargs}
        if base.config._attn_implementation != IMPLEMENTATION:
            raise ValueError(f"a converted model cannot run with {base.config._attn_implementation} attention")
        if (inputs := _first(kwargs.get("input_ids"), kwargs.get("inputs_embeds"))) is None:
            return None
        mask = padding_mask(kwargs.pop(_MASK, kwargs.pop("attention_mask", None)), inputs)
        given = _first(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))
        keep, reserved, images = kwargs.pop(KEEP, 0), kwargs.pop(RESERVED, False), kwargs.pop(_IMAGES, None)
        # With it, Gemma 4 would skip tokens in the layers that share keys, but here they have caches of their own.
        kwargs.pop("logits_to_keep", None)
        cache = self._cache(base, given, kwargs)

        metadata = self._metadata(inputs, mask, kwargs, cache, given is not None, reserved)
        self.check_length(metadata.end)
        if metadata.is_traced:
            metadata.packing_error = self._packing_error(cache)
        elif metadata.documents is not None:
            if error := self._packing_error(given):
                raise ValueError(error)
            cache = None
        kwargs |= {"use_cache": cache is not None, self.cache_name: cache}
        self._add_images(metadata, images, kwargs.get("position_ids"), cache)

        if (chunk := self._chunk_length(base, inputs, metadata, kwargs)) < inputs.shape[1]:
            kwargs[self.cache_name] = cache = _first(cache, StudentCache(self.spec, None, base.config))
            kwargs, mask = self._run_all_but_last(base, kwargs, metadata.real, inputs.shape[1], chunk, keep)
            metadata = self._metadata(inputs[:, -((inputs.shape[1] - 1) % chunk + 1) :], mask, {}, cache, True)
        if cache is not None:
            first = student_layers(cache)[0]
            _advance(first, metadata)
            if first.graphed_prefill is not None:
                metadata.graphed_prefill, first.graphed_prefill = first.graphed_prefill, None
        return (), {**kwargs, METADATA: metadata, "attention_mask": metadata.real, "position_ids": metadata.positions}

    def after(self, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if _EARLIER not in kwargs:
            return None
        earlier, keep = kwargs[_EARLIER]
        hidden = torch.cat([*earlier, output[0]], 1)[:, -keep:]
        cache = kwargs[self.cache_name] if kwargs["use_cache"] else None
        if isinstance(output, tuple):
            return (hidden,) if cache is None else (hidden, cache)
        return type(output)(last_hidden_state=hidden, **{self.cache_name: cache})

    def _cache(self, base: Any, given: Cache | None, kwargs: dict[str, Any]) -> Cache | None:
        """The cache that this call continues and fills, if any."""
        if base.training and base.gradient_checkpointing:
            if given is not None and given.get_seq_length():
                raise ValueError("a cache cannot be continued under gradient checkpointing")
            return None
        if not all(controller.mode == "student" for controller in self.controllers):
            if given is not None:
                raise ValueError("only the student mode has a cache")
            return None
        if given is not None:
            adopt(given, self.spec, base.config)
            return given
        if (use_cache := kwargs.get("use_cache")) is None:
            # A graph cannot drop the cache when the documents turn out to be packed.
            may_pack = torch.compiler.is_compiling() and any(kwargs.get(name) is not None for name in _PACKING)
            use_cache = base.config.use_cache and not base.training and not may_pack
        return StudentCache(self.spec, None, base.config) if use_cache else None

    def _packing_error(self, cache: Cache | None) -> str:
        if self.hybrid:
            return "this model's recurrent layers would not keep packed documents apart: pad them instead"
        return "" if cache is None else "the input holds packed documents, which cannot use a cache"

    def _metadata(
        self,
        inputs: Tensor,
        mask: Tensor | None,
        kwargs: dict[str, Any],
        cache: Cache | None,
        continues: bool,
        reserved: bool = False,
    ) -> AttentionMetadata:
        batch_size, seq_len = inputs.shape[:2]
        first, real = None if cache is None else student_layers(cache)[0], None if mask is None else mask.bool()
        seen = first.counters(batch_size, inputs.device)[1] if first is not None and first.is_initialized else None
        if seen is not None and seq_len == 1 and not torch.is_grad_enabled():
            return AttentionMetadata.step(real, seen, None if reserved else self._decode_end(seen))
        recording = first is not None and first.record_past
        traced = torch.compiler.is_compiling() and not recording and not self._is_watched()
        if real is None and seen is None and not traced and all(kwargs.get(name) is None for name in _PACKING):
            return AttentionMetadata.dense(batch_size, seq_len, inputs.device)
        if real is None:
            real = torch.ones(batch_size, seq_len, dtype=torch.bool, device=inputs.device)
        read = AttentionMetadata.traced if traced else AttentionMetadata.read
        return read(real, document_starts(real, mask, kwargs, continues), seen)

    def _decode_end(self, seen: Tensor) -> int | None:
        """Only kept heads and learned positions need the length. In a graph, kept heads look at all their room."""
        if torch.compiler.is_compiling() or (seen.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        needed = self.longest_text is not None or any(layer.kept for layer in self.spec.layers)
        return int(seen.max()) + 1 if needed else None

    def _add_images(
        self, metadata: AttentionMetadata, images: Tensor | None, position_ids: Tensor | None, cache: Cache | None
    ) -> None:
        """Notes the image tokens that see each other, and M-RoPE's angles. Plain text needs neither."""
        if images is not None and not metadata.is_decode and any(layer.bidirectional for layer in self.spec.layers):
            images = images[:, -metadata.positions.shape[1] :].to(metadata.positions.device)
            images = images if metadata.real is None else images & metadata.real
            metadata.images = images if metadata.is_traced or images.any() else None
        if self.mrope_axes is None or position_ids is None:
            return
        offsets = mrope_offsets(position_ids, metadata.positions)
        first = None if cache is None else student_layers(cache)[0]
        shifted = metadata.is_traced or (first is not None and first.rope_shifted)
        if not shifted and not metadata.is_decode:
            shifted = bool((offsets if metadata.real is None else offsets * metadata.real).any())
        if shifted:
            metadata.rope_shift = mrope_shift(offsets, self.spec.rotations[0].frequencies, self.mrope_axes)
            if first is not None:
                first.rope_shifted = True

    def check_length(self, length: int | None) -> None:
        if length is not None and self.longest_text is not None and length > self.longest_text:
            raise ValueError(
                f"this model has learned embeddings for {self.longest_text:,} positions and, like its teacher, "
                f"cannot read {length:,} tokens"
            )

    def _is_watched(self) -> bool:
        return any(c.mode != "student" or c.observer is not None for c in self.controllers)

    def _chunk_length(self, base: Any, inputs: Tensor, metadata: AttentionMetadata, kwargs: dict[str, Any]) -> int:
        """How many of each sequence's tokens to prefill at a time."""
        batch_size, seq_len = inputs.shape[:2]
        if metadata.batch is None or torch.is_grad_enabled() or base.training or self._is_watched():
            return seq_len
        whole = metadata.documents, metadata.images, metadata.rope_shift, kwargs.get("visual_pos_masks")
        recorded = any(kwargs.get(name) or getattr(base.config, name, False) for name in _OUTPUTS)
        if recorded or any(part is not None for part in whole):
            return seq_len
        tokens = self.chunk_elements // self.spec.hidden_size
        if not inputs.is_cuda:
            tokens = min(tokens, self.cpu_chunk_tokens)
        elif torch.cuda.get_device_properties(inputs.device).total_memory > self.large_gpu_bytes:
            tokens *= 2
        return max(tokens // batch_size, self.shortest_chunk)

    def _run_all_but_last(
        self, base: Any, kwargs: dict[str, Any], real: Tensor | None, seq_len: int, chunk: int, keep: int
    ) -> tuple[dict[str, Any], Tensor | None]:
        """Runs every chunk but the last through the cache. Returns the last chunk's arguments and padding mask."""
        earlier, kwargs = [], {name: value for name, value in kwargs.items() if name not in _PACKING}
        for first in range(0, seq_len, chunk):
            cut = slice(first, first + chunk)
            part = kwargs | {name: kwargs[name][:, cut] for name in _PER_TOKEN if kwargs.get(name) is not None}
            mask = None if real is None else real[:, cut]
            if cut.stop < seq_len:
                hidden = base(**part, attention_mask=mask)[0]
                if not keep or cut.stop > seq_len - keep:
                    earlier.append(hidden)
        return part | {_EARLIER: (earlier, keep)}, mask


def _first(preferred: Any, fallback: Any) -> Any:
    return fallback if preferred is None else preferred


def _advance(first: CacheLayer, metadata: AttentionMetadata) -> None:
    batch_size, seq_len = metadata.positions.shape
    length, seen = first.counters(batch_size, metadata.positions.device)
    length += seq_len
    seen += seq_len if metadata.real is None else metadata.real.sum(1)
