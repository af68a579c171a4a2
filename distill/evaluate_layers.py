"""Where a model departs from its teacher: the error of each layer's attention output."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from linconvert.linattn.attention import attention_modules

POSITIONS = 256
"""Only the end of the text is compared: there the most has left the window."""


@torch.no_grad()
def attention_outputs(model: PreTrainedModel, ids: Tensor, device: torch.device) -> Tensor:
    """[layers, positions, hidden] on the host, for the end of one text [length]."""
    positions = min(POSITIONS, len(ids) // 2)
    attentions = attention_modules(model)
    # A student reads a long text in pieces.
    pieces: list[list[Tensor]] = [[] for _ in attentions]

    def record(into: list[Tensor], module: nn.Module, inputs: object, outputs: tuple[Tensor, ...]) -> None:
        into.append(outputs[0][0, -positions:].to("cpu", copy=True))

    with ExitStack() as hooks:
        for attention, into in zip(attentions, pieces, strict=True):
            hooks.enter_context(attention.register_forward_hook(partial(record, into)))
        model.base_model(input_ids=ids[None].to(device), use_cache=False)
    return torch.stack([torch.cat(layer)[-positions:] for layer in pieces])


def error_by_layer(outputs: Tensor, teacher: Tensor) -> list[float]:
    """Each layer's squared error over the teacher's mean square. It includes what earlier layers got wrong."""
    pairs = zip(outputs, teacher, strict=True)
    return [float((ours.float() - theirs).square().sum() / theirs.float().square().sum()) for ours, theirs in pairs]
