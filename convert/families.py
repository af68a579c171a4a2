"""The model families that we convert, as rows of data, and the `Spec` that a teacher's config gives."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from linconvert.common.errors import UserError
from linconvert.linattn.spec import STUDENT_PREFIX, Layer, Rotation, Spec
from linconvert.methods import get_method

MAX_DISTANCE = 4096


@dataclass(frozen=True)
class Family:
    """Where a family keeps its parts. Paths start at the causal language model; the defaults are Llama's."""

    model_class: str
    """A class of transformers."""
    base: str = "model"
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

    def teacher_class(self) -> type[PreTrainedModel]:
        return cast(type[PreTrainedModel], getattr(transformers, self.model_class))

    def attention_path(self, layer: int) -> str:
        return f"{self.blocks}.{layer}.{self.attention}"


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "smollm3": Family("SmolLM3ForCausalLM", sliding="layer_types"),
    "mistral": Family("MistralForCausalLM", sliding="everywhere"),
    "mixtral": Family("MixtralForCausalLM", sliding="everywhere"),
    "qwen2": Family("Qwen2ForCausalLM", sliding="layer_types"),
    "qwen3": Family("Qwen3ForCausalLM", sliding="layer_types"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", sliding="everywhere"),
    "gemma": Family("GemmaForCausalLM"),
    "gemma2": Family("Gemma2ForCausalLM", sliding="layer_types"),
    "gemma3_text": Family("Gemma3ForCausalLM", sliding="layer_types"),
    "phi": Family(
        "PhiForCausalLM", final_norm="model.final_layernorm", projections=("q_proj", "k_proj", "v_proj", "dense")
    ),
    "phi3": Family("Phi3ForCausalLM", projections=("qkv_proj", "o_proj"), sliding="everywhere"),
    "olmo": Family("OlmoForCausalLM"),
    "olmo2": Family("Olmo2ForCausalLM"),
    "granite": Family("GraniteForCausalLM"),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        base="gpt_neox",
        embeddings="gpt_neox.embed_in",
        rotary="gpt_neox.rotary_emb",
        blocks="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        attention="attention",
        projections=("query_key_value", "dense"),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        base="transformer",
        embeddings="transformer.wte",
        positions="transformer.wpe",
        rotary=None,
        blocks="transformer.h",
        final_norm="transformer.ln_f",
        attention="attn",
        projections=("c_attn", "c_proj"),
        transposed=True,
    ),
}


def family_of(config: PreTrainedConfig | dict[str, Any]) -> Family:
    """The family of a teacher, from its config or its config.json. Raises UserError if we cannot convert it."""
    fields = config if isinstance(config, dict) else config.to_dict()
    if reason := _refusal(fields):
        raise UserError(f"cannot convert this model: {reason}")
    return FAMILIES[fields["model_type"]]


def student_family(config: PreTrainedConfig) -> Family:
    """The family of a converted model."""
    return FAMILIES[config.model_type.removeprefix(STUDENT_PREFIX)]


def finish_logits(config: PreTrainedConfig, logits: Tensor) -> Tensor:
    """The model's logits from its head's output: Granite scales them, and Gemma caps them."""
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def _refusal(fields: dict[str, Any]) -> str | None:
    model_type = str(fields.get("model_type"))
    if "linconvert" in fields:
        return "it is already converted. Run `linconvert distill` to train it further, or convert its teacher."
    if fields.get("quantization_config"):
        return "it is already quantised. Convert the original, then quantise the result."
    if fields.get("kv_lora_rank"):
        return f"{model_type!r} uses latent attention, which has no keys and values per head."
    if fields.get("is_encoder_decoder") or fields.get("add_cross_attention"):
        return f"{model_type!r} has an encoder or cross-attention, and only decoder-only models can be converted."
    if fields.get("use_bidirectional_attention") or fields.get("is_causal") is False or _is_encoder(model_type):
        return f"{model_type!r} is an encoder here: its attention is not causal."
    if model_type not in FAMILIES:
        if "vision_config" in fields:
            return f"{model_type!r} is multimodal. Save its language model alone and convert that."
        return f"model type {model_type!r} is not supported. Supported: {', '.join(sorted(FAMILIES))}."
    architectures = [str(name) for name in fields.get("architectures") or ()]
    if architectures and not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures):
        return f"{architectures[0]!r} is not a causal language model."
    return None


