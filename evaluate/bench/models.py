"""The models and caches that `bench` times. Speed does not depend on their values, so these are random."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.cache_utils import Cache

from linconvert.convert.checkpoint import empty_model
from linconvert.convert.families import student_family
from linconvert.convert.recipe import Recipe
from linconvert.convert.stub import student_config
from linconvert.convert.swap import student_spec
from linconvert.data.teacher.cache import StaticLayer, static_cache
from linconvert.linattn.modeling import attach
from linconvert.linattn.modeling.attention import attention_modules
from linconvert.linattn.modeling.cache import StudentCache, student_layers
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method
from linconvert.methods.base import LONGEST_TRAINING_TEXT

_NEED_SPREAD = 2.0
"""The standard deviation, over heads, of the logarithm of what a small budget costs."""


def spec_for_timing(config: PreTrainedConfig, recipe: Recipe) -> Spec:
    """The student that `recipe` describes. Learned budgets are made up, about as uneven as `distill` finds them."""
    spec = student_spec(config, recipe)
    budgets = get_method(spec.kind).budgets(spec, LONGEST_TRAINING_TEXT)
    if recipe.budgets == "equal" or budgets is None:
        return spec
    heads = sum(len(spec.mixed_heads(layer)) for layer in range(len(spec.layers)))
    needs = (_NEED_SPREAD * torch.randn(heads, 1, generator=torch.Generator().manual_seed(0))).exp()
    return budgets.choose(needs * 0.5 ** torch.arange(len(budgets.variants)))


def random_teacher(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def student_of(teacher: Any, spec: Spec) -> Any:
    """A student that shares the teacher's weights."""
    student = empty_model(student_config(teacher.config, spec), teacher.dtype)
    student.load_state_dict(teacher.state_dict(), strict=False, assign=True)
    attach(student, spec)
    return student.to(teacher.device).eval()


def student_cache(student: Any, spec: Spec, batch_size: int, length: int) -> Cache:
    """Sequences of about `length` tokens. They differ, so that work done once a window or a block is spread evenly."""
    cache, device = StudentCache(spec, config=student.config), student.device
    layers: list[Any] = student_layers(cache)
    padded_length, seen = layers[0].counters(batch_size, device)
    # One step makes the tensors.
    student(torch.zeros(batch_size, 1, dtype=torch.long, device=device), past_key_values=cache)
    padded_length.fill_(length)
    seen.copy_(length - torch.arange(batch_size, device=device) * 37 % (length // 4 + 1))
    for layer in layers:
        if layer.kept is not None:
            layer.kept.reserve(length)
            layer.kept.store.normal_()
        for tensor in layer.tensors.values():
            if tensor.is_floating_point():
                tensor.uniform_()
            elif tensor.dtype == torch.uint8:
                tensor.random_()
            else:
                tensor.random_(length // 4, length // 2 + 1)  # Positions of stored tokens.
    return cache


def teacher_cache(teacher: Any, spec: Spec, batch_size: int, length: int) -> Cache:
    """A static cache that is exactly full, so that attention needs no mask. Each step replaces its last token."""
    cache = static_cache(teacher, length, torch.tensor([length - 1], device=teacher.device))
    # Layers that share keys and values come last, and have no entry in the cache.
    for layer, settings in zip((x for x in cache.layers if isinstance(x, StaticLayer)), spec.layers, strict=False):
        layer.length = min(length, settings.reach or length)
        layer.position = torch.tensor([layer.length - 1], device=teacher.device)
        heads, sizes = settings.kv_heads or spec.kv_heads, [settings.head_size or spec.head_size] * 2
        if settings.latent_size:
            heads, sizes = 1, [teacher.config.kv_lora_rank, teacher.config.qk_rope_head_dim]
        token = (torch.zeros(batch_size, heads, 1, size, dtype=teacher.dtype, device=teacher.device) for size in sizes)
        for stored in layer.update(*token):
            stored.normal_()
    return cache


@contextmanager
def compiled_blocks(model: Any) -> Iterator[None]:
    """Compiles one block for all of them, by telling each that it is the first and showing it only its own cache."""
    blocks, attentions = model.get_submodule(student_family(model.config).blocks), attention_modules(model)
    compiled = torch.compile(type(blocks[0]).forward, fullgraph=True)

    def run(layer: int, *args: Any, **kwargs: Any) -> Any:
        def narrow(argument: Any) -> Any:
            return Cache(layers=[argument.layers[layer]]) if isinstance(argument, Cache) else argument

        return compiled(blocks[layer], *map(narrow, args), **{name: narrow(x) for name, x in kwargs.items()})

    for layer, (block, attention) in enumerate(zip(blocks, attentions, strict=True)):
        block.forward, attention.layer_idx = partial(run, layer), 0
    # Layers with other budgets or kept heads are compiled again.
    limit = torch.compiler.config.recompile_limit
    torch.compiler.config.recompile_limit = limit * len(blocks)
    try:
        yield
    finally:
        torch.compiler.config.recompile_limit = limit
        for layer, (block, attention) in enumerate(zip(blocks, attentions, strict=True)):
            del block.forward
            attention.layer_idx = layer
