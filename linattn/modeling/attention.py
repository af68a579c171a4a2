"""Runs mixers and kept heads inside a family's own attention module, whose projections and norms stay as they are."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.mixer.softmax import Softmax, Span
from linconvert.linattn.modeling.cache import CacheLayer
from linconvert.linattn.spec import Spec

IMPLEMENTATION = "linconvert"
PASS = "linconvert_pass"
"""The keyword under which a `AttentionMetadata` travels from the base model down to each attention module."""

# Families and releases of transformers differ in what they call the cache.
_CACHE_NAMES = ("cache", "past_key_values", "layer_past")


class Controller:
    """Decides what an attention module computes. Only distillation and evaluation change its attributes."""

    def __init__(self, attention: nn.Module, spec: Spec, layer: int) -> None:
        self.mode: Literal["student", "teacher", "blend"] = "student"
        """The teacher is softmax on every head, and a blend lies between the two. Only the student has a cache."""
        self.blend: Tensor | None = None
        """[KV heads]: each head's share of softmax in "blend" mode."""
        self.observer: Callable[..., None] | None = None
        """Is shown the module's input [B, T, hidden] and, where they are computed, q, k and v [B, T, heads, D]."""
        self.layer = layer
        self.rotates = "position_embeddings" in inspect.signature(type(attention).forward).parameters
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
        """[B, T, Hq, D] from the family's q, k and v [B, heads, T, D] and the keywords of `_before_attention`."""
        x, cache, mixer = kwargs["linconvert_input"], kwargs.get("linconvert_cache"), attention.mixer
        current = _metadata(x, kwargs)
        # Under autocast, norms and RoPE widen q and k.
        q, k, v = q.transpose(1, 2).to(v.dtype), k.transpose(1, 2).to(v.dtype), v.transpose(1, 2)
        if self.observer is not None:
            self.observer(x, q, k, v)
        if self.mode == "teacher":
            return self.teacher(q, k, v, current)
        o = self._student(mixer, x, q, k, v, current, cache)
        if self.mode == "student":
            return o
        if self.mode != "blend" or self.blend is None:
            raise ValueError(f'mode must be "student", "teacher", or "blend" with a blend, not {self.mode!r}')
        share = self.blend.repeat_interleave(self.spec.group).unsqueeze(-1)
        return (o + share * (self.teacher(q, k, v, current) - o)).to(o.dtype)

    def _student(
        self,
        mixer: SequenceMixer | None,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        current: AttentionMetadata,
        cache: CacheLayer | None,
    ) -> Tensor:
        if mixer is None:
            return self.softmax(q, k, v, current, cache.kept if cache else None)
        if len(self.runs) == 1:
            return _mix(mixer, x, q, k, v, current, cache)
        (q, q_kept), (k, k_kept), (v, v_kept) = (self._split(heads) for heads in (q, k, v))
        kept = self.softmax(q_kept, k_kept, v_kept, current, cache.kept if cache else None)
        return self._join(_mix(mixer, x, q, k, v, current, cache), kept)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mixer's heads of x [B, T, heads, D], and the kept ones."""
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


def _metadata(x: Tensor, kwargs: dict[str, Any]) -> AttentionMetadata:
    return kwargs[PASS].on(x.device) if PASS in kwargs else AttentionMetadata.dense(x.shape[0], x.shape[1], x.device)


def _mix(
    mixer: SequenceMixer,
    x: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    current: AttentionMetadata,
    cache: CacheLayer | None,
) -> Tensor:
    """Runs the mixer on padded inputs [B, T, ...]."""
    memory = cache.memory_for(len(x), (x if v is None else v).dtype, x.device) if cache else None
    if current.batch is not None:
        packed = [None if heads is None else current.pack(heads) for heads in (q, k, v)]
        return current.unpack(mixer(current.pack(x), *packed, current.batch, memory))
    assert memory is not None and current.slots is not None
    q, k, v = (None if heads is None else heads[:, 0] for heads in (q, k, v))
    return mixer.step(x[:, 0], q, k, v, memory, current.slots, current.positions[:, 0]).unsqueeze(1)


