"""Sampling a large batch of long texts from a teacher, in lockstep and without ever waiting for the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel

FREE = -1
"""In a script: the teacher writes here, until it ends its turn."""
MIN_P = 0.01
"""Tokens less likely than this share of the best are dropped: small models derail on them."""
LOOP = 12
"""A text that has repeated this many of its own tokens may not repeat the next."""

_ATTENTION = "linconvert_sampling"
# cuDNN's attention would plan anew for every length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.inference_mode()
def sample(
    model: PreTrainedModel,
    scripts: Sequence[Sequence[int]],
    length: int,
    *,
    stops: Sequence[int],
    banned: Sequence[int],
    vocabulary: int,
    seed: int,
    device: torch.device,
    on_step: Callable[[int], None] = lambda _: None,
) -> Tensor:
    """[len(scripts), length] tokens. A script is given tokens and `FREE` turns; it starts given and ends free.

    A token of `stops` ends a turn and gives way to the script's next token. The last turn cannot end.
    """
    width = max(map(len, scripts)) + 1
    script = torch.tensor([[*row, *[FREE] * (width - len(row))] for row in scripts], device=device)
    last = torch.tensor([[len(row) - 1] for row in scripts], device=device)
    draws = torch.rand(length, len(scripts), 1, generator=torch.Generator().manual_seed(seed)).to(device)
    stop_ids, banned_ids = (torch.tensor(ids, dtype=torch.long, device=device) for ids in (stops, banned))
    tokens = script[:, :1].repeat(1, length)
    cursor, positions = torch.ones_like(last), torch.arange(length, device=device)[None]
    repeats = torch.zeros_like(tokens)
    with _preallocated(model, length) as cache, sdpa_kernel(_BACKENDS):
        for t in range(1, length):
            cache.position = t - 1
            logits = model(tokens[:, t - 1 : t], position_ids=positions[:, t - 1 : t], use_cache=False).logits
            logits = logits[:, -1, :vocabulary].float().index_fill(1, banned_ids, -torch.inf)
            logits[:, stop_ids] = logits[:, stop_ids].masked_fill(cursor == last, -torch.inf)
            logits.scatter_add_(1, tokens[:, :t], torch.where(repeats[:, :t] >= LOOP, -torch.inf, 0.0))
            drawn = _draw(logits, draws[t])
            ends = (drawn == stop_ids).any(1, keepdim=True) & (script.gather(1, cursor) == FREE) & (cursor < last)
            given = script.gather(1, cursor + ends)
            token = torch.where(given == FREE, drawn, given)
            cursor = cursor + ends + (given != FREE)
            # repeats[s] counts the tokens before s that equal the text's last ones.
            repeats[:, 1 : t + 1] = (repeats[:, :t] + 1) * (tokens[:, :t] == token)
            tokens[:, t : t + 1] = token
            on_step(t + 1)
    return tokens.cpu()


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """[B, 1] by the inverse of the distribution function, which takes one random number and not one per token."""
    odds = torch.threshold((logits - logits.amax(1, keepdim=True)).exp_(), MIN_P, 0).cumsum_(1)
    return torch.searchsorted(odds, uniform * odds[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)


class _Cache:
    """Every layer's keys and values, [B, Hkv, length, D], and attention for one new token over their filled part."""

    def __init__(self, length: int) -> None:
        self.length, self.position = length, 0
        self.layers: dict[nn.Module, Tensor] = {}

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        rows, heads, _, size = key.shape
        if module not in self.layers:
            self.layers[module] = value.new_empty(2, rows, heads, self.length, size)
        stored, end = self.layers[module], self.position + 1
        stored[0, :, :, end - 1 : end], stored[1, :, :, end - 1 : end] = key, value
        keys, values = stored[:, :, :, max(0, end - (options.get("sliding_window") or end)) : end]
        # A group's query heads pose as successive queries, so that its keys are read once.
        query, scale = query.reshape(rows, heads, -1, size).to(value.dtype), options.get("scaling")
        if cap := options.get("softcap"):
            scores = (query @ keys.mT).float() * (size**-0.5 if scale is None else scale)
            output = ((scores / cap).tanh() * cap).softmax(-1).to(value.dtype) @ values
        else:
            output = nn.functional.scaled_dot_product_attention(query, keys, values, scale=scale)
        return output.reshape(rows, 1, -1, size), None


@contextmanager
def _preallocated(model: PreTrainedModel, length: int) -> Iterator[_Cache]:
    """transformers' growing cache copies itself at every step, and its static one attends over its empty part."""
    cache, before = _Cache(length), model.config._attn_implementation
    AttentionInterface.register(_ATTENTION, cache.attend)
    model.config._attn_implementation = _ATTENTION
    try:
        yield cache
    finally:
        model.config._attn_implementation = before
        cache.layers.clear()
