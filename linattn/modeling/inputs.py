"""Reads what transformers' inputs say about each token: padding, packed documents, images and M-RoPE."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from linconvert.linattn.rotary.eager import phase_steps
from linconvert.linattn.spec import RADIANS

OFFSET_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")


def padding_mask(mask: Any, inputs: Tensor) -> Tensor | None:
    """[B, T]: the part of `attention_mask` that covers `inputs` [B, T, ...]. It is 0 for padding."""
    if mask is None:
        return None
    batch_size, seq_len = inputs.shape[:2]
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise ValueError("attention_mask must be a [batch, length] padding mask; pack documents with position_ids")
    if len(mask) != batch_size or mask.shape[1] < seq_len:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, but the input is {batch_size} x {seq_len}")
    return mask[:, -seq_len:].to(inputs.device)


def document_starts(real: Tensor, mask: Tensor | None, kwargs: dict[str, Any], continues: bool) -> Tensor | None:
    """[B, T] bool: the tokens that begin a document, by any of the ways in which collators pack them.

    Those are `position_ids` that start again, the offsets of flash attention, the document numbers in `seq_idx`, and
    document numbers in place of the ones of the `mask`. Returns None if the input has none of these.
    """
    position_ids, starts = kwargs.get("position_ids"), []
    numbers = [x.to(real.device) for x in (kwargs.get("seq_idx"), mask) if x is not None and x.dtype != torch.bool]
    if position_ids is not None and position_ids.dim() == 3 and len(position_ids) != 4:
        # M-RoPE without the text's own positions. Within an image they fall, but never to 0 on every axis.
        starts.append((position_ids == 0).all(0).to(real.device))
    elif position_ids is not None:
        position_ids = (position_ids[0] if position_ids.dim() == 3 else position_ids).to(real.device)
        step = position_ids - _previous(position_ids, real)
        # As in transformers, a jump forwards counts too, unless there is a mask or a cache.
        starts.append((position_ids == 0) | (step != 1 if mask is None and not continues else step <= 0))
    starts += [x != _previous(x, real) for x in numbers]
    for name in OFFSET_KEYWORDS:
        if (offsets := kwargs.get(name)) is not None:
            index = real.flatten().cumsum(0).view(real.shape) - 1
            starts.append(torch.isin(index, torch.as_tensor(offsets, device=real.device)))
    return torch.stack([x.expand_as(real) for x in starts]).any(0) if starts else None


def _previous(x: Tensor, real: Tensor) -> Tensor:
    """x [B or 1, T] at the last real token before each one. For a sequence's first token it is arbitrary."""
    index = torch.where(real, torch.arange(real.shape[1], device=real.device), 0).cummax(1).values
    return x.expand_as(real).gather(1, pad(index[:, :-1], (1, 0)))


def image_tokens(kwargs: dict[str, Any]) -> Tensor | None:
    """[B, T] bool, from the token types that a processor writes: 1 is an image, and 2 a video's frame."""
    types = kwargs.get("mm_token_type_ids")
    types = kwargs.get("token_type_ids") if types is None else types
    return None if types is None else (types == 1) | (types == 2)


def mrope_axes(rotary: Any) -> tuple[int, ...]:
    """For each frequency of an M-RoPE module, the axis (time, height or width) whose position it follows.

    Families lay the axes out differently, so this moves one token along each axis and sees which angles change.
    """
    one_step = torch.eye(3, dtype=torch.long, device="cpu")[:, None]
    _, sin = rotary(torch.zeros(1, dtype=torch.float32, device="cpu"), one_step)
    return tuple(sin[0, :, : len(rotary.inv_freq)].abs().argmax(0).tolist())


def mrope_offsets(position_ids: Tensor, positions: Tensor) -> Tensor:
    """[3, B, T]: how far M-RoPE's `position_ids` lie from the tokens' own `positions` [B, T], on each axis."""
    position_ids = position_ids[-3:] if position_ids.dim() == 3 else position_ids
    return (position_ids.to(positions.device) - positions).expand(3, *positions.shape)


def mrope_shift(offsets: Tensor, frequencies: tuple[float, ...], axes: tuple[int, ...]) -> Tensor:
    """`AttentionMetadata.rope_shift`. Rotations add up, so RoPE at the tokens' own positions then completes M-RoPE."""
    phases = []
    for axis in range(3):
        own = tuple(frequency if axes[i] == axis else 0.0 for i, frequency in enumerate(frequencies))
        phases.append(offsets[axis, :, :, None, None].int() * phase_steps(own, offsets.device))
    angles = (phases[0] + phases[1] + phases[2]).float() * RADIANS
    return torch.stack([angles.cos(), angles.sin()])
