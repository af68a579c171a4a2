"""Which converted models each serving engine runs. The plugins, `swap` and the model card all ask here."""

from dataclasses import dataclass

from linconvert.linattn.spec import Spec


@dataclass(frozen=True)
class Engine:
    name: str
    command: str
    """Serves the model `{model}`."""
    oldest: str
    newest: str
    """The range of releases that the plugin was written for."""

    def refusal(self, family: str, spec: Spec) -> str | None:
        """Why the engine cannot serve this model, if it cannot. `family` is the teacher's `model_type`."""
        if family.startswith("llama4"):
            return "its transformers backend cannot build Llama 4's router and experts"
        return None

    def version_refusal(self, reason: str) -> str:
        return f"{reason}: converted models need {self.name} {self.oldest} to {self.newest}, or a newer linconvert."


VLLM = Engine("vLLM", "vllm serve {model}", "0.32", "0.36")
SGLANG = Engine("SGLang", "python -m sglang.launch_server --model-path {model}", "1.0.1", "1.0.x")
ENGINES = (VLLM, SGLANG)

STOCK_ARCHITECTURES = {"mamba2": "GraniteMoeHybrid", "delta": "Qwen3.5"}
"""The kinds whose layers engines run with no plugin, and the architecture that `export` writes each as."""
