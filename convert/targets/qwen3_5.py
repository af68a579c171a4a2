"""Gated DeltaNet conversions as Qwen3.5's text model, dense or MoE."""

import math

import torch
from torch import Tensor

from linconvert.convert.targets.host import SMALL_MLP, Fields, Host, Tensors, gguf_mlp, null_attention

# A teacher without a norm on queries and keys gets them scaled down by this, far below sqrt(eps). The norm then only
# divides by sqrt(eps), and its weight scales them up again. One less is exact in bfloat16, as the host stores it.
_NORM_BYPASS = 4097.0
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"}


class Qwen3_5(Host):
    title = "Qwen3.5"
    # Mixtral's weights would fit, but transformers 5.27 forces Qwen's tokenizer on this host's MoE form.
    families = tuple(family for family in Host.families if family not in ("granite", "mixtral"))

    @property
    def interval(self) -> int | None:
        """n, if exactly every n-th block is attention."""
        interval = self.is_attention.index(True) + 1
        is_periodic = all(attention == ((i + 1) % interval == 0) for i, attention in enumerate(self.is_attention))
        return interval if is_periodic else None

    @property
    def bypasses_norm(self) -> bool:
        return bool(self.kept) and not self.has_qk_norm

    @property
    def rotary_size(self) -> int:
        return 2 * len(self.rotation.frequencies) or self.spec.head_size

    def _attention_refusal(self) -> str | None:
        if self.has_bias:
            return "its softmax layers have no biases"
        return None if self.rotation.frequencies else "its softmax layers always have RoPE"

    def gguf_refusal(self) -> str | None:
        kind = self.rope["rope_type"]
        if kind == "llama3" or (
            kind == "yarn" and not {k for k, v in self.rope.items() if v is not None} <= _PLAIN_YARN
        ):
            return f"llama.cpp would ignore this teacher's {kind} RoPE settings in it"
        return None

    def spacing_warnings(self, undecided: bool = False) -> list[str]:
        if self.interval and not undecided:
            return []
        return [
            f"SGLang, and llama.cpp as of b9222, {'may' if undecided else 'will'} refuse the exported model: they "
            "take only evenly spaced softmax layers, as --keep-layers 3::4 gives."
        ]

    def caveats(self) -> list[str]:
        caveats = ["vLLM needs 0.27 or later.", *self.spacing_warnings()]
        if self.experts:
            caveats.append(
                "In transformers 5.27, `AutoTokenizer` gives this model Qwen3.5's tokenizer, which splits scripts with "
                "combining marks differently. `PreTrainedTokenizerFast.from_pretrained` gives the teacher's."
            )
        if self.bypasses_norm:
            caveats.append(
                "The softmax layers' query and key weights are tiny by design. float16, or quantising them, destroys "
                "the model without an error: use bfloat16, and the GGUF files that `linconvert export` writes."
            )
        return caveats

    def serving_flags(self) -> dict[str, str]:
        return dict.fromkeys(["vLLM", "SGLang"] if self.interval else ["vLLM"], "--dtype bfloat16")

    def config(self, dtype: torch.dtype, tied: bool) -> Fields:
        options, fraction = self.spec.options, self.rotary_size / self.spec.head_size
        # Without the interval SGLang fails at once. With a wrong one it would ignore `layer_types`.
        interval = {"full_attention_interval": self.interval} if self.interval else {}
        config = self.common_config(torch.bfloat16 if dtype == torch.float16 else dtype, tied) | interval
        config |= {
            "architectures": ["Qwen3_5MoeForCausalLM" if self.experts else "Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_moe_text" if self.experts else "qwen3_5_text",
            "layer_types": ["full_attention" if attention else "linear_attention" for attention in self.is_attention],
            "num_attention_heads": self.spec.query_heads,
            "head_dim": self.spec.head_size,
            "attention_bias": False,
            "attn_output_gate": True,
            "partial_rotary_factor": fraction,
            "rope_parameters": self.rope | {"partial_rotary_factor": fraction},
            "linear_num_key_heads": options["key_heads"],
            "linear_num_value_heads": options["value_heads"],
            "linear_key_head_dim": options["head_size"],
            "linear_value_head_dim": options["head_size"],
            "linear_conv_kernel_dim": options["conv_size"],
            "mamba_ssm_dtype": "float32",
        }
        if not self.experts:
            return config | {"intermediate_size": self.mlp_size}
        return config | {
            "num_experts": self.experts,
            "num_experts_per_tok": self.teacher.num_experts_per_tok,
            "moe_intermediate_size": self.mlp_size,
            "shared_expert_intermediate_size": SMALL_MLP,
            "norm_topk_prob": True,
        }

    def block(self, weights: Tensors, attention: bool) -> Tensors:
        block = {name: tensor for name, tensor in weights.items() if name.startswith("mlp.") or "layernorm" in name}
        block |= {f"mlp.{name}": tensor for name, tensor in self._shared_expert(weights).items()}
        if attention:
            for name, tensor in self._attention(weights).items():
                block[f"self_attn.{name}"] = tensor.float() - 1 if "norm" in name else tensor
            mixing = [f"self_attn.{name}_proj.weight" for name in "qkv"]
        else:
            block |= {name.replace("mixer.", "linear_attn."): x for name, x in weights.items() if "mixer." in name}
            mixing = [name for name in block if ".in_proj_" in name]
        _store_norm(block, "input_layernorm.weight", mixing)
        mlp = [name for name in block if name.startswith("mlp.") and "down_proj" not in name]
        _store_norm(block, "post_attention_layernorm.weight", mlp)
        return block

    def final_norm(self, weight: Tensor) -> Tensor:
        return weight.float() - 1

    def gguf_architecture(self) -> str:
        return "qwen35moe" if self.experts else "qwen35"

    def gguf_metadata(self) -> Fields:
        options, rope = self.spec.options, self.rope
        metadata = {
            "attention.head_count": self.spec.query_heads,
            "attention.head_count_kv": self.spec.kv_heads if self.kept else 1,
            "attention.key_length": self.spec.head_size,
            "attention.value_length": self.spec.head_size,
            # Older builds read only the interval. Where none fits, they stop at a missing tensor.
            "attention.recurrent_layers": [not attention for attention in self.is_attention],
            "full_attention_interval": self.interval or len(self.is_attention),
            "rope.dimension_count": self.rotary_size,
            # Text has the same position on the first three axes, so the frequencies may simply take turns on them.
            "rope.dimension_sections": [1, 1, 1, 0],
            "ssm.inner_size": options["value_heads"] * options["head_size"],
            "ssm.state_size": options["head_size"],
            "ssm.time_step_rank": options["value_heads"],
            "ssm.group_count": options["key_heads"],
        }
        if rope["rope_type"] != "default":
            metadata |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        if rope["rope_type"] == "yarn":
            metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if self.experts:
            metadata |= {"expert_feed_forward_length": self.mlp_size, "expert_shared_feed_forward_length": SMALL_MLP}
        return metadata

    def gguf_block(self, weights: Tensors, attention: bool) -> Tensors:
        block = gguf_mlp(weights) | {
            "attn_norm.weight": weights["input_layernorm.weight"],
            "post_attention_norm.weight": weights["post_attention_layernorm.weight"],
        }
        if shared := self._shared_expert(weights):
            block |= {f"ffn_{x}_shexp.weight": shared[f"shared_expert.{x}_proj.weight"] for x in ("gate", "up", "down")}
            block["ffn_gate_inp_shexp.weight"] = shared["shared_expert_gate.weight"][0]
        if attention:
            named = self._attention(weights).items()
            return block | {f"attn_{name.replace('o_proj', 'output').replace('_proj', '')}": x for name, x in named}
        mixer = {name.removeprefix("mixer."): tensor for name, tensor in weights.items()}
        keys = 2 * self.spec.options["key_heads"] * self.spec.options["head_size"]
        qkv, conv = mixer["in_proj_qkv.weight"], mixer["conv1d.weight"].squeeze(1)
        return block | {
            "attn_qkv.weight": torch.cat([qkv[:keys], self._tiled(qkv[keys:])]),
            "attn_gate.weight": self._tiled(mixer["in_proj_z.weight"]),
            "ssm_conv1d.weight": torch.cat([conv[:keys], self._tiled(conv[keys:])]),
            "ssm_alpha.weight": self._tiled(mixer["in_proj_a.weight"]),
            "ssm_beta.weight": self._tiled(mixer["in_proj_b.weight"]),
            "ssm_dt.bias": self._tiled(mixer["dt_bias"]),
            "ssm_a": -self._tiled(mixer["A_log"]).float().exp(),
            "ssm_norm.weight": mixer["norm.weight"],
            "ssm_out.weight": self._tiled(mixer["out_proj.weight"].T).T,
        }

    def gguf_unquantised(self) -> tuple[str, ...]:
        return ("attn_q.weight", "attn_k.weight") if self.bypasses_norm else ()

    def _tiled(self, tensor: Tensor) -> Tensor:
        """Reorders value heads along dim 0: llama.cpp gives head h the key head h % key_heads, not h // group."""
        key_heads = self.spec.options["key_heads"]
        group = self.spec.options["value_heads"] // key_heads
        return torch.unflatten(tensor, 0, (key_heads, group, -1)).transpose(0, 1).flatten(0, 2)

    def _attention(self, weights: Tensors) -> Tensors:
        """The softmax layer, with norms that multiply by their weights."""
        spec = self.spec
        if not self.kept:
            weights = null_attention(
                weights["input_layernorm.weight"], spec.hidden_size, spec.query_heads, spec.head_size
            )
        q, k, v, o = (weights[f"{name}_proj.weight"] for name in "qkvo")
        norm = torch.full((spec.head_size,), _NORM_BYPASS if self.bypasses_norm else 1.0)
        if self.bypasses_norm:
            q, k = (tensor.float() * (math.sqrt(self.teacher.rms_norm_eps) / _NORM_BYPASS) for tensor in (q, k))
        # Each head's query rows are followed by those of an output gate. Zeros make it sigmoid(0) = 1/2.
        heads = torch.unflatten(q, 0, (-1, spec.head_size))
        return {
            "q_proj.weight": torch.cat([heads, torch.zeros_like(heads)], dim=1).flatten(0, 1),
            "k_proj.weight": k,
            "v_proj.weight": v,
            "o_proj.weight": 2 * o,
            "q_norm.weight": weights.get("q_norm.weight", norm),
            "k_norm.weight": weights.get("k_norm.weight", norm),
        }

    def _shared_expert(self, weights: Tensors) -> Tensors:
        if not self.experts:
            return {}
        hidden = self.spec.hidden_size
        shapes = {
            "shared_expert.gate_proj.weight": (SMALL_MLP, hidden),
            "shared_expert.up_proj.weight": (SMALL_MLP, hidden),
            "shared_expert.down_proj.weight": (hidden, SMALL_MLP),
            "shared_expert_gate.weight": (1, hidden),
        }
        return {name: weights["mlp.gate.weight"].new_zeros(shape) for name, shape in shapes.items()}


def _store_norm(block: Tensors, norm: str, readers: list[str]) -> None:
    """The host stores a norm's weight w as w - 1, which bfloat16 would round by up to 0.002 however small w is.

    So a weight below 1/2 keeps only its mantissa, and its sign and power of two move into the maps that read it.
    """
    weight = block[norm].float()
    mantissa = torch.frexp(weight).mantissa.abs()
    kept = torch.where(weight >= 0.5, weight, mantissa.clamp(min=0.5))
    block[norm] = kept - 1
    for name in readers:
        block[name] = (block[name].float() * (weight / kept)).to(block[name].dtype)
