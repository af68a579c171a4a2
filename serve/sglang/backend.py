"""Turns SGLang's description of a batch into `Requests`, once for all layers, and runs the layers on its pools."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.model_executor.forward_batch_info import mamba_track_aligned_len
from sglang.srt.runtime_context import mamba_cache_chunk_size
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import use_triton
from linconvert.linattn.mixer import SequenceMixer
from linconvert.serve.paged import PagedCache, paged_attention
from linconvert.serve.runtime import Requests, memory_in
from linconvert.serve.sglang.kernels import launch_copy_slots
from linconvert.serve.sglang.pools import PoolLayout


class Checkpoints(NamedTuple):
    """The slots that SGLang's prefix cache wants copies of, and where to. A negative target means no copy."""

    sources: Tensor
    targets: Tensor


class Segment(NamedTuple):
    """Some tokens of each request, for one call of a mixer."""

    requests: Requests
    tokens: Tensor | None = None
    """Their places in the batch, unless they are all of it."""
    checkpoints: Checkpoints | None = None
    """What to copy after them."""


class Metadata(NamedTuple):
    requests: Requests
    rows: Tensor
    """[requests]: each one's row in SGLang's table of tokens."""
    segments: list[Segment]
    """A mixer's state exists only at the end of a call, so a prefill stops where it must leave a checkpoint."""
    checkpoints: Checkpoints | None = None
    """What to copy after the last layer."""


class NoAttention(AttentionBackend):  # type: ignore[misc]
    """The softmax half that SGLang expects of a hybrid model. Kept heads run in `MixerBackend` instead."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids = runner.runner_ids

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Nothing to allocate: a graph computes its own metadata."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1


class MixerBackend(NoAttention):
    forward_metadata: Metadata

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        layout, router = PoolLayout(runner.model_config.hf_config), self.token_to_kv_pool.layer_router
        self.spec, self.device = layout.spec, torch.device(runner.device)
        self.pool = router.part_view(STATE_PART).mamba_cache.temporal[0].flatten(1).view(torch.uint8)
        self.pages = [self.pool[:, page] for page in layout.pages(runner.dtype)]
        self.memories = {
            index: memory_in(self.pages[index], block.spec, block.layer, runner.dtype)
            for index, block in enumerate(layout.blocks)
            if block.has_mixer
        }
        self.kept = layout.kept

    def shared_read_ends(self, fm: Any) -> SharedReadEnds:
        # Kept heads read the scheduler's table of tokens until the last layer.
        return SharedReadEnds.UNKNOWN if self.kept else super().shared_read_ends(fm)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """SGLang calls this for every batch. For decoding it becomes part of the CUDA graph."""
        slots = self.req_to_token_pool.get_mamba_indices(forward_batch.req_pool_indices).long()
        describe = self._decode if forward_batch.forward_mode.is_decode_or_idle() else self._prefill
        self.forward_metadata = describe(forward_batch, slots)

    def _decode(self, batch: Any, slots: Tensor) -> Metadata:
        # The rows that pad a graph have slot 0, which no request gets.
        requests = Requests(slots.masked_fill(slots == 0, -1), batch.seq_lens.long() - 1, None)
        checkpoints = None
        if batch.mamba_track_mask is not None:
            checkpoints = Checkpoints(slots, torch.where(batch.mamba_track_mask, batch.mamba_track_indices, -1))
        return Metadata(requests, batch.req_pool_indices, [Segment(requests)], checkpoints)

    def _prefill(self, batch: Any, slots: Tensor) -> Metadata:
        starts, lengths = list(batch.extend_prefix_lens_cpu), list(batch.extend_seq_lens_cpu)
        whole = self._prompts(starts, lengths, slots)
        tracked = batch.mamba_track_seqlens_cpu or ()
        if not any(end > 0 for end in tracked):
            return Metadata(whole, batch.req_pool_indices, [Segment(whole)])

        checkpoints = Checkpoints(slots, torch.where(batch.mamba_track_mask, batch.mamba_track_indices, -1))
        cuts = [
            mamba_track_aligned_len(end, start, mamba_cache_chunk_size()) if end > 0 else length
            for end, start, length in zip(tracked, starts, lengths, strict=True)
        ]
        if not (longer := [i for i, cut in enumerate(cuts) if cut < lengths[i]]):
            return Metadata(whole, batch.req_pool_indices, [Segment(whole)], checkpoints)
        before = torch.cat([torch.arange(length) < cut for length, cut in zip(lengths, cuts, strict=True)])
        rest = self._prompts(
            [starts[i] + cuts[i] for i in longer], [lengths[i] - cuts[i] for i in longer], slots[self._send(longer)]
        )
        segments = [
            Segment(self._prompts(starts, cuts, slots), self._send(before.nonzero()[:, 0]), checkpoints),
            Segment(rest, self._send((~before).nonzero()[:, 0])),
        ]
        return Metadata(whole, batch.req_pool_indices, segments)

    def _prompts(self, starts: list[int], lengths: list[int], slots: Tensor) -> Requests:
        end = max(start + length for start, length in zip(starts, lengths, strict=True))
        offsets, seen = self._send([0, *accumulate(lengths)]), self._send(starts)
        return Requests(slots[:0], slots[:0], Batch(offsets, sum(lengths), max(lengths), seen, slots, end), lengths)

    def _send(self, values: list[int] | Tensor) -> Tensor:
        """To the GPU, without waiting for the batch that it still runs."""
        on_host = torch.as_tensor(values)
        return on_host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else on_host

    def mix(self, block: int, mixer: SequenceMixer, x: Tensor, q: Any, k: Any, v: Any, sinks: Tensor | None) -> Tensor:
        """The mixer's output for the current batch, which has the shape of q or, without q, of x."""
        out, memory = torch.empty_like(x if q is None else q), self.memories[block]
        for requests, tokens, checkpoints in self.forward_metadata.segments:
            if tokens is None:
                requests.mix(mixer, memory, x, q, k, v, out, sinks)
            else:
                part, heads = out.new_empty(len(tokens), *out.shape[1:]), (q, k, v)
                q_part, k_part, v_part = (None if tensor is None else tensor[tokens] for tensor in heads)
                requests.mix(mixer, memory, x[tokens], q_part, k_part, v_part, part, sinks)
                out[tokens] = part
            _copy(self.pages[block], checkpoints)
        return out

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """Softmax attention [T, Hq, D] of a layer's kept heads, for the current batch."""
        place, metadata = self.kept[layer], self.forward_metadata
        # Looked up each time, since SGLang may size the KV pool only after it has built its back ends.
        buffers = self.kv_layers.read(place.pool_layer).kv()
        keys, values = (buffer.flatten(1)[:, None, place.channels].unflatten(2, k.shape[1:]) for buffer in buffers)
        cache = PagedCache(keys, values, self.req_to_token_pool.req_to_token)
        return paged_attention(q, k, v, cache, metadata.requests, self.spec, layer, rows=metadata.rows, sinks=sinks)

    def finish(self) -> None:
        """To be called after the last layer."""
        _copy(self.pool, self.forward_metadata.checkpoints)


def _copy(pages: Tensor, checkpoints: Checkpoints | None) -> None:
    if checkpoints is None:
        return
    if use_triton("auto", pages.device, pages.dtype):
        launch_copy_slots(pages.view(torch.int32), *checkpoints)
    else:
        wanted = checkpoints.targets >= 0
        pages[checkpoints.targets[wanted]] = pages[checkpoints.sources[wanted]]
