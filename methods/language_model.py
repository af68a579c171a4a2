"""The config of the language model inside a multimodal one, for --text-only and for the serving engines."""

from typing import Any

from transformers import PreTrainedConfig

# These text models have no class with a head. On text, M-RoPE is plain RoPE, and they equal an older family.
_SAME_ON_TEXT: dict[str, dict[str, Any]] = {
    "qwen2_vl_text": {"model_type": "qwen2"},
    "qwen2_5_vl_text": {"model_type": "qwen2"},
    "qwen3_vl_text": {"model_type": "qwen3"},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
}


def text_fields(config: PreTrainedConfig, tied: bool) -> dict[str, Any]:
    """The text config, with the settings that the multimodal config holds in its place."""
    fields: dict[str, Any] = config.text_config.to_dict() | {"tie_word_embeddings": tied, "architectures": None}
    outer = config.to_dict()
    fields |= {key: outer[key] for key in ("dtype", "eos_token_id") if outer.get(key) is not None}
    if plain := _SAME_ON_TEXT.get(fields["model_type"]):
        fields = without_mrope(fields) | plain
    return fields


def without_mrope(fields: dict[str, Any]) -> dict[str, Any]:
    """A config's fields with plain RoPE in place of M-RoPE, which is the same on text."""
    if not (rope := fields.get("rope_parameters")):
        return fields
    return fields | {"rope_parameters": {key: value for key, value in rope.items() if "mrope" not in (key[:5], value)}}
