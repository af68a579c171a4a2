"""Perplexity, KL divergence from the teacher, and the error of each layer's attention output."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedConfig, PreTrainedModel

from linconvert.convert.families import finish_logits, student_family
from linconvert.linattn.modeling.attention import attention_modules


def _elements(device: torch.device) -> int:
    """How many hidden values a batch has, and how many logits a chunk: enough to keep the device busy."""
    return 2**26 if device.type == "cuda" else 2**22


@dataclass(frozen=True)
class Predictions:
    """A model's final hidden states, in host memory. Logits are made from them a chunk at a time."""

    hidden: Tensor
    """[texts, positions, hidden], after the final norm."""
    targets: Tensor
    """[texts, positions]: the token that follows each position."""
    head: tuple[Tensor, ...]
    """The output layer's weight, and its bias if it has one."""
    config: PreTrainedConfig

    def logits(self, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
        """Chunks of the flattened positions, with their float32 logits [chunk, vocabulary]."""
        head = [tensor.to(device) for tensor in self.head]
        hidden = self.hidden.flatten(0, 1)
        size = max(1, _elements(device) // len(head[0]))
        for first in range(0, len(hidden), size):
            chunk = slice(first, first + size)
            yield chunk, finish_logits(self.config, linear(hidden[chunk].to(device), *head)).float()

    def likeliest(self, device: torch.device) -> Tensor:
        """The greedy choice at each position: [texts, positions]."""
        return torch.cat([logits.argmax(-1) for _, logits in self.logits(device)]).cpu().view_as(self.targets)


def _text_model(model: PreTrainedModel) -> nn.Module:
    """Of a teacher or a student."""
    return model.get_submodule(student_family(model.config).base)


def _head(model: PreTrainedModel) -> tuple[Tensor, ...]:
    layer = model.get_output_embeddings()
    with align_module_device(layer):
        return tuple(tensor.detach().cpu() for tensor in (layer.weight, layer.bias) if tensor is not None)


@torch.no_grad()
def _final_hidden(model: PreTrainedModel, ids: Tensor, last: int) -> Tensor:
    hidden: Tensor = _text_model(model)(input_ids=ids, use_cache=False).last_hidden_state
    return hidden[:, -last - 1 : -1].to("cpu", copy=True)


def predict(model: PreTrainedModel, ids: Tensor, device: torch.device, last: int | None = None) -> Predictions:
    """The predictions of all of `ids` [texts, length] but the first token, or only those of the `last` tokens."""
    last = last or ids.shape[1] - 1
    batch_size = max(1, _elements(device) // (ids.shape[1] * model.config.get_text_config().hidden_size))
    hidden: list[Tensor] = []
    done = 0
    while done < len(ids):
        batch = ids[done : done + batch_size].to(device)
        try:
            hidden.append(_final_hidden(model, batch, last))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            batch_size = len(batch) // 2
        else:
            done += len(batch)
    return Predictions(torch.cat(hidden), ids[:, -last:], _head(model), model.config)


POSITION_BINS = 16


def token_scores(
    predictions: Predictions, device: torch.device, teacher: Predictions | None = None
) -> tuple[Tensor, Tensor]:
    """Each prediction's loss and its KL(teacher || model), in nats: both [texts, positions]."""
    targets = predictions.targets.flatten().to(device)
    losses, divergences = torch.zeros(2, len(targets), device=device)
    teacher_logits = teacher.logits(device) if teacher is not None else None
    for chunk, logits in predictions.logits(device):
        ours = logits.log_softmax(-1)
        losses[chunk] = -ours.gather(-1, targets[chunk, None])[:, 0]
        if teacher_logits is not None:
            theirs = next(teacher_logits)[1].log_softmax(-1)
            divergences[chunk] = (theirs.exp() * (theirs - ours)).sum(-1)
    return losses.view_as(predictions.targets).cpu(), divergences.view_as(predictions.targets).cpu()


def _perplexity(losses: Tensor) -> float:
    return float(losses.double().mean().exp())


def measure_perplexity(
    predictions: Predictions, device: torch.device, teacher: Predictions | None = None
) -> dict[str, Any]:
    """Perplexity in all and by position (keyed by each bin's last), and the mean KL: 0 without a teacher."""
    losses, divergences = token_scores(predictions, device, teacher)
    positions = losses.shape[1]
    width = math.ceil(positions / POSITION_BINS)
    return {
        "perplexity": _perplexity(losses),
        # Rounding can take the sum of a vanishing divergence just below zero.
        "kl": max(float(divergences.double().mean()), 0.0),
        "perplexity_by_position": {
            str(min(first + width, positions)): _perplexity(losses[:, first : first + width])
            for first in range(0, positions, width)
        },
    }


POSITIONS = 256
"""Only the end of the text is compared: there the most has left the window."""


@torch.no_grad()
def attention_outputs(model: PreTrainedModel, ids: Tensor, device: torch.device) -> Tensor:
    """[layers, positions, hidden] on the host, for the end of one text [length]."""
    positions = min(POSITIONS, len(ids) // 2)
    attentions = attention_modules(model)
    # A student prefills a long text in chunks.
    chunks: list[list[Tensor]] = [[] for _ in attentions]

    def record(into: list[Tensor], module: nn.Module, inputs: object, outputs: tuple[Tensor, ...]) -> None:
        into.append(outputs[0][0, -positions:].to("cpu", copy=True))

    with ExitStack() as hooks:
        for attention, into in zip(attentions, chunks, strict=True):
            hooks.enter_context(attention.register_forward_hook(partial(record, into)))
        _text_model(model)(input_ids=ids[None].to(device), use_cache=False)
    return torch.stack([torch.cat(layer)[-positions:] for layer in chunks])


def error_by_layer(outputs: Tensor, teacher: Tensor) -> list[float]:
    """Each layer's squared error over the teacher's mean square. It includes what earlier layers got wrong."""
    pairs = zip(outputs, teacher, strict=True)
    return [float((ours.float() - theirs).square().sum() / theirs.float().square().sum()) for ours, theirs in pairs]
