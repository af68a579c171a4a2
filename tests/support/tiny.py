"""Tiny random teachers of every family, made offline."""

import copy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
VOCABULARY = 264
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

# Spec fields small enough that a few dozen tokens cross every boundary of the mixer.
SHAPE = {"window": 8, "sinks": 2, "hold": 4}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}


def _rope(rope_type, **fields):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 10000.0, **fields}}


# Between them they turn on everything that makes attention differ. Against SHAPE, a sliding window of 12 keeps its
# layer and one of 40 is converted with a reach.
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "smollm3": _GROUPED | {"no_rope_layers": [1, 0]},
    "mistral": _GROUPED | {"sliding_window": 40},
    "mixtral": _GROUPED | _EXPERTS | {"num_local_experts": 3},
    "qwen2": _GROUPED | _rope("yarn", factor=4.0, original_max_position_embeddings=128),
    "qwen3": _GROUPED | {"head_dim": 32},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32},
    "gemma": _GROUPED | {"head_dim": 16, "num_key_value_heads": 1},
    "gemma2": _GROUPED
    | _ALTERNATING
    | {"head_dim": 16, "sliding_window": 40, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12},
    "gemma3_text": _GROUPED | _ALTERNATING | {"head_dim": 16, "sliding_window": 12, "query_pre_attn_scalar": 16},
    "phi": _GROUPED | {"qk_layernorm": True},
    "phi3": _GROUPED
    | {"original_max_position_embeddings": 256}
    | _rope("longrope", short_factor=[1.5] * 6, long_factor=[4.0] * 6, partial_rotary_factor=0.75),
    "olmo": _GROUPED | {"clip_qkv": 1.5} | _rope("dynamic", factor=2.0),
    "olmo2": _GROUPED
    | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    "granite": _GROUPED | {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "gpt_neox": {"intermediate_size": 96},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


def teacher_config(family, **overrides):
    return AutoConfig.for_model(family, **copy.deepcopy(_COMMON | FAMILIES[family] | overrides))


def make_teacher(family, seed=0, **overrides):
    """A float32 teacher whose attention is far from uniform, and whose biases and norms are not trivial.

    It runs eager attention, since SDPA silently leaves out Gemma 2's softcap.
    """
    model = AutoModelForCausalLM.from_config(teacher_config(family, **overrides), attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.add_(0.1 * noise)
            else:
                parameter.copy_(noise * (0.15 if "attn" in name or "attention" in name else 0.08))
    return model.eval()


def make_tokenizer():
    """One token per byte, after the special tokens."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, start, end = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=start, eos_token=end, chat_template=CHAT_TEMPLATE
    )


def save_teacher(family, folder, *, seed=0, dtype=torch.float32, max_shard_size="1GB", **overrides) -> Path:
    """Writes a checkpoint with its tokenizer. `overrides` are fields of the config."""
    make_teacher(family, seed, **overrides).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)
