"""Perplexity, and KL divergence from the teacher, over windows of text."""

import math
from typing import Any

import torch
from torch import Tensor

from linconvert.distill.evaluate_reading import Reading

POSITION_BINS = 16


def token_scores(reading: Reading, device: torch.device, teacher: Reading | None = None) -> tuple[Tensor, Tensor]:
    """Each prediction's loss and its KL(teacher || model), in nats: both [texts, positions]."""
    targets = reading.targets.flatten().to(device)
    losses, divergences = torch.zeros(2, len(targets), device=device)
    taught = teacher.logits(device) if teacher is not None else None
    for chunk, logits in reading.logits(device):
        ours = logits.log_softmax(-1)
        losses[chunk] = -ours.gather(-1, targets[chunk, None])[:, 0]
        if taught is not None:
            theirs = next(taught)[1].log_softmax(-1)
            divergences[chunk] = (theirs.exp() * (theirs - ours)).sum(-1)
    return losses.view_as(reading.targets).cpu(), divergences.view_as(reading.targets).cpu()


def _perplexity(losses: Tensor) -> float:
    return float(losses.double().mean().exp())


def measure_perplexity(reading: Reading, device: torch.device, teacher: Reading | None = None) -> dict[str, Any]:
    """Perplexity in all and by position (keyed by each bin's last), and the mean KL: 0 without a teacher."""
    losses, divergences = token_scores(reading, device, teacher)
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
