"""What is checked and settled before vLLM loads a converted model. Its arguments are vLLM's configs."""

from typing import Any

from linconvert.linattn.spec import STUDENT_PREFIX
from linconvert.methods.engines import vllm_refusal
from linconvert.serve.vllm.configs import refuse, spec_of

MIXER_OPERATOR = "linconvert_mixer"
CHECKPOINT_TOKENS = 128
"""A prefix can be cached at every multiple of this. Each costs a copy of the request's memory."""


def _unsupported_option(config: Any) -> str | None:
    parallel = config.parallel_config
    options = {
        "--tensor-parallel-size": parallel.tensor_parallel_size > 1,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        # A rejected draft token cannot be taken out of a state again.
        "--speculative-config": config.speculative_config is not None,
        "--kv-transfer-config": config.kv_transfer_config is not None,
    }
    return next((option for option, used in options.items() if used), None)


class Startup:
    """The two hooks of vLLM's `VerifyAndUpdateConfig`."""

    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        stored = model_config.hf_config
        spec = spec_of(stored)
        if reason := vllm_refusal(stored.model_type.removeprefix(STUDENT_PREFIX), spec):
            refuse(reason)
        # vLLM takes a model whose layers all say "full_attention" to have no state, whatever its class says.
        layers = range(len(spec.layers))
        stored.layer_types = ["linear_attention" if spec.mixed_heads(i) else "full_attention" for i in layers]
        # Its Qwen models refuse mixed layer types otherwise.
        stored.max_window_layers = len(layers)

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        if option := _unsupported_option(vllm_config):
            raise ValueError(f"Converted models cannot be served with {option}. Leave it out.")
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = CHECKPOINT_TOKENS
