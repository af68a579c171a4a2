"""A mixer's whole decoding step for one row on a CPU, in NumPy.

There the time goes into the number of calls on small arrays, and a NumPy call costs a third of a torch call. Each
function is the twin of the module or function that it names.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .memory import Memory
from .rotary import phase_steps
from .spec import Layer, Rotation, Spec
from .step_torch import Stored, fixed_positions, renew, turns

Array = np.ndarray[Any, Any]

_CPU = torch.device("cpu")


def suits(mixer: Any, v: Tensor, memory: Memory) -> bool:
    """Whether `step_host` can take this step. Offloaded, sharded and narrowed weights need their modules' hooks."""
    if torch.compiler.is_compiling() or not v.is_cpu or len(v) != 1 or v.dtype not in (torch.float32, torch.bfloat16):
        return False
    weight = mixer.gates.weight
    plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    # Keys are copied bit for bit, and autocast may have begun or ended since the memory was made.
    plain = plain and memory.keys.dtype == v.dtype
    return plain and mixer.backend == "auto" and mixer.use_state and mixer.spec.window > 0


def step_host(mixer: Any, x: Tensor, q: Tensor, k: Tensor, v: Tensor, memory: Memory, slot: int, t: int) -> Tensor:
    """See `Mixer.step`."""
    if slot < 0:
        return v.new_zeros(q.shape)
    spec, inputs = mixer.spec, _read(x)[0]
    queries = _read(q).reshape(-1, spec.group, spec.head_size)
    # Like torch, let an overflow or a NaN show in the result.
    with np.errstate(all="ignore"):
        e = np.dot(_read(mixer.gates.weight).reshape(-1, len(inputs)), inputs).reshape(len(queries), -1)
        bias = _read(mixer.gates.bias)
        e = e * spec.gate_gain + bias
        old = _slide(memory, slot, t, spec, k.to(v.dtype), v, _token_gates(mixer.gates, e, bias, t))
        if spec.hold:
            memory.priority.numpy()[slot, :, spec.hold + t % spec.window] = _priority(mixer.priority, inputs, t)
        o, lse = _attend(queries, memory, slot, t, spec, mixer.settings)
        if spec.hold and (t + 1) % spec.window == 0:
            renew(Stored(*(getattr(memory, name)[slot] for name in Stored._fields)), t + 1)

        asking = e[:, 2:].reshape(len(queries), spec.group, -1)
        total, mass = _recall(mixer.state, queries, old, asking[..., 1:], memory, slot, t)
        if t >= spec.sinks + spec.window:
            o = _merge(mixer.merge, queries, o, total, mass, lse, asking[..., 0])
    return torch.from_numpy(o.reshape(q.shape)).to(v.dtype)


def _read(x: Tensor) -> Array:
    return (x if x.dtype == torch.float32 else x.float()).numpy(force=True)


def _bits(x: Tensor) -> Array:
    """A view through which values can be copied. NumPy has no bfloat16."""
    return (x if x.dtype == torch.float32 else x.view(torch.int16)).numpy(force=True)


def _from_bits(x: Array) -> Array:
    return x if x.dtype == np.float32 else (x.astype(np.int32) << 16).view(np.float32)


def _clamp(x: Array, limit: float) -> Array:
    return np.minimum(np.maximum(x, -limit), limit)


def _token_gates(gates: Any, e: Array, bias: Array, t: int) -> tuple[Any, Any]:
    """`Gates`: the log decay and the write strength [H]."""
    spec = gates.spec
    decay = bias[:, 0] if spec.decay == "constant" else e[:, 0]
    rate = 0.0 if spec.decay == "none" else np.logaddexp(decay - spec.decay_offset, 0)
    strength = np.exp(spec.strength_limit * np.tanh(e[:, 1] / spec.strength_limit)) if t >= spec.sinks else 0.0
    return -gates.least_decay - rate, strength


def _priority(priority: Any, x: Array, t: int) -> Any:
    """`Priority`: [H]."""
    hidden = np.dot(_read(priority.hidden_weight), x) + _read(priority.hidden_bias)
    recency = t * (priority.slope * np.exp(_read(priority.ageing)))
    return np.dot(_read(priority.weight), hidden / (1 + np.exp(-hidden))) + recency


def _slide(memory: Memory, slot: int, t: int, spec: Spec, k: Tensor, v: Tensor, gates: tuple[Any, Any]) -> list[Array]:
    """Puts token t in the window, and returns the key [H, D], value [H, D] and gates [H, 2] that it displaces."""
    ring, old = t % spec.window, []
    entry = spec.sinks + spec.hold + ring
    for stored, new in ((memory.keys, k), (memory.values, v)):
        table = _bits(stored)[slot]
        old.append(_from_bits(table[:, entry].copy()))
        table[:, entry] = _bits(new)[0]
        if t < spec.sinks:
            table[:, t] = table[:, entry]
    place = memory.gates.numpy()[slot, :, ring]
    old.append(place.copy())
    place[:, 0], place[:, 1] = gates
    return old if t >= spec.window else [np.zeros_like(x) for x in old]


