"""The calibrated start: a recurrent layer's weights from what its teacher's attention does on a few sequences.

Weights are fitted to the teacher's activations by least squares, and never copied. So fused projections, biases and
q/k norms need no code of their own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.mixer.recurrent import RecurrentMixer
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Spec
from linconvert.methods.base import TeacherSample

# Ridge penalties, relative to the inputs' mean square.
_INPUT_RIDGE, _WHITENING_RIDGE, _OUTPUT_RIDGE = 1e-3, 1e-2, 0.1
_GATE = 1.3  # silu(1.3) is about 1.
_QUERIES = 256


class TeacherFit(NamedTuple):
    """Rows for a layer's projections, [channels, hidden], with one block of channels for each of the query heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    z: Tensor
    """Holds the output gate near 1."""
    distance: Tensor
    """[query heads]: the geometric mean of how far back each head attends."""


def fit_teacher(spec: Spec, layer: int, sample: TeacherSample, key_size: int, value_size: int) -> TeacherFit:
    """Projections to the teacher's q, k and v before RoPE, with these widths for each query head.

    The layer has no RoPE, so where q and k must be cut, their slowest-rotating dimensions stay.
    """
    rotation = spec.rotations[spec.layers[layer].rotation]
    frequencies = torch.zeros(spec.head_size)
    frequencies[: 2 * len(rotation.frequencies)] = torch.tensor(rotation.frequencies * 2)
    slowest = frequencies.argsort(stable=True)[: key_size // 2].to(sample.x.device)
    x, q, k, v = map(_tokens, (sample.x, sample.q[..., slowest], sample.k[..., slowest], sample.v))
    cholesky = _ridge_cholesky(x, _INPUT_RIDGE)

    def rows(heads: Tensor, size: int) -> Tensor:
        heads = heads / heads.square().mean((0, 2), keepdim=True).sqrt().clamp_min(1e-12)
        fitted = _solve(cholesky, x, heads.flatten(1)).unflatten(0, heads.shape[1:])
        return _paired(fitted.repeat_interleave(spec.query_heads // len(fitted), 0), size).flatten(0, 1)

    # The projections have no bias, but some direction of the input is nearly constant, and stands in for one.
    constant = _solve(cholesky, x, x.new_ones(len(x), 1))
    return TeacherFit(
        q=rows(q - q.mean(0), key_size),
        k=rows(k - k.mean(0), key_size),
        v=rows(v, value_size),
        z=_GATE * constant.expand(spec.query_heads * value_size, -1),
        distance=_attention_distance(spec, layer, sample.q[0], sample.k[0]),
    )


def fit_output(mixer: RecurrentMixer, sample: TeacherSample) -> Tensor:
    """The output projection's weight: a ridge regression of the teacher's output on the mixer's features."""
    batch_size, length, _ = sample.x.shape
    features = mixer.features(sample.x.flatten(0, 1), Batch.dense(batch_size, length, sample.x.device), {})
    features = _tokens(features.unflatten(0, (batch_size, length)))
    return _solve(_ridge_cholesky(features, _OUTPUT_RIDGE), features, _tokens(sample.output))


def whitening(x: Tensor) -> Tensor:
    """P [hidden, hidden] such that P x has about the identity as its second moment, for inputs x [B, T, hidden]."""
    cholesky = _ridge_cholesky(_tokens(x), _WHITENING_RIDGE)
    identity = torch.eye(len(cholesky), dtype=cholesky.dtype, device=cholesky.device)
    inverse: Tensor = torch.linalg.solve_triangular(cholesky, identity, upper=False)
    return inverse.float().to(x.device)


def output_size(sample: TeacherSample) -> float:
    """The root mean square of the teacher's output."""
    return float(_tokens(sample.output).square().mean().sqrt())


def _tokens(x: Tensor) -> Tensor:
    """[tokens, ...] in float32 from [B, T, ...], without each first token: as an attention sink it is an outlier."""
    return x[:, 1:].flatten(0, 1).float()


def _ridge_cholesky(x: Tensor, ridge: float) -> Tensor:
    """In float64, since a few outlier dimensions hold most of a language model's variance."""
    x = (x.cpu() if x.is_mps else x).double()
    moment = x.T @ x / len(x)
    moment.diagonal().add_(ridge * moment.diagonal().mean().clamp_min(1e-20))
    # A teacher that overflows gives NaN here. Training then skips its steps, and says why.
    cholesky: Tensor = torch.linalg.cholesky_ex(moment).L
    return cholesky


def _solve(cholesky: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """W [outputs, inputs] such that W x is near y, for x [tokens, inputs] and y [tokens, outputs]."""
    return torch.cholesky_solve((x.T @ y / len(x)).to(cholesky), cholesky).T.float().to(x.device)


def _paired(rows: Tensor, size: int) -> Tensor:
    """[heads, size, hidden]: each row m and its negative, which pass the SiLU whole, as silu(m) - silu(-m) = m.

    Any room that is left gets random mixtures of the rows. Copies or zeros would never learn anything of their own.
    """
    count = rows.shape[1]
    mixtures = torch.randn(max(0, size - 2 * count), count, generator=torch.Generator().manual_seed(0))
    return torch.cat([rows, -rows, mixtures.to(rows) @ rows / count**0.5], 1)[:, :size]


def _attention_distance(spec: Spec, layer: int, q: Tensor, k: Tensor) -> Tensor:
    """[query heads] from one sequence's q and k [T, heads, D]. The first token, an attention sink, does not count."""
    settings, positions = spec.layers[layer], torch.arange(len(q), device=q.device)
    q, k = (rotate(x.float().contiguous(), positions, spec.rotations[settings.rotation], "torch") for x in (q, k))
    queries = positions[1 :: max(1, len(q) // _QUERIES)]
    distance = queries.unsqueeze(1) - positions
    scores = torch.einsum("thd,shd->hts", q[queries], k.repeat_interleave(spec.group, 1)) * settings.scale
    if settings.softcap:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    hidden = (distance < 0) | (distance >= (settings.reach or len(q)))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)[..., 1:]
    total = (weights * distance[:, 1:].clamp_min(0).log1p()).sum((1, 2))
    return (total / weights.sum((1, 2)).clamp_min(1e-9)).exp()
