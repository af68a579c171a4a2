"""Turns vLLM's description of a batch into `Requests`, once for all layers."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.linear_attn import LinearAttentionBackend
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor, split_decodes_and_prefills
from vllm.v1.kv_cache_interface import MambaSpec

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import use_triton
from linconvert.serve.runtime import Requests


def _prompts(batch: CommonAttentionMetadata, slots: Tensor, first: int) -> Batch:
    """The requests from number `first` on."""
    last = batch.num_reqs
    on_host = batch.query_start_loc_cpu[first : last + 1]
    offsets = batch.query_start_loc[first : last + 1] - int(on_host[0])
    starts = batch.seq_lens[first:last] - offsets.diff()
    tokens, longest = int(on_host[-1] - on_host[0]), int(on_host.diff().max())
    return Batch(offsets, tokens, longest, starts, slots[first:last], batch.max_seq_len)


class RequestsBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    reorder_batch_threshold = 1

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: MambaSpec) -> AttentionCGSupport:
        # The torch step reads slots and positions on the host.
        kernels = use_triton("auto", vllm_config.device_config.device, vllm_config.model_config.dtype)
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if kernels else AttentionCGSupport.NEVER

    def __init__(
        self, kv_cache_spec: MambaSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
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
    ) -> Requests:
        batch = common_attn_metadata
        mode = self.vllm_config.cache_config.mamba_cache_mode
        slots = mamba_get_block_table_tensor(batch.block_table_tensor, batch.seq_lens, self.kv_cache_spec, mode)[:, 0]
        decodes, prefills, _, _ = split_decodes_and_prefills(batch)
        lengths = batch.seq_lens[:decodes]
        return Requests(
            self.slots[:decodes].copy_(slots[:decodes].masked_fill(lengths == 0, -1)),
            self.positions[:decodes].copy_((lengths - 1).clamp(min=0)),
            _prompts(batch, slots, decodes) if prefills else None,
        )


class MixerBackend(LinearAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_builder_cls() -> type[RequestsBuilder]:
        return RequestsBuilder
