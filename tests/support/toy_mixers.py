"""Two mixers that linconvert's source has never heard of. Both read the running mean of the values."""

import torch
from torch import nn

from linconvert.linattn.mixer import SequenceMixer, register_mixer


def toy_prefill(values, batch, memory):
    """Each token's mean over its sequence so far, from packed values [T, width]."""
    sums = torch.cat([values.new_zeros(1, values.shape[1]), values]).double().cumsum(0)
    before = -sums[batch.offsets[:-1]]
    if memory is not None:
        before = before + memory["sum"][batch.places].masked_fill((batch.before == 0)[:, None], 0)
        memory["sum"][batch.places] = (before + sums[batch.offsets[1:]]).detach().float()
    return ((sums[1:] + before[batch.owners]) / (batch.positions + 1)[:, None]).to(values.dtype)


def toy_decode(values, memory, slots, positions):
    stored = memory["sum"]
    total = stored[slots].masked_fill((positions == 0)[:, None], 0) + values.detach()
    chosen = slots == torch.arange(len(stored), device=slots.device)[:, None]
    stored.copy_(torch.where(chosen.any(1, keepdim=True), total[chosen.int().argmax(1)], stored))
    return (total / (positions + 1).clamp_min(1)[:, None]).to(values.dtype)


@register_mixer("toy")
class ToyHeads(SequenceMixer):
    """Replaces only the softmax."""

    def __init__(self, spec, layer):
        super().__init__(spec, layer)
        self.gain = nn.Parameter(torch.zeros(len(spec.mixed_heads(layer)), spec.group, spec.head_size))

    @classmethod
    def cache_layout(cls, spec, layer, dtype):
        return {"sum": ((len(spec.mixed_heads(layer)) * spec.head_size,), torch.float32)}

    def reset_parameters(self, generator=None):
        nn.init.ones_(self.gain)

    def forward(self, x, q, k, v, batch, memory=None):
        return self._heads(toy_prefill(v.flatten(1), batch, memory).view_as(v))

    def step(self, x, q, k, v, memory, slots, positions):
        return self._heads(toy_decode(v.flatten(1), memory, slots, positions).view_as(v))

    def _heads(self, mean):
        return (mean.unsqueeze(2) * self.gain).flatten(1, 2).to(mean.dtype)


@register_mixer("toy-attention")
class ToyAttention(SequenceMixer):
    """Replaces the whole attention module."""

    replaces = "attention"
    WIDTH = 8

    def __init__(self, spec, layer):
        super().__init__(spec, layer)
        self.down = nn.Parameter(torch.zeros(spec.hidden_size, self.WIDTH))
        self.up = nn.Parameter(torch.zeros(self.WIDTH, spec.hidden_size))

    @classmethod
    def cache_layout(cls, spec, layer, dtype):
        return {"sum": ((cls.WIDTH,), torch.float32)}

    def reset_parameters(self, generator=None):
        for weight in (self.down, self.up):
            nn.init.normal_(weight, std=0.1, generator=generator)

    def forward(self, x, q, k, v, batch, memory=None):
        return toy_prefill(x @ self.down.to(x.dtype), batch, memory) @ self.up.to(x.dtype)

    def step(self, x, q, k, v, memory, slots, positions):
        return toy_decode(x @ self.down.to(x.dtype), memory, slots, positions) @ self.up.to(x.dtype)
