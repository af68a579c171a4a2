"""Tiny random teachers of every family, made offline."""

import copy
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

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


_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=128)["rope_parameters"]
_MROPE = _rope("default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 32}
_DELTA = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
_DELTA |= {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LATENT = _GROUPED | _EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24, "v_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 24}
_LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}

# Between them they turn on everything that makes attention differ. Against SHAPE, a sliding window of 12 keeps its
# layer and one of 50 is converted with a reach.
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "smollm3": _GROUPED | {"no_rope_layers": [1, 0]},
    "mistral": _GROUPED | {"sliding_window": 50},
    "mixtral": _GROUPED | _EXPERTS | {"num_local_experts": 3},
    "qwen2": _GROUPED | _rope("yarn", factor=4.0, original_max_position_embeddings=128),
    "qwen3": _GROUPED | {"head_dim": 32},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32},
    "gemma": _GROUPED | {"head_dim": 16, "num_key_value_heads": 1},
    "gemma2": _GROUPED
    | _ALTERNATING
    | {"head_dim": 16, "sliding_window": 50, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12},
    "gemma3_text": _GROUPED | _ALTERNATING | {"head_dim": 16, "sliding_window": 12, "query_pre_attn_scalar": 16},
    "phi": _GROUPED | {"qk_layernorm": True},
    "phi3": _GROUPED
    | {"original_max_position_embeddings": 256}
    | _rope("longrope", short_factor=[1.5] * 6, long_factor=[4.0] * 6, partial_rotary_factor=0.75),
    "olmo": _GROUPED | {"clip_qkv": 1.5} | _rope("dynamic", factor=2.0),
    "olmo2": _GROUPED
    | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    "granite": _GROUPED | _GRANITE,
    "gpt_neox": {"intermediate_size": 96},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "olmo3": _GROUPED
    | _ALTERNATING
    | {"sliding_window": 50}
    | {"rope_parameters": {"sliding_attention": _rope("default")["rope_parameters"], "full_attention": _YARN}},
    "olmoe": _GROUPED | _EXPERTS | {"num_experts": 3},
    "ministral": _GROUPED | _ALTERNATING | {"head_dim": 16, "sliding_window": 50},
    "ministral3": _GROUPED
    | {"head_dim": 16}
    | _rope("yarn", factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.5),
    "qwen2_moe": _GROUPED | _QWEN_EXPERTS,
    "granitemoe": _GROUPED | _EXPERTS | _GRANITE | {"num_local_experts": 3},
    "seed_oss": _GROUPED | {"head_dim": 16},
    "glm4_moe": _GROUPED | _EXPERTS | {"n_routed_experts": 4, "moe_intermediate_size": 32, "use_qk_norm": True},
    "glm": _GROUPED | {"head_dim": 16},
    "glm4": _GROUPED | {"head_dim": 16},
    "cohere": _GROUPED | {"use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": _GROUPED | _ALTERNATING | {"sliding_window": 50, "logit_scale": 0.5},
    "gpt_oss": _GROUPED
    | _ALTERNATING
    | _EXPERTS
    | {"head_dim": 16, "num_local_experts": 3, "sliding_window": 12, "rope_parameters": _YARN},
    "gemma4_text": _GROUPED
    | {"num_hidden_layers": 4, "layer_types": _ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"sliding_window": 12, "final_logit_softcapping": 30.0}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "llama4_text": _GROUPED
    | {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 3, "interleave_moe_layer_step": 2}
    | {"no_rope_layers": [1, 0], "attention_chunk_size": 24, "floor_scale": 8, "attn_scale": 0.5},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": _LATENT | {"v_head_dim": 24},
    "qwen3_next": _GROUPED | _QWEN_EXPERTS | _DELTA,
    "qwen3_5_text": _GROUPED | _DELTA | _MROPE,
    "qwen3_5_moe_text": {"num_key_value_heads": 2} | _QWEN_EXPERTS | _DELTA | _MROPE,
    "granitemoehybrid": _GROUPED
    | _EXPERTS
    | _GRANITE
    | {"num_hidden_layers": 4, "layer_types": ["mamba", "attention", "attention", "mamba"], "num_local_experts": 3}
    | {"shared_intermediate_size": 32, "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16},
}

GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 24}

# The tokenizer's own tokens end before these.
IMAGE_START, IMAGE_END, IMAGE, VIDEO, AUDIO = MEDIA_TOKENS = list(range(VOCABULARY - 5, VOCABULARY))
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARE = {"image_size": 16, "patch_size": 4}
_GEMMA4_TOWER = {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
_GEMMA4_TOWER |= {"position_embedding_size": 16, "use_clipped_linears": True}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
_QWEN = {"vision_config": _QWEN_TOWER, "image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN |= {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
_QWEN_VL = _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}
_QWEN_VL_TEXT = _GROUPED | {"head_dim": 16} | _rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True)
_INDICES = {"boi_token_index": IMAGE_START, "eoi_token_index": IMAGE_END, "image_token_index": IMAGE}

# Each multimodal family's own fields. Its entry in FAMILIES describes its text model.
MULTIMODAL = {
    "gemma3": _INDICES | {"vision_config": _TOWER | _SQUARE, "mm_tokens_per_image": 4},
    "gemma4": {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    | {"vision_config": _TOWER | _GEMMA4_TOWER},
    "mistral3": {"image_token_index": IMAGE, "vision_config": _TOWER | _SQUARE | {"head_dim": 8}},
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": _QWEN_VL,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "llama4": _INDICES
    | {
        "vision_config": _TOWER
        | _SQUARE
        | {"intermediate_size": 64, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    },
}
FAMILIES |= {
    "gemma3": FAMILIES["gemma3_text"],
    "gemma4": FAMILIES["gemma4_text"] | {"use_bidirectional_attention": "vision"},
    "mistral3": FAMILIES["ministral3"] | {"model_type": "ministral3"},
    "qwen3_vl": _QWEN_VL_TEXT,
    "qwen3_vl_moe": _QWEN_VL_TEXT | _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 24},
    "qwen3_5": FAMILIES["qwen3_5_text"],
    "qwen3_5_moe": FAMILIES["qwen3_5_moe_text"],
    "llama4": FAMILIES["llama4_text"],
}

# One family for each way in which models differ. The default suite runs its contracts on these.
DISTINCT = ("llama", "smollm3", "mistral", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "gpt_neox", "gpt2")
FAMILY_CASES = [pytest.param(family, marks=() if family in DISTINCT else pytest.mark.slow) for family in FAMILIES]


def teacher_config(family, **overrides):
    """`overrides` are fields of the text model's config. A family without an entry takes Llama's."""
    fields = _COMMON | FAMILIES.get(family, _GROUPED) | overrides
    if family in MULTIMODAL:
        fields = MULTIMODAL[family] | {"text_config": fields}
    return AutoConfig.for_model(family, **copy.deepcopy(fields))


def make_teacher(family, seed=0, **overrides):
    """A float32 teacher whose attention is far from uniform, and whose biases and norms are not trivial.

    It runs eager attention, since SDPA silently leaves out Gemma 2's softcap.
    """
    auto = AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = auto.from_config(teacher_config(family, **overrides), attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.add_(0.1 * noise)
            else:
                parameter.copy_(noise * (0.15 if "attn" in name or "attention" in name else 0.08))
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer.add_(0.2 * torch.randn(buffer.shape, generator=generator))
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
