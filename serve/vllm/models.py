"""vLLM's own models, with their attention layers replaced."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.mistral import MistralForCausalLM
from vllm.model_executor.models.qwen2 import Qwen2ForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from linconvert.serve.runtime import page_bytes
from linconvert.serve.vllm.configs import spec_of
from linconvert.serve.vllm.layers import KeptLayer, MixerLayer


class Converted:
    """Meets vLLM's protocols `HasInnerState` and `IsHybrid`."""

    has_inner_state = True
    # Also with no layer kept: vLLM turns prefix caching on for hybrid models, and not for attention-free ones.
    is_hybrid = True
    model: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        spec = spec_of(vllm_config.model_config.hf_config)
        for layer, block in enumerate(self.model.layers):
            kind = MixerLayer if spec.mixed_heads(layer) else KeptLayer
            block.self_attn = kind(block.self_attn, spec, layer, vllm_config)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple[tuple[int]]:
        spec, dtype = spec_of(vllm_config.model_config.hf_config), vllm_config.model_config.dtype
        return ((max(page_bytes(spec, layer, dtype) for layer in range(len(spec.layers))),),)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype]:
        return (torch.uint8,)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any]:
        return (get_temporal_copy_spec,)

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: set[Any]) -> dict[Any, tuple[Any]]:
        return dict.fromkeys(mamba_types, cls.get_mamba_state_copy_func())


class ConvertedLlama(Converted, LlamaForCausalLM):  # type: ignore[misc]
    pass


class ConvertedMistral(Converted, MistralForCausalLM):  # type: ignore[misc]
    pass


class ConvertedQwen2(Converted, Qwen2ForCausalLM):  # type: ignore[misc]
    pass


class ConvertedQwen3(Converted, Qwen3ForCausalLM):  # type: ignore[misc]
    pass
