"""Conversions that a stock architecture can hold."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from linconvert import api
from linconvert.convert.folder import WORK
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from support.tiny import save_teacher

_LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA_3}}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_NO_WINDOW = {"sliding_window": None}


class Case(NamedTuple):
    family: str
    kind: str
    config: dict = {}  # noqa: RUF012
    keep: tuple | str = (1,)


CASES = {
    "llama 3.1 as granite": Case("llama", "mamba2", LLAMA_3),
    "qwen2.5 as granite": Case("qwen2", "mamba2"),
    "narrow mistral as granite": Case("mistral", "mamba2", _NO_WINDOW | {"head_dim": 8}),
    "mixtral as granite": Case("mixtral", "mamba2"),
    "granite as granite": Case("granite", "mamba2"),
    "smollm3 without rope as granite": Case("smollm3", "mamba2"),
    "all-linear qwen3 as granite": Case("qwen3", "mamba2", keep="0%"),
    "qwen3 as qwen3.5": Case("qwen3", "delta", {"rope_parameters": _YARN}),
    "qwen3-moe as qwen3.5": Case("qwen3_moe", "delta", {"norm_topk_prob": True}),
    "llama as qwen3.5": Case("llama", "delta", {"hidden_size": 128, "head_dim": 16}),
    "phi3 as qwen3.5": Case("phi3", "delta", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
    "all-linear qwen2.5 as qwen3.5": Case("qwen2", "delta", keep="0%"),
}


def convert_case(case, root, dtype=torch.float32):
    """A swapped model whose mixers and norms have no trivial weight, so that a misplaced one shows in the logits."""
    teacher = save_teacher(case.family, root / "teacher", dtype=dtype, **case.config)
    folder = swap(Recipe(model=str(teacher), to=case.kind, keep_layers=case.keep), root / "tiny")
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in weights.items():
        noise = torch.randn(tensor.shape, generator=generator)
        if ".mixer." in name:
            weights[name] = (0.5 if tensor.ndim != 2 else 0.15) * noise + (("norm" in name) - ("dt_bias" in name))
        elif "layernorm" in name:
            weights[name] = (0.8 * noise + 0.3).to(dtype)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def trained_model(name, root, kind=None, keep="3::4"):
    """SmolLM2-135M-Instruct, distilled, unless LINCONVERT_TEST_MODELS names a folder that has one under `name`.

    The kind is `name` unless it is given.
    """
    if prepared := os.environ.get("LINCONVERT_TEST_MODELS"):
        # A copy, since an export locks its folder and the tests of several engines may run at once.
        return shutil.copytree(Path(prepared, name), root / name, ignore=shutil.ignore_patterns(WORK))
    teacher = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return api.convert(teacher, to=kind or name, keep_layers=keep, out=root / name).folder
