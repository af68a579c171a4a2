"""Other libraries' linear attention, called with the kernel benchmark's inputs."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

Function = Callable[..., list[Tensor]]


class Peer(NamedTuple):
    operation: str
    module: str


FLA = {
    "chunk_simple_gla": Peer("scalar", "fla.ops.simple_gla"),
    "fused_chunk_simple_gla": Peer("scalar", "fla.ops.simple_gla"),
    "chunk_log_linear_attn": Peer("loglinear", "fla.ops.log_linear_attn"),
    "chunk_gla": Peer("key", "fla.ops.gla"),
    "chunk_gated_delta_rule": Peer("delta", "fla.ops.gated_delta_rule"),
}
OPTIONAL = {
    "FlashQLA": Peer("delta", "flash_qla"),
    "TFLA": Peer("scalar", "mlstm_kernels.torch.chunkwise.triton_xl_chunk_siging"),
}
"""These run only where they are installed, and are compared apart from fla."""
PEERS = FLA | OPTIONAL
TFLA_CHUNK = 128


def _package(name: str) -> str:
    return PEERS[name].module.split(".")[0]


def is_installed(name: str) -> bool:
    return find_spec(_package(name)) is not None


def describe(name: str) -> str:
    """The peer's package, version and back end."""
    if name in OPTIONAL:
        return f"{_package(name)} {version(_package(name))}, on {'TileLang' if name == 'FlashQLA' else 'Triton'}"
    tilelang = import_module("fla.backends").TileLangBackend.can_use()
    return f"fla {import_module('fla').__version__}, on Triton{' and, where it chooses, TileLang' if tilelang else ''}"


def peer_function(name: str) -> Function:
    module = import_module(PEERS[name].module)
    if name == "TFLA":
        return _tfla(module.mlstm_siging_chunkwise__xl_chunk)
    function = getattr(module, "chunk_gated_delta_rule" if name == "FlashQLA" else name)
    # Gated DeltaNet's layers leave the normalisation of q and k to the operation.
    options = {"use_qk_l2norm_in_kernel": True} if PEERS[name].operation == "delta" else {}
    return lambda *inputs: [function(*inputs, **options)[0]]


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
