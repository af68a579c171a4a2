"""What is registered, checked and settled before vLLM loads a converted model. Nothing here initialises CUDA."""

import copy
import logging
from importlib import import_module
from typing import Any

import torch
import vllm
from transformers import AutoModelForCausalLM, PreTrainedConfig
from vllm import ModelRegistry
from vllm.config import CompilationConfig, ModelConfig, VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.platforms import current_platform
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from linconvert.linattn.spec import STUDENT_PREFIX, Spec
from linconvert.methods.engines import VLLM
from linconvert.serve.configs import config_class, spec_of, student_types, teacher_config, text_model_fields
from linconvert.serve.pages import Pages, pack
from linconvert.serve.runtime import page_bytes, prefill_bytes
from linconvert.serve.teacher import blocks_of, has_plain_experts

OPERATOR = "linconvert_attention"
CHECKPOINT_TOKENS = 512
"""A prefix can be cached at every multiple of this. A longer prompt takes an extra forward pass to stop at the last."""
_MODELS = "linconvert.serve.vllm.models"
_DENSE, _EXPERTS = "LinconvertForCausalLM", "LinconvertMoEForCausalLM"
_GRAPH_SIZES = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
)
_RUNNING_FRACTION = 0.85
"""The part of the free memory that running requests may fill. The teacher's activations take some of the rest, and a
request needs a second set of pages for one step whenever it passes a checkpoint."""
_GRAPH_BYTES = 2**30
"""About what the CUDA graphs take."""

logger = logging.getLogger("vllm.linconvert")


def register_models() -> None:
    _CONFIG_REGISTRY.update(dict.fromkeys(student_types(), _ConfigReader))
    for architecture in (_DENSE, _EXPERTS):
        # By name, since importing the models would initialise CUDA before vLLM forks.
        ModelRegistry.register_model(architecture, f"{_MODELS}:{architecture}")
        MODELS_CONFIG_MAP[architecture] = Startup


class _ConfigReader(PreTrainedConfig):
    """Stands for the config class of every converted family."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        family = config_dict["model_type"].removeprefix(STUDENT_PREFIX)
        if reason := VLLM.refusal(family, Spec.from_dict(config_dict["linconvert"])):
            raise ValueError(f"vLLM cannot serve this converted model: {reason}.")
        _check_newer_release()
        stored = text_model_fields(config_dict)
        teacher = teacher_config(copy.deepcopy(stored))
        try:
            blocks_of(teacher)
        except ValueError as error:
            raise ValueError(f"vLLM cannot serve this converted model: {error}.") from None
        stored = stored | {"architectures": [_EXPERTS if has_plain_experts(teacher) else _DENSE]}
        return config_class(stored["model_type"]).from_dict(stored, **kwargs)


def _check_newer_release() -> None:
    if vllm.__version_tuple__[:2] <= tuple(map(int, VLLM.newest.split("."))):
        return
    try:
        import_module(_MODELS)
    except ImportError as error:
        raise ValueError(VLLM.version_refusal(f"vLLM {vllm.__version__} has changed ({error})")) from None
    logger.warning("Converted models were tested up to vLLM %s, and this is %s.", VLLM.newest, vllm.__version__)


def teacher_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config from which vLLM's transformers backend builds the teacher."""
    stored = copy.deepcopy(config.to_dict())
    if "teacher_layer_types" in stored:
        stored["layer_types"] = stored.pop("teacher_layer_types")
    return teacher_config(stored)


def pages_of(config: VllmConfig) -> Pages:
    """Where a request's mixers keep their caches. vLLM wants pages of one size, the same on all ranks."""
    blocks, ranks = blocks_of(config.model_config.hf_config), config.parallel_config.tensor_parallel_size
    sizes = {
        index: [page_bytes(block.shard(rank, ranks), block.layer, config.model_config.dtype) for rank in range(ranks)]
        for index, block in enumerate(blocks)
        if block.has_mixer
    }
    return pack(sizes, sum(bool(block.spec.layers[block.layer].kept) for block in blocks))


class Startup:
    """The two hooks of vLLM's `VerifyAndUpdateConfig`."""

    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        config = model_config.hf_config
        # vLLM takes a model whose layers all say "full_attention" to have no state, whatever its class says.
        if set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
            spec, config.teacher_layer_types = spec_of(config), config.layer_types
            layers = range(len(spec.layers))
            config.layer_types = ["linear_attention" if spec.mixed_heads(i) else "full_attention" for i in layers]

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        if reason := _refused_option(vllm_config):
            raise ValueError(f"vLLM cannot serve this converted model with {reason}.")
        if not (cache := vllm_config.cache_config).user_specified_block_size:
            cache.block_size = CHECKPOINT_TOKENS
            # With kept heads vLLM chooses one size for both. Without, its CPU platform would change only the
            # scheduler's, which then stops prompts where no checkpoint is taken.
            layers = spec_of(vllm_config.model_config.hf_config).layers
            cache.user_specified_block_size = not any(layer.kept for layer in layers)
        # Like attention, our layers must stay outside the piecewise CUDA graphs, which know nothing of requests.
        if (operator := f"vllm::{OPERATOR}") not in CompilationConfig._attention_ops:
            CompilationConfig._attention_ops.append(operator)
        if current_platform.is_cuda_alike():
            limit_sequences(vllm_config, current_platform.get_device_total_memory())
            capture_every_batch(vllm_config)


def _refused_option(config: VllmConfig) -> str | None:
    parallel, spec = config.parallel_config, spec_of(config.model_config.hf_config)
    uneven = spec.kv_heads % parallel.tensor_parallel_size
    options = {
        f"a --tensor-parallel-size that does not divide its {spec.kv_heads} KV heads": uneven,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        "--speculative-config: a rejected token cannot be taken out of a state": config.speculative_config is not None,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto",
    }
    return next((option for option, used in options.items() if used), None)


def limit_sequences(config: VllmConfig, gpu_bytes: int) -> None:
    """Lowers --max-num-seqs to the requests whose pages will fit.

    More would preempt each other. vLLM also allocates pages for that many while it measures its CUDA graphs.
    """
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    free = cache.kv_cache_memory_bytes
    if not free:
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(teacher_of(model.hf_config)).num_parameters()
        weights = parameters * (0.5 if model.quantization else model.dtype.itemsize)
        ranks = config.parallel_config.tensor_parallel_size
        prefill = prefill_bytes(spec_of(model.hf_config), scheduler.max_num_batched_tokens, model.dtype)
        free = gpu_bytes * (cache.gpu_memory_utilization or 1) - (weights + prefill) / ranks - _GRAPH_BYTES
    request = pages_of(config).request_bytes
    # With no room at all the weights may be offloaded. If not, vLLM's own error is the one to show.
    if 0 < (fitting := int(_RUNNING_FRACTION * free / request)) < scheduler.max_num_seqs:
        logger.info("A request takes %.1f MiB of cache, so max_num_seqs is %d.", request / 2**20, fitting)
        scheduler.max_num_seqs = fitting
        if scheduler.max_num_active_seqs:
            scheduler.max_num_active_seqs = min(scheduler.max_num_active_seqs, fitting)


def capture_every_batch(config: VllmConfig) -> None:
    """Extends the default CUDA graphs for decoding to --max-num-seqs, in releases that size them apart from prefill's.

    vLLM stops at 512 rows, where attention's one launch a layer no longer matters. A mixer's step has about ten.
    """
    compilation = config.compilation_config
    if all(getattr(compilation, name, "absent") is None for name in _GRAPH_SIZES):
        compilation.max_decode_cudagraph_capture_requests = config.scheduler_config.max_num_seqs
