"""Hooks around a family's base model: they prepare the cache and the metadata, and prefill long prompts in chunks."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.modeling.attention import IMPLEMENTATION, PASS, Controller, no_rotation
from linconvert.linattn.modeling.cache import CacheLayer, StudentCache, adopt
from linconvert.linattn.spec import Spec

KEEP = "linconvert_keep"
"""The keyword under which the language model says how many last columns it needs; 0 means all."""
RESERVED = "linconvert_reserved"
"""The keyword under which a caller says that it has checked the length and made room for a step."""
_EARLIER = "linconvert_earlier"
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_PER_COLUMN = ("input_ids", "inputs_embeds", "token_type_ids")


class NoRotation(nn.Module):
    """Stands in for the family's rotary embedding, since mixers and kept heads rotate for themselves."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return no_rotation(x)


class BaseHooks:
    """`before` and `after` wrap the base model's forward."""

    piece_values = 2**26
    """Without gradients, a pass with more hidden values is taken in pieces. Smaller ones would leave a card idle."""
    cpu_piece_tokens = 4096
    shortest_piece = 512

    def __init__(self, base: Any, controllers: list[Controller]) -> None:
        self.controllers = controllers
        self.arguments = list(inspect.signature(type(base).forward).parameters)[1:]
        self.cache_name = "cache" if "cache" in self.arguments else "past_key_values"
        self.longest_text: int | None = base.config.max_position_embeddings if hasattr(base, "wpe") else None

    @property
    def spec(self) -> Spec:
        return self.controllers[0].spec

    def before(self, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        kwargs = {**dict(zip(self.arguments, args, strict=False)), **kwargs}
        if base.config._attn_implementation != IMPLEMENTATION:
            raise ValueError(f"a converted model cannot run with {base.config._attn_implementation} attention")
        if (inputs := _first(kwargs.get("input_ids"), kwargs.get("inputs_embeds"))) is None:
            return None
        rows, columns = inputs.shape[:2]
        real = _real_columns(kwargs.pop("attention_mask", None), inputs)
        given = _first(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))
        cache = self._cache(base, given, kwargs.get("use_cache"))
        keep, reserved = kwargs.pop(KEEP, 0), kwargs.pop(RESERVED, False)

        current = self._read(inputs, real, kwargs.get("position_ids"), cache, reserved)
        self.check_length(current.end)
        if current.documents is not None:
            if given is not None:
                raise ValueError("position_ids start again within a row, but packed documents cannot use a cache")
            cache = None
        kwargs |= {"use_cache": cache is not None, self.cache_name: cache}

        tokens = self.piece_values // self.spec.hidden_size
        piece = max((tokens if inputs.is_cuda else min(tokens, self.cpu_piece_tokens)) // rows, self.shortest_piece)
        if columns > piece and current.documents is None and self._may_split(base, kwargs):
            kwargs[self.cache_name] = cache = _first(cache, StudentCache(self.spec))
            kwargs, real = self._run_all_but_last(base, kwargs, real, columns, piece, keep)
            current = self._read(inputs[:, -((columns - 1) % piece + 1) :], real, None, cache)
        if cache is not None:
            _advance(adopt(cache, self.spec), current)
        return (), {**kwargs, PASS: current, "attention_mask": real, "position_ids": current.positions}

    def after(self, base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if _EARLIER not in kwargs:
            return None
        hidden = torch.cat([*kwargs[_EARLIER], output[0]], 1)
        cache = kwargs[self.cache_name] if kwargs["use_cache"] else None
        if isinstance(output, tuple):
            return (hidden,) if cache is None else (hidden, cache)
        return type(output)(last_hidden_state=hidden, **{self.cache_name: cache})

    def _cache(self, base: Any, given: Cache | None, use_cache: bool | None) -> Cache | None:
        """The cache that this pass continues and fills, if any."""
        if base.training and base.gradient_checkpointing:
            if given is not None and given.get_seq_length():
                raise ValueError("a cache cannot be continued under gradient checkpointing")
            return None
        if not all(controller.mode == "student" for controller in self.controllers):
            if given is not None:
                raise ValueError("only the student mode has a cache")
            return None
        if use_cache is None:
            use_cache = base.config.use_cache and not base.training
        return StudentCache(self.spec) if given is None and use_cache else given

    def _read(
        self,
        inputs: Tensor,
        real: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        reserved: bool = False,
    ) -> AttentionMetadata:
        rows, columns = inputs.shape[:2]
        first = None if cache is None else adopt(cache, self.spec)
        seen = first.counters(rows, inputs.device)[1] if first is not None and first.is_initialized else None
        if cache is not None and seen is not None and columns == 1 and not torch.is_grad_enabled():
            return AttentionMetadata.step(real, seen, None if reserved else self._step_end(cache, seen))
        if real is None and position_ids is None and seen is None:
            return AttentionMetadata.dense(rows, columns, inputs.device)
        if real is None:
            real = torch.ones(rows, columns, dtype=torch.bool, device=inputs.device)
        return AttentionMetadata.read(real, None if position_ids is None else position_ids.to(inputs.device), seen)

    def _step_end(self, cache: Cache, seen: Tensor) -> int | None:
        """Only kept heads and learned positions need the length. In a graph, kept heads look at all their room."""
        if torch.compiler.is_compiling():
            needed = not cache.is_compileable
        else:
            capturing = seen.is_cuda and torch.cuda.is_current_stream_capturing()
            needed = not capturing and (self.longest_text is not None or any(layer.kept for layer in self.spec.layers))
        return int(seen.max()) + 1 if needed else None

    def check_length(self, length: int | None) -> None:
        if length is not None and self.longest_text is not None and length > self.longest_text:
            raise ValueError(
                f"this model has learned embeddings for {self.longest_text:,} positions and, like its teacher, "
                f"cannot read {length:,} tokens"
            )

    def _may_split(self, base: Any, kwargs: dict[str, Any]) -> bool:
        recorded = any(kwargs.get(name) or getattr(base.config, name, False) for name in _OUTPUTS)
        watched = any(c.mode != "student" or c.observer is not None for c in self.controllers)
        return not (torch.is_grad_enabled() or base.training or recorded or watched)

    def _run_all_but_last(
        self, base: Any, kwargs: dict[str, Any], real: Tensor | None, columns: int, piece: int, keep: int
    ) -> tuple[dict[str, Any], Tensor | None]:
        """Runs every piece but the last through the cache. Returns the last piece's arguments and padding."""
        earlier = []
        for first in range(0, columns, piece):
            cut = slice(first, first + piece)
            part = kwargs | {name: kwargs[name][:, cut] for name in _PER_COLUMN if kwargs.get(name) is not None}
            mask = None if real is None else real[:, cut]
            if cut.stop < columns:
                hidden = base(**part | {"attention_mask": mask, "position_ids": None})[0]
                if not keep or cut.stop > columns - keep:
                    earlier.append(hidden)
        return part | {_EARLIER: earlier}, mask


def _first(preferred: Any, fallback: Any) -> Any:
    return fallback if preferred is None else preferred


def _real_columns(mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    """[rows, columns] bool: the part of the padding mask that covers this pass."""
    if mask is None:
        return None
    rows, columns = inputs.shape[:2]
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise ValueError("attention_mask must be a [batch, length] padding mask; pack documents with position_ids")
    if len(mask) != rows or mask.shape[1] < columns:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, but the input is {rows} x {columns}")
    return mask[:, -columns:].to(inputs.device, torch.bool)


def _advance(first: CacheLayer, current: AttentionMetadata) -> None:
    rows, columns = current.positions.shape
    total, seen = first.counters(rows, current.positions.device)
    total += columns
    seen += columns if current.real is None else current.real.sum(1)
