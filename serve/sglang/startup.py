"""What the plugin hooks into, and what it checks and settles before SGLang loads a converted model."""

import logging
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.linear_attn_model_registry import LinearAttnModelSpec, register_linear_attn_model
from sglang.srt.connector import ConnectorType
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.utils.common import parse_connector_type
from transformers import PreTrainedConfig

from linconvert.linattn.spec import STUDENT_PREFIX, Spec
from linconvert.methods.engines import SGLANG
from linconvert.serve.configs import spec_of, text_model_fields
from linconvert.serve.runtime import decodes_in_graphs
from linconvert.serve.sglang.families import engine_config
from linconvert.serve.sglang.pools import PoolLayout

ARCHITECTURE = "LinconvertForCausalLM"
"""Stands in for the teacher's, so that SGLang can never take a converted model for a softmax one."""
BACKEND = "linconvert"
UNCACHED_TOKENS = 2**24
"""SGLang numbers every token of the running and cached requests, even where no layer stores them."""
TYPICAL_TOKENS = 8192
SLOTS_PER_REQUEST = 5
"""What SGLang reserves for each running request when its prefix cache is on."""

SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    # The cache is laid out for one GPU, and only the plugin knows what its bytes mean.
    **dict.fromkeys(("tp_size", "pp_size", "dcp_size", "attn_cp_size"), (1,)),
    "disaggregation_mode": ("null",),
    "kv_cache_dtype": ("auto",),
    "enable_hierarchical_cache": (False,),
    "enable_lmcache": (False,),
    "enable_unified_memory": (False,),
    "enable_page_major_kv_layout": (False,),
    "enable_int8_mamba_checkpoint": (False,),
    "enable_linear_replayssm": (False,),
    "enable_streaming_session": (False,),
    # A token cannot be taken out of a state again, or hidden from some later tokens.
    "speculative_algorithm": (None,),
    "dllm_algorithm": (None,),
    "enable_mis": (False,),
    # These need SGLang's own attention.
    "model_impl": ("auto", "sglang"),
    "cuda_graph_backend_prefill": (None, "disabled"),
    "enable_torch_compile": (False,),
    "enable_two_batch_overlap": (False,),
    "enable_deterministic_inference": (False,),
}
"""The server options that a converted model cannot take at any other value."""


def add_hooks() -> None:
    """Raises if this release of SGLang lacks something that the plugin relies on."""
    hooks: dict[str, tuple[Callable[..., Any], HookType]] = {
        "sglang.srt.hf_transformers.config.HfModelConfigParser.parse": (_read_config, HookType.AROUND),
        "sglang.srt.model_loader.utils.get_model_architecture": (_register_model, HookType.BEFORE),
    }
    for target in hooks:
        resolve_name(target)
    register_resolution_hook("handle_cuda_graph_config")(_before_graph_options)
    register_attention_backend(BACKEND)(lambda runner: resolve_name(f"{__package__}.backend:NoAttention")(runner))
    register_linear_attn_model(
        LinearAttnModelSpec(
            config_class=PreTrainedConfig,
            config_predicate=_is_converted,
            config_view=PoolLayout,
            backend_class_name=f"{__package__}.backend.MixerBackend",
            support_mamba_cache_extra_buffer=True,
        )
    )
    for target, (hook, kind) in hooks.items():
        HookRegistry.register(target, hook, kind)
    # Loading the tokenizer would warn that transformers does not know the model type, which it need not.
    logging.getLogger(PreTrainedConfig.__module__).addFilter(lambda line: f"`{STUDENT_PREFIX}" not in line.getMessage())


def _is_converted(config: PreTrainedConfig) -> bool:
    return config.architectures == [ARCHITECTURE]


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"SGLang cannot serve this converted model: {reason}.")


def _read_config(
    original: Callable[..., Any], parser: Any, model: str | Path, trust_remote_code: bool, *args: Any, **kwargs: Any
) -> Any:
    """Reads a converted model's config as its teacher's, and runs no code from its repository."""
    stored, _ = PreTrainedConfig.get_config_dict(model, **kwargs)
    model_type = str(stored.get("model_type"))
    if not model_type.startswith(STUDENT_PREFIX):
        return original(parser, model, trust_remote_code, *args, **kwargs)
    if reason := SGLANG.refusal(model_type.removeprefix(STUDENT_PREFIX), Spec.from_dict(stored["linconvert"])):
        _refuse(reason)
    config = engine_config(text_model_fields(stored))
    try:
        PoolLayout(config)
    except ValueError as error:
        _refuse(str(error))
    config.architectures, config.name_or_path = [ARCHITECTURE], str(model)
    return config


def _register_model(model_config: Any) -> None:
    config = model_config.hf_config
    if _is_converted(config):
        config.dtype = model_config.dtype  # `PoolLayout` sees only this config, and must follow --dtype.
        # Imported late, since SGLang's registry imports all of its models.
        resolve_name(f"{__package__}.models:register_model")(ARCHITECTURE, config)


def _before_graph_options(server_args: Any, original: Callable[[Any], None]) -> None:
    """Runs where SGLang has just read the model's config, and has not yet chosen back ends or sized anything."""
    remote = parse_connector_type(resolving_view(server_args).model_path) == ConnectorType.INSTANCE
    if not remote and _is_converted(model_config_of(server_args).hf_config):
        _settle_options(server_args)
    original(server_args)


def _settle_options(server_args: Any) -> None:
    """Refuses what cannot work, and gives the rest defaults that suit a cache of fixed size."""
    options, model_config = resolving_view(server_args), model_config_of(server_args)
    for name, values in SUPPORTED_VALUES.items():
        if getattr(options, name, values[0]) not in values:
            _refuse(f"--{name.replace('_', '-')} is not supported. Leave it out")

    layout, spec = PoolLayout(model_config.hf_config), spec_of(model_config.hf_config)
    slots = 1 if options.disable_radix_cache else SLOTS_PER_REQUEST
    kept_bytes = layout.token_bytes(model_config.dtype) * min(spec.context, TYPICAL_TOKENS)
    defaults = {"mamba_full_memory_ratio": min(slots * layout.slot_bytes(model_config.dtype) / max(kept_bytes, 1), 50)}
    if not kept_bytes:
        defaults["max_total_tokens"] = max(UNCACHED_TOKENS, model_config.context_len)
    declare_resolution(
        server_args,
        BACKEND,
        attention_backend=BACKEND,
        prefill_attention_backend=None,
        decode_attention_backend=None,
        disable_hybrid_swa_memory=True,
        cuda_graph_backend_prefill="disabled",
        **({} if decodes_in_graphs(spec) else {"cuda_graph_backend_decode": "disabled"}),
        **{name: value for name, value in defaults.items() if getattr(options, name) is None},
    )
