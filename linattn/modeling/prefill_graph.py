"""Replays each mixer's prefill of one short prompt as a CUDA graph, since its launches take longer than its kernels.

A graph has one length. So the prompt is packed with a second sequence, which fills it up to the next of a few lengths
and whose results are dropped. Only the mixers see that filler: the rest of the model runs as usual.
"""

import warnings
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import HAS_TRITON
from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.modeling.attention import text_model
from linconvert.linattn.modeling.cache import CacheLayer, LayerInputs, student_layers
from linconvert.linattn.modeling.cuda_graph import capture, capturing, generating_alone

if HAS_TRITON:
    from linconvert.linattn.modeling.kernels import launch_copies

GRAPHED_ELEMENTS = 3 * 2**22
"""Beyond this many (tokens x hidden size) the GPU takes longer than the host, and a graph gains nothing."""
SHORTEST_GRAPH = 256


def graph_length(tokens: int) -> int:
    """The next power of two, or three quarters of it."""
    power = max(SHORTEST_GRAPH, 1 << (tokens - 1).bit_length())
    return power if power == SHORTEST_GRAPH or tokens > power * 3 // 4 else power * 3 // 4


class _MixerBuffers(NamedTuple):
    """What a mixer's graph reads and writes."""

    inputs: LayerInputs
    output: Tensor
    memory: Any
    """Two slots: the prompt's and the filler's."""
    slot: list[Tensor]
    """The prompt's part of each tensor of `memory`."""

    def run(self, mixer: SequenceMixer, batch: Batch) -> None:
        self.output.copy_(mixer(*self.inputs, batch, self.memory))


class _Signature:
    """What a graph takes for granted. Weights may change in place, but not move."""

    def __init__(self, mixer: SequenceMixer, inputs: LayerInputs) -> None:
        # Looking the weights up by name is quicker than walking the modules.
        self.weights = [attrgetter(name) for name, _ in chain(mixer.named_parameters(), mixer.named_buffers())]
        self.settings, self.addresses = self._settings(mixer, inputs), self._addresses(mixer)

    def holds(self, mixer: SequenceMixer, inputs: LayerInputs) -> bool:
        try:
            return self.settings == self._settings(mixer, inputs) and self.addresses == self._addresses(mixer)
        except AttributeError:  # A weight is gone, as after `prune.remove`.
            return False

    @staticmethod
    def _settings(mixer: SequenceMixer, inputs: LayerInputs) -> object:
        switches = [value for value in vars(mixer).values() if isinstance(value, bool | str)]
        return type(mixer), mixer.spec, mixer.layer, switches, inputs.x.dtype, inputs.v.dtype

    def _addresses(self, mixer: SequenceMixer) -> list[int]:
        return [weight(mixer).data_ptr() for weight in self.weights]


