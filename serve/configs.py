"""The configs of converted models, so that vLLM needs no code from their repositories."""

from transformers import LlamaConfig, MistralConfig, PreTrainedConfig, Qwen2Config, Qwen3Config

from linconvert.linattn.spec import Spec

PREFIX = "linconvert_"


# vLLM pickles configs for its workers, so each class needs a name in a module.
class LinconvertLlamaConfig(LlamaConfig):
    model_type = PREFIX + "llama"


class LinconvertMistralConfig(MistralConfig):
    model_type = PREFIX + "mistral"


class LinconvertQwen2Config(Qwen2Config):
    model_type = PREFIX + "qwen2"


class LinconvertQwen3Config(Qwen3Config):
    model_type = PREFIX + "qwen3"


CONFIGS = (LinconvertLlamaConfig, LinconvertMistralConfig, LinconvertQwen2Config, LinconvertQwen3Config)


def spec_of(config: PreTrainedConfig) -> Spec:
    return Spec.from_dict(config.linconvert)
