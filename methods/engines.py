"""Which converted models each serving engine runs. The plugins, `swap` and the model card all ask here."""

from dataclasses import dataclass

from linconvert.linattn.spec import Spec

_MULTIMODAL = ("gemma3", "gemma4", "llama4", "mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_RECURRENT = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid")


@dataclass(frozen=True)
class Engine:
    name: str
    command: str
    """Serves the model `{model}`."""
    oldest: str
    newest: str
    """The range of releases that the plugin was written for."""
    families: tuple[str, ...] | None = None
    """The teachers' model types that the engine has. None: it builds its models from transformers, and so has all."""

    def refusal(self, family: str, spec: Spec) -> str | None:
        """Why the engine cannot serve this model, if it cannot. `family` is the teacher's `model_type`."""
        if family in _RECURRENT:
            return f"a {family} teacher has recurrent layers of its own"
        if family in _MULTIMODAL:
            return f"it serves text models, and this is a {family} model. Convert with --text-only"
        if family == "gpt_oss":
            return f"a {family} teacher has learned attention sinks"
        if any(layer.latent_size for layer in spec.layers):
            return f"a {family} teacher has latent attention"
        if any(layer.chunk for layer in spec.layers):
            return f"a {family} teacher has chunked attention"
        if self.families is not None and family not in self.families:
            return f"it serves converted {', '.join(self.families)} models, and this is a {family} model"
        return None

    def version_refusal(self, reason: str) -> str:
        return f"{reason}: converted models need {self.name} {self.oldest} to {self.newest}, or a newer linconvert."


VLLM = Engine("vLLM", "vllm serve {model}", "0.32", "0.36")
SGLANG = Engine(
    "SGLang",
    "python -m sglang.launch_server --model-path {model}",
    "1.0.1",
    "1.0.x",
    (
        *("llama", "smollm3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"),
        *("phi", "phi3", "olmo", "olmo2", "granite", "gpt2", "olmo3", "olmoe", "ministral", "ministral3"),
        *("qwen2_moe", "granitemoe", "seed_oss", "glm4", "glm4_moe", "cohere", "cohere2"),
    ),
)
ENGINES = (VLLM, SGLANG)

STOCK_ARCHITECTURES = {"mamba2": "GraniteMoeHybrid", "delta": "Qwen3.5"}
"""The kinds whose layers engines run with no plugin, and the architecture that `export` writes each as."""
