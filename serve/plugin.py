"""The entry point that vLLM calls in each of its processes."""


def register() -> None:
    """Makes vLLM read converted models with the installed code, so that it runs none from their repositories."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import ModelRegistry
    from vllm.config import CompilationConfig
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    from linconvert.linattn.spec import STUDENT_PREFIX
    from linconvert.methods.engines import VLLM_FAMILIES
    from linconvert.serve.vllm.configs import CONFIGS, UnservedConfig
    from linconvert.serve.vllm.startup import MIXER_OPERATOR, Startup

    for config in CONFIGS:
        AutoConfig.register(config.model_type, config, exist_ok=True)
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - VLLM_FAMILIES.keys():
        _CONFIG_REGISTRY[STUDENT_PREFIX + family] = UnservedConfig
    for stem in VLLM_FAMILIES.values():
        architecture = f"Linconvert{stem}ForCausalLM"
        # By name, since importing the models would initialise CUDA before vLLM forks.
        ModelRegistry.register_model(architecture, f"linconvert.serve.vllm.models:Converted{stem}")
        MODELS_CONFIG_MAP[architecture] = Startup
    # Like attention, a mixer must stay outside the piecewise CUDA graphs, which know nothing of requests.
    if (operator := f"vllm::{MIXER_OPERATOR}") not in CompilationConfig._attention_ops:
        CompilationConfig._attention_ops.append(operator)
