"""Greedy replies to many long prompts, in as little time as the device allows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicCache, DynamicLayer

from linconvert.common.devices import free_memory
from linconvert.convert.families import teacher_spec
from linconvert.convert.folder import SPEC_KEY
from linconvert.data.teacher.cache import cache_keyword, decodes_statically, static_cache
from linconvert.data.teacher.sampling import ATTENTION_BACKENDS
from linconvert.linattn.modeling.cache import cache_bytes, teacher_cache_bytes
from linconvert.linattn.spec import Spec

CHECK_EVERY = 8
"""Steps between two looks at the text, each of which waits for the device."""
MOST_ROWS = 64
CACHE_FRACTION = 0.6
"""Of the free memory."""


class Request(NamedTuple):
    prompt: list[int]
    limit: int
    """The most tokens of its reply."""
    is_enough: Callable[[str], bool] = lambda text: False
    """Whether a reply may stop, because more text would not change its score."""


class Reply(NamedTuple):
    text: str
    ended: bool
    """Whether the model wrote an end token."""


class _Batch:
    """Requests, and what has been written for them."""

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, requests: Sequence[Request]) -> None:
        ends = model.generation_config.eos_token_id
        self.ends = torch.tensor(tokenizer.eos_token_id if ends is None else ends).flatten().tolist()
        self.tokenizer, self.requests = tokenizer, requests
        self.width, self.steps = max(len(r.prompt) for r in requests), max(r.limit for r in requests)
        self.replies: dict[int, Reply] = {}
        """Those that are finished."""

    def read(self, written: Tensor) -> list[int]:
        """Takes all new tokens so far [requests, steps]. Returns the rows that must go on."""
        for row, (request, tokens) in enumerate(zip(self.requests, written.tolist(), strict=True)):
            if row not in self.replies:
                end = next((i for i, token in enumerate(tokens[: request.limit]) if token in self.ends), None)
                text = str(self.tokenizer.decode(tokens[: request.limit][:end], skip_special_tokens=True))
                if end is not None or len(tokens) >= request.limit or request.is_enough(text):
                    self.replies[row] = Reply(text, end is not None)
        return [row for row in range(len(self.requests)) if row not in self.replies]


def _generate(model: Any, batch: _Batch) -> None:
    """Any model can do this. A student skips the padding, and decodes from a CUDA graph."""
    prompts, pad = [request.prompt for request in batch.requests], batch.ends[0]
    ids = torch.tensor([[pad] * (batch.width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.arange(batch.width, 0, -1) <= torch.tensor([len(prompt) for prompt in prompts])[:, None]

    def all_done(text: Tensor, scores: object, **_: object) -> Tensor:
        written = text[:, batch.width :]
        done = written.shape[1] % CHECK_EVERY == 0 and not batch.read(written)
        return torch.full((len(text),), done, device=text.device)

    text = model.generate(
        ids,
        attention_mask=mask.long().to(ids.device),
        max_new_tokens=batch.steps,
        stopping_criteria=[all_done],
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=batch.ends,
        pad_token_id=pad,
    )
    batch.read(text[:, batch.width :])


def _prefill_apart(model: Any, batch: _Batch) -> None:
    """For a softmax teacher, whose padded batch would need a dense mask and copy its cache at every step.

    Each prompt is read alone into its row of one static cache. Rows leave that cache as they finish.
    """
    device, rows, room = model.device, len(batch.requests), batch.width + batch.steps
    slot = torch.tensor([batch.width], device=device)
    cache, keyword = static_cache(model, room, slot), cache_keyword(model)
    layers: list[Any] = cache.layers
    written = torch.zeros(rows, batch.steps, dtype=torch.long, device=device)
    for row, request in enumerate(batch.requests):
        own: Any = DynamicCache(config=model.config)
        ids = torch.tensor([request.prompt], device=device)
        written[row, 0] = model(ids, use_cache=True, logits_to_keep=1, **{keyword: own}).logits[0, -1].argmax()
        for layer, filled in zip(layers, own.layers, strict=True):
            if row == 0:
                # Sized by a first write, and zeroed, since a masked NaN would still spread.
                for stored in layer.update(
                    *(x[:, :, :1].expand(rows, -1, -1, -1) for x in (filled.keys, filled.values))
                ):
                    stored.zero_()
            layer.keys[row, :, : ids.shape[1]], layer.values[row, :, : ids.shape[1]] = filled.keys[0], filled.values[0]

    positions = torch.tensor([[len(request.prompt)] for request in batch.requests], device=device)
    unseen = torch.arange(room, device=device) >= positions
    mask = torch.zeros_like(unseen, dtype=model.dtype).masked_fill(unseen, -torch.inf)[:, None, None]
    live = torch.arange(rows, device=device)
    for step in range(1, batch.steps):
        if step % CHECK_EVERY == 0:
            if not (going := batch.read(written[:, :step])):
                return
            if len(kept := torch.isin(live, live.new_tensor(going)).nonzero()[:, 0]) < len(live):
                cache.batch_select_indices(kept)
                live, mask, positions = live[kept], mask[kept], positions[kept]
        mask.index_fill_(3, slot, 0)
        inputs = {"attention_mask": mask, "position_ids": positions + step - 1, keyword: cache}
        written[live, step] = model(written[live, step - 1 : step], use_cache=True, **inputs).logits[:, -1].argmax(-1)
        slot += 1
    batch.read(written)


def _is_plain_softmax(model: PreTrainedModel) -> bool:
    """Whether every layer sees the whole text through one mask, and all weights are on the device."""
    if hasattr(model.config, SPEC_KEY) or not decodes_statically(model):
        return False
    resident = all(parameter.device == model.device for parameter in model.parameters()) and model.device.type != "meta"
    return resident and all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)


def _batches(model: PreTrainedModel, requests: Sequence[Request]) -> Iterator[list[int]]:
    """Indices of requests. They are sorted by their limit first, so that a batch finishes together."""
    stored = getattr(model.config, SPEC_KEY, None)
    spec, size = (Spec.from_dict(stored), cache_bytes) if stored else (teacher_spec(model.config), teacher_cache_bytes)
    room = CACHE_FRACTION * free_memory(model.device)
    waiting = sorted(range(len(requests)), key=lambda i: (requests[i].limit, len(requests[i].prompt)), reverse=True)
    while waiting:
        longest = max(len(requests[i].prompt) for i in waiting[:MOST_ROWS]) + requests[waiting[0]].limit
        rows = max(1, min(MOST_ROWS, int(room // size(spec, longest, model.dtype))))
        yield waiting[:rows]
        del waiting[:rows]


@torch.no_grad()
def greedy_replies(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, requests: Sequence[Request]
) -> list[Reply]:
    decode, replies = _prefill_apart if _is_plain_softmax(model) else _generate, dict[int, Reply]()
    with sdpa_kernel(ATTENTION_BACKENDS):
        for indices in _batches(model, requests):
            decode(model, batch := _Batch(model, tokenizer, [requests[i] for i in indices]))
            replies |= {index: batch.replies[row] for row, index in enumerate(indices)}
    return [replies[index] for index in range(len(requests))]
