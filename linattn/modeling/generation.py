"""What `generate` asks of a student: its cache, its masks, and its CUDA graphs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from linconvert.linattn.common.backend import use_triton
from linconvert.linattn.modeling.attention import attention_modules, text_model
from linconvert.linattn.modeling.cache import StudentCache, adopt, student_layers
from linconvert.linattn.modeling.config import FamilyClass
from linconvert.linattn.modeling.cuda_graph import GraphedDecoder, generating
from linconvert.linattn.modeling.prefill_graph import allow_prefill_graphs


class StudentGeneration(FamilyClass):  # type: ignore[misc]
    """Overrides of `GenerationMixin`."""

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with generating():
            return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(self, *args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any) -> Any:
        if self.config.sub_configs:  # A multimodal family's own knows which inputs only the prompt needs.
            return super().prepare_inputs_for_generation(*args, inputs_embeds=inputs_embeds, **kwargs)
        # Phi-3's own drops the cache when its RoPE would change, and ours never does.
        generic: Any = GenerationMixin.prepare_inputs_for_generation
        return generic(self, *args, inputs_embeds=inputs_embeds, **kwargs)

    def create_masks_for_generate(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any
    ) -> Tensor | None:
        """Only the new tokens' part of the padding mask, so that every step has the same shapes."""
        if attention_mask is None:
            return None
        return attention_mask[:, -inputs_embeds.shape[1] :].clone(memory_format=torch.contiguous_format)

    def _prepare_cache_for_generation(
        self,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        base = text_model(self)
        hooks = base.hooks
        if (cache := model_kwargs.get(hooks.cache_name)) is not None:
            super()._prepare_cache_for_generation(
                generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
            )
            adopt(cache, hooks.spec, base.config)
        elif generation_config.use_cache is not False:
            fixed = generation_config.compile_config is not None or generation_config.cache_implementation == "static"
            cache = StudentCache(hooks.spec, max_cache_length if fixed else None, base.config)
            model_kwargs[hooks.cache_name] = cache
            if batch_size == 1 and not generation_config.disable_compile and self._can_capture():
                allow_prefill_graphs(self, cache)
        if cache is not None and generation_config.is_assistant:
            cache.activate_past_recording()

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
        """Whether `generate` should decode through `get_compiled_call`."""
        cache = model_kwargs.get(text_model(self).hooks.cache_name)
        if cache is None or student_layers(cache)[0].record_past:  # A graph would not repeat the recording.
            return False
        if generation_config.compile_config is not None:
            return bool(super()._valid_auto_compile_criteria(model_kwargs, generation_config))
        recorded = generation_config.output_hidden_states or generation_config.output_attentions
        return not (generation_config.disable_compile or recorded) and self._can_capture()

    def _can_capture(self) -> bool:
        quantizer = getattr(self, "hf_quantizer", None)
        # The mixer's torch path reads positions on the host.
        on_one_gpu = len(set(getattr(self, "hf_device_map", {}).values())) <= 1 and all(
            self.device.type == "cuda" and use_triton(attention.mixer.backend, self.device, self.dtype)
            for attention in attention_modules(self)
            if attention.mixer is not None
        )
        # Eager experts ask the host which of them have tokens.
        looped_experts = self._can_set_experts_implementation() and self.config._experts_implementation == "eager"
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        unsuited = self.training or looped_experts or distributed or torch.is_autocast_enabled("cuda")
        return on_one_gpu and not unsuited and (quantizer is None or quantizer.is_compileable)

    def get_compiled_call(self, compile_config: Any) -> Callable[..., Any]:
        """torch.compile if `generate` was given a `compile_config`, and otherwise a plain CUDA graph."""
        if compile_config is not None:
            compiled: Callable[..., Any] = super().get_compiled_call(compile_config)
            return compiled
        return GraphedDecoder(self)
