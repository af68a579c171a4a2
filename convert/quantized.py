"""Quantised checkpoints, read as plain weights. The formats' own libraries decode them, one weight at a time."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from linconvert.common.errors import UserError
from linconvert.convert.folder import CONFIG
from linconvert.convert.shards import Layout, Shard
from linconvert.convert.source import Source

Parts = dict[str, Tensor]
"""The tensors that encode one weight, by the ends of their keys."""


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint was quantised."""

    settings: dict[str, Any]
    """The `quantization_config` of its config.json."""
    folder: Path

    @classmethod
    def of(cls, source: Source) -> "Quantization | None":
        """None for plain weights. A format that cannot be read here is refused from the config alone."""
        config = source.json(CONFIG)
        settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        if not settings:
            return None
        method = str(settings.get("quant_method") if isinstance(settings, dict) else settings).lower()
        if method not in _FORMATS:
            raise UserError(
                f"{source.name} is quantised with {method}, and linconvert reads {', '.join(_FORMATS)}. "
                "Convert the model that it was made from."
            )
        if settings.get("transform_config"):
            raise UserError(f"{source.name} rotates its weights (transform_config). Convert the unquantised model.")
        if find_spec(package := _FORMATS[method].package) is None:
            raise UserError(
                f"{source.name} is quantised with {method}. To read it: pip install {package.replace('_', '-')}"
            )
        return cls(settings | {"quant_method": method}, source.folder)


def expert_converters() -> list[WeightConverter]:
    """Quantisers store Llama 4's experts one by one, and transformers has no rule that stacks them again."""
    gate, up, down = (f"feed_forward.experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        WeightConverter(
            [gate, up], "feed_forward.experts.gate_up_proj", [MergeModulelist(0), Concatenate(1), Transpose(1, 2)]
        ),
        WeightConverter(down, "feed_forward.experts.down_proj", [MergeModulelist(0), Transpose(1, 2)]),
    ]


class Dequantized:
    """All of a checkpoint's files as one shard of `dtype` weights. A weight's parts may lie in different files."""

    def __init__(self, shards: list[Shard], quantization: Quantization, dtype: torch.dtype, transposed: bool) -> None:
        self.quantization, self.dtype, self.transposed = quantization, dtype, transposed
        self.format = _FORMATS[quantization.settings["quant_method"]]
        self.homes = {key: shard for shard in shards for key in shard.shapes}
        groups = defaultdict[str, dict[str, str]](dict)
        for key in self.homes:
            if match := self.format.keys.fullmatch(key):
                groups[match["stem"] + self.format.suffix][match["part"]] = key
            elif self.format is _FP8 and (match := _STACKED_SCALES.fullmatch(key)):
                groups[match["stem"]] = {"weight": match["stem"], f"weight_{match['part']}": key}
        self.encoded = {name: parts for name, parts in groups.items() if set(parts) - {"weight"}}

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        parts = {key for keys in self.encoded.values() for key in keys.values()}
        plain = {key: home for key, home in self.homes.items() if key in home.layouts and key not in parts}
        layouts = {key: home.layouts[key] for key, home in plain.items()}
        # Weights that differ only in their layer or expert, and are stored alike, have one shape: decode one of them.
        decoded: dict[object, Layout] = {}
        for name, keys in self.encoded.items():
            alike = re.sub(r"\.\d+\.", "..", name), *(self.homes[key].shapes[key] for key in keys.values())
            layouts[name] = decoded[alike] = decoded.get(alike) or Layout.of(self.read(name))
        return layouts

    def read(self, key: str) -> Tensor:
        if key not in self.encoded:
            return self.homes[key].read(key)
        parts = {part: self.homes[stored].read(stored) for part, stored in self.encoded[key].items()}
        try:
            weight = self.format.decode(parts, key.removesuffix(".weight"), self.quantization)
        except (KeyError, ValueError, RuntimeError, IndexError) as error:
            method, cause = self.quantization.settings["quant_method"], " ".join(repr(error).split())
            raise UserError(f"{key} cannot be dequantised as {method}: {cause}") from error
        # Quantisers store GPT-2's transposed matrices the usual way round.
        return (weight.T if self.transposed else weight).to(self.dtype).contiguous()


