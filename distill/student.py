"""The model under training: the teacher's frozen weights, with mixers and adapters. Without those it is the teacher."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from linconvert.common.errors import UserError
from linconvert.convert.adapters import Adapters
from linconvert.convert.blocks import ReadAhead
from linconvert.convert.checkpoint import Checkpoint, empty_model
from linconvert.convert.families import family_of
from linconvert.convert.stack import Stack
from linconvert.distill.fused import fuse
from linconvert.linattn.mixer import make_mixer
from linconvert.linattn.modeling import attach
from linconvert.linattn.modeling.attention import attention_modules, set_mixer
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method
from linconvert.methods.base import TeacherSample

_ADAPTER = "default"


class Student:
    """Frozen weights stay in the checkpoint until `weights` fills a part. What trains starts on the CPU."""

    def __init__(
        self, teacher: Checkpoint, spec: Spec, rank: int, seed: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.spec, self.device, self.dtype = spec, device, dtype
        self.method = get_method(spec.kind)
        self.family = family_of(teacher.config)
        self.model = empty_model(teacher.config, dtype)
        self.weights = ReadAhead(teacher, self.model, device)
        with torch.device("meta"):  # The mixers are made once the adapters are in place.
            attach(self.model, spec)
        self.attentions: list[Any] = attention_modules(self.model)
        self.stack = stack = Stack(self.model, self.family)
        self.config, self.blocks = stack.config, stack.blocks
        self.embeddings, self.output_head = stack.embeddings, stack.output_head
        self.embed, self.block_kwargs, self.logits = stack.embed, stack.block_kwargs, stack.logits
        self.sharded = False
        self._adapted = True
        fuse(self.model)
        self._add_adapters(rank, torch.Generator().manual_seed(seed))
        for layer, attention in enumerate(self.attentions):
            set_mixer(attention, spec, make_mixer(spec, layer))

    def _add_adapters(self, rank: int, generator: torch.Generator) -> None:
        targets = [f"{self.family.attention}.{name}" for name in self.family.projections]
        if self.family.text_config:
            # A vision tower's projections have the same names.
            layers = range(len(self.spec.layers))
            targets = [path for layer in layers for path in self.family.projection_paths(self.model, layer)]
        targets += self._mlp_projections() if self.method.training.adapts_mlp else []
        self._lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, fan_in_fan_out=self.family.transposed)
        inject_adapter_in_model(self._lora, self.model, low_cpu_mem_usage=True)
        layer: Any
        for layer in [module for module in self.model.modules() if isinstance(module, LoraLayer)]:
            down, up = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]
            down.weight = nn.Parameter(torch.randn(down.weight.shape, generator=generator) * down.in_features**-0.5)
            up.weight = nn.Parameter(torch.zeros(up.weight.shape))
            layer.forward = partial(self._project, layer.base_layer, down, up)

    def _mlp_projections(self) -> list[str]:
        """The paths of the MLPs' linear maps. A mixture of experts gets no adapters: a token meets few of them."""
        if getattr(self.config, "num_experts_per_tok", None):
            return []
        modules = self.model.get_submodule(self.family.blocks).named_modules(prefix=self.family.blocks)
        return [path for path, module in modules if ".mlp." in path and type(module) in (nn.Linear, Conv1D)]

    def _project(self, base: nn.Module, down: nn.Linear, up: nn.Linear, x: Tensor) -> Tensor:
        """LoRA with alpha equal to its rank. peft's own forward would cast every activation to float32 and back."""
        tokens = x.flatten(0, -2)
        out: Tensor = base(tokens)
        if self._adapted:
            out.addmm_(linear(tokens, down.weight.to(x.dtype)), up.weight.to(x.dtype).T)
        return torch.unflatten(out, 0, x.shape[:-1])

    def attend(self, layer: int, sample: TeacherSample, kwargs: dict[str, Any]) -> Tensor:
        """The student's attention on the teacher's input, outside its block."""
        shared = self.stack.attention_kwargs(layer, sample.k, sample.v)
        output: Tensor = self.attentions[layer](sample.x, **kwargs, **shared)[0]
        return output

    def run_teacher(self, layer: int, hidden: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, TeacherSample]:
        """The output of the teacher's block, and what its attention took and gave."""
        outputs: list[Tensor] = []
        hook = self.attentions[layer].register_forward_hook(lambda _, __, out: outputs.append(out[0]))
        with hook, self.as_teacher(layer) as seen:
            return self.blocks[layer](hidden, **kwargs), TeacherSample(*seen, *outputs)

    @contextmanager
    def on_device(self, layer: int, keep: bool) -> Iterator[None]:
        """Loads one block with its mixer and adapters. Unless it is to `keep` them, they leave again afterwards."""
        self.weights.fill(self.blocks[layer])
        self.move_added([layer], self.device)
        yield
        if not keep:
            self.weights.free(self.blocks[layer])
            self.move_added([layer], torch.device("cpu"))

    def move_added(self, layers: Iterable[int] | None, device: torch.device) -> None:
        for parameter in self.added(layers).values():
            parameter.data = parameter.data.to(device)

    @contextmanager
    def as_teacher(self, layer: int) -> Iterator[list[Tensor]]:
        """Runs a block as the teacher's. The list then holds its attention's input, and q, k and v before RoPE."""
        controller = self.attentions[layer].controller
        mode, controller.mode, self._adapted = controller.mode, "teacher", False
        try:
            with torch.no_grad(), self.observing(layer) as seen:
                yield seen
        finally:
            controller.mode, self._adapted = mode, True

    @contextmanager
    def observing(self, layer: int) -> Iterator[list[Tensor]]:
        """The list receives the attention's input and, where they are computed, its q, k and v."""
        controller, seen = self.attentions[layer].controller, list[Tensor]()
        controller.observer = lambda *tensors: seen.extend(tensor.detach() for tensor in tensors)
        try:
            yield seen
        finally:
            controller.observer = None

    def added(self, layers: Iterable[int] | None = None) -> dict[str, nn.Parameter]:
        """The mixers' and adapters' parameters, under their names in the model."""
        blocks = self.blocks if layers is None else [self.blocks[layer] for layer in layers]
        inside = {parameter for block in blocks for parameter in block.parameters()}
        named = self.model.named_parameters()
        return {name: p for name, p in named if p in inside and (".mixer." in name or ".lora_" in name)}

    def trainable(self, layers: Iterable[int] | None = None) -> dict[str, nn.Parameter]:
        """`added`, without the adapters of projections that a mixer replaces. Those train once their layer is kept."""
        replaced = tuple(
            f"{self.family.attention_path(layer)}."
            for layer, attention in enumerate(self.attentions)
            if attention.mixer is not None and attention.mixer.replaces == "attention"
        )
        return {name: p for name, p in self.added(layers).items() if ".mixer." in name or not name.startswith(replaced)}

    def set_training(self, training: bool) -> None:
        """Whether a backward pass computes the gradients of the mixers and adapters."""
        for parameter in self.trainable().values():
            parameter.requires_grad_(training)

    def in_attention(self, name: str) -> bool:
        """Whether a weight belongs to an attention module, and not to an MLP."""
        return f".{self.family.attention}." in name

    def rate_group(self, name: str) -> str:
        """Which of a stage's learning rates a trainable weight takes."""
        _, in_mixer, own_name = name.partition(".mixer.")
        return self.method.parameter_group(own_name).rate if in_mixer else "lora"

    def state(self) -> dict[str, Tensor]:
        """All that training changes, under the names that an export uses."""
        return {name.replace(f".{_ADAPTER}.", "."): weight.detach() for name, weight in self.trainable().items()}

    def load(self, stored: Mapping[str, Tensor]) -> None:
        """Copies in the weights of mixers, adapters or both."""
        state = self.state()
        for name, tensor in stored.items():
            own = state.get(name.removeprefix("base_model.model."))
            if own is None or own.shape != tensor.shape:
                raise UserError(f"The stored {name} of shape {tuple(tensor.shape)} does not belong to this model.")
            own.copy_(tensor)

    def mixers(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self.state().items() if ".mixer." in name}

    def adapters(self) -> Adapters:
        return Adapters(self._lora, {name: tensor.cpu() for name, tensor in self.state().items() if ".lora_" in name})

    def keep(self, kept: dict[int, tuple[int, ...]]) -> None:
        """Sets the kept heads of some layers, and removes those heads from their mixers."""
        before, self.spec = self.spec, self.spec.keeping(kept)
        for layer, attention in enumerate(self.attentions):
            heads = self.spec.mixed_heads(layer)
            mixer = attention.mixer if heads else None
            set_mixer(
                attention,
                self.spec,
                mixer.narrowed(self.spec) if mixer and heads != before.mixed_heads(layer) else mixer,
            )

    def follow(self, spec: Spec) -> None:
        """Changes to a spec with the same weights, such as one with other budgets."""
        self.spec = spec
        for attention in self.attentions:
            if attention.mixer is not None:
                attention.mixer.follow(spec)
            set_mixer(attention, spec, attention.mixer)
