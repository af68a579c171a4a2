"""Other libraries' linear attention, called with the kernel benchmark's inputs."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

Function = Callable[..., list[Tensor]]


class Peer(NamedTuple):
    operation: str
    module: str
    language: str = "Triton"
    head_size: int | None = None
    """The only one that it takes."""
    has_backward: bool = True


FLA = {
    "chunk_simple_gla": Peer("scalar", "fla.ops.simple_gla"),
    "fused_chunk_simple_gla": Peer("scalar", "fla.ops.simple_gla"),
    "chunk_log_linear_attn": Peer("loglinear", "fla.ops.log_linear_attn"),
    "chunk_gla": Peer("key", "fla.ops.gla"),
    "chunk_gated_delta_rule": Peer("delta", "fla.ops.gated_delta_rule"),
}
OPTIONAL = {
    "FlashQLA": Peer("delta", "flash_qla", "TileLang", 128),
    "FlashInfer": Peer("delta", "flashinfer.gdn_prefill", "CuTe DSL", 128, has_backward=False),
    "TFLA": Peer("scalar", "mlstm_kernels.torch.chunkwise.triton_xl_chunk_siging"),
}
"""These run only where they are installed, and are compared apart from fla."""
PEERS = FLA | OPTIONAL
TFLA_CHUNK = 128


def _package(name: str) -> str:
    return PEERS[name].module.split(".")[0]


def is_installed(name: str) -> bool:
    return find_spec(_package(name)) is not None


@cache
def describe(name: str) -> str:
    """The peer's package, version and back end."""
    if name in OPTIONAL:
        distribution = packages_distributions()[_package(name)][0]
        return f"{distribution} {version(distribution)}, on {OPTIONAL[name].language}"
    tilelang = import_module("fla.backends").TileLangBackend.can_use()
    return f"fla {import_module('fla').__version__}, on Triton{' and, where it chooses, TileLang' if tilelang else ''}"


def peer_function(name: str) -> Function:
    module = import_module(PEERS[name].module)
    if name == "TFLA":
        return _tfla(module.mlstm_siging_chunkwise__xl_chunk)
    if name == "FlashInfer":
        return _flashinfer(module.chunk_gated_delta_rule)
    function = getattr(module, "chunk_gated_delta_rule" if name == "FlashQLA" else name)
    # Gated DeltaNet's layers leave the normalisation of q and k to the operation.
    options = {"use_qk_l2norm_in_kernel": True} if PEERS[name].operation == "delta" else {}
    return lambda *inputs: [function(*inputs, **options)[0]]


def flashinfer_inputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """With the decay as a factor and beta in float32, so that FlashInfer's timed call converts nothing."""
    return [q, k, v, g.exp(), beta.float()]


def _flashinfer(delta_rule: Callable[..., Tensor]) -> Function:
    """It takes packed sequences only."""
    offsets = cache(lambda rows, length, device: torch.arange(rows + 1, device=device) * length)

    def attend(*inputs: Tensor) -> list[Tensor]:
        q, packed = inputs[0], (x.flatten(0, 1) for x in inputs)
        o = delta_rule(*packed, cu_seqlens=offsets(*q.shape[:2], q.device), use_qk_l2norm_in_kernel=True)
        return [o.view_as(q)]

    return attend


def tfla_inputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> list[Tensor]:
    """Stored head by head, and with the decay as a logit, so that TFLA's timed call converts nothing."""
    logit = g - (-g.expm1()).log()
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v, logit)]


def _tfla(mlstm: Callable[..., Tensor]) -> Function:
    """An mLSTM whose sigmoid input gate is open, and which has no normalizer, is scalar decay."""
    gates: list[Tensor] = []

    def attend(*inputs: Tensor) -> list[Tensor]:
        q, k, v, logit = (x.transpose(1, 2) for x in inputs)
        if not gates:
            gates.append(torch.full_like(logit, 30.0))
        o = mlstm(q, k, v, gates[0], logit, normalize=False, chunk_size=TFLA_CHUNK, autocast_kernel_dtype=q.dtype)
        return [o.transpose(1, 2)]

    return attend
