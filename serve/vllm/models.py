"""Converted models: vLLM's transformers backend builds the teacher, and its attention and RoPE are then replaced."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationConfig, VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.transformers import TransformersForCausalLM, TransformersMoEForCausalLM

from linconvert.serve.hooks import WholeModule, switch_over, take_over
from linconvert.serve.teacher import RECURRENT_MODULES, blocks_of, load_mixers
from linconvert.serve.vllm.attention import ServedAttention, remove_native_layer
from linconvert.serve.vllm.layers import MixerLayer, StateLayer
from linconvert.serve.vllm.startup import pages_of, teacher_of


class _Converted(TransformersForCausalLM):  # type: ignore[misc]
    """Meets vLLM's protocols `HasInnerState` and `IsHybrid`."""

    has_inner_state = True
    # Also with no layer kept: vLLM turns prefix caching on for hybrid models, and not for attention-free ones.
    is_hybrid = True
    config: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        blocks, self.states = blocks_of(self.config), self._make_states(vllm_config)
        for index, block in enumerate(blocks):
            path, state = self.attention_fusers[index][0], self.states.get(index)
            attention = self.get_submodule(path)
            if state is not None and block.is_replaced:
                remove_native_layer(attention, vllm_config)
                self.set_submodule(path, WholeModule(state, block.recurrent))
            else:
                take_over(attention, ServedAttention(attention, block, state, vllm_config))
        switch_over(self.model)
        _allow_fewer_blocks_than_sequences()

    def _make_states(self, config: VllmConfig) -> dict[int, MixerLayer]:
        """This rank's mixers, by block."""
        blocks, pages, states = blocks_of(self.config), pages_of(config), dict[int, MixerLayer]()

        def arguments(index: int) -> tuple[Any, int, VllmConfig, str]:
            spec = blocks[index].shard(self.tp_group.rank_in_group, self.tp_group.world_size)
            return spec, blocks[index].layer, config, f"{self.attention_fusers[index][0]}.attn.state"

        for first, *others in pages.blocks:
            states[first] = owner = StateLayer(*arguments(first), pages.size)
            states |= {index: owner.share_with(MixerLayer(*arguments(index))) for index in others}
        return states

    def _create_attention_instances(self, prefix: str = "") -> None:
        """vLLM wants attention in every block, so a hybrid teacher's recurrent modules pose as that until replaced."""
        _, fuser = next(iter(self.attention_fusers.values()))
        for path, module in self.named_modules():
            if path.endswith(RECURRENT_MODULES):
                self.attention_fusers[module.layer_idx] = path, replace(fuser, scale_expr=None)
        super()._create_attention_instances(prefix)

    def _patch_config(self) -> None:
        self.config = self.text_config = teacher_of(self.config)
        super()._patch_config()

    def _create_hf_to_vllm_mapper(self) -> None:
        # An export has no stale weights, and vLLM 0.32 would take GPT-2's c_attn.bias for the stale attn.bias.
        self.model._keys_to_ignore_on_load_unexpected = set()
        super()._create_hf_to_vllm_mapper()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Loads this rank's part of the mixers, and leaves the teacher's weights to vLLM."""
        mixers = {index: state.mixer for index, state in self.states.items() if state.mixer is not None}
        paths, own = {module: path for path, module in self.named_modules()}, set[tuple[int, str]]()
        others = load_mixers(weights, self.config, mixers, own, self.tp_group.rank_in_group, self.tp_group.world_size)
        return set(super().load_weights(others)) | {f"{paths[mixers[index]]}.{name}" for index, name in own}

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple[tuple[int]]:
        return ((pages_of(vllm_config).size,),)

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
