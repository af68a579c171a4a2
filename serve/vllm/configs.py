"""The configs of converted models, so that vLLM needs no code from their repositories."""

from typing import Any, NoReturn

from transformers import LlamaConfig, MistralConfig, PreTrainedConfig, Qwen2Config, Qwen3Config

from linconvert.linattn.spec import STUDENT_PREFIX, Spec
from linconvert.methods.engines import family_refusal


# vLLM pickles configs for its workers, so each class needs a name in a module.
class LinconvertLlamaConfig(LlamaConfig):
    model_type = STUDENT_PREFIX + "llama"


class LinconvertMistralConfig(MistralConfig):
    model_type = STUDENT_PREFIX + "mistral"


class LinconvertQwen2Config(Qwen2Config):
    model_type = STUDENT_PREFIX + "qwen2"


class LinconvertQwen3Config(Qwen3Config):
    model_type = STUDENT_PREFIX + "qwen3"


CONFIGS = (LinconvertLlamaConfig, LinconvertMistralConfig, LinconvertQwen2Config, LinconvertQwen3Config)


def refuse(reason: str) -> NoReturn:
    raise ValueError(f"vLLM cannot serve this converted model: {reason}.")


class UnservedConfig(PreTrainedConfig):
    """Stands for every other family, on which vLLM would stop with an assertion that explains nothing."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> NoReturn:
        refuse(family_refusal(config_dict["model_type"].removeprefix(STUDENT_PREFIX)))


def spec_of(config: PreTrainedConfig) -> Spec:
    return Spec.from_dict(config.linconvert)
