"""A host is a stock architecture whose layers compute exactly what a conversion's do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from linconvert.convert.checkpoint import Checkpoint
from linconvert.linattn.spec import Rotation, Spec

Tensors = dict[str, Tensor]
Fields = dict[str, Any]

# Pre-norm blocks with RMSNorm and a SwiGLU MLP, under Llama's names.
_LLAMA_LIKE = ("llama", "smollm3", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "granite")
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")
SMALL_MLP = 128
"""The width of a shared expert of zeros, which a host's MoE layer needs and the teacher lacks."""


@dataclass(frozen=True)
class Host(ABC):
    """One conversion in a stock architecture. It holds no weights, so `swap` can ask it before any exist."""

    teacher: PreTrainedConfig
    spec: Spec

    title: ClassVar[str]
    families: ClassVar[tuple[str, ...]] = _LLAMA_LIKE

    @property
    def kept(self) -> list[int]:
        """The layers that keep softmax."""
        return [i for i, layer in enumerate(self.spec.layers) if layer.kept]

    @property
    def is_attention(self) -> list[bool]:
        """For each of the host's blocks. Engines need an attention layer, so a model with none ends in one of zeros."""
        return [bool(layer.kept) for layer in self.spec.layers] + [True] * (not self.kept)

    @property
    def experts(self) -> int:
        return int(getattr(self.teacher, "num_local_experts", 0) or getattr(self.teacher, "num_experts", 0))

    @property
    def mlp_size(self) -> int:
        """The width of the MLP, or of one expert."""
        return int(getattr(self.teacher, "moe_intermediate_size", None) or self.teacher.intermediate_size)

    @property
    def rotation(self) -> Rotation:
        """The RoPE of the kept layers."""
        return self.spec.rotations[self.spec.layers[self.kept[0]].rotation] if self.kept else Rotation()

    @property
    def rope(self) -> Fields:
        """The same, as a config states it."""
        return dict(self.teacher.rope_parameters) if self.kept else {"rope_type": "default", "rope_theta": 10000.0}

    @property
    def has_bias(self) -> bool:
        """Whether the kept layers' projections have one."""
        biased = self.teacher.model_type == "qwen2" or getattr(self.teacher, "attention_bias", False)
        return bool(self.kept and biased)

    @property
    def has_qk_norm(self) -> bool:
        return bool(self.kept) and self.teacher.model_type in ("qwen3", "qwen3_moe")

    def refusal(self) -> str | None:
        """Why this host cannot hold the model exactly, if it cannot."""
        teacher, layers = self.teacher, [self.spec.layers[i] for i in self.kept]
        if teacher.model_type not in self.families:
            return f"a {teacher.model_type} model is not of its form"
        if teacher.hidden_act != "silu" or getattr(teacher, "mlp_bias", False):
            return "its MLP is a SwiGLU without biases"
        has_dense = getattr(teacher, "mlp_only_layers", None) or getattr(teacher, "decoder_sparse_step", 1) != 1
        if self.experts and (has_dense or not getattr(teacher, "norm_topk_prob", True)):
            return "it needs experts in every layer, and a router that renormalises its choice"
        if any(len(layer.kept) < self.spec.kv_heads for layer in layers):
            return "it keeps whole layers, not single heads"
        if any(layer.reach for layer in layers):
            return "its softmax layers have no sliding window"
        if len({(layer.rotation, layer.scale) for layer in layers}) > 1:
            return "its softmax layers all have the same RoPE"
        if self.rope["rope_type"] not in _STATIC_ROPE:
            return f"engines do not all compute {self.rope['rope_type']} RoPE in it"
        return self._attention_refusal() if layers else None

    def gguf_refusal(self) -> str | None:
        """Why llama.cpp would compute the model wrongly, although other engines would not."""
        return None

    def spacing_warnings(self, undecided: bool = False) -> list[str]:
        """Which engines refuse this pattern of kept layers, or may refuse one that is still `undecided`."""
        return []

    def common_config(self, dtype: torch.dtype, tied: bool) -> Fields:
        """Every key is written, since engines with config classes of their own have other defaults."""
        copied = ("vocab_size", "hidden_size", "rms_norm_eps", "bos_token_id", "eos_token_id", "pad_token_id")
        return {name: getattr(self.teacher, name, None) for name in copied} | {
            "dtype": str(dtype).removeprefix("torch."),
            "tie_word_embeddings": tied,
            "hidden_act": "silu",
            "num_hidden_layers": len(self.is_attention),
            "num_key_value_heads": self.spec.kv_heads if self.kept else 1,
            "max_position_embeddings": self.spec.context,
            "rope_parameters": self.rope,
            "rope_theta": self.rope["rope_theta"],
            "attention_dropout": 0.0,
            "use_cache": True,
        }

    @abstractmethod
    def _attention_refusal(self) -> str | None:
        """What the host's softmax layers lack."""

    @abstractmethod
    def caveats(self) -> list[str]:
        """Sentences on the engines and settings that would not run the model rightly, for the terminal and the card."""

    @abstractmethod
    def serving_flags(self) -> dict[str, str]:
        """The flags that the model needs, for each engine that serves it."""

    @abstractmethod
    def config(self, dtype: torch.dtype, tied: bool) -> Fields:
        """The contents of config.json."""

    @abstractmethod
    def block(self, weights: Tensors, attention: bool) -> Tensors:
        """One block's weights under the host's names in memory, from `read_block`'s."""

    def final_norm(self, weight: Tensor) -> Tensor:
        return weight

    def stored_name(self, name: str) -> str:
        """A weight's name in files, where that is not its name in memory."""
        return name

    def prepare_reference(self, model: nn.Module) -> None:  # noqa: B027
        """Makes the installed transformers' model compute what the engines do."""

    @abstractmethod
    def gguf_architecture(self) -> str: ...

    @abstractmethod
    def gguf_metadata(self) -> Fields:
        """The keys under the architecture's name that are the host's own."""

    @abstractmethod
    def gguf_block(self, weights: Tensors, attention: bool) -> Tensors:
        """One block's weights under llama.cpp's names, from `read_block`'s."""

    def gguf_extras(self) -> Tensors:
        """Tensors outside the blocks, beyond the embeddings, the final norm and the head."""
        return {}

    def gguf_unquantised(self) -> tuple[str, ...]:
        """Names within a block that quantisation or float16 would destroy."""
        return ()


