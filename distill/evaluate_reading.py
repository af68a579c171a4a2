"""What a model makes of some texts, kept on the host so that the model can leave the device before it is scored."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from torch.nn.functional import linear
from transformers import PreTrainedConfig, PreTrainedModel

from linconvert.convert.families import finish_logits


def _elements(device: torch.device) -> int:
    """How many hidden values a batch has, and how many logits a chunk: enough to keep the device busy."""
    return 2**26 if device.type == "cuda" else 2**22


@dataclass(frozen=True)
class Reading:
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


def _head(model: PreTrainedModel) -> tuple[Tensor, ...]:
    layer = model.get_output_embeddings()
    with align_module_device(layer):
        return tuple(tensor.detach().cpu() for tensor in (layer.weight, layer.bias) if tensor is not None)


@torch.no_grad()
def _final_hidden(model: PreTrainedModel, ids: Tensor, last: int) -> Tensor:
    hidden: Tensor = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    return hidden[:, -last - 1 : -1].to("cpu", copy=True)


def read(model: PreTrainedModel, ids: Tensor, device: torch.device, last: int | None = None) -> Reading:
    """The predictions of all of `ids` [texts, length] but the first token, or only those of the `last` tokens."""
    last = last or ids.shape[1] - 1
    rows = max(1, _elements(device) // (ids.shape[1] * model.config.hidden_size))
    hidden: list[Tensor] = []
    done = 0
    while done < len(ids):
        batch = ids[done : done + rows].to(device)
        try:
            hidden.append(_final_hidden(model, batch, last))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            rows = len(batch) // 2
        else:
            done += len(batch)
    return Reading(torch.cat(hidden), ids[:, -last:], _head(model), model.config)
