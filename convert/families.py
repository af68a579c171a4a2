"""The model families that we convert, as rows of data, and the `Spec` that a teacher's config gives."""

import copy
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from linconvert.common.errors import UserError
from linconvert.convert.keep_layers import fixed_layers, stays
from linconvert.convert.recipe import MOST_TOKENS_CACHED
from linconvert.convert.structure import Family as Family
from linconvert.convert.structure import infer_family
from linconvert.linattn.modeling.cache import cache_bytes
from linconvert.linattn.spec import STUDENT_PREFIX, Layer, Rotation, Spec
from linconvert.methods import get_method

MAX_DISTANCE = 4096
_HEAD_SIZE = ("qk_head_dim", "head_dim", "head_size")
_LATENT = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")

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
    "olmo3": Family("Olmo3ForCausalLM", sliding="layer_types"),
    "olmoe": Family("OlmoeForCausalLM"),
    "ministral": Family("MinistralForCausalLM", sliding="layer_types"),
    "ministral3": Family("Ministral3ForCausalLM", sliding="everywhere"),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", sliding="layer_types"),
    "granitemoe": Family("GraniteMoeForCausalLM"),
    "seed_oss": Family("SeedOssForCausalLM"),
    "glm4_moe": Family("Glm4MoeForCausalLM"),
    "glm": Family("GlmForCausalLM", interleaved=True),
    "glm4": Family("Glm4ForCausalLM", interleaved=True),
    "cohere": Family("CohereForCausalLM", interleaved=True),
    "cohere2": Family("Cohere2ForCausalLM", sliding="layer_types", interleaved=True, rotated="sliding"),
    "gpt_oss": Family("GptOssForCausalLM", sliding="layer_types"),
    "gemma4_text": Family("Gemma4ForCausalLM", sliding="layer_types"),
    "llama4_text": Family("Llama4ForCausalLM", interleaved=True, splits_quantized_experts=True),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", projections=_LATENT, interleaved=True),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", projections=_LATENT),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", projections=_LATENT),
    "qwen3_next": Family("Qwen3NextForCausalLM"),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM"),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM"),
}
FAMILIES |= {
    "gemma3": replace(
        FAMILIES["gemma3_text"].inside("Gemma3ForConditionalGeneration"), bidirectional_images="everywhere"
    ),
    "gemma4": replace(
        FAMILIES["gemma4_text"].inside("Gemma4ForConditionalGeneration"), bidirectional_images="by_config"
    ),
    "mistral3": FAMILIES["mistral"].inside("Mistral3ForConditionalGeneration"),
    "qwen3_vl": FAMILIES["llama"].inside("Qwen3VLForConditionalGeneration"),
    "qwen3_vl_moe": FAMILIES["llama"].inside("Qwen3VLMoeForConditionalGeneration"),
    "qwen3_5": FAMILIES["qwen3_5_text"].inside("Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe": FAMILIES["qwen3_5_moe_text"].inside("Qwen3_5MoeForConditionalGeneration"),
    "llama4": FAMILIES["llama4_text"].inside(
        "Llama4ForConditionalGeneration", "language_model.model", "language_model.lm_head"
    ),
}


def family_named(model_type: str) -> Family:
    """The row of a teacher's model type, or one inferred from its modules."""
    return FAMILIES.get(model_type) or infer_family(model_type)


def family_of(config: PreTrainedConfig | dict[str, Any]) -> Family:
    """The family of a teacher, from its config or its config.json. Raises UserError if we cannot convert it."""
    fields = config if isinstance(config, dict) else config.to_dict()
    if reason := _refusal(fields):
        raise UserError(f"cannot convert this model: {reason}")
    family = family_named(fields["model_type"])
    return family if isinstance(config, dict) else family.for_config(config)


def student_family(config: PreTrainedConfig) -> Family:
    """The family of a converted model."""
    return family_named(config.model_type.removeprefix(STUDENT_PREFIX)).for_config(config)


@contextmanager
def trying_unlisted(config: PreTrainedConfig) -> Iterator[None]:
    """The modules of a family without a row may fail in any way. Turns that into a refusal."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError) as error:
        if config.model_type in FAMILIES:
            raise
        raise UserError(
            f"cannot convert this model: the attention of {config.model_type!r} is not of the usual form ({error!r})."
        ) from error


def finish_logits(config: PreTrainedConfig, logits: Tensor) -> Tensor:
    """The model's logits from its head's output: Granite and Cohere scale them, and Gemma caps them."""
    text = config.get_text_config()
    if divisor := getattr(text, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(text, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(text, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def _refusal(fields: dict[str, Any]) -> str | None:
    model_type, text = str(fields.get("model_type")), fields.get("text_config")
    text = text if isinstance(text, dict) else fields
    if "linconvert" in fields:
        return "it is already converted. Run `linconvert distill` to train it further, or convert its teacher."
    if text.get("kv_lora_rank") and model_type not in FAMILIES and text is fields:
        return f"{model_type!r} uses a form of latent attention that is not supported."
    if fields.get("is_encoder_decoder") or text.get("add_cross_attention") or text.get("cross_attention_layers"):
        return f"{model_type!r} has an encoder or cross-attention, and only decoder-only models can be converted."
    bidirectional = text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False
    if bidirectional or model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return f"{model_type!r} is an encoder here: its attention is not causal."
    if model_type not in FAMILIES:
        if model_type not in CONFIG_MAPPING:
            return f"model type {model_type!r} is not supported: this version of transformers does not know it."
        if "text_config" in CONFIG_MAPPING[model_type].sub_configs:
            return f"the images or audio of {model_type!r} cannot be kept. --text-only converts its language model."
        if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return f"model type {model_type!r} is not supported: it is not a causal language model."
    architectures = [str(name) for name in fields.get("architectures") or ()]
    heads = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    if architectures and not any(name.endswith(heads) for name in architectures):
        return f"{architectures[0]!r} is not a causal language model."
    return None


def make_spec(
    config: PreTrainedConfig,
    kind: str = "gated",
    keep_layers: Iterable[int] | str = (),
    *,
    cache: int | None = None,
    **fields: Any,
) -> Spec:
    """The student of the teacher with this config. `fields` are the method's; one that is None takes its default.

    `keep_layers` counts the teacher's blocks. A sliding layer is also kept if its mixer would take more bytes.
    With `cache`, heads hold the most tokens that leave the fixed cache of a sequence within that many bytes.
    """
    settings = {name: value for name, value in fields.items() if value is not None}
    with trying_unlisted(config):
        teacher = teacher_spec(config)
    asked = _asked_layers(config, keep_layers)
    # A config that names no dtype, as GPT-2's, may have float32 weights, and `cache` must hold for those too.
    unnamed = torch.bfloat16 if cache is None else torch.float32
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else unnamed

    def student(**more: int) -> Spec:
        try:
            spec = get_method(kind).configure(teacher, settings | more)
        except ValueError as error:
            raise UserError(str(error)) from error
        kept = [i for i in range(len(spec.layers)) if i in asked or stays(spec, i, dtype)]
        return spec.keeping(dict.fromkeys(kept, tuple(range(spec.kv_heads))))

    spec = student() if cache is None else _largest_within(cache, lambda hold: student(hold=hold), dtype)
    if not any(map(spec.mixed_heads, range(len(spec.layers)))):
        raise UserError(
            "nothing to convert: every layer is kept, or its sliding window already takes less memory than a mixer. "
            f"Keep fewer layers, or choose a smaller --window and {'--hold' if cache is None else '--cache'}"
        )
    return spec


def _asked_layers(config: PreTrainedConfig, keep_layers: Iterable[int] | str) -> set[int]:
    """The indices in `Spec.layers` of the blocks that `keep_layers` names."""
    family = family_of(config)
    count = family.text(config).num_hidden_layers
    asked = set(fixed_layers(keep_layers, count))
    if missing := sorted(asked - set(range(count))):
        raise UserError(f"cannot keep layer {missing[0]}: this model has layers 0 to {count - 1}")
    return {i for i, block in enumerate(family.attention_blocks(config)) if block in asked}


def _largest_within(size: int, student: Callable[[int], Spec], dtype: torch.dtype) -> Spec:
    """`student(hold)` for the largest hold, up to the teacher's context, whose fixed cache has at most `size` bytes."""
    smallest = student(1)
    if (least := fixed_cache_bytes(smallest, dtype)) > size:
        enough = f"{math.ceil(least / 1e5) / 10}MB" if least > 1e6 else f"{math.ceil(least / 1e3)}KB"
        raise UserError(
            f"--cache is too small: with one held token for each head, this model needs {enough}. "
            "Pass at least that, or a smaller --window."
        )
    holds = range(1, min(smallest.context, MOST_TOKENS_CACHED) + 1)
    return student(bisect_right(holds, size, key=lambda hold: fixed_cache_bytes(student(hold), dtype)))


def fixed_cache_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """One sequence's cache without what grows with the text: the mixers, and kept layers that slide."""
    sliding = replace(spec, layers=tuple(layer for layer in spec.layers if layer.reach))
    return cache_bytes(spec, 0, dtype) + cache_bytes(sliding, spec.context, dtype) - cache_bytes(sliding, 0, dtype)


def teacher_spec(config: PreTrainedConfig) -> Spec:
    """A spec with the teacher's attention, read from the family's own modules rather than worked out again."""
    family = family_of(config)
    text, blocks = family.text(config), family.attention_blocks(config)
    if not blocks:
        raise UserError("nothing to convert: this model has no softmax attention")
    with torch.device("meta"):
        model = family.teacher_class()(copy.deepcopy(config))
    # Granite 4 has None in the rotary module's place.
    rotary = family.rotary and getattr(model.get_submodule(family.base), family.rotary.rpartition(".")[2])
    rotary = rotary and type(rotary)(family.text(model.config))

    context, rotations, layers = _context(text), dict[Rotation, int](), []
    for i, block in enumerate(blocks):
        attention: Any = model.get_submodule(family.attention_path(i))
        layer_type = text.layer_types[block] if getattr(text, "layer_types", None) else None
        slides = family.sliding == "everywhere" or (family.sliding, layer_type) == ("layer_types", "sliding_attention")
        chunked = layer_type == "chunked_attention"
        reach = text.attention_chunk_size if chunked else getattr(text, "sliding_window", None) if slides else None
        # Some configs give a window wider than any text that the teacher saw.
        reach = reach if reach and reach < context else None
        rotates = rotary and getattr(attention, "use_rope", slides or family.rotated == "everywhere")
        rotation = _rotation(rotary, layer_type, family.interleaved) if rotates else Rotation()
        latent = hasattr(attention, "kv_lora_rank")
        if latent:
            rotation = replace(rotation, offset=attention.qk_nope_head_dim)
        by_config = slides and getattr(text, "use_bidirectional_attention", None) == "vision"
        layers.append(
            Layer(
                scale=float(attention.scaling),
                rotation=rotations.setdefault(rotation, len(rotations)),
                softcap=getattr(attention, "attn_logit_softcapping", None),
                reach=reach,
                chunk=reach if chunked else None,
                bidirectional={"never": False, "everywhere": True, "by_config": by_config}[family.bidirectional_images],
                shared_kv=getattr(attention, "is_kv_shared_layer", False),
                latent_size=attention.kv_lora_rank + attention.qk_rope_head_dim if latent else None,
                kv_heads=text.num_attention_heads // getattr(attention, "num_key_value_groups", 1),
                head_size=next(getattr(attention, name) for name in _HEAD_SIZE if hasattr(attention, name)),
            )
        )

    kv_heads, head_size = shape = _mixer_shape(layers)
    return Spec(
        kind="gated",
        hidden_size=text.hidden_size,
        query_heads=text.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        max_distance=min(context, MAX_DISTANCE),
        rotations=tuple(rotations),
        norm_eps=getattr(text, "rms_norm_eps", None) or Spec.norm_eps,
        layers=tuple(replace(x, kv_heads=None, head_size=None) if _shape(x) == shape else x for x in layers),
    )


def _shape(layer: Layer) -> tuple[int, int]:
    assert layer.kv_heads is not None and layer.head_size is not None
    return layer.kv_heads, layer.head_size


def _mixer_shape(layers: list[Layer]) -> tuple[int, int]:
    """The KV heads and head size of the layers whose cache grows. All mixers of a model have this one shape."""
    shapes = {_shape(layer) for layer in layers if layer.reach is None} or {_shape(layers[0])}
    if len(shapes) > 1:
        raise UserError("cannot convert this model: its full-attention layers differ in their heads")
    return shapes.pop()


def _rotation(rotary: Any, layer_type: str | None, interleaved: bool) -> Rotation:
    """A fresh rotary module holds the frequencies for short text, whatever its scaling does later."""
    prefix = "" if hasattr(rotary, "inv_freq") else f"{layer_type}_"
    frequencies, gain = getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")
    return Rotation(tuple(frequencies.tolist()), float(gain), interleaved)


def _context(text: PreTrainedConfig) -> int:
    """The longest text on which the teacher's frequencies are those for short text."""
    rope, context = getattr(text, "rope_parameters", None) or {}, text.max_position_embeddings
    for scaling in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if scaling.get("rope_type") == "longrope":
            return int(scaling["original_max_position_embeddings"])
        # Qwen's model cards add a factor and leave max_position_embeddings as it is.
        if scaling.get("rope_type") == "yarn" and scaling.get("factor"):
            context = max(context, scaling["factor"] * scaling["original_max_position_embeddings"])
    return int(context)
