"""Converted models: vLLM's transformers backend builds the teacher, and its attention and RoPE are then replaced."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.transformers import TransformersForCausalLM, TransformersMoEForCausalLM

from linconvert.linattn.mixer import mixer_class
from linconvert.linattn.modeling.hooks import NoRotation
from linconvert.serve.configs import spec_of
from linconvert.serve.runtime import shard_weight
from linconvert.serve.vllm.attention import IMPLEMENTATION, ReplacedAttention, ServedAttention, pass_on_input
from linconvert.serve.vllm.layers import StateLayer
from linconvert.serve.vllm.startup import largest_page, teacher_of

_MIXER_WEIGHT = re.compile(r".*\.(?P<layer>\d+)\.\w+\.mixer\.(?P<name>.+)")


class _Converted(TransformersForCausalLM):  # type: ignore[misc]
    """Meets vLLM's protocols `HasInnerState` and `IsHybrid`."""

    has_inner_state = True
    # Also with no layer kept: vLLM turns prefix caching on for hybrid models, and not for attention-free ones.
    is_hybrid = True
    config: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.spec = spec = spec_of(self.config)
        paths = [path for path, module in self.named_modules() if isinstance(getattr(module, "attn", None), Attention)]
        if len(paths) != len(spec.layers):
            raise ValueError(f"the model has {len(paths)} attention layers, but its mixers have {len(spec.layers)}")
        for layer, path in enumerate(paths):
            attention = self.get_submodule(path)
            if spec.mixed_heads(layer) and mixer_class(spec).replaces == "attention":
                self.set_submodule(path, ReplacedAttention(attention, spec, layer, vllm_config))
                self.ignore_unexpected_prefixes.append(f"{path}.")
            else:
                attention.served = ServedAttention(attention, spec, layer, vllm_config)
                attention.register_forward_pre_hook(pass_on_input, with_kwargs=True)
        if hasattr(self.model, "rotary_emb"):
            self.model.rotary_emb = NoRotation()
        self.config._attn_implementation = IMPLEMENTATION
        _allow_fewer_blocks_than_sequences()

    def _patch_config(self) -> None:
        self.config = self.text_config = teacher_of(self.config)
        super()._patch_config()

    def _create_hf_to_vllm_mapper(self) -> None:
        # An export has no stale weights, and vLLM 0.32 would take GPT-2's c_attn.bias for the stale attn.bias.
        self.model._keys_to_ignore_on_load_unexpected = set()
        super()._create_hf_to_vllm_mapper()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Loads this rank's part of the mixers, and leaves the teacher's weights to vLLM."""
        states = {path: module for path, module in self.named_modules() if isinstance(module, StateLayer)}
        mixers = {state.mixer.layer: (path, state.mixer) for path, state in states.items() if state.mixer is not None}
        loaded: set[str] = set()

        def others() -> Iterator[tuple[str, Tensor]]:
            for full_name, weight in weights:
                if not (match := _MIXER_WEIGHT.fullmatch(full_name)):
                    yield full_name, weight
                elif (layer := int(match["layer"])) in mixers:
                    (path, mixer), name = mixers[layer], match["name"]
                    part = shard_weight(
                        self.spec, layer, name, weight, self.tp_group.rank_in_group, self.tp_group.world_size
                    )
                    mixer.state_dict()[name].copy_(part)
                    loaded.add(f"{path}.mixer.{name}")

        return set(super().load_weights(others())) | loaded

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple[tuple[int]]:
        return ((largest_page(vllm_config),),)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype]:
        return (torch.uint8,)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any]:
        return (get_temporal_copy_spec,)

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: set[Any]) -> dict[Any, tuple[Any]]:
        return dict.fromkeys(mamba_types, cls.get_mamba_state_copy_func())


class LinconvertForCausalLM(_Converted):
    pass


class LinconvertMoEForCausalLM(_Converted, TransformersMoEForCausalLM):  # type: ignore[misc]
    pass


@cache
def _allow_fewer_blocks_than_sequences() -> None:
    """vLLM will not capture CUDA graphs with fewer blocks than --max-num-seqs, which `limit_sequences` only estimates.

    Our dummy rows touch no block, and the scheduler runs no more requests than fit, so the rule is lifted.
    """
    resolve = CompilationConfig.resolve_cudagraph_mode_and_sizes

    @wraps(resolve)
    def resolve_for_any_count(*args: Any, **kwargs: Any) -> Any:
        return resolve(*args, **kwargs | {"max_num_reqs": None})

    CompilationConfig.resolve_cudagraph_mode_and_sizes = resolve_for_any_count
