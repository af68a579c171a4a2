"""Which teachers SGLang builds as its own models. Its transformers backend builds all the others."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from linconvert.serve.configs import spec_of, teacher_config

NATIVE = (
    *("llama", "smollm3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"),
    *("phi", "phi3", "olmo", "olmo2", "granite", "gpt2", "olmo3", "olmoe", "ministral", "ministral3"),
    *("qwen2_moe", "granitemoe", "seed_oss", "glm4", "glm4_moe", "cohere", "cohere2", "gpt_oss"),
)
SAME_MODEL = {"smollm3": "llama", "ministral": "llama", "olmo3": "olmo2", "seed_oss": "qwen2"}
"""Families that SGLang has under another's name, since they differ from it only in what the plugin replaces."""
_SHOWN = ("hidden_size", "num_hidden_layers", "vocab_size", "max_position_embeddings", "dtype", "linconvert")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def engine_config(stored: dict[str, Any]) -> PreTrainedConfig:
    """The config that SGLang gets for the fields of a student's text config.

    For a family that is not `NATIVE` it names only the sizes. From the teacher's own config SGLang would set up pools
    and back ends for latent attention or recurrent layers, which here are the plugin's work.
    """
    teacher = teacher_config(copy.deepcopy(stored))
    if teacher.model_type in NATIVE:
        return teacher
    spec = spec_of(teacher)
    shown: dict[str, Any] = {name: getattr(teacher, name, None) for name in (*_SHOWN, *_TOKENS)}
    shapes = [(layer.kv_heads or spec.kv_heads, layer.head_size or spec.head_size) for layer in spec.layers]
    heads, size = max(shapes, key=lambda shape: shape[0] * shape[1])
    shown |= {"num_attention_heads": spec.query_heads, "num_key_value_heads": heads, "head_dim": size}
    shown["linconvert_fields"] = stored
    config = PreTrainedConfig(**shown)
    config.max_position_embeddings = max(config.max_position_embeddings, spec.context)
    return config


def teacher_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """The teacher's text config, from what `engine_config` gave."""
    stored = getattr(config, "linconvert_fields", None)
    return config if stored is None else teacher_config(copy.deepcopy(stored))
