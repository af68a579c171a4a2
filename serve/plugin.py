"""The entry point that vLLM calls in each of its processes, whatever model it serves."""

import re
from importlib.metadata import version
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from linconvert.methods.engines import VLLM
from linconvert.serve.configs import student_types


def register() -> None:
    """Makes vLLM read converted models with the installed code. With a vLLM that cannot, only they fail to load."""
    installed = version("vllm")
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < tuple(map(int, VLLM.oldest.split("."))):
        _refuse_converted_models(f"vLLM {installed} is too old")
        return
    try:
        from linconvert.serve.vllm.startup import register_models

        register_models()
    except (ImportError, AttributeError) as error:
        _refuse_converted_models(f"vLLM {installed} has changed ({error})")


def _refuse_converted_models(reason: str) -> None:
    def from_dict(*args: Any, **kwargs: Any) -> None:
        raise ValueError(VLLM.version_refusal(reason))

    for model_type in student_types():
        refusing = type(model_type, (PreTrainedConfig,), {"model_type": model_type, "from_dict": from_dict})
        AutoConfig.register(model_type, refusing, exist_ok=True)