def read_block(student: Checkpoint, host: Host, index: int) -> Tensors:
    """A block's weights with fused projections taken apart, by short names such as "q_proj.weight" and "mixer.D".

    The block after the last is the one of zeros. It has no attention weights: a host makes those in its own shape.
    """
    is_null = index == len(host.spec.layers)
    prefix = f"model.layers.{index - is_null}."
    names = [name for name in student.layouts if name.startswith(prefix) and not (is_null and ".self_attn." in name)]
    weights = {name.removeprefix(prefix).removeprefix("self_attn."): student.read(name) for name in names}
    if is_null:
        weights = {name: torch.full_like(tensor, "layernorm" in name) for name, tensor in weights.items()}
    if (fused := weights.pop("qkv_proj.weight", None)) is not None:
        heads = (host.spec.query_heads, host.spec.kv_heads, host.spec.kv_heads)
        parts = fused.split([count * host.spec.head_size for count in heads])
        weights |= {f"{name}_proj.weight": part for name, part in zip("qkv", parts, strict=True)}
    if (fused := weights.pop("mlp.gate_up_proj.weight", None)) is not None:
        weights["mlp.gate_proj.weight"], weights["mlp.up_proj.weight"] = fused.chunk(2)
    return weights


def null_attention(like: Tensor, hidden: int, heads: int, head_size: int) -> Tensors:
    """Projections of zeros, with one KV head."""
    queries = heads * head_size
    shapes = {"q": (queries, hidden), "k": (head_size, hidden), "v": (head_size, hidden), "o": (hidden, queries)}
    return {f"{name}_proj.weight": like.new_zeros(shape) for name, shape in shapes.items()}


def gguf_mlp(weights: Tensors) -> Tensors:
    """The MLP or the routed experts of `read_block`'s weights, under llama.cpp's names."""
    if "mlp.gate.weight" not in weights:
        return {f"ffn_{name}.weight": weights[f"mlp.{name}_proj.weight"] for name in ("gate", "up", "down")}
    gate, up = weights["mlp.experts.gate_up_proj"].chunk(2, dim=1)
    experts = {"ffn_gate_exps.weight": gate, "ffn_up_exps.weight": up}
    return experts | {
        "ffn_down_exps.weight": weights["mlp.experts.down_proj"],
        "ffn_gate_inp.weight": weights["mlp.gate.weight"],
    }
