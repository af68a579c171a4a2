"""Puts a `Controller` inside a family's own attention module, whose projections and norms stay as they are.

A pre-hook turns the module's RoPE and cache off, so that transformers' attention interface hands over q, k and v before
RoPE. Only the student's own modules change: no class or function of transformers is patched.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.modeling.cache import LayerInputs
from linconvert.linattn.modeling.controller import LAYER_CACHE, LAYER_INPUT, METADATA, Controller, metadata_of
from linconvert.linattn.spec import Spec

IMPLEMENTATION = "linconvert"

# Families and releases of transformers differ in what they call the cache.
_CACHE_NAMES = ("cache", "past_key_values", "layer_past")
# The modules whose decorators only rename the cache or swap in a kernel for RoPE.
_DISPENSABLE_WRAPPERS = ("transformers.utils.deprecation", "kernels.")


def _outside_lists(module: nn.Module) -> Iterator[nn.Module]:
    """`modules()` without the blocks, a walk through which would take a tenth of a short prompt's time."""
    yield module
    for child in module.children():
        if not isinstance(child, nn.ModuleList):
            yield from _outside_lists(child)


def text_model(model: Any) -> Any:
    """The module of `model` that runs the text's blocks: the innermost transformers model with the text's config."""
    found = model
    if hasattr(getattr(model, "config", None), "get_text_config"):
        config_class = type(model.config.get_text_config())
        for module in _outside_lists(model):
            if isinstance(module, PreTrainedModel) and type(module.config) is config_class:
                found = module
    return found


def attention_modules(model: nn.Module) -> list[Any]:
    """The text's softmax attention modules, in order. In a student each has a `controller`, and a `mixer` or None."""
    modules = text_model(model).modules()
    return [m for m in modules if type(m).__name__.endswith("Attention") and hasattr(m, "layer_idx")]


def set_mixer(attention: Any, spec: Spec, mixer: SequenceMixer | None, layer: int | None = None) -> None:
    """Makes a family's attention module run `mixer` and the kept heads of `spec`.

    `layer` is its index in `spec.layers`. By default that is the one that it had, or else its block's.
    """
    if layer is None:
        layer = attention.controller.layer if hasattr(attention, "controller") else attention.layer_idx
    if (mixer is None) == bool(spec.mixed_heads(layer)):
        raise ValueError(f"layer {layer} needs a mixer if, and only if, it does not keep all its heads")
    replaces_all = mixer is not None and mixer.replaces == "attention"
    if replaces_all and spec.layers[layer].kept:
        raise ValueError(f"{spec.kind} replaces a whole attention module, so layer {layer} cannot keep single heads")
    if not hasattr(attention, "controller"):
        _take_over(attention, Controller(spec, layer))
    if replaces_all:
        attention.forward = partial(_replaced_forward, attention)
    attention.controller.follow(spec)
    attention.mixer = attention.controller.mixer = mixer


def _take_over(attention: Any, controller: Controller) -> None:
    attention.controller = controller
    attention.forward_arguments = tuple(inspect.signature(type(attention).forward).parameters)
    attention.register_forward_pre_hook(_before_attention, with_kwargs=True)
    attention.__class__ = _without_rope(attention.__class__)
    # Llama 4 would read its positions from the cache that it no longer gets.
    if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
        attention.attn_temperature_tuning = False
        controller.query_scaling = attention.attn_scale, attention.floor_scale


def _before_attention(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Turns off the family's RoPE and cache, and sends what they would have used on to `Controller.attend`."""
    x = args[0] if args else kwargs["hidden_states"]
    kwargs = {"attention_mask": None, **kwargs, LAYER_INPUT: x}
    for name in _CACHE_NAMES:
        if (cache := kwargs.pop(name, None)) is not None:
            kwargs[LAYER_CACHE] = cache.layers[attention.layer_idx]
    if (embeddings := special_no_rotation(attention, x)) is not None:
        kwargs["position_embeddings"] = embeddings
    elif "position_embeddings" in attention.forward_arguments and METADATA not in kwargs:
        # With metadata, the caller has made these already.
        kwargs["position_embeddings"] = no_rotation(x)
    if "position_ids" in attention.forward_arguments and kwargs.get("position_ids") is None:
        kwargs["position_ids"] = metadata_of(x, kwargs).positions
    return args, kwargs


def _replaced_forward(attention: Any, *args: Any, **kwargs: Any) -> Any:
    """The forward of a module whose mixer has projections of its own. The family's runs only as the teacher."""
    controller, x = attention.controller, kwargs[LAYER_INPUT]
    if controller.mode == "teacher" or attention.mixer is None:
        return type(attention).forward(attention, *args, **kwargs)
    if controller.observer is not None:
        controller.observer(x)
    metadata = metadata_of(x, kwargs)
    return controller.student(attention.mixer, LayerInputs(x), None, metadata, kwargs.get(LAYER_CACHE)), None


def no_rotation(x: Tensor) -> tuple[Tensor, Tensor]:
    """A cos and a sin with which every family's RoPE leaves q and k as they are."""
    return x.new_ones(1, 1, 1), x.new_zeros(1, 1, 1)


def special_no_rotation(attention: Any, x: Tensor) -> Any:
    """The `position_embeddings` that stand for `no_rotation` where a family's RoPE takes another form, or else None."""
    if type(attention).__name__.startswith(("Llama4", "DeepseekV2")):  # Their RoPE multiplies by complex numbers.
        return x.new_ones(1, 1, 1, dtype=torch.float32)
    if hasattr(attention, "qk_rope_head_dim"):  # DeepSeek-V3's RoPE halves its cos and sin, and de-interleaves.
        return [part.expand(1, 1, attention.qk_rope_head_dim) for part in no_rotation(x)]
    return None


@cache
def _without_rope(family: Any) -> Any:
    """A subclass of an attention class whose forward skips the ten passes over q and k that `no_rotation` would take.

    Its forward is the family's own code, with globals of its own in which RoPE is the identity. Results do not depend
    on this shortcut, so a forward of any other form is left alone.
    """
    forward = family.forward
    while hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith(_DISPENSABLE_WRAPPERS):
        forward = forward.__wrapped__
    ropes = {"apply_rotary_pos_emb", "apply_rotary_emb"}.intersection(forward.__code__.co_names)
    if not ropes:
        return family
    # Without the module's name, torch.compile looks names up in this scope and not in the module.
    scope = {name: value for name, value in forward.__globals__.items() if name != "__name__"}
    scope |= dict.fromkeys(ropes, _identity_rope)
    own = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
    own.__kwdefaults__ = forward.__kwdefaults__

    def reduce(attention: Any, protocol: int) -> tuple[Callable[..., Any], tuple[Any], Any]:
        return _new_attention, (family,), attention.__getstate__()

    return type(family.__name__, (family,), {"forward": own, "__reduce_ex__": reduce, "__module__": family.__module__})


def _identity_rope(q: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Most families rotate (q, k, ...) in one call, and Gemma 4 rotates (x, cos, sin) with a cos [1, 1, 1]."""
    return (q, second) if second.dim() == q.dim() else q


def _new_attention(family: Any) -> Any:
    """Lets pickle, which cannot find the subclass by its name, make an instance of it."""
    return object.__new__(_without_rope(family))


def _attention_function(attention: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """The registered function. Every export in the process shares it, so it leaves the work to the module's own."""
    output: Tensor = attention.controller.attend(attention, q, k, v, kwargs)
    return output, None


AttentionInterface.register(IMPLEMENTATION, _attention_function)
