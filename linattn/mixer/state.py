"""The mixer's linear branch: gated or log-linear attention over the tokens that have left the window."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from linconvert.linattn.batch import Batch
from linconvert.linattn.gated import decode_gated, gated_attention_with_mass
from linconvert.linattn.gated.types import Inputs
from linconvert.linattn.loglinear import LogLinearState, decode_loglinear, loglinear_attention_with_mass
from linconvert.linattn.memory import Memory
from linconvert.linattn.mixer.modules import Features, KeyDecay
from linconvert.linattn.spec import Spec


class StateOperands(NamedTuple):
    """The arguments of the two operations, without their batch dimension. Absent ones are None."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    gk: Tensor | None
    level_scales: Tensor | None


class LinearBranch(nn.Module):
    def __init__(self, spec: Spec, heads: int, min_decay: float) -> None:
        super().__init__()
        self.spec = spec
        self.decays = spec.decay != "none" or min_decay > 0 or spec.kind == "loglinear"
        self.query_features = Features(spec, heads, spec.group)
        self.key_features = Features(spec, heads, 1)
        if spec.decay == "key":
            self.key_decay = KeyDecay(spec, heads, min_decay)

    def operands(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, level_scales: Tensor, backend: str
    ) -> StateOperands:
        """From each query q [T, Hq, D] before RoPE and the key, value and gates that enter the state with it."""
        if q.dtype == torch.float16:  # The unnormalised sums would overflow.
            q, k, v = q.float(), k.float(), v.float()
        g, beta = gates.unbind(-1)
        features = self.query_features(q, None, backend), self.key_features(k, beta, backend)
        if self.spec.decay == "key":
            return StateOperands(*features, v, None, self.key_decay(k, g), None)
        return StateOperands(
            *features, v, g if self.decays else None, None, level_scales if level_scales.shape[-1] else None
        )

    def scan(self, operands: StateOperands, batch: Batch, memory: Memory | None, backend: str) -> tuple[Tensor, Tensor]:
        """The unnormalised output [T, Hq, D] and its normalizer [T, Hq]. Continues from `memory`, and updates it."""
        batch_size, cu_seqlens = (batch.sequences, None) if batch.is_dense else (1, batch.cu_seqlens)
        q, k, v = (x.unflatten(0, (batch_size, -1)) for x in (operands.q, operands.k, operands.v))
        g, gk, scales = (None if x is None else x.unflatten(0, (batch_size, -1)) for x in operands[3:])
        state = normalizer_state = None
        if memory is not None and batch.starts is not None:
            state, normalizer_state = (
                _unless_fresh(x[batch.places], batch.before) for x in (memory.state, memory.mass)
            )

        has_cache = memory is not None
        if scales is None or g is None:
            o, normalizer, state, normalizer_state = gated_attention_with_mass(
                q, k, v, g, gk=gk, scale=1.0, initial_state=state, initial_mass=normalizer_state,
                output_final_state=has_cache, cu_seqlens=cu_seqlens, backend=backend,
            )  # fmt: skip
        else:
            initial = None if state is None else LogLinearState(state, batch.before, normalizer_state)
            o, normalizer, final = loglinear_attention_with_mass(
                q, k, v, g, scales, block=self.spec.block, initial_state=initial,
                output_final_state=has_cache, cu_seqlens=cu_seqlens, backend=backend,
            )  # fmt: skip
            state, normalizer_state = (None, None) if final is None else (final.levels, final.mass)
        if memory is not None and state is not None and normalizer_state is not None:
            memory.state.index_copy_(0, batch.places, state.detach().to(memory.state.dtype))
            memory.mass.index_copy_(0, batch.places, normalizer_state.detach().to(memory.mass.dtype))
        return o.flatten(0, 1), normalizer.flatten(0, 1)

    def step(
        self, operands: StateOperands, memory: Memory, slots: Tensor, positions: Tensor, backend: str
    ) -> tuple[Tensor, Tensor]:
        """`scan` for one token of each slot."""
        return state_step(operands, memory, slots, positions, self.spec.block, backend)


def state_step(
    operands: StateOperands, memory: Memory, slots: Tensor, positions: Tensor, block: int, backend: str
) -> tuple[Tensor, Tensor]:
    q, k, v, g, gk, scales = operands
    if scales is None or g is None:
        inputs = Inputs(q, k, v, g, gk, None, None, memory.state, memory.mass)
        o, normalizer = decode_gated(inputs, slots, positions, 1.0, backend)
    else:
        o, normalizer = decode_loglinear(
            q, k, v, g, scales, memory.state, memory.mass, slots, positions, 1.0, block, backend
        )
    assert normalizer is not None
    return o, normalizer


def _unless_fresh(stored: Tensor, lengths: Tensor) -> Tensor:
    """Zeroes the states of sequences that start here, whose slots may hold anything."""
    return stored.masked_fill_((lengths == 0).view(-1, *[1] * (stored.dim() - 1)), 0)
