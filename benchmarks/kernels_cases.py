"""What the kernel benchmark runs: shapes, inputs, and each operation's implementations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from kernels_peers import PEERS, TFLA_CHUNK, Function, flashinfer_inputs, peer_function, tfla_inputs
from timing import DEVICE
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import logsigmoid, scaled_dot_product_attention

from linconvert.linattn.delta import delta_attention
from linconvert.linattn.exact import exact_attention
from linconvert.linattn.gated import gated_attention, gated_attention_with_mass
from linconvert.linattn.loglinear import loglinear_attention, loglinear_attention_with_mass
from linconvert.linattn.spec import Spec

OPERATIONS = ("loglinear", "scalar", "key", "delta", "exact", "softmax")
KINDS = ("main", "unusual", "mixer", "scaling", "drift")
OURS = "ours"
SCHEDULES = {"ours, fused": "fused", "ours, split": "split"}
"""Scalar decay with its schedule forced, which shows whether "auto" chose well."""
CHECKED_TOKENS = 1024
CHECKED_HEADS = 2


class Shape(NamedTuple):
    kind: str
    """One of `KINDS`. "mixer" has the normalizer on and the mixer's block and levels. "drift" is not timed."""
    batch: int
    length: int
    query_heads: int
    kv_heads: int
    size: int


MAIN = [Shape("main", *tokens, 32, 32, size) for size in (64, 128) for tokens in ((8, 2048), (1, 16384), (1, 65536))]
MIXER = [Shape("mixer", *tokens, *heads) for heads in ((9, 3, 64), (32, 8, 128)) for tokens in ((2, 2048), (1, 16384))]
SCALING = [Shape("scaling", 1, 1024 * n, 32, 32, 64) for n in (16, 32, 64, 128, 160)]
UNUSUAL = [
    Shape("unusual", batch, length, heads, heads, size)
    for batch, length, heads, size in (
        (3, 5000, 32, 64),
        (1, 1000, 32, 64),
        (100, 200, 32, 64),
        (2, 3001, 32, 128),
        (1, 50_000, 4, 128),
    )
]
DRIFT = [shape._replace(kind="drift") for shape in MAIN if shape.batch == 1]
SHAPES = MAIN + UNUSUAL + MIXER + SCALING + DRIFT
TINY = [Shape(kind, 1, length + 7 * (kind == "unusual"), 2, 2, 16) for kind in KINDS for length in (128, 2048)]


def make_inputs(operation: str, shape: Shape) -> list[Tensor]:
    """q, k and v in bfloat16, then the operation's own inputs. Decays forget within a few hundred tokens."""
    torch.manual_seed(0)

    def random(*size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape.batch, shape.length, *size, dtype=dtype, device=DEVICE)

    inputs = [random(heads, shape.size) for heads in (shape.query_heads, shape.kv_heads, shape.kv_heads)]
    narrow = torch.float32 if shape.kind == "mixer" else torch.bfloat16
    if operation in ("loglinear", "scalar", "delta"):
        dtype = torch.bfloat16 if shape.kind == "drift" else torch.float32
        inputs.append(logsigmoid(random(shape.kv_heads, dtype=dtype)) / 16)
    if operation == "delta":
        inputs.append(random(shape.kv_heads).sigmoid())
    if operation == "key":
        inputs.append(logsigmoid(random(shape.kv_heads, shape.size, dtype=narrow)) / 16)
    if operation == "loglinear":
        longest = SCALING[-1].length if shape.kind == "scaling" else shape.length
        levels = Spec.levels if shape.kind == "mixer" else (longest - 1).bit_length() + 1
        inputs.append(random(shape.query_heads, levels, dtype=narrow).sigmoid())
    return inputs


