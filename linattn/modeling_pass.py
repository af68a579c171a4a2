"""Reads a padding mask, position ids and the cache's counts once a pass, for all layers to share."""

from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from .batch import Batch


@dataclass(eq=False)
class Pass:
    """What each column of the [rows, columns] input is. Padding has no position and reaches no mixer."""

    positions: Tensor
    """[rows, columns]: counted in real tokens from the start of each document."""
    end: int | None
    """More than any position. None inside a captured or compiled step, where the host cannot know."""
    batch: Batch | None = None
    """The real tokens, packed. None in a decoding step."""
    slots: Tensor | None = None
    """[rows], in a decoding step: the row's number, or -1 for padding."""
    real: Tensor | None = None
    """[rows, columns] bool, if there may be padding."""
    index: Tensor | None = None
    """[tokens]: where the packed tokens stand in the flattened input, if there is padding."""
    documents: Tensor | None = None
    """[rows, columns]: each token's document, if some row has several."""
    starts: Tensor | None = None
    """[rows]: the real tokens that the cache already holds, if there are any."""
    copies: dict[torch.device, "Pass"] = field(default_factory=dict, repr=False)

    @classmethod
    def dense(cls, rows: int, columns: int, device: torch.device) -> "Pass":
        """Fresh rows of one document each, without padding."""
        positions = torch.arange(columns, device=device).expand(rows, columns)
        return cls(positions, columns, Batch.dense(rows, columns, device))

    @classmethod
    def step(cls, real: Tensor | None, seen: Tensor, end: int | None) -> "Pass":
        """One column after `seen` [rows] tokens. Nothing waits for the device."""
        slots = torch.arange(len(seen), device=seen.device)
        if real is not None:
            slots = torch.where(real[:, 0], slots, -1)
        return cls(seen.unsqueeze(1).clone(), end, slots=slots, real=real)

    @classmethod
    def read(cls, real: Tensor, position_ids: Tensor | None, seen: Tensor | None) -> "Pass":
        """Any input, for one host synchronisation. A document begins wherever `position_ids` start again."""
        counts = real.cumsum(1)
        begins = real & (counts == 1)
        if position_ids is not None:
            begins = begins | _restarts(real, position_ids)
        offsets = counts - torch.where(begins, counts, 0).cummax(1).values
        starts = counts.new_zeros(len(real)) if seen is None else seen.clone()
        positions = offsets + starts.unsqueeze(1)

        lengths = counts[:, -1]
        summary = [lengths.sum(), begins.sum(), begins.sum(1).max(), offsets.max(), positions.max(), starts.max()]
        tokens, documents, most_in_a_row, last_offset, last_position, continued = torch.stack(summary).tolist()

        packed, padded = most_in_a_row > 1, tokens < real.numel()
        cu_seqlens = pad(lengths.cumsum(0), (1, 0))
        if packed:
            firsts = (counts - 1 + cu_seqlens[:-1, None]).flatten()[_true_places(begins, documents)]
            cu_seqlens = torch.cat([firsts, cu_seqlens[-1:]])
        end = last_position + 1
        return cls(
            positions,
            end,
            Batch(cu_seqlens, tokens, last_offset + 1, starts if continued else None, end=end),
            real=real if padded else None,
            index=_true_places(real, tokens) if padded else None,
            documents=begins.cumsum(1) if packed else None,
            starts=starts if continued else None,
        )

    def on(self, device: torch.device) -> "Pass":
        """This pass on `device`, for a model that is spread over several."""
        if device == self.positions.device:
            return self
        if device not in self.copies:
            parts = {part.name: getattr(self, part.name) for part in fields(self)}
            self.copies[device] = replace(self, **{n: p.to(device) for n, p in parts.items() if hasattr(p, "to")})
        return self.copies[device]

    def pack(self, x: Tensor) -> Tensor:
        """[rows, columns, ...] -> [tokens, ...]"""
        x = x.flatten(0, 1)
        return x if self.index is None else x.index_select(0, self.index)

    def unpack(self, x: Tensor) -> Tensor:
        """[tokens, ...] -> [rows, columns, ...], with zeros for padding."""
        if self.index is not None:
            x = x.new_zeros(self.positions.numel(), *x.shape[1:]).index_copy(0, self.index, x)
        return torch.unflatten(x, 0, self.positions.shape)


def _restarts(real: Tensor, position_ids: Tensor) -> Tensor:
    """Real tokens whose position id is 0, or no larger than that of the real token beside them."""
    falls = real[:, :-1] & (position_ids[:, 1:] <= position_ids[:, :-1])
    return real & ((position_ids == 0) | pad(falls, (1, 0)))


def _true_places(flags: Tensor, count: int) -> Tensor:
    """`nonzero` of the flattened flags, without its synchronisation."""
    return (~flags).flatten().byte().argsort(stable=True)[:count]