@lru_cache(maxsize=8)
def _turns(rotation: Rotation, size: int, count: int) -> list[Array]:
    """`turns` with cos and sin apart, [2, count, D] and [2, 1, D, D], so that NumPy's loops are long."""
    table, spread = turns(tuple(phase_steps(rotation.frequencies, _CPU).tolist()), rotation.gain, size, count, _CPU)
    halves = torch.stack(table.chunk(2, 1)), torch.stack(spread.T.chunk(2)).unsqueeze(1)
    return [x.numpy() for x in halves]


def _scores(q: Array, keys: Array, distance: Array, spec: Spec, rotation: Rotation) -> Any:
    """[H, G, C]: q [H, G, D] times keys [H, C, D] that are turned back by `distance` [H, C]."""
    if not rotation.frequencies:
        return q @ keys.swapaxes(1, 2)
    table, spread = _turns(rotation, spec.head_size, spec.max_age + spec.window)
    turned = table.take(distance, 1, mode="clip")
    turned *= keys
    along, across = (turned @ (spread @ q.swapaxes(1, 2))).swapaxes(2, 3)
    return np.add(along, across, order="C")


def _attend(q: Array, memory: Memory, slot: int, t: int, spec: Spec, layer: Layer) -> tuple[Array, Array]:
    """The exact part's output [H, G, D] and log-sum-exp [H, G]."""
    keys, values = (_read(x)[0] if len(x) == 1 else _read(x[slot]) for x in (memory.keys, memory.values))
    far, start = spec.sinks + spec.hold, t - t % spec.window
    first, near = fixed_positions(t, len(q), spec.sinks, spec.window, _CPU)
    distance = t - np.concatenate([first.numpy(), memory.position.numpy()[slot], near.numpy()], 1)
    hidden = distance < spec.window
    hidden[:, far:] = False
    if layer.reach:
        hidden |= distance >= layer.reach
    if start < max(far, spec.window):  # Entries that are not yet in use may hold anything.
        hidden[:, start:far], hidden[:, far + t + 1 :] = True, True
        values = np.where(hidden[..., None], np.float32(0), values)
    distance = np.minimum(distance, t - start + spec.max_age)
    scores = _scores(q * layer.scale, keys, distance, spec, spec.rotations[layer.rotation])
    if layer.softcap:
        scores = layer.softcap * np.tanh(scores / layer.softcap)
    np.copyto(scores, -np.inf, where=hidden[:, None])
    weights, top, total = _exponentials(scores)
    return weights @ values / total, (top + np.log(total))[..., 0]


def _exponentials(x: Array) -> tuple[Array, Array, Array]:
    """A softmax's numerators, the maximum that they are relative to, and their sum."""
    top = np.maximum.reduce(x, -1, keepdims=True)
    weights = np.exp(x - top)
    return weights, top, np.add.reduce(weights, -1, keepdims=True)


def _recall(state: Any, q: Array, old: list[Array], scales: Array, memory: Memory, slot: int, t: int) -> list[Array]:
    """`StatePart`: the unnormalised output [H, G, D] and the mass [H, G]."""
    spec, (key, value, gates) = state.spec, old
    pairs = (q, state.query_features), (key[:, None], state.key_features)
    z = np.concatenate([x[:, :, None] @ _read(features.weight) + _read(features.bias) for x, features in pairs], 1)
    weights, _, total = _exponentials(np.concatenate([z, -z], 2))
    features = (weights / total).reshape(len(q), spec.group + 1, -1)
    asked, written, decay = features[:, :-1], features[:, -1] * gates[:, 1:], gates[:, :1]
    if spec.decay == "key":
        own = state.key_decay
        multiple = _read(own.bias) + own.gain * (key[:, None] @ _read(own.weight))[:, 0]
        decay = np.minimum(decay * np.exp(_clamp(multiple, own.limit)), -own.least_decay)
    if spec.kind == "loglinear":
        asked = np.exp(_clamp(scales, spec.level_limit))[..., None] * asked[:, :, None]

    results, kept = [], np.exp(decay)[:, None, :, None]
    for stored, new in ((memory.state, written[..., None] * value[:, None]), (memory.mass, written[..., None])):
        # A gated state has one level.
        levels = stored.numpy()[slot].reshape(len(q), -1, *new.shape[1:])
        _make_room(levels, t, spec.block)
        levels *= kept
        levels[:, 0] += new
        results.append(asked.reshape(*q.shape[:2], -1) @ levels.reshape(len(q), -1, new.shape[-1]))
    return [results[0], results[1][..., 0]]


def _make_room(levels: Array, t: int, block: int) -> None:
    if t == 0:
        levels[:] = 0
    elif t % block == 0:
        floor = min((t // block ^ (t // block - 1)).bit_length(), levels.shape[1] - 1)
        levels[:, floor] = levels[:, : floor + 1].sum(1)
        levels[:, :floor] = 0


def _merge(merge: Any, q: Array, exact: Array, total: Array, mass: Array, lse: Array, gate: Array) -> Any:
    """`Merge`, once the state holds a token."""
    spec, c, mass = merge.spec, _read(merge.coefficients), mass + merge.spec.mass_floor
    size = np.sqrt(np.maximum(np.add.reduce(q * q, -1) / spec.head_size, 1))
    asked = np.add.reduce(q * _read(merge.query_weight), -1) / size
    a = gate + c[..., 2] + c[..., 0] * np.log(mass) + c[..., 1] * _clamp(lse, spec.lse_limit) + spec.gate_gain * asked
    return exact + (total / mass[..., None] - exact) / (1 + np.exp(-a))[..., None]