def _is_encoder(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def make_spec(config: PreTrainedConfig, kind: str = "gated", keep_layers: Iterable[int] = (), **fields: Any) -> Spec:
    """The student of the teacher with this config. `fields` are the method's;  one that is None takes its default.

    Besides `keep_layers`, a layer keeps softmax if its own sliding window holds no more tokens than the mixer would.
    """
    settings = {name: value for name, value in fields.items() if value is not None}
    try:
        spec = get_method(kind).configure(teacher_spec(config), settings)
    except ValueError as error:
        raise UserError(str(error)) from error
    return spec.keeping(dict.fromkeys(_kept_layers(spec, keep_layers), tuple(range(spec.kv_heads))))


def _kept_layers(spec: Spec, asked: Iterable[int]) -> set[int]:
    kept = set(asked)
    if missing := sorted(kept - set(range(len(spec.layers)))):
        raise UserError(f"cannot keep layer {missing[0]}: this model has layers 0 to {len(spec.layers) - 1}")
    exact = get_method(spec.kind).cached_tokens(spec)
    kept |= {i for i, layer in enumerate(spec.layers) if layer.reach is not None and layer.reach <= exact}
    if len(kept) == len(spec.layers):
        raise UserError(
            f"nothing to convert: every layer is kept, or already slides over at most {exact} tokens "
            "(sinks + window + hold)"
        )
    return kept


def teacher_spec(config: PreTrainedConfig) -> Spec:
    """A spec with the teacher's attention, read from the family's own modules rather than worked out again."""
    family = family_of(config)
    with torch.device("meta"):
        model = family.teacher_class()(copy.deepcopy(config))
    rotary = family.rotary and type(model.get_submodule(family.rotary))(model.config)

    rotations: dict[Rotation, int] = {}
    layers = []
    for i in range(config.num_hidden_layers):
        attention: Any = model.get_submodule(family.attention_path(i))
        layer_type = config.layer_types[i] if family.sliding == "layer_types" else None
        slides = family.sliding == "everywhere" or layer_type == "sliding_attention"
        rotation = _rotation(rotary, layer_type) if rotary and getattr(attention, "use_rope", True) else Rotation()
        layers.append(
            Layer(
                scale=float(attention.scaling),
                rotation=rotations.setdefault(rotation, len(rotations)),
                softcap=getattr(attention, "attn_logit_softcapping", None),
                reach=config.sliding_window if slides else None,
            )
        )

    context = _context(config)
    # Some configs give a window wider than any text that the teacher saw.
    layers = [replace(layer, reach=None) if (layer.reach or 0) >= context else layer for layer in layers]
    return Spec(
        kind="gated",
        hidden_size=config.hidden_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads // getattr(attention, "num_key_value_groups", 1),
        head_size=getattr(attention, "head_dim", None) or attention.head_size,
        context=context,
        max_distance=min(context, MAX_DISTANCE),
        rotations=tuple(rotations),
        layers=tuple(layers),
    )


def _rotation(rotary: nn.Module, layer_type: str | None) -> Rotation:
    """A fresh rotary module holds the frequencies for short text, whatever its scaling does later."""
    prefix = "" if hasattr(rotary, "inv_freq") else f"{layer_type}_"
    frequencies = getattr(rotary, f"{prefix}inv_freq")
    return Rotation(tuple(frequencies.tolist()), float(getattr(rotary, f"{prefix}attention_scaling")))


def _context(config: PreTrainedConfig) -> int:
    """The longest text on which the teacher's frequencies are those for short text."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings)