def _fp8(parts: Parts, module: str, quantization: Quantization) -> Tensor:
    """A scale for the whole weight, for each row, or for each block. Experts may be stacked in one weight."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    if parts["weight"].dim() == 3:
        experts = (dict(zip(parts, expert, strict=True)) for expert in zip(*parts.values(), strict=True))
        return torch.stack([_fp8(expert, module, quantization) for expert in experts])
    weight, scales = parts["weight"].float(), parts.get("weight_scale_inv", parts.get("weight_scale"))
    assert scales is not None
    (rows, columns), scales = weight.shape, scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    if block := quantization.settings.get("weight_block_size"):
        # transformers takes the block size from the shapes, which is wrong where the last block is cut short.
        weight = pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    # Releases of transformers differ in the key under which they expect the weight.
    inputs: Any = {"weight": weight, "weight$": weight, "weight_scale_inv": scales}
    decoded: Any = Fp8Dequantize(None).convert(inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return torch.as_tensor(decoded["weight"][:rows, :columns])


def _mxfp4(parts: Parts, module: str, quantization: Quantization) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(parts["blocks"], parts["scales"]).cpu()


def _bitsandbytes(parts: Parts, module: str, quantization: Quantization) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit, int8_vectorwise_dequant

    weight = parts.pop("weight")
    if "SCB" in parts:
        return torch.as_tensor(int8_vectorwise_dequant(weight, parts["SCB"]))
    return torch.as_tensor(dequantize_4bit(weight, QuantState.from_dict(parts, weight.device)))


def _compressed_tensors(parts: Parts, module: str, quantization: Quantization) -> Tensor:
    # The library no longer reads columns that are grouped out of order, which older checkpoints have.
    if "weight_g_idx" in parts:
        return _packed(parts, 32 * parts["weight_packed"].shape[1] // int(parts["weight_shape"][1]))
    tensors = {f"{module}.{part}": tensor for part, tensor in parts.items()}
    weight: Tensor = _decompressor(quantization.folder).process(tensors)[f"{module}.weight"]
    if weight.dtype != torch.float32:
        raise ValueError("no group of the quantization_config covers it")
    return weight


@cache
def _decompressor(folder: Path) -> Any:
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    return CompressedTensorsDequantizer(folder, dtype=torch.float32)


def _awq(parts: Parts, module: str, quantization: Quantization) -> Tensor:
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    settings = quantization.settings
    converter = AutoAWQConverter(settings.get("bits", 4), version=settings.get("version", "gemm").lower(), ignore=())
    packed = converter.process({f"{module}.{part}": tensor for part, tensor in parts.items()})
    return _packed({key.removeprefix(f"{module}."): tensor for key, tensor in packed.items()}, converter.bits)


def _gptq(parts: Parts, module: str, quantization: Quantization) -> Tensor:
    """GPTQ's tensors are the transposes of compressed-tensors' packed ones."""
    settings, packed = quantization.settings, parts["qweight"].T
    bits, layout = settings["bits"], settings.get("checkpoint_format", "gptq")
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise ValueError("its weights are laid out for one kernel")
    renamed = {"weight_packed": packed, "weight_scale": parts["scales"].T, "weight_zero_point": parts["qzeros"].T}
    renamed["weight_shape"] = torch.tensor([len(packed), packed.shape[1] * 32 // bits])
    if "g_idx" in parts:
        renamed["weight_g_idx"] = parts["g_idx"]
    # The first version of the format stores each zero point less one.
    return _packed(renamed, bits, zero_offset=int(layout == "gptq"))


def _packed(parts: Parts, bits: int, zero_offset: int = 0) -> Tensor:
    """(value - zero point) * scale, where each group of columns has a zero point and a scale for each row."""
    from compressed_tensors.compressors import unpack_from_int32

    shape, scales, half = torch.Size(parts["weight_shape"].tolist()), parts["weight_scale"].float(), 2 ** (bits - 1)
    groups = parts.get("weight_g_idx", torch.arange(shape[1]) * scales.shape[1] // shape[1]).long()
    values: Tensor = unpack_from_int32(parts["weight_packed"].contiguous(), bits, shape).float()
    if "weight_zero_point" in parts:
        zeros = unpack_from_int32(parts["weight_zero_point"].contiguous(), bits, scales.shape, packed_dim=0).int()
        values -= ((zeros + zero_offset + half) % (2 * half) - half)[:, groups]
    return values * scales[:, groups]


class _Format(NamedTuple):
    package: str
    keys: re.Pattern[str]
    """Matches the stored keys that encode a weight."""
    decode: Callable[[Parts, str, Quantization], Tensor]
    suffix: str = ".weight"
    """What follows the stem in the decoded weight's name."""


def _parts(pattern: str, separator: str = r"\.") -> re.Pattern[str]:
    return re.compile(rf"(?P<stem>.+?){separator}(?P<part>{pattern})")


_FP8 = _Format("transformers", _parts("weight|weight_scale|weight_scale_inv"), _fp8)
# Stacked experts are parameters without a module of their own, so their keys have no ".weight".
_STACKED_SCALES = re.compile(r"(?P<stem>.+\.experts\.\w+_proj)_(?P<part>scale|scale_inv)")
_FORMATS = {
    "fp8": _FP8,
    "fbgemm_fp8": _FP8,
    "mxfp4": _Format("transformers", _parts("blocks|scales", "_"), _mxfp4, suffix=""),
    "bitsandbytes": _Format("bitsandbytes", _parts(r"weight(\..+)?|SCB"), _bitsandbytes),
    "compressed-tensors": _Format(
        "compressed_tensors", _parts(r"weight(_\w+)?|input_global_scale"), _compressed_tensors
    ),
    "awq": _Format("compressed_tensors", _parts("qweight|qzeros|scales"), _awq),
    "gptq": _Format("compressed_tensors", _parts("qweight|qzeros|scales|g_idx"), _gptq),
}
