"""A layer's prefill under torch.compile: one opaque operator, so that the whole model is one graph.

The shapes of a prefill depend on the values of the padding mask, which a graph cannot follow. The operator runs the
layer eagerly instead, for any kind of mixer. Its backward pass computes the layer again, as checkpointing does.
"""

from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.common.backend import apply, torch_operator
from linconvert.linattn.mixer import cache_layout
from linconvert.linattn.modeling.cache import CacheLayer, LayerInputs
from linconvert.linattn.spec import Spec

# An operator takes only tensors and numbers, so it finds its layer by a number.
_traced_layers: "WeakValueDictionary[int, TracedLayer]" = WeakValueDictionary()
_layer_handles = count()


class _Layout(NamedTuple):
    """The tensors of a traced `AttentionMetadata`, and a seed."""

    real: Tensor
    documents: Tensor | None
    starts: Tensor | None
    images: Tensor | None
    seed: Tensor | None
    """For a mixer with dropout, such as LoRA's, which must drop the same values when it is computed again."""


class TracedLayer:
    """The part of a `Controller` that turns `student` into an operator."""

    spec: Spec
    layer: int

    def __init__(self) -> None:
        self.mixer: nn.Module | None = None
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _register(self) -> None:
        self.handle = next(_layer_handles)
        _traced_layers[self.handle] = self

    def student(
        self,
        mixer: Any,
        inputs: LayerInputs,
        sinks: Tensor | None,
        metadata: AttentionMetadata,
        cache: CacheLayer | None,
    ) -> Tensor:
        raise NotImplementedError

    def kept_keys(self, inputs: LayerInputs) -> Tensor:
        """The kept heads' part of k."""
        raise NotImplementedError

    def trace(
        self,
        mixer: Any,
        inputs: LayerInputs,
        sinks: Tensor | None,
        metadata: AttentionMetadata,
        cache: CacheLayer | None,
    ) -> Tensor:
        """`student`, as one node of the graph. The operator mutates nothing: it returns the cache's new contents."""
        cached = []
        if cache is not None:
            if mixer is not None:
                cache.memory_for(inputs)
            cached = list(cache.tensors.values())
            if cache.kept is not None:
                cache.kept.prepare(self.kept_keys(inputs), None)
                cached.append(cache.kept.store)  # type: ignore[arg-type]
        # The backward pass needs the cache as it was.
        before = [tensor.clone() for tensor in cached] if torch.is_grad_enabled() else cached
        weights = [] if mixer is None else list(mixer.parameters())
        drops = mixer is not None and any(isinstance(m, nn.Dropout) and m.training for m in mixer.modules())
        seed = torch.randint(2**62, ()) if drops else None
        layout = metadata.real, metadata.documents, metadata.starts, metadata.images, seed
        results = apply(
            _TracedPrefill, self.handle, metadata.packing_error, len(before), *layout, *before, *inputs, sinks, *weights
        )
        for tensor, after in zip(cached, results[1:], strict=True):
            tensor.copy_(after.detach())
        output: Tensor = results[0]
        return output


class _TracedPrefill(torch.autograd.Function):
    """Its tensors are the `_Layout`, the cache, and the operands: x, q, k, v, the sinks and the mixer's weights."""

    @staticmethod
    def forward(ctx: Any, handle: int, packing_error: str, cache_size: int, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.handle, ctx.cache_size = handle, cache_size
        return tuple(_prefill_forward(handle, packing_error, *_groups(tensors, cache_size)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        layout, cached, operands = _groups(ctx.saved_tensors, ctx.cache_size)
        gradients = _prefill_backward(ctx.handle, gradient, layout, cached, operands)
        remaining = iter(gradients)
        own = [None if operand is None else next(remaining) for operand in operands]
        return *[None] * (3 + len(layout) + len(cached)), *own


def _groups(tensors: Any, cache_size: int) -> tuple[list[Any], list[Any], list[Any]]:
    first = len(_Layout._fields)
    return list(tensors[:first]), list(tensors[first : first + cache_size]), list(tensors[first + cache_size :])


def _run_layer(
    handle: int, packing_error: str, layout: list[Any], cached: list[Tensor], operands: list[Any]
) -> list[Tensor]:
    """The layer's output, then the cache's new contents."""
    layer, (real, documents, starts, images, seed) = _traced_layers[handle], _Layout(*layout)
    begins = None if documents is None else pad(documents.diff() != 0, (1, 0))
    metadata = AttentionMetadata.read(real, begins, starts)
    metadata.images = images
    if metadata.documents is not None and packing_error:
        raise ValueError(packing_error)

    x, q, k, v, sinks, *weights = operands
    inputs, cached = LayerInputs(x, q, k, v), [tensor.clone() for tensor in cached]
    cache = _cache_of(layer, inputs, cached, metadata) if cached else None

    def mixer(*args: Any, **kwargs: Any) -> Any:
        assert layer.mixer is not None
        named = zip(dict(layer.mixer.named_parameters()), weights, strict=True)
        return torch.func.functional_call(layer.mixer, dict(named), args, kwargs)

    with torch.random.fork_rng([x.device] if x.is_cuda else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(int(seed))
        output = layer.student(layer.mixer and mixer, inputs, sinks, metadata, cache)
    return [output.to((x if q is None else q).dtype).contiguous(), *cached]


def _cache_of(layer: TracedLayer, inputs: LayerInputs, cached: list[Tensor], metadata: AttentionMetadata) -> CacheLayer:
    """A cache layer around the operator's tensors."""
    cache = CacheLayer(layer.spec, layer.layer, None)
    if layer.mixer is not None:
        cache.set_tensors(dict(zip(cache_layout(layer.spec, layer.layer, inputs.x.dtype), cached, strict=False)))
    if cache.kept is not None:
        cache.kept.store = cached[-1]
        if cache.kept.reserve(metadata.end or 1):
            raise ValueError(f"the static cache is too short for {metadata.end:,} tokens")
    return cache


def _fake_prefill_forward(
    handle: int, packing_error: str, layout: list[Any], cached: list[Tensor], operands: list[Any]
) -> list[Tensor]:
    x, q, *_ = operands
    return [like.new_empty(like.shape) for like in (x if q is None else q, *cached)]


@torch_operator(_fake_prefill_forward)
def _prefill_forward(
    handle: int, packing_error: str, layout: list[Tensor | None], cached: list[Tensor], operands: list[Tensor | None]
) -> list[Tensor]:
    with torch.no_grad():
        return _run_layer(handle, packing_error, layout, cached, operands)


def _fake_prefill_backward(
    handle: int, gradient: Tensor, layout: list[Any], cached: list[Tensor], operands: list[Any]
) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in operands if operand is not None]


@torch_operator(_fake_prefill_backward)
def _prefill_backward(
    handle: int, gradient: Tensor, layout: list[Tensor | None], cached: list[Tensor], operands: list[Tensor | None]
) -> list[Tensor]:
    """The gradients of the operands that are not None."""
    # Autograd is switched off inside an operator, and leaving inference mode is what switches it on again.
    with torch.inference_mode(False), torch.enable_grad():
        operands = [None if operand is None else operand.detach().requires_grad_() for operand in operands]
        leaves = [operand for operand in operands if operand is not None]
        output, *_ = _run_layer(handle, "", layout, cached, operands)
        gradients = torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
    # An operator's outputs may not share memory with each other or with its inputs.
    return [part.detach().clone(memory_format=torch.contiguous_format) for part in gradients]
