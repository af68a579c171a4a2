"""The SGLang plugin. SGLang builds the teacher's model, and the plugin replaces its attention."""

from importlib.metadata import version
from typing import Any, NoReturn

from packaging.version import Version

from linconvert.methods.engines import SGLANG


def register() -> None:
    """The entry point, which SGLang calls in each of its processes. It changes nothing for other models."""
    installed = version("sglang")
    if Version(installed).release < Version(SGLANG.oldest).release:
        _refuse_all(f"SGLang {installed} is too old")
        return
    try:
        from linconvert.serve.sglang.startup import add_hooks

        add_hooks()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        _refuse_all(f"SGLang {installed} lacks what the plugin needs ({error})")


def _refuse_all(reason: str) -> None:
    """SGLang only logs a plugin's errors, and would go on to ask for --trust-remote-code, which cannot help."""
    from transformers import AutoConfig, PreTrainedConfig

    from linconvert.serve.configs import student_types

    def from_dict(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(SGLANG.version_refusal(reason))

    for model_type in student_types():
        refusal = type("Refusal", (PreTrainedConfig,), {"model_type": model_type, "from_dict": from_dict})
        AutoConfig.register(model_type, refusal, exist_ok=True)
