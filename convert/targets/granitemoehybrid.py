"""Mamba-2 conversions as GraniteMoeHybrid."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, silu

from linconvert.convert.targets.host import SMALL_MLP, Fields, Host, Tensors, gguf_mlp, null_attention

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")
_STORED_NAMES = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


class GraniteMoeHybrid(Host):
    title = "GraniteMoeHybrid"

    @property
    def heads(self) -> int:
        """Engines take the head size to be hidden / heads, so narrower heads are joined by query heads of zeros."""
        hidden = self.spec.hidden_size
        if self.kept:
            return hidden // self.spec.head_size
        return next((hidden // size for size in (128, 64, 32) if hidden % size == 0), 1)

    @property
    def head_size(self) -> int:
        return self.spec.hidden_size // self.heads

    @property
    def scale(self) -> float:
        return self.spec.layers[self.kept[0]].scale if self.kept else 1.0

    def _attention_refusal(self) -> str | None:
        spec = self.spec
        if self.has_qk_norm:
            return "its softmax layers have no norm on queries and keys"
        if 2 * len(self.rotation.frequencies) not in (0, spec.head_size):
            return "its RoPE covers the whole head"
        if spec.hidden_size % (spec.head_size * spec.kv_heads) or self.heads < spec.query_heads:
            return "its softmax heads must fill the hidden size exactly"
        return None

    def caveats(self) -> list[str]:
        grouped = "transformers before 5.23 loads this model, but gives wrong results: it lacks the norm by group."
        return [grouped] * (self.spec.options["groups"] > 1) + [
            "SGLang needs 0.5.23 or later: 0.5.17 loads this model, but adds its last residual twice."
        ]

    def serving_flags(self) -> dict[str, str]:
        return {"vLLM": "--mamba-ssm-cache-dtype float32", "SGLang": ""}

    def config(self, dtype: torch.dtype, tied: bool) -> Fields:
        options = self.spec.options
        return self.common_config(dtype, tied) | {
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "model_type": "granitemoehybrid",
            # transformers saves newer names for these, which SGLang refuses.
            "layer_types": ["attention" if attention else "mamba" for attention in self.is_attention],
            "num_attention_heads": self.heads,
            "attention_bias": self.has_bias,
            "attention_multiplier": self.scale,
            **self._multipliers(),
            "position_embedding_type": "rope" if self.rotation.frequencies else "nope",
            "normalization_function": "rmsnorm",
            "intermediate_size": self.mlp_size,
            "shared_intermediate_size": SMALL_MLP if self.experts else self.mlp_size,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.teacher.num_experts_per_tok if self.experts else 0,
            "mamba_n_heads": options["heads"],
            "mamba_d_head": options["head_size"],
            "mamba_n_groups": options["groups"],
            "mamba_d_state": options["state_size"],
            "mamba_d_conv": options["conv_size"],
            "mamba_expand": 2,
            "mamba_chunk_size": 256,
            "mamba_conv_bias": True,
            "mamba_proj_bias": False,
        }

    def block(self, weights: Tensors, attention: bool) -> Tensors:
        block = {name: tensor for name, tensor in weights.items() if "layernorm" in name}
        if attention:
            block |= {f"self_attn.{name}": tensor for name, tensor in self._attention(weights).items()}
        else:
            block |= {f"mamba.{name}": tensor for name, tensor in _mamba(weights).items()}
        if not self.experts:
            return block | {
                "shared_mlp.input_linear.weight": torch.cat([weights[f"mlp.{x}_proj.weight"] for x in ("gate", "up")]),
                "shared_mlp.output_linear.weight": weights["mlp.down_proj.weight"],
            }
        router, hidden = weights["mlp.gate.weight"], self.spec.hidden_size
        return block | {
            "block_sparse_moe.router.weight": router,
            "block_sparse_moe.experts.gate_up_proj": weights["mlp.experts.gate_up_proj"],
            "block_sparse_moe.experts.down_proj": weights["mlp.experts.down_proj"],
            "shared_mlp.input_linear.weight": router.new_zeros(2 * SMALL_MLP, hidden),
            "shared_mlp.output_linear.weight": router.new_zeros(hidden, SMALL_MLP),
        }

    def stored_name(self, name: str) -> str:
        for in_memory, stored in _STORED_NAMES.items():
            name = name.replace(in_memory, stored)
        return name

    def prepare_reference(self, model: nn.Module) -> None:
        """Before 5.23, transformers normalises a Mamba layer's whole width, and every engine each group."""

        def by_group(norm: nn.Module, inputs: tuple[Tensor, Tensor], _: Tensor) -> Tensor:
            groups = torch.unflatten(inputs[0] * silu(inputs[1]), -1, (self.spec.options["groups"], -1))
            normed = rms_norm(groups, groups.shape[-1:], eps=self.teacher.rms_norm_eps)
            return norm.get_parameter("weight") * normed.flatten(-2)

        for name, module in model.named_modules():
            if name.endswith(".mamba.norm") and not hasattr(module, "group_size"):
                module.register_forward_hook(by_group)

    def gguf_architecture(self) -> str:
        return "granitehybrid"

    def gguf_metadata(self) -> Fields:
        options, multipliers = self.spec.options, self._multipliers()
        kv_heads = self.spec.kv_heads if self.kept else 1
        return {
            "attention.head_count": self.heads,
            "attention.head_count_kv": [kv_heads * attention for attention in self.is_attention],
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            # YaRN scales both the queries and the keys.
            "attention.scale": self.scale * self.rotation.gain**2,
            "rope.dimension_count": self.head_size,
            # In this architecture, llama.cpp's switch for RoPE.
            "rope.scaling.finetuned": bool(self.rotation.frequencies),
            "embedding_scale": multipliers["embedding_multiplier"],
            "residual_scale": multipliers["residual_multiplier"],
            "logit_scale": multipliers["logits_scaling"],
            "ssm.inner_size": options["heads"] * options["head_size"],
            "ssm.state_size": options["state_size"],
            "ssm.time_step_rank": options["heads"],
            "ssm.group_count": options["groups"],
        }

    def gguf_block(self, weights: Tensors, attention: bool) -> Tensors:
        block = gguf_mlp(weights) | {
            "attn_norm.weight": weights["input_layernorm.weight"],
            "ffn_norm.weight": weights["post_attention_layernorm.weight"],
        }
        if attention:
            for name, tensor in self._attention(weights).items():
                if name[0] in "qk":
                    # llama.cpp rotates neighbouring dimensions, where transformers pairs the two halves of a head.
                    tensor = torch.unflatten(tensor, 0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)
                block[f"attn_{name.replace('o_proj', 'output').replace('_proj', '')}"] = tensor
            return block
        mamba = _mamba(weights)
        return block | {
            "ssm_in.weight": mamba["in_proj.weight"],
            "ssm_conv1d.weight": mamba["conv1d.weight"].squeeze(1),
            "ssm_conv1d.bias": mamba["conv1d.bias"],
            "ssm_dt.bias": mamba["dt_bias"],
            "ssm_a": -mamba["A_log"].float().exp().unsqueeze(1),
            "ssm_d": mamba["D"].unsqueeze(1),
            "ssm_norm.weight": mamba["norm.weight"].view(self.spec.options["groups"], -1),
            "ssm_out.weight": mamba["out_proj.weight"],
        }

    def gguf_extras(self) -> Tensors:
        """Any scaling of RoPE, as a divisor for each frequency."""
        if self.rope["rope_type"] == "default" or not self.rotation.frequencies:
            return {}
        scaled = torch.tensor(self.rotation.frequencies, dtype=torch.float64)
        plain = self.rope["rope_theta"] ** -(torch.arange(len(scaled), dtype=torch.float64) / len(scaled))
        return {"rope_freqs.weight": (plain / scaled).float()}

    def _multipliers(self) -> dict[str, float]:
        is_granite = self.teacher.model_type == "granite"
        return {name: float(getattr(self.teacher, name)) if is_granite else 1.0 for name in _MULTIPLIERS}

    def _attention(self, weights: Tensors) -> Tensors:
        spec = self.spec
        if not self.kept:
            return null_attention(weights["input_layernorm.weight"], spec.hidden_size, self.heads, self.head_size)

        def padded(tensor: Tensor) -> Tensor:
            """With heads of zeros at the end of each KV head's group, along the last dimension."""
            missing = (self.heads - spec.query_heads) // spec.kv_heads * spec.head_size
            return pad(torch.unflatten(tensor, -1, (spec.kv_heads, -1)), (0, missing)).flatten(-2)

        attention = {name: tensor for name, tensor in weights.items() if name[1:].startswith("_proj.")}
        attention["q_proj.weight"] = padded(weights["q_proj.weight"].T).T
        attention["o_proj.weight"] = padded(weights["o_proj.weight"])
        if self.has_bias:
            attention["q_proj.bias"] = padded(weights["q_proj.bias"])
            attention.setdefault("o_proj.bias", weights["q_proj.bias"].new_zeros(spec.hidden_size))
        return attention


def _mamba(weights: Tensors) -> Tensors:
    mamba = {name.removeprefix("mixer."): tensor for name, tensor in weights.items() if name.startswith("mixer.")}
    mamba["in_proj.weight"] = torch.cat([mamba.pop(f"in_proj_{part}.weight") for part in ("z", "xbc", "dt")])
    return mamba