def _ours(operation: str, shape: Shape, backend: str, schedule: str = "auto") -> Function:
    mixer = shape.kind == "mixer"
    options: dict[str, Any] = {"backend": backend}
    function: Callable[..., Any]
    if operation == "exact":
        # Random priorities scatter the held tokens, which is the slow case.
        priority = torch.randn(shape[1:3] + shape[4:5], generator=torch.Generator().manual_seed(0)).to(DEVICE)
        function = partial(exact_attention, window=Spec.window, sinks=Spec.sinks, hold=Spec.hold, backend=backend)
        return lambda q, k, v: [function(q, k, v, priority[: q.shape[0], : q.shape[1]])[0]]
    if operation == "loglinear":
        function = partial(loglinear_attention_with_mass, block=Spec.block) if mixer else loglinear_attention
        return lambda *inputs: list(function(*inputs, **options)[: 1 + mixer])
    if operation == "delta":
        delta: Callable[..., Any] = partial(delta_attention, use_qk_l2norm_in_kernel=True, **options)
        return lambda *inputs: [delta(*inputs)[0]]
    gated: Callable[..., Any] = gated_attention_with_mass if mixer else gated_attention
    decay = "gk" if operation == "key" else "g"
    return lambda q, k, v, g: list(gated(q, k, v, **{decay: g}, schedule=schedule, **options)[: 1 + mixer])


def _softmax(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> list[Tensor]:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    o = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1])
    return [o.transpose(1, 2)]


def _sees(row: object, head: object, t: Tensor, s: Tensor) -> Tensor:
    """As many keys as the sparse softmax branch has: the sinks, and a window that the held tokens extend."""
    return (s <= t) & ((t - s < Spec.window + Spec.hold) | (s < Spec.sinks))


