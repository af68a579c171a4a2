"""The state part: gated or log-linear attention over the tokens that have left the window."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .batch import Batch
from .gated import gated_attention_with_mass, gated_step
from .loglinear import LogLinearState, loglinear_attention_with_mass, loglinear_step
from .memory import Memory
from .mixer_parts import Decay, Features
from .spec import Spec


class Arrivals(NamedTuple):
    """For each query, the token that enters the state with it: the one `window` positions back."""

    keys: Tensor
    """[T, H, D], before RoPE."""
    values: Tensor
    gates: Tensor
    """[T, H, 2]: the logits of decay and write strength."""
    live: Tensor
    """[T, 1]: false where there is no such token or it is a sink. The others must still be finite there."""


class Operands(NamedTuple):
    """The arguments of the two operations, without their batch dimension. Absent ones are None."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    gk: Tensor | None
    level_scales: Tensor | None


class StatePart(nn.Module):
    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.spec = spec
        heads = len(spec.mixed_heads(layer))
        self.query_features = Features(spec, heads, spec.group)
        self.key_features = Features(spec, heads, 1)
        self.decay = Decay(spec, heads, spec.layers[layer].reach)

    def operands(self, q: Tensor, arrivals: Arrivals, level_logits: Tensor) -> Operands:
        """From q [T, Hq, D] before RoPE and each query's `level_logits` [T, Hq, levels]."""
        spec = self.spec
        # The unnormalised sums overflow float16.
        dtype = torch.float32 if q.dtype == torch.float16 else q.dtype
        keys = arrivals.keys.to(dtype)
        decay_logit, strength_logit = arrivals.gates.unbind(-1)
        strength = (spec.strength_limit * torch.tanh(strength_logit / spec.strength_limit)).exp() * arrivals.live
        k = self.key_features(keys) * strength.unsqueeze(-1).to(dtype)
        scales = level_logits.clamp(-spec.level_limit, spec.level_limit).exp() if spec.kind == "loglinear" else None
        g, gk = self.decay(keys, decay_logit)
        return Operands(self.query_features(q.to(dtype)), k, arrivals.values.to(dtype), g, gk, scales)

    def scan(self, operands: Operands, batch: Batch, memory: Memory | None, backend: str) -> tuple[Tensor, Tensor]:
        """The unnormalised output [T, Hq, D] and the mass [T, Hq]. Continues from `memory`, and updates it."""
        rows, cu_seqlens = (batch.sequences, None) if batch.is_dense else (1, batch.cu_seqlens)
        q, k, v = (x.unflatten(0, (rows, -1)) for x in (operands.q, operands.k, operands.v))
        g, gk, scales = (None if x is None else x.unflatten(0, (rows, -1)) for x in operands[3:])
        state = state_mass = None
        if memory is not None and batch.starts is not None:
            state, state_mass = (_unless_fresh(x[batch.places], batch.before) for x in (memory.state, memory.mass))

        keep = memory is not None
        if scales is None or g is None:
            o, mass, state, state_mass = gated_attention_with_mass(
                q, k, v, g, gk=gk, scale=1.0, initial_state=state, initial_mass=state_mass,
                output_final_state=keep, cu_seqlens=cu_seqlens, backend=backend,
            )  # fmt: skip
        else:
            initial = None if state is None else LogLinearState(state, batch.before, state_mass)
            o, mass, final = loglinear_attention_with_mass(
                q, k, v, g, scales, block=self.spec.block, initial_state=initial,
                output_final_state=keep, cu_seqlens=cu_seqlens, backend=backend,
            )  # fmt: skip
            state, state_mass = (None, None) if final is None else (final.levels, final.mass)
        if memory is not None and state is not None and state_mass is not None:
            memory.state[batch.places] = state.detach().to(memory.state.dtype)
            memory.mass[batch.places] = state_mass.detach().to(memory.mass.dtype)
        return o.flatten(0, 1), mass.flatten(0, 1)

    def step(
        self, operands: Operands, memory: Memory, slots: Tensor, positions: Tensor, backend: str
    ) -> tuple[Tensor, Tensor]:
        """`scan` for one token of each slot."""
        q, k, v, g, gk, scales = operands
        if scales is None or g is None:
            o, mass = gated_step(
                q, k, v, g, memory.state, gk=gk, scale=1.0,
                slots=slots, positions=positions, mass=memory.mass, backend=backend,
            )  # fmt: skip
        else:
            o, mass = loglinear_step(
                q, k, v, g, scales, memory.state, block=self.spec.block,
                slots=slots, positions=positions, mass=memory.mass, backend=backend,
            )  # fmt: skip
        assert mass is not None
        return o, mass


def _unless_fresh(stored: Tensor, lengths: Tensor) -> Tensor:
    return stored.masked_fill_((lengths == 0).view(-1, *[1] * (stored.dim() - 1)), 0)
