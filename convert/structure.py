"""`Family`: where a transformers model keeps its parts, and how to find that out for a model type without a row."""

from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Literal, cast

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from linconvert.common.errors import UserError

_SOFTMAX_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Family:
    """Where a family keeps its parts. Paths start at `model_class`; the defaults are Llama's."""

    model_class: str
    """A class of transformers, with a language-model head."""
    base: str = "model"
    """The text model: embeddings, blocks and final norm."""
    embeddings: str = "model.embed_tokens"
    positions: str | None = None
    """Learned position embeddings."""
    rotary: str | None = "model.rotary_emb"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention: str = "self_attn"
    """Inside a block."""
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    """Inside the attention module, with the output projection last. These are LoRA's targets."""
    transposed: bool = False
    """Whether the projections store their weights as [inputs, outputs]."""
    sliding: Literal["never", "everywhere", "layer_types"] = "never"
    """Which layers `config.sliding_window` applies to."""
    interleaved: bool = False
    """Whether RoPE pairs dimensions 2i and 2i + 1, not i and i + n."""
    rotated: Literal["everywhere", "sliding"] = "everywhere"
    """Which layers have RoPE, unless the attention module says so itself."""
    text_config: str | None = None
    """The attribute of a multimodal model's config that describes its text model."""
    bidirectional_images: Literal["never", "everywhere", "by_config"] = "never"
    """Where the tokens of an image see each other. "by_config": in the sliding layers, if the config asks for it."""
    softmax_blocks: tuple[int, ...] | None = None
    """In a hybrid model, the blocks that have softmax attention. `for_config` sets it."""
    splits_quantized_experts: bool = False
    """Whether quantised checkpoints store each expert's matrices apart, which transformers' own rules do not join."""

    def teacher_class(self) -> type[PreTrainedModel]:
        return cast(type[PreTrainedModel], getattr(transformers, self.model_class))

    def text(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """The text model's config."""
        return cast(PreTrainedConfig, getattr(config, self.text_config)) if self.text_config else config

    def for_config(self, config: PreTrainedConfig) -> "Family":
        """This family, knowing which of one model's blocks are recurrent."""
        types = getattr(self.text(config), "layer_types", None) or ()
        softmax = tuple(block for block, name in enumerate(types) if name in _SOFTMAX_LAYER_TYPES)
        return self if len(softmax) == len(types) else replace(self, softmax_blocks=softmax)

    def attention_blocks(self, config: PreTrainedConfig) -> tuple[int, ...]:
        """The block of each of `Spec.layers`."""
        every = range(self.text(config).num_hidden_layers)
        return tuple(every) if self.softmax_blocks is None else self.softmax_blocks

    def attention_path(self, layer: int) -> str:
        """The attention module of `Spec.layers[layer]`."""
        return f"{self.blocks}.{layer if self.softmax_blocks is None else self.softmax_blocks[layer]}.{self.attention}"

    def projection_paths(self, model: nn.Module, layer: int) -> list[str]:
        """The projections that one layer has. A layer that shares keys and values lacks some."""
        path = self.attention_path(layer)
        attention = model.get_submodule(path)
        return [f"{path}.{name}" for name in self.projections if getattr(attention, name, None) is not None]

    def inside(self, model_class: str, base: str = "model.language_model", head: str = "lm_head") -> "Family":
        """This text family within the multimodal `model_class`, which has the text model at `base`."""
        return replace(
            self,
            model_class=model_class,
            base=base,
            embeddings=f"{base}.embed_tokens",
            rotary=f"{base}.rotary_emb",
            blocks=f"{base}.layers",
            final_norm=f"{base}.norm",
            head=head,
            text_config="text_config",
        )


@cache
def infer_family(model_type: str) -> Family:
    """The row for a model type that has none, read from its modules. Only the self-check can show that it is right."""
    try:
        return _infer(model_type)
    # The class may be any of transformers' models, and its default config need not even build.
    except Exception as error:
        raise UserError(
            f"cannot convert this model: model type {model_type!r} is not supported, since it is not a stack of blocks "
            "with query, key, value and output projections around transformers' attention interface."
        ) from error


def _infer(model_type: str) -> Family:
    config, model_class = CONFIG_MAPPING[model_type](), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    # Some default configs leave these to the checkpoint. No path depends on them.
    for name in ("head_dim", "num_key_value_heads"):
        if getattr(config, name, 0) is None:
            setattr(config, name, 8)
    with torch.device("meta"):
        model = getattr(transformers, model_class)(config)
    paths = {module: path for path, module in model.named_modules()}
    base = model.get_decoder()
    (blocks,) = (child for child in base.children() if isinstance(child, nn.ModuleList))
    name, attention = next(child for block in blocks for child in _children(block, "Attention"))
    projections = [name for name, _ in _children(attention, "Linear")]
    (output,) = {"o_proj", "out_proj", "dense", "c_proj"}.intersection(projections)
    rotary = _children(base, "RotaryEmbedding")
    code = import_module(type(attention).__module__)
    if not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError("its attention does not go through the attention interface")
    return Family(
        model_class,
        base=paths[base],
        embeddings=paths[model.get_input_embeddings()],
        positions=paths.get(getattr(base, "wpe", None)),
        rotary=paths[rotary[0][1]] if rotary else None,
        blocks=paths[blocks],
        final_norm=paths[_children(base, "Norm")[-1][1]],
        head=paths[model.get_output_embeddings()],
        attention=name,
        projections=(*(name for name in projections if name != output), output),
        sliding="layer_types" if getattr(config, "layer_types", None) else "everywhere",
        interleaved=hasattr(code, "rotate_half") and code.rotate_half(torch.arange(4))[0].item() == -1,
    )


def _children(module: nn.Module, ending: str) -> list[tuple[str, nn.Module]]:
    """The named children whose class name has this ending."""
    return [(name, child) for name, child in module.named_children() if type(child).__name__.endswith(ending)]
