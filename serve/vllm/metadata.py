"""Turns vLLM's description of a batch into `Requests`, once for all the layers that share a block table."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImplBase,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.linear_attn import LinearAttentionBackend
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.kv_cache_interface import KVCacheSpec

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import use_triton
from linconvert.serve.configs import spec_of
from linconvert.serve.runtime import Requests, decodes_in_graphs

_NULL_BLOCK = 0
"""vLLM's padding and dummy requests point here."""


class Metadata(NamedTuple):
    requests: Requests
    block_table: Tensor
    """[requests, blocks]"""


class MetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    reorder_batch_threshold = 1

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec) -> AttentionCGSupport:
        # Without kernels, a step reads slots and positions on the host.
        model = vllm_config.model_config
        kernels = use_triton("auto", vllm_config.device_config.device, model.dtype)
        kernels = kernels and decodes_in_graphs(spec_of(model.hf_config))
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if kernels else AttentionCGSupport.NEVER

    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        rows = max(
            vllm_config.scheduler_config.max_num_seqs, vllm_config.compilation_config.max_cudagraph_capture_size or 0
        )
        # A CUDA graph replays reads from these very addresses.
        self.slots = torch.empty(rows, dtype=torch.long, device=device)
        self.positions = torch.empty_like(self.slots)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        lengths, table = batch.seq_lens[: batch.num_reqs], batch.block_table_tensor
        last = (lengths - 1).clamp(min=0).long()
        # The running state is in the block of the last token. Without prefix caching, one block spans all tokens.
        slots = table[: batch.num_reqs].gather(1, (last // self.kv_cache_spec.block_size).unsqueeze(1))[:, 0]
        decodes, prefills, _, _ = split_decodes_and_prefills(batch)
        padding = (lengths == 0) | (slots == _NULL_BLOCK)
        step_slots = self.slots[:decodes].copy_(slots.masked_fill(padding, -1)[:decodes])
        positions = self.positions[:decodes].copy_(last[:decodes])
        if not prefills:
            return Metadata(Requests(step_slots, positions, None), table)

        rows = slice(decodes, batch.num_reqs + 1)
        counts = batch.query_start_loc_cpu[rows].diff().tolist()
        offsets = (batch.query_start_loc[rows] - int(batch.query_start_loc_cpu[decodes])).long()
        # Prompts that all begin here need not read their pages, and short ones need no clamped RoPE distances.
        bounds = batch.seq_lens_cpu_upper_bound
        ends = [batch.max_seq_len] * prefills if bounds is None else bounds[decodes : batch.num_reqs].tolist()
        starts = None if ends == counts else lengths[decodes:] - offsets.diff()
        prompts = Batch(offsets, sum(counts), max(counts), starts, slots[decodes:].long(), max(ends))
        return Metadata(Requests(step_slots, positions, prompts, counts), table)


class StateBackend(LinearAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder


class _NoKernels(AttentionImplBase):  # type: ignore[misc]
    """vLLM's attention layer wants an implementation, which ours never calls."""

    def __init__(self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *args: Any) -> None:
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads


class PagedBackend(AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[_NoKernels]:
        return _NoKernels

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder
