"""Small mixers with random parameters, and the mixer written out in float64 with T x T matrices."""

import torch
from torch.nn.functional import silu, softplus

from linconvert.linattn.exact.reference import visible
from linconvert.linattn.mixer.hybrid import Mixer
from linconvert.linattn.ragged.reference import rounded_reference
from linconvert.linattn.spec import Layer, Rotation, Spec
from support.numerics import DEVICE


def small_spec(kind="gated", *, rotated=None, gain=1.0, softcap=None, reach=None, holds=(), **fields):
    shape = {"hidden_size": 24, "query_heads": 6, "kv_heads": 2, "head_size": 16, "context": 4096, "max_distance": 4096}
    fields = shape | {"window": 8, "sinks": 2, "hold": 12, "block": 8, "levels": 4, "priority_width": 8} | fields
    pairs = fields["head_size"] // 2 if rotated is None else rotated
    rotation = Rotation(tuple(10_000 ** (-i / pairs) for i in range(pairs)), gain)
    layer = Layer(fields["head_size"] ** -0.5, softcap=softcap, reach=reach, holds=holds)
    return Spec(kind, rotations=(rotation,), layers=(layer,), **fields)


def random_mixer(spec, backend="torch", seed=0):
    """Every parameter matters, the state has a large weight, and it decays within a short text."""
    generator = torch.Generator().manual_seed(seed)
    mixer = Mixer(spec, 0)
    mixer.reset_parameters(generator)
    with torch.no_grad():
        for parameter in mixer.parameters():
            parameter += torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5 / 2
        if spec.state:
            mixer.gates.bias[:, 0] += 3
        if spec.state and spec.window:
            mixer.merge.coefficients[..., 2] += 2
    mixer.backend = backend
    return mixer.to(DEVICE)


def random_inputs(spec, length, seed=0, dtype=torch.float32):
    """x, q, k and v."""
    generator, size = torch.Generator().manual_seed(seed), spec.head_size
    shapes = [(spec.hidden_size,), (spec.query_heads, size), (spec.kv_heads, size), (spec.kv_heads, size)]
    return [torch.randn(length, *shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def _scores(spec, q, k, distance):
    """[Hq, T, T]: q . k after RoPE, for each pair at its own distance."""
    rotation = spec.rotations[0]
    n = len(rotation.frequencies)
    angle = distance[..., None] * torch.tensor(rotation.frequencies, dtype=torch.float64, device=q.device)
    q_turning, k_turning = (torch.complex(x[..., :n], x[..., n : 2 * n]) for x in (q, k))
    turned = sum(
        (q_turning[..., i].T[:, :, None] * k_turning[..., i].T[:, None].conj() * torch.exp(1j * angle[..., i])).real
        for i in range(n)
    )
    return rotation.gain**2 * turned + torch.einsum("thd,shd->hts", q[..., 2 * n :], k[..., 2 * n :])


def _features(x, module):
    z = torch.einsum("thd,hdf->thf", x, module.weight.double().flatten(0, 1)) + module.bias.flatten(0, 2)
    return torch.cat([z.softmax(-1), (-z).softmax(-1)], -1)


def _state_weights(mixer, q, k, gates, level_logits):
    """[Hq, T, T]: the weight of token s in the state's answer to query t."""
    spec, t, reach = mixer.spec, torch.arange(len(q), device=q.device), mixer.spec.layers[0].reach
    logit = mixer.gates.bias[:, :1].double().expand(len(q), -1, -1) if spec.decay == "constant" else gates[..., :1]
    g = -softplus(logit - 6) * (spec.decay != "none") - (32 / (reach - spec.window) if reach else 0)
    if spec.decay == "key":
        decay = mixer.state.key_decay
        g = g * (0.1 * torch.einsum("thd,hdf->thf", k, decay.weight.double()) + decay.bias).exp()
    newest = t - spec.window
    written = (t >= spec.sinks) & (t <= newest[:, None])
    total = g.cumsum(0)
    factor = (total[newest.clamp_min(0)][:, None] - total).masked_fill(~written[..., None, None], -torch.inf).exp()
    keys = _features(k, mixer.state.key_features) * (6 * torch.tanh(gates[..., 1:2] / 6)).exp()
    queries = _features(q, mixer.state.query_features)
    keys, factor = keys.repeat_interleave(spec.group, 1), factor.repeat_interleave(spec.group, 2)
    if spec.decay == "key":
        weights = torch.einsum("thf,tshf->hts", queries, keys * factor)
    else:
        weights = torch.einsum("thf,shf->hts", queries, keys) * factor[..., 0].permute(2, 0, 1)
    if spec.kind == "loglinear":
        level = torch.frexp(((t // spec.block)[:, None] ^ ((t + spec.window) // spec.block)).double()).exponent
        scales = level_logits.clamp(-12, 12).exp().transpose(0, 1)
        weights = weights * scales.gather(2, level.long().clamp_max(spec.levels - 1).expand_as(weights))
    return weights


def _sparse_softmax(mixer, x, q, k, v):
    """The branch's output and log-sum-exp."""
    spec, layer, t = mixer.spec, mixer.spec.layers[0], torch.arange(len(x), device=x.device)
    k_held, v_held = k, v
    if spec.hold and spec.hold_bits < 16:
        pairs, centers = len(spec.rotations[0].frequencies), mixer.quantizer.center.unbind(1)
        k_held, v_held = (rounded_reference(y, c, spec.hold_bits, pairs) for y, c in zip((k, v), centers, strict=True))
    k, v, k_held, v_held = (tensor.repeat_interleave(spec.group, 1) for tensor in (k, v, k_held, v_held))
    priority = t[:, None].double().expand(-1, spec.kv_heads) / 4096
    if spec.hold:
        hidden = silu(x @ mixer.priority.hidden_weight.double().T + mixer.priority.hidden_bias)
        priority = priority * mixer.priority.ageing.exp() + hidden @ mixer.priority.weight.double().T
    mask = visible(priority, spec.window, spec.sinks, spec.holds(0), layer.reach).repeat_interleave(spec.group, 0)
    furthest = (t // spec.window + 1) * spec.window - spec.max_distance
    distance = t[:, None] - torch.maximum(t, furthest[:, None])
    is_held = (t >= spec.sinks) & (t <= t[:, None] - spec.window)
    scores = layer.scale * torch.where(is_held, _scores(spec, q, k_held, distance), _scores(spec, q, k, distance))
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    attention = scores.softmax(-1)
    sparse = torch.einsum("hts,shd->thd", attention * is_held, v_held)
    return sparse + torch.einsum("hts,shd->thd", attention * ~is_held, v), scores.logsumexp(-1).T


def mixer_reference(mixer, x, q, k, v):
    """The output for one fresh sequence."""
    spec, t = mixer.spec, torch.arange(len(x), device=x.device)
    x, q, k, v = (tensor.double() for tensor in (x, q, k, v))
    if not spec.state:
        return _sparse_softmax(mixer, x, q, k, v)[0]
    gates = 0.1 * torch.einsum("ti,hni->thn", x, mixer.gates.weight.double()) + mixer.gates.bias
    query_gates = gates[..., 2:].reshape(len(x), spec.query_heads, -1)
    weights = _state_weights(mixer, q, k, gates, query_gates[..., 1:])
    normalizer = weights.sum(-1).T + 1e-9
    linear = torch.einsum("hts,shd->thd", weights, v.repeat_interleave(spec.group, 1)) / normalizer[..., None]
    if not spec.window:
        return linear

    sparse, lse = _sparse_softmax(mixer, x, q, k, v)
    c0, c1, c2 = mixer.merge.coefficients.double().flatten(0, 1).T
    asked = (q * mixer.merge.query_weight.flatten(0, 1)).sum(-1) / q.square().mean(-1).sqrt().clamp_min(1)
    weight = (
        c0 * normalizer.log() + c1 * lse.clamp(-spec.lse_limit, spec.lse_limit) + c2 + query_gates[..., 0] + 0.1 * asked
    ).sigmoid()
    return sparse + (weight * (t >= spec.sinks + spec.window)[:, None])[..., None] * (linear - sparse)