def _replaced_forward(attention: Any, *args: Any, **kwargs: Any) -> Any:
    """The forward of a module whose mixer has projections of its own. The family's runs only as the teacher."""
    controller, x = attention.controller, kwargs["linconvert_input"]
    if controller.mode == "teacher" or attention.mixer is None:
        return type(attention).forward(attention, *args, **kwargs)
    if controller.observer is not None:
        controller.observer(x)
    return _mix(attention.mixer, x, None, None, None, _metadata(x, kwargs), kwargs.get("linconvert_cache")), None


def attention_modules(model: nn.Module) -> list[Any]:
    """The attention modules in `model`, in order. In a student each has a `controller`, and a `mixer` or None."""
    return [m for m in model.modules() if type(m).__name__.endswith("Attention") and hasattr(m, "layer_idx")]


def set_mixer(attention: Any, spec: Spec, mixer: SequenceMixer | None) -> None:
    """Makes a family's attention module run `mixer` and the kept heads of `spec`."""
    layer = attention.layer_idx
    if (mixer is None) == bool(spec.mixed_heads(layer)):
        raise ValueError(f"layer {layer} needs a mixer if, and only if, it does not keep all its heads")
    replaces_all = mixer is not None and mixer.replaces == "attention"
    if replaces_all and spec.layers[layer].kept:
        raise ValueError(f"{spec.kind} replaces a whole attention module, so layer {layer} cannot keep single heads")
    if replaces_all:
        attention.forward = partial(_replaced_forward, attention)
    if hasattr(attention, "controller"):
        attention.controller.follow(spec)
    else:
        attention.controller = Controller(attention, spec, layer)
        attention.register_forward_pre_hook(_before_attention, with_kwargs=True)
        _skip_no_rotation(sys.modules[type(attention).__module__])
    attention.mixer = mixer


def _before_attention(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Turns off the family's RoPE and cache, and sends what they would have used on to `_attention_function`."""
    x = args[0] if args else kwargs["hidden_states"]
    kwargs = {"attention_mask": None, **kwargs, "linconvert_input": x}
    for name in _CACHE_NAMES:
        if (cache := kwargs.pop(name, None)) is not None:
            kwargs["linconvert_cache"] = cache.layers[attention.layer_idx]
    # The base model's own are already these, and made only once.
    if attention.controller.rotates and PASS not in kwargs:
        kwargs["position_embeddings"] = no_rotation(x)
    return args, kwargs


def no_rotation(x: Tensor) -> tuple[Tensor, Tensor]:
    """A cos and a sin with which every family's RoPE leaves q and k as they are."""
    return x.new_ones(1, 1, 1), x.new_zeros(1, 1, 1)


def _skip_no_rotation(family: Any) -> None:
    """Lets the `family` module's RoPE return at once on `no_rotation`, where it would make ten passes over q and k.

    No real cos is one wide, so other models compute what they did. Results do not depend on this shortcut.
    """
    rope = getattr(family, "apply_rotary_pos_emb", None)
    if not inspect.isfunction(rope) or hasattr(rope, "skips_no_rotation"):
        return

    def apply_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (q, k) if cos.shape[-1] == 1 else rope(q, k, cos, *args, **kwargs)

    apply_rotary_pos_emb.__dict__.update(rope.__dict__, skips_no_rotation=True)
    family.apply_rotary_pos_emb = apply_rotary_pos_emb


def _attention_function(attention: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """The registered function. Every export in the process shares it, so it leaves the work to the module's own."""
    output: Tensor = attention.controller.attend(attention, q, k, v, kwargs)
    return output, None


AttentionInterface.register(IMPLEMENTATION, _attention_function)
