"""Sampling a large batch of long texts from a teacher, in lockstep and without ever waiting for the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from linconvert.data.teacher.cache import Cursor, cache_keyword, decodes_statically, static_cache, static_decoding
from linconvert.linattn.common.backend import use_triton
from linconvert.linattn.modeling.cuda_graph import GraphedStep

FREE = -1
"""In a script: the teacher writes here, until it ends its turn."""
MIN_P = 0.01
"""Tokens less likely than this fraction of the best are dropped: small models derail on them."""
LOOP = 12
"""A text that has repeated this many of its own tokens may not repeat the next."""

# cuDNN's attention would plan anew for every length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.no_grad()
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
    script = torch.tensor([[*tokens, *[FREE] * (width - len(tokens))] for tokens in scripts], device=device)
    last = torch.tensor([[len(tokens) - 1] for tokens in scripts], device=device)
    draws = torch.rand(length, len(scripts), 1, generator=torch.Generator().manual_seed(seed)).to(device)
    stop_ids, banned_ids = (torch.tensor(ids, dtype=torch.long, device=device) for ids in (stops, banned))
    tokens = script[:, :1].repeat(1, length)
    cursor, positions = torch.ones_like(last), torch.arange(length, device=device)
    repeats = torch.zeros_like(tokens)
    filled = Cursor(torch.zeros(1, dtype=torch.long, device=device))
    static = decodes_statically(model)
    cache = static_cache(model, length, filled.position) if static else DynamicCache(config=model.config)
    cached: dict[str, Any] = {cache_keyword(model): cache, "use_cache": True} | ({"cursor": filled} if static else {})

    def write(last_position: Tensor) -> None:
        """The token after `last_position` [1]. Shapes are fixed and changes are in place, as a CUDA graph needs."""
        filled.position.copy_(last_position)
        logits = model(tokens.index_select(1, last_position), position_ids=last_position[None], **cached).logits
        logits = logits[:, -1, :vocabulary].float().index_fill(1, banned_ids, -torch.inf)
        logits.index_copy_(1, stop_ids, logits.index_select(1, stop_ids).masked_fill(cursor == last, -torch.inf))
        logits.scatter_add_(
            1, tokens, torch.zeros_like(tokens, dtype=logits.dtype).masked_fill_(repeats >= LOOP, -torch.inf)
        )
        drawn = _draw(logits, draws.index_select(0, last_position + 1)[0])
        ends = (drawn == stop_ids).any(1, keepdim=True) & (script.gather(1, cursor) == FREE) & (cursor < last)
        given = script.gather(1, cursor + ends)
        token = torch.where(given == FREE, drawn, given)
        cursor.add_(ends).add_(given != FREE)
        # repeats[s] counts the tokens before s that equal the text's last ones.
        repeats[:, 1:] = ((repeats + 1) * ((tokens == token) & (positions <= last_position)))[:, :-1]
        tokens.index_copy_(1, last_position + 1, token)

    # Offloaded weights come from the host at every step.
    resident = all(parameter.device.type == device.type for parameter in model.parameters())
    step = GraphedStep(write, device) if static and resident and use_triton("auto", device, model.dtype) else write
    with static_decoding(model) if static else nullcontext(), sdpa_kernel(ATTENTION_BACKENDS):
        for t in range(1, length):
            filled.end = t
            # A recurrent layer takes its first token by another path, which must not serve as the graph's warm-up.
            (step if t > 1 else write)(last_position=positions[t - 1 : t])
            on_step(t + 1)
    return tokens.cpu()


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """[B, 1] by the inverse of the distribution function, which takes one random number and not one per token."""
    odds = torch.threshold((logits - logits.amax(1, keepdim=True)).exp_(), MIN_P, 0).cumsum_(1)
    return torch.searchsorted(odds, uniform * odds[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
