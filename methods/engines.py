"""Which converted models the vLLM plugin serves. `swap` warns by this rule, and the plugin refuses by it."""

from linconvert.linattn.spec import Spec

VLLM_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
"""The teacher's `model_type`, and how the names of its classes begin."""


def family_refusal(family: str) -> str:
    return f"it serves converted {', '.join(VLLM_FAMILIES.values())} models, and this is a {family} model"


def vllm_refusal(family: str, spec: Spec, keep: float = 0.0) -> str | None:
    """Why vLLM cannot serve this model, if it cannot. `keep` is the share of kept heads that is still to be chosen."""
    if family not in VLLM_FAMILIES:
        return family_refusal(family)
    if keep or any(0 < len(layer.kept) < spec.kv_heads for layer in spec.layers):
        return "it cannot keep single heads (--keep), only whole layers (--keep-layers)"
    return None
