"""A family's text model as embeddings, a list of blocks and a head, which distillation runs one at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from linconvert.convert.families import Family, finish_logits
from linconvert.linattn.batch import AttentionMetadata
from linconvert.linattn.modeling.attention import no_rotation
from linconvert.linattn.modeling.controller import METADATA

# Gemma 4's text model feeds every block an embedding of its own through these.
_PER_LAYER = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")


class Stack:
    """`blocks[layer]` holds the attention of `Spec.layers[layer]`, and maps one tensor [B, T, width] to the next.

    In a hybrid model it also holds the recurrent blocks beside that layer. The last one returns [B, T, hidden].
    """

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.family, self.config = family, family.text(model.config)
        self._text: Any = model.get_submodule(family.base)
        self._has_per_layer = bool(getattr(self.config, "hidden_size_per_layer_input", 0))
        inputs = [family.embeddings, family.positions]
        inputs += [f"{family.base}.{name}" for name in _PER_LAYER if self._has_per_layer]
        self.embeddings = nn.ModuleList(model.get_submodule(path) for path in inputs if path)
        self.output_head = nn.ModuleList(map(model.get_submodule, (family.final_norm, family.head)))

        self.blocks: list[nn.Module] = list(model.get_submodule(family.blocks).children())
        self.width: int = self.config.hidden_size
        self._shares_kv = hasattr(self.config, "num_kv_shared_layers")
        if self._shares_kv:
            self.blocks = [_Gemma4Block(block, self.config, index) for index, block in enumerate(self.blocks)]
            self.width = sum(_carried_widths(self.config))
        elif family.softmax_blocks is not None:
            ends = [0, *(block + 1 for block in family.softmax_blocks[:-1]), len(self.blocks)]
            self.blocks = [_Successive(self.blocks[first:last]) for first, last in pairwise(ends)]

    def embed(self, ids: Tensor) -> Tensor:
        """The first block's input [B, T, width]."""
        hidden: Tensor = self.embeddings[0](ids)
        if (multiplier := getattr(self.config, "embedding_multiplier", 1)) != 1:
            hidden = hidden * multiplier
        if self.family.positions:
            hidden = hidden + self.embeddings[1](torch.arange(ids.shape[1], device=ids.device))
        if self._has_per_layer:
            per_layer = self._text.project_per_layer_inputs(hidden, self._text.get_per_layer_inputs(ids, hidden))
            hidden = torch.cat([hidden, per_layer.flatten(2)], -1)
        return nn.functional.pad(hidden, (0, self.width - hidden.shape[-1])) if self._shares_kv else hidden

    @staticmethod
    def block_kwargs(hidden: Tensor) -> dict[str, Any]:
        """For calling blocks and attention modules on `hidden`. They then share one set of index tables."""
        metadata = AttentionMetadata.dense(hidden.shape[0], hidden.shape[1], hidden.device)
        return {METADATA: metadata, "position_embeddings": no_rotation(hidden), "position_ids": metadata.positions}

    def attention_kwargs(self, layer: int, k: Tensor, v: Tensor) -> dict[str, Any]:
        """What an attention module needs besides, outside its block. k and v [B, T, H, D] are the teacher's."""
        if not self._shares_kv:
            return {}
        return {"shared_kv_states": {self.config.layer_types[layer]: (k.transpose(1, 2), v.transpose(1, 2))}}

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., vocabulary] from the last block's output."""
        return finish_logits(self.config, self.output_head[1](self.output_head[0](hidden)))


class _Successive(nn.Module):
    """Successive blocks, of which one has softmax attention."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, hidden: Tensor, **kwargs: Any) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden, **kwargs)
        return hidden


class _Gemma4Block(nn.Module):
    """Gemma 4's blocks also read per-layer embeddings and earlier blocks' keys and values.

    These travel as further channels beside the hidden state, so that checkpointing and streaming see one tensor.
    """

    def __init__(self, block: nn.Module, config: Any, index: int) -> None:
        super().__init__()
        self.block, self.config, self.index = block, config, index
        self.widths, self.shapes = _carried_widths(config), _shared_shapes(config)

    def forward(self, carried: Tensor, **kwargs: Any) -> Tensor:
        hidden, per_layer, *stored = carried.split(self.widths, -1)
        own = per_layer.chunk(self.config.num_hidden_layers, -1)[self.index] if per_layer.numel() else None
        shared = {
            layer_type: torch.unflatten(flat, -1, (2, *shape)).permute(2, 0, 3, 1, 4).unbind()
            for flat, (layer_type, shape) in zip(stored, self.shapes.items(), strict=True)
        }
        output: Tensor = self.block(hidden.contiguous(), per_layer_input=own, shared_kv_states=shared, **kwargs)
        if self.index == self.config.num_hidden_layers - 1:
            return output
        flat = (x.transpose(1, 2).flatten(2) for layer_type in self.shapes for x in shared[layer_type])
        return torch.cat([output, per_layer, *flat], -1)


def _shared_shapes(config: Any) -> dict[str, tuple[int, int]]:
    """For each type of layer that reuses keys and values, their heads and head size."""
    sharing = range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers)
    layers = {config.layer_types[index]: config.per_layer_config[index] for index in sharing}
    return {layer_type: (layer.num_key_value_heads, layer.head_dim) for layer_type, layer in layers.items()}


def _carried_widths(config: Any) -> list[int]:
    """Of the hidden state, the per-layer embeddings, and each shared pair of keys and values."""
    per_layer = config.num_hidden_layers * (config.hidden_size_per_layer_input or 0)
    return [config.hidden_size, per_layer, *(2 * heads * size for heads, size in _shared_shapes(config).values())]