def _windowed_softmax(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    positions = torch.arange(q.shape[1], device=q.device)
    return _softmax(q, k, v, _sees(0, 0, positions.unsqueeze(1), positions))


def block_mask(length: int) -> BlockMask:
    """What `create_block_mask` gives for `_sees`, without its length x length tensors."""
    number, reach = torch.arange(length // 128, device=DEVICE), (Spec.window + Spec.hold) // 128
    behind = number.unsqueeze(1) - number
    full = (behind > 0) & (behind < reach)
    cut = (behind >= 0) & ~full & ((behind <= reach) | (number == 0))
    lists = [(x.sum(1), x.int().argsort(dim=1, descending=True, stable=True)) for x in (cut, full)]
    counts, blocks, full_counts, full_blocks = (x.int()[None, None] for pair in lists for x in pair)
    return BlockMask.from_kv_blocks(counts, blocks, full_counts, full_blocks, mask_mod=_sees)


@cache
def _compiled_flex() -> Callable[..., Any]:
    # Every shape is a graph of its own, and past the limit torch would fall back to the uncompiled form.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _flex(shape: Shape) -> Function:
    mask, grouped = block_mask(shape.length), shape.query_heads != shape.kv_heads
    attend = partial(_compiled_flex(), block_mask=mask, enable_gqa=grouped)
    return lambda *inputs: [attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)]


@dataclass(frozen=True)
class Implementation:
    operation: str
    name: str

    def takes(self, shape: Shape) -> bool:
        if self.name in SCHEDULES:
            return shape.kind in ("main", "unusual", "mixer")
        if self.name in PEERS and PEERS[self.name].head_size not in (None, shape.size):
            return False
        if self.name == "TFLA" and (shape.length % TFLA_CHUNK or shape.kind == "drift"):
            return False
        return {
            "main": True,
            "unusual": self.operation not in ("exact", "softmax"),
            # The peers have neither the normalizer nor more query heads than key heads.
            "mixer": self.operation != "delta" and self.name not in PEERS,
            "scaling": self.name == OURS,
            "drift": self.operation == "scalar",
        }[shape.kind]

    @property
    def is_ours(self) -> bool:
        return self.name == OURS or self.name in SCHEDULES

    @property
    def has_backward(self) -> bool:
        return self.name not in PEERS or PEERS[self.name].has_backward

    def inputs(self, shape: Shape) -> list[Tensor]:
        inputs = make_inputs(self.operation, shape)
        if self.name == "FlashInfer":
            return flashinfer_inputs(*inputs)
        return tfla_inputs(*inputs) if self.name == "TFLA" else inputs

    def function(self, shape: Shape) -> Function:
        if self.name in PEERS:
            return peer_function(self.name)
        if self.is_ours:
            backend = "triton" if DEVICE == "cuda" else "torch"
            return _ours(self.operation, shape, backend, SCHEDULES.get(self.name, "auto"))
        return _flex(shape) if self.name == "flex_attention" else _softmax

    def reference(self, shape: Shape) -> Function:
        """The same function for float64 inputs. The tests hold our torch paths to the references."""
        if self.name == "flex_attention":
            return _windowed_softmax
        if self.name == "TFLA":
            return lambda q, k, v, logit: _ours("scalar", shape, "torch")(q, k, v, logsigmoid(logit))
        if self.name == "FlashInfer":
            return lambda q, k, v, decay, beta: _ours("delta", shape, "torch")(q, k, v, decay.log(), beta)
        return _softmax if self.operation == "softmax" else _ours(self.operation, shape, "torch")

    def checked_part(self, shape: Shape) -> slice:
        """Tokens whose second half depends on no others: the last ones where there is a decay, else the first."""
        # Log-linear levels depend on positions, so the part begins at a multiple of its length.
        last = max(shape.length // CHECKED_TOKENS - 1, 0) * CHECKED_TOKENS
        start = 0 if self.operation in ("exact", "softmax") else last
        return slice(start, min(start + CHECKED_TOKENS, shape.length))


IMPLEMENTATIONS = [
    *(Implementation(operation, OURS) for operation in OPERATIONS[:-1]),
    *(Implementation("scalar", name) for name in SCHEDULES),
    Implementation("softmax", "scaled_dot_product_attention"),
    *(Implementation(peer.operation, name) for name, peer in PEERS.items()),
    Implementation("exact", "flex_attention"),
]


class Case:
    """One implementation with its inputs at one shape."""

    def __init__(self, implementation: Implementation, shape: Shape) -> None:
        self.implementation, self.shape, self.function = implementation, shape, implementation.function(shape)
        self.inputs = [x.requires_grad_(implementation.has_backward) for x in implementation.inputs(shape)]
        self.upstream = [torch.randn_like(self.inputs[0])]
        if shape.kind == "mixer" and len(self.inputs) > 3:
            self.upstream.append(torch.randn(self.inputs[0].shape[:3], device=DEVICE))

    def forward(self) -> list[Tensor]:
        with torch.no_grad():
            return self.function(*self.inputs)

    def both(self) -> list[Tensor]:
        return _with_gradients(self.function, self.inputs, self.upstream)

    def error(self) -> float:
        """The largest relative RMS error of an output or a gradient, on a part of the first sequence."""
        part = self.implementation.checked_part(self.shape)
        half = (part.stop - part.start) // 2
        upstream = [torch.zeros_like(x) for x in self.upstream]
        for masked, whole in zip(upstream, self.upstream, strict=True):
            masked[0, part][half:] = whole[0, part][half:]
        found = [x[:1, part] for x in _with_gradients(self.function, self.inputs, upstream)]
        wanted = _with_gradients(
            self.implementation.reference(self.shape),
            [x[:1, part].detach().double().requires_grad_(x.requires_grad) for x in self.inputs],
            [x[:1, part].double() for x in upstream],
        )
        starts = [half] * len(upstream) + [0] * (len(wanted) - len(upstream))
        errors = [(a - b)[:, t:].norm() / b[:, t:].norm() for a, b, t in zip(found, wanted, starts, strict=True)]
        return float(torch.stack(errors).max())

    def whole_errors(self) -> dict[str, float]:
        """The relative RMS errors of scalar decay's output and gradients over every token, in the first heads."""
        found = [x[:, :, :CHECKED_HEADS] for x in self.both()]
        wanted = _with_gradients(
            self.implementation.reference(self.shape),
            [x[:, :, :CHECKED_HEADS].detach().double().requires_grad_() for x in self.inputs],
            [x[:, :, :CHECKED_HEADS].double() for x in self.upstream],
        )
        names = ("o", "dq", "dk", "dv", "dg")
        return {name: float((a - b).norm() / b.norm()) for name, a, b in zip(names, found, wanted, strict=True)}

    def least_bytes(self) -> tuple[int, int]:
        """What a forward pass, and both passes, must read and write of q, k, v, o and their gradients."""
        q, k = self.inputs[0].nbytes, self.inputs[1].nbytes
        return 2 * q + 2 * k, 5 * q + 6 * k


def _with_gradients(function: Function, inputs: list[Tensor], upstream: list[Tensor]) -> list[Tensor]:
    outputs = function(*inputs)
    if not inputs[0].requires_grad:
        return outputs
    # A training step hands over to autograd's thread once, so that cost is no part of one operation.
    with torch.autograd.set_multithreading_enabled(False):
        return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, inputs, upstream)]
