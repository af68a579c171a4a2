"""GGUF files. llama.cpp's own converter fails on these models, or drops their RoPE without a word."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from linconvert.convert.targets.host import Fields
from linconvert.convert.targets.model import StockModel

FULL_PRECISION = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
# llama.cpp's operations take these only in float32, or they are small and decide much: routers and gates.
_FLOAT32 = ("ssm_conv1d", "ssm_norm", "ssm_a", "ssm_d", "ssm_beta", "ffn_gate_inp")


class _Stored(NamedTuple):
    name: str
    tensor: Tensor
    type: Type


def write_gguf(path: Path, model: StockModel, vocabulary: Fields, name: str, precision: str) -> None:
    """One file in F32, F16, BF16 or Q8_0, with one block's weights in memory at a time."""
    writer = gguf.GGUFWriter(path, model.host.gguf_architecture())
    try:
        writer.add_name(name)
        writer.add_file_type(_FILE_TYPES[precision])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in ({f"{writer.arch}.{key}": x for key, x in _metadata(model).items()} | vocabulary).items():
            _add(writer, key, value)
        for stored in _tensors(model, precision):
            shape = gguf.quant_shape_to_byte_shape(stored.tensor.shape, stored.type)
            size = stored.tensor.numel() // stored.tensor.shape[-1] * shape[-1]
            writer.add_tensor_info(stored.name, shape, np.dtype(np.uint8), size, stored.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for stored in _tensors(model, precision):
            writer.write_tensor_data(_encoded(stored))
    finally:
        writer.close()


def _metadata(model: StockModel) -> Fields:
    host, config = model.host, model.fields
    experts = {"expert_count": host.experts, "expert_used_count": config["num_experts_per_tok"]} if host.experts else {}
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": host.mlp_size,
        "vocab_size": config["vocab_size"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.freq_base": float(config["rope_theta"]),
        "ssm.conv_kernel": host.spec.options["conv_size"],
        **experts,
        **host.gguf_metadata(),
    }


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """llama.cpp wants single integers unsigned, and those in arrays signed, which is the package's default."""
    kind = gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind)


def _tensors(model: StockModel, precision: str) -> Iterator[_Stored]:
    block_size, _ = gguf.GGML_QUANT_SIZES[Type[precision]]
    for name, tensor in model.gguf_tensors():
        if tensor.ndim == 1 or any(part in name for part in _FLOAT32) or precision == "F32":
            kind = Type.F32
        elif name.split(".", 2)[-1] in model.host.gguf_unquantised() or tensor.shape[-1] % block_size:
            kind = Type.BF16
        else:
            kind = Type[precision]
        yield _Stored(name, tensor, kind)


def _encoded(stored: _Stored) -> Any:
    if stored.type in _DTYPES:
        return stored.tensor.to(_DTYPES[stored.type]).contiguous().flatten().view(torch.uint8).numpy()
    return gguf.quantize(stored.tensor.float().contiguous().numpy(), stored.type)
