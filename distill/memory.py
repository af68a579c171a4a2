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
from linconvert.distill.losses import LOGITS
from linconvert.linattn.common.backend import use_triton
from linconvert.linattn.mixer import mixer_class
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method

_HOST_SHARE = 0.7
_FRAGMENTS = 1.05
_TRAINED_BYTES = 16  # A float32 weight, its gradient and two moments.


class Checkpointing(IntEnum):
    """What the end-to-end stage does to save memory."""

    NONE = 0
    RECOMPUTE = 1
    """Gradient checkpointing: only each block's input is kept."""
    OFFLOAD = 2
    """And those inputs wait in host memory."""


class MicroBatchConfig(NamedTuple):
    """How rows of one length are run."""

    batch_size: int
    checkpointing: Checkpointing = Checkpointing.NONE
    graph: bool = False


def limit_memory(device: torch.device, max_memory: str | None) -> None:
    """Make torch's allocator refuse more than `max_memory` on a card. A lower cap that is already set stays."""
    if max_memory and device.type == "cuda":
        fraction = parse_size(max_memory) / torch.cuda.mem_get_info(device)[1]
        current = torch.cuda.get_per_process_memory_fraction(device)
        torch.cuda.set_per_process_memory_fraction(min(fraction, current), device)


def capacity(device: torch.device, max_memory: str | None, neighbours: int = 1) -> int:
    """The bytes that this process may use on `device`. `neighbours` processes share the host's."""
    if device.type == "cuda":
        room: float = free_memory(device) + torch.cuda.memory_allocated(device)
    elif device.type == "mps":
        room = torch.mps.recommended_max_memory()
    else:
        room = _HOST_SHARE * host_memory() / neighbours
    return int(min(room, parse_size(max_memory)) if max_memory else room)


def host_memory() -> int:
    """The machine's or the container's. Not what is free now: a resumed run must make the same choices."""
    limits = [int(psutil.virtual_memory().total)]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


@dataclass(frozen=True)
class Footprint:
    """Bytes. The activations are estimates: a step that still runs out of memory is retried in smaller pieces."""

    parameters: int
    layers: int
    block: int
    ends: int
    """The embeddings and the head."""
    trained: int
    """One layer's mixer and adapters, with their gradients and moments."""
    hidden: int
    """A token between two blocks."""
    attention: int
    """What one attention module keeps of a token for its backward pass."""
    mlp: int

    @classmethod
    def of(
        cls, config: PreTrainedConfig, spec: Spec, rank: int, device: torch.device, dtype: torch.dtype
    ) -> "Footprint":
        family, model, size = family_of(config), empty_model(config, dtype), dtype.itemsize
        weights = model.state_dict().items()
        parameters = sum(weight.numel() for name, weight in weights if name not in model.all_tied_weights_keys)
        blocks = [sum(p.numel() for p in block.parameters()) for block in model.get_submodule(family.blocks).children()]
        projections = (model.get_parameter(f"{family.attention_path(0)}.{name}.weight") for name in family.projections)
        with torch.device("meta"):
            mixer = mixer_class(spec)(spec.keeping({0: ()}), 0)
        trained = sum(p.numel() for p in mixer.parameters()) + rank * sum(sum(p.shape) for p in projections)

        width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        width = (width or 4 * spec.hidden_size) * getattr(config, "num_experts_per_tok", 1)
        scores = 0 if use_triton("auto", device, dtype) else get_method(spec.kind).eager_bytes(spec)
        return cls(
            parameters=parameters,
            layers=len(blocks),
            block=max(blocks) * size,
            ends=(parameters - sum(blocks)) * size,
            trained=trained * _TRAINED_BYTES,
            hidden=spec.hidden_size * size,
            attention=spec.query_heads * (16 * spec.head_size * size + scores) + 12 * spec.hidden_size,
            mlp=3 * width * size + 12 * spec.hidden_size,
        )

    def layerwise(self, tokens: int, streamed: bool) -> int:
        """The layerwise stage's peak, with micro-batches of `tokens`."""
        weights = self.ends + (self.block + self.trained) * (1 if streamed else self.layers)
        return int(_FRAGMENTS * (weights + tokens * (self.attention + self.mlp)))

    def end_to_end(self, tokens: int, checkpointing: Checkpointing, blocks: float) -> int:
        """The end-to-end stage's peak, with the weights of so many `blocks` on the device."""
        one = tokens * (self.attention + self.mlp)
        kept = (one, tokens * self.hidden, 0)[checkpointing] * self.layers
        weights = self.ends + blocks * self.block + self.layers * self.trained
        return int(_FRAGMENTS * (weights + kept + max(one, 24 * LOGITS)))