class _Bucket:
    """The graphs of one length, in the order of the layers.

    The first graph that needs an index table computes it, and later ones only read it. So a pass may replay or capture
    a layer's graph only if it has done so for all earlier layers.
    """

    def __init__(self, length: int, device: torch.device) -> None:
        self.length = length
        with torch.inference_mode(False):
            self.cu_seqlens = torch.tensor([0, length, length], device=device)
        self.layers: list[tuple[_Signature, _MixerBuffers]] = []
        """The signature and buffers of each layer that has run once, which compiled its kernels."""
        self.forget_graphs()

    def new_batch(self) -> Batch:
        return Batch(self.cu_seqlens, self.length, self.length)

    def forget_graphs(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.captured_batch = self.new_batch()


class _ModelGraphs:
    """One model's buckets. Layers run one after another, so they share their buffers and one memory pool."""

    def __init__(self) -> None:
        self.buckets: dict[tuple[int, torch.device], _Bucket] = {}
        self.tensors: dict[object, Tensor] = {}
        self.failed = False

    def bucket(self, length: int, device: torch.device) -> _Bucket:
        if (length, device) not in self.buckets:
            self.buckets[length, device] = _Bucket(length, device)
        return self.buckets[length, device]

    def buffers(self, mixer: SequenceMixer, inputs: LayerInputs, cache: CacheLayer, length: int) -> _MixerBuffers:
        given = [self._tensor(name, length, x) for name, x in zip(inputs._fields, inputs, strict=True)]
        slots = {name: self._tensor(f"cache {name}", 2, x) for name, x in cache.tensors.items()}
        output = self._tensor("output", length, inputs.q)
        return _MixerBuffers(LayerInputs(*given), output, mixer.cache_view(slots), [x[:1] for x in slots.values()])

    def _tensor(self, name: str, count: int, like: Tensor) -> Tensor:
        if (key := (name, count, like.shape[1:], like.dtype, like.device)) not in self.tensors:
            with torch.inference_mode(False):
                self.tensors[key] = like.new_zeros(count, *like.shape[1:])
        return self.tensors[key]

    def add_graph(self, bucket: _Bucket, mixer: SequenceMixer, buffers: _MixerBuffers) -> None:
        device = buffers.output.device
        pools = (other.graphs[0].pool() for (_, on), other in self.buckets.items() if other.graphs and on == device)
        if not bucket.graphs:
            # During a capture the allocator cannot free cached memory to make room.
            torch.cuda.empty_cache()
        try:
            graph, _ = capture(partial(buffers.run, mixer, bucket.captured_batch), device, next(pools, None))
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            warnings.warn(f"Prefill without CUDA graphs, which could not be captured: {reason}", stacklevel=2)
            self.buckets, self.tensors, self.failed = {}, {}, True
        else:
            bucket.graphs.append(graph)


# Not attributes of the model, which must stay fit for pickle and deepcopy.
_model_graphs: WeakKeyDictionary[Any, _ModelGraphs] = WeakKeyDictionary()


def allow_prefill_graphs(model: Any, cache: Any) -> None:
    """Lets the next call of `model` with `cache` use graphs, unless other threads are in `generate`."""
    if generating_alone():
        graphs = _model_graphs.setdefault(text_model(model).hooks, _ModelGraphs())
        student_layers(cache)[0].graphed_prefill = GraphedPrefill(graphs)


class GraphedPrefill:
    """The mixers of one forward call. A length runs eagerly the first time, and is captured the second."""

    def __init__(self, graphs: _ModelGraphs) -> None:
        self.graphs, self.index = graphs, 0
        self.eager_batch: Batch | None = None

    def takes(self, mixer: SequenceMixer, batch: Batch) -> bool:
        one_prompt = batch.sequences == 1 and batch.starts is None and batch.tokens > 0
        short = graph_length(batch.tokens) * mixer.spec.hidden_size <= GRAPHED_ELEMENTS
        # A mixer's own projections may carry adapters, which can be switched without any sign of it here.
        return one_prompt and short and mixer.replaces == "softmax" and not self.graphs.failed

    def __call__(self, mixer: SequenceMixer, inputs: LayerInputs, cache: CacheLayer) -> Tensor:
        """The mixer's output for `inputs` [T, ...]. Fills `cache`."""
        tokens, index, self.index = len(inputs.x), self.index, self.index + 1
        bucket = self.graphs.bucket(graph_length(tokens), inputs.x.device)
        if self.eager_batch is None:
            bucket.cu_seqlens[1].fill_(tokens)
            self.eager_batch = bucket.new_batch()

        has_run = index < len(bucket.layers) and bucket.layers[index][0].holds(mixer, inputs)
        if not has_run:
            buffers = self.graphs.buffers(mixer, inputs, cache, bucket.length)
            bucket.layers[index:] = [(_Signature(mixer, inputs), buffers)]
            bucket.forget_graphs()
        buffers = bucket.layers[index][1]
        if has_run and index == len(bucket.graphs):
            with capturing() as allowed:
                if allowed:
                    self.graphs.add_graph(bucket, mixer, buffers)

        launch_copies(buffers.inputs, inputs)
        if index < len(bucket.graphs):
            bucket.graphs[index].replay()
        else:
            buffers.run(mixer, self.eager_batch)
        output: Tensor = inputs.q.new_empty(inputs.q.shape)
        launch_copies([output, *cache.tensors.values()], [buffers.output[:tokens], *buffers.slot])
        return output
