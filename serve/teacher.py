"""The teacher as an engine runs it: its language model alone, block by block, and the weights of those blocks.

A hybrid teacher's own recurrent layers need a state too. They have the form of our Gated DeltaNet or Mamba-2 mixer, and
run as one.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from linconvert.linattn.mixer import SequenceMixer, mixer_class
from linconvert.linattn.mixer.recurrent import standalone_spec
from linconvert.linattn.spec import Spec
from linconvert.serve.configs import spec_of
from linconvert.serve.runtime import shard, shard_weight

RECURRENT_MODULES = ("linear_attn", "mamba")
_DELTA_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_LANGUAGE_MODEL = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(?P<name>.+)")
_BLOCK_WEIGHT = re.compile(
    r".*\.(?P<block>\d+)\.(?P<module>self_attn|attn|attention|linear_attn|mamba|\w+(?=\.mixer\.))"
    r"\.(?P<mixer>mixer\.)?(?P<name>.+)"
)


class Block(NamedTuple):
    """What mixes the tokens in one of the teacher's blocks: `spec.layers[layer]`."""

    spec: Spec
    layer: int
    recurrent: bool = False
    """Whether this is a recurrent layer of the teacher's own."""

    @property
    def has_mixer(self) -> bool:
        return bool(self.spec.mixed_heads(self.layer))

    @property
    def is_replaced(self) -> bool:
        """Whether the mixer has its own projections, and so takes the place of the teacher's whole module."""
        return self.has_mixer and mixer_class(self.spec).replaces == "attention"

    def shard(self, rank: int, ranks: int) -> Spec:
        """The spec of one rank under tensor parallelism. A mixer with its own projections is whole on every rank."""
        return self.spec if self.is_replaced else shard(self.spec, rank, ranks)


def blocks_of(config: PreTrainedConfig) -> list[Block]:
    """From a converted model's text config. Raises ValueError if it has recurrent layers that no mixer computes."""
    spec = spec_of(config)
    if len(spec.layers) == config.num_hidden_layers:
        return [Block(spec, layer) for layer in range(len(spec.layers))]
    recurrent, layers = Block(_recurrent_spec(config), 0, True), iter(range(len(spec.layers)))
    return [
        Block(spec, next(layers)) if kind in ("attention", "full_attention") else recurrent
        for kind in config.layer_types
    ]


def _recurrent_spec(config: PreTrainedConfig) -> Spec:
    if config.model_type.endswith(_DELTA_FAMILIES) and config.linear_key_head_dim == config.linear_value_head_dim:
        return standalone_spec(
            "delta", config.hidden_size, key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads, head_size=config.linear_key_head_dim,
            conv_size=config.linear_conv_kernel_dim, norm_eps=config.rms_norm_eps,
        )  # fmt: skip
    if config.model_type.endswith("granitemoehybrid") and config.mamba_conv_bias and not config.mamba_proj_bias:
        return standalone_spec(
            "mamba2", config.hidden_size, heads=config.mamba_n_heads, head_size=config.mamba_d_head,
            groups=config.mamba_n_groups, state_size=config.mamba_d_state, conv_size=config.mamba_d_conv,
            norm_eps=config.rms_norm_eps,
        )  # fmt: skip
    raise ValueError("its teacher has recurrent layers of a form that only transformers runs")


def has_plain_experts(config: PreTrainedConfig) -> bool:
    """Whether the teacher has experts with SiLU, which is what the engines' transformers backends take any to have."""
    experts = any(getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    return experts and getattr(config, "hidden_act", None) == "silu"


def load_mixers(
    weights: Iterable[tuple[str, Tensor]],
    config: PreTrainedConfig,
    mixers: Mapping[int, SequenceMixer],
    loaded: set[tuple[int, str]],
    rank: int = 0,
    ranks: int = 1,
) -> Iterator[tuple[str, Tensor]]:
    """Loads this rank's `mixers`, by block, and notes their weights in `loaded`. Yields what the engine must load."""
    blocks = blocks_of(config)
    for full_name, weight in _text_weights(weights) if getattr(config, "linconvert_multimodal", False) else weights:
        match = _BLOCK_WEIGHT.fullmatch(full_name)
        if not match or not (match["mixer"] or blocks[int(match["block"])].is_replaced):
            yield full_name, weight
        elif (index := int(match["block"])) in mixers:
            block, name = blocks[index], match["name"]
            if block.recurrent:
                parts = _recurrent_weights(block.spec, name, weight)
            else:
                parts = (
                    {name: shard_weight(block.spec, block.layer, name, weight, rank, ranks)} if match["mixer"] else {}
                )
            for name, part in parts.items():
                mixers[index].state_dict()[name].copy_(part)
                loaded.add((index, name))


def _text_weights(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The language model's weights in a multimodal checkpoint, under the names that it has when it stands alone."""
    for full_name, weight in weights:
        match = _LANGUAGE_MODEL.fullmatch(full_name)
        if (name := match["name"] if match else full_name).startswith("lm_head."):
            yield name, weight
        elif match:
            yield f"model.{name}", weight


def _recurrent_weights(spec: Spec, name: str, weight: Tensor) -> dict[str, Tensor]:
    """The mixer's weights that a recurrent layer's weight holds. Granite and Qwen3-Next fuse their projections."""
    options = spec.options
    if name == "in_proj.weight":
        inner, heads = options["heads"] * options["head_size"], options["heads"]
        parts = weight.split([inner, len(weight) - inner - heads, heads])
        return dict(zip(("in_proj_z.weight", "in_proj_xbc.weight", "in_proj_dt.weight"), parts, strict=True))
    if name not in ("in_proj_qkvz.weight", "in_proj_ba.weight"):
        return {name: weight}
    # Qwen3-Next lists all the outputs of one key head before those of the next.
    by_head, size = weight.unflatten(0, (options["key_heads"], -1)), options["head_size"]
    if name == "in_proj_ba.weight":
        b, a = (part.flatten(0, 1) for part in by_head.chunk(2, 1))
        return {"in_proj_b.weight": b, "in_proj_a.weight": a}
    values = by_head.shape[1] // 2 - size
    *qkv, z = (part.flatten(0, 1) for part in by_head.split([size, size, values, values], 1))
    return {"in_proj_qkv.weight": torch.cat(qkv), "in_proj_z.weight": z}
