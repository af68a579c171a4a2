"""How much memory a run may use, and estimates of what it needs, from the teacher's config alone."""

from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedConfig

from linconvert.common.devices import free_memory
from linconvert.convert.checkpoint import empty_model
from linconvert.convert.families import family_of
from linconvert.convert.recipe import parse_size
from linconvert.convert.stack import Stack
from linconvert.distill.losses import LOGITS
from linconvert.distill.optimizer import MUON_BATCH
from linconvert.linattn.common.backend import MAX_HEAD_SIZE, use_triton
from linconvert.linattn.mixer import mixer_class
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method

HOST_FRACTION = 0.7
"""Of the host's memory, that a run plans to use."""
_FRAGMENTATION = 1.05
_ADAM_BYTES = 16  # A float32 weight, its gradient and two moments.
_MUON_BYTES = 14  # One moment less, but a copy in the model's dtype, or its share of the whitening matrix.
_MUON_STEP_BYTES = 16  # The temporaries of a step, for each weight of a batch.


class Checkpointing(IntEnum):
    """The activation checkpointing mode of passes through the whole model."""

    NONE = 0
    RECOMPUTE = 1
    """Only each block's input is kept, and the backward pass recomputes the rest."""
    OFFLOAD = 2
    """Those inputs are also offloaded to host memory."""


class MicroBatchConfig(NamedTuple):
    """How sequences of one length are run."""

    batch_size: int
    checkpointing: Checkpointing = Checkpointing.NONE
    graph: bool = False
    """Whether to replay a CUDA graph."""


def limit_memory(device: torch.device, max_memory: str | None) -> None:
    """Makes torch's allocator refuse more than `max_memory` on a GPU. A lower cap that is already set stays."""
    if max_memory and device.type == "cuda":
        fraction = parse_size(max_memory) / torch.cuda.mem_get_info(device)[1]
        current = torch.cuda.get_per_process_memory_fraction(device)
        torch.cuda.set_per_process_memory_fraction(min(fraction, current), device)


def capacity(device: torch.device, max_memory: str | None, local_processes: int = 1) -> int:
    """The bytes that this process may use on `device`. `local_processes` processes share the host's."""
    if device.type == "cuda":
        available: float = free_memory(device) + torch.cuda.memory_allocated(device)
    elif device.type == "mps":
        available = torch.mps.recommended_max_memory()
    else:
        available = HOST_FRACTION * host_memory() / local_processes
    return int(min(available, parse_size(max_memory)) if max_memory else available)


def runs_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a plan counts on the Triton kernels. A GPU without an index is one that a dry run only plans for."""
    return device == torch.device("cuda") or use_triton("auto", device, dtype)


def host_memory() -> int:
    """The machine's or the container's total. It ignores what is free now, so that a resumed run plans the same."""
    limits = [int(psutil.virtual_memory().total)]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. Activations are estimates: a step that still runs out of memory is retried with less."""

    parameters: int
    layers: int
    block: int
    """The frozen weights of the largest block."""
    embeddings: int
    """The embeddings and the LM head."""
    converted: int
    """How many layers have a mixer in the layerwise stage."""
    finally_converted: int
    """How many have one after the selection."""
    mixer_weights: int
    """The parameters of one mixer."""
    matrix_weights: int
    """Those of them that train with Muon."""
    adapter_weights: int
    """The parameters of one block's adapters."""
    hidden: int
    """One token's hidden state."""
    attention: int
    """What one attention module saves for the backward pass, for each token."""
    mlp: int

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        spec: Spec,
        rank: int,
        device: torch.device,
        dtype: torch.dtype,
        layers_to_keep: int = 0,
    ) -> "Footprint":
        method = get_method(spec.kind)
        family, model, size = family_of(config), empty_model(config, dtype), dtype.itemsize
        weights = model.state_dict().items()
        parameters = sum(weight.numel() for name, weight in weights if name not in model.all_tied_weights_keys)
        stack = Stack(model, family)
        blocks = [sum(p.numel() for p in block.parameters()) for block in stack.blocks]
        # A vision tower counts as parameters, but is never loaded.
        ends = sum(p.numel() for p in (*stack.embeddings.parameters(), *stack.output_head.parameters()))
        ends -= stack.output_head[1].get_parameter("weight").numel() * (
            f"{family.head}.weight" in model.all_tied_weights_keys
        )
        projections = (model.get_parameter(f"{path}.weight") for path in family.projection_paths(model, 0))
        with torch.device("meta"):
            mixer = mixer_class(spec)(spec.keeping({0: ()}), 0)
        matrices = (p for name, p in mixer.named_parameters() if method.parameter_group(name).rate == "matrix")
        converted = sum(bool(spec.mixed_heads(layer)) for layer in range(len(spec.layers)))

        text = stack.config
        width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
        width = (width or 4 * spec.hidden_size) * (getattr(text, "num_experts_per_tok", None) or 1)
        # A hybrid's recurrent blocks count with the softmax layer beside them.
        depth = -(-text.num_hidden_layers // len(blocks))
        fused = runs_kernels(device, dtype) and spec.head_size <= MAX_HEAD_SIZE
        scores = method.kernel_bytes(spec, dtype) if fused else method.eager_bytes(spec)
        adapted = sum(sum(p.shape) for p in projections) + 3 * (width + spec.hidden_size) * method.training.adapts_mlp
        return cls(
            parameters=parameters,
            layers=len(blocks),
            block=max(blocks) * size,
            embeddings=ends * size,
            converted=converted,
            finally_converted=converted - layers_to_keep,
            mixer_weights=sum(p.numel() for p in mixer.parameters()),
            matrix_weights=sum(p.numel() for p in matrices),
            adapter_weights=rank * adapted,
            hidden=stack.width * size,
            attention=depth * (spec.query_heads * (16 * spec.head_size * size + scores) + 12 * spec.hidden_size),
            mlp=depth * (3 * width * size + 12 * spec.hidden_size),
        )

    def added_weights(self, mixers: int) -> int:
        """The parameters of that many `mixers`, and of all adapters."""
        return mixers * self.mixer_weights + self.layers * self.adapter_weights

    def trained(self, mixers: int, stored: bool = False) -> int:
        """Those parameters with their gradients and optimizer state, or as they are `stored` in a checkpoint."""
        matrices = mixers * self.matrix_weights
        others = self.added_weights(mixers) - matrices
        if stored:
            return 8 * matrices + 12 * others
        return _MUON_BYTES * matrices + _ADAM_BYTES * others + _MUON_STEP_BYTES * min(matrices, MUON_BATCH)

    def layerwise(self, tokens: int, streamed: bool) -> int:
        """The layerwise stage's peak, with micro-batches of `tokens`."""
        weights = self.embeddings + (
            self.block + self.trained(1) if streamed else self.layers * self.block + self.trained(self.converted)
        )
        return int(_FRAGMENTATION * (weights + tokens * (self.attention + self.mlp)))

    def end_to_end(self, tokens: int, checkpointing: Checkpointing, blocks: float) -> int:
        """The end-to-end stage's peak, with the weights of that many `blocks` on the device."""
        activations = tokens * (self.attention + self.mlp)
        saved = (activations, tokens * self.hidden, 0)[checkpointing] * self.layers
        weights = self.embeddings + blocks * self.block + self.trained(self.finally_converted)
        return int(_FRAGMENTATION * (weights + saved + max(activations, 24 * LOGITS)))
