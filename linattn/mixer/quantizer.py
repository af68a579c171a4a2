"""What a mixer must learn to quantise its held tokens."""

import torch
from torch import Tensor, nn

from linconvert.linattn.mixer.modules import parameter
from linconvert.linattn.ragged.types import Quantization
from linconvert.linattn.spec import Spec


class Quantizer(nn.Module):
    """Each head's mean key and value. Keys often lie far from zero, and that offset would use up their bits."""

    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.bits, self.pairs = spec.hold_bits, len(spec.rotations[spec.layers[layer].rotation].frequencies)
        self.center = parameter(len(spec.mixed_heads(layer)), 2, spec.head_size)
        """Zero until it is fitted. It gets no gradient."""

    @torch.no_grad()
    def fit(self, k: Tensor, v: Tensor) -> None:
        """From keys before RoPE and values [T, H, D], without the sinks."""
        self.center.copy_(torch.stack([x.mean(0, dtype=torch.float32) for x in (k, v)], 1))
        # A training step that overflows is skipped, but a center that overflowed would stay.
        self.center.nan_to_num_(0, 0, 0)

    def forward(self) -> Quantization:
        return Quantization(self.bits, self.pairs, self.center.detach().float())
