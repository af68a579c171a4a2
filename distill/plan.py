"""What a run will do and where its weights will be, worked out from the teacher's config alone."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from transformers import PreTrainedConfig

from linconvert.common.devices import pick_device, pick_dtype
from linconvert.common.errors import UserError
from linconvert.common.launcher import local_world_size, world_size
from linconvert.common.terminal import short_bytes, short_count
from linconvert.convert.keep_layers import fixed_layers, layers_to_choose
from linconvert.convert.recipe import Recipe, parse_size
from linconvert.distill.memory import (
    HOST_FRACTION,
    Checkpointing,
    Footprint,
    MicroBatchConfig,
    capacity,
    host_memory,
    runs_kernels,
)
from linconvert.distill.parallel import launched_with_fsdp
from linconvert.distill.resume import History
from linconvert.distill.schedule import Schedule, Stage, make_schedule, step_shapes, training_defaults
from linconvert.linattn.common.backend import MAX_HEAD_SIZE
from linconvert.linattn.mixer import mixer_class
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method
from linconvert.methods.base import Budgets

Placement = Literal["resident", "sharded", "streamed"]

# The eager pass before the longest sequence's capture needs its memory beside the shorter sequences' graphs.
_GRAPH_COST = 1.5
_USABLE = 0.85  # Of the device's memory, when choosing a checkpointing mode.


@dataclass(frozen=True)
class TrainingPlan:
    """A run's schedule, and how it is fitted into memory."""

    schedule: Schedule
    footprint: Footprint
    device: torch.device
    dtype: torch.dtype
    processes: int
    capacity: int
    """The bytes that each process may use on its device."""
    buffer: int
    """The bytes of host memory for activations between streamed blocks."""
    streamed: bool
    """Whether the layerwise stage holds one block at a time."""
    placement: Placement
    """Where the blocks are in the stages that run the whole model."""
    graphs: bool
    layers_to_keep: int = 0
    """How many layers the selection stage chooses. With none, that stage chooses heads."""
    notes: tuple[str, ...] = ()

    def buffer_tokens(self, stage: Stage) -> int:
        """The tokens in each process's activation buffer: at least one step, and at most the whole stage."""
        step = max(batch_size * length for batch_size, length in self.schedule.shapes) // self.processes
        return min(max(self.buffer // self.footprint.hidden, step), self.schedule.tokens(stage.steps) // self.processes)

    def layerwise_config(self, batch_size: int, length: int) -> MicroBatchConfig:
        """The largest micro-batch that should fit in the layerwise stage."""
        while batch_size > 1 and self.footprint.layerwise(batch_size * length, self.streamed) > self.capacity:
            batch_size = math.ceil(batch_size / 2)
        fits_graph = self.footprint.layerwise(int(_GRAPH_COST * batch_size * length), self.streamed) <= self.capacity
        return MicroBatchConfig(batch_size, graph=self.graphs and fits_graph)

    def full_model_config(self, batch_size: int, length: int) -> MicroBatchConfig:
        """The least checkpointing, and then the largest micro-batch, that should fit."""
        modes = (
            list(Checkpointing) if self.placement == "resident" else [Checkpointing.RECOMPUTE, Checkpointing.OFFLOAD]
        )
        available = _USABLE * self.capacity
        # Where memory is tight, a short step's many sequences would otherwise take a pass each, and save next to none.
        least = max(length, min(usual for _, usual in self.schedule.shapes))
        fitting = (mode for mode in modes if self._full_model_bytes(least, mode) <= available)
        checkpointing = next(fitting, Checkpointing.OFFLOAD)
        while batch_size * length > least and self._full_model_bytes(batch_size * length, checkpointing) > available:
            batch_size = math.ceil(batch_size / 2)
        fits_graph = (
            checkpointing == Checkpointing.NONE
            and self._full_model_bytes(int(_GRAPH_COST * batch_size * length), checkpointing) <= self.capacity
        )
        return MicroBatchConfig(batch_size, checkpointing, self.graphs and fits_graph)

    def _full_model_bytes(self, tokens: int, checkpointing: Checkpointing) -> int:
        return self.footprint.end_to_end(tokens, checkpointing, _blocks(self.placement, self.footprint, self.processes))

    def is_blockwise(self, stage: Stage) -> bool:
        """Whether a stage needs only one block at a time."""
        return stage.name == "layerwise" or (stage.name == "selection" and self.layers_to_keep > 0)

    def peak(self, stage: Stage) -> int:
        """The memory that a stage is expected to take on the device."""
        peaks = []
        for batch_size, length in self.schedule.of(stage).shapes:
            if self.is_blockwise(stage):
                config = self.layerwise_config(batch_size // self.processes, length)
                peaks.append(self.footprint.layerwise(config.batch_size * length, self.streamed))
            else:
                config = self.full_model_config(1 if stage.name == "budgets" else batch_size // self.processes, length)
                peaks.append(self._full_model_bytes(config.batch_size * length, config.checkpointing))
        return max(peaks)

    def offloaded_bytes(self) -> int:
        """The blocks' inputs that each process moves to the host, in a pass of one of the longest sequences."""
        length = self.schedule.longest
        offloads = self.full_model_config(1, length).checkpointing == Checkpointing.OFFLOAD
        return offloads * length * self.footprint.hidden * self.footprint.layers

    @property
    def working_bytes(self) -> int:
        """Disk for the tokenised text, the adapters, and a checkpoint beside the one that it replaces."""
        return 2 * self.footprint.trained(self.footprint.converted, stored=True) + 16 * self.schedule.total_tokens

    def describe(self) -> list[str]:
        path = "Triton kernels" if runs_kernels(self.device, self.dtype) else "the torch path"
        processes = f", {self.processes} processes" if self.processes > 1 else ""
        shapes = (shape for stage in self.schedule.stages for shape in self.schedule.of(stage).shapes)
        lengths = ", ".join(str(length) for length in sorted({length for _, length in shapes}))
        dtype = str(self.dtype).removeprefix("torch.")
        lines = [f"Training on {self.device.type} in {dtype} with {path}{processes}, on sequences of {lengths} tokens:"]
        for stage in self.schedule.stages:
            place = self.placement if not self.is_blockwise(stage) else "streamed" if self.streamed else "resident"
            lines.append(
                f"  {stage.name}: {stage.steps:,} steps, {short_count(self.schedule.stage_tokens(stage))} tokens, "
                f"blocks {place}, memory about {short_bytes(self.peak(stage), 1000)} "
                f"of {short_bytes(self.capacity, 1000)}"
            )
            if stage.name == "layerwise" and self.streamed:
                buffer = self.buffer_tokens(stage) * self.footprint.hidden
                lines[-1] += f", and {short_bytes(buffer, 1000)} on the host"
        return lines + list(self.notes)


def heads_to_choose(recipe: Recipe, spec: Spec) -> int:
    """How many more KV heads `--keep` asks for. Layers that were kept whole at the swap are outside the fraction."""
    if recipe.keep and mixer_class(spec).replaces == "attention":
        raise UserError(f"--to {spec.kind} replaces whole layers, so it cannot keep single heads. Use --keep-layers.")
    exact = get_method(spec.kind).cached_tokens(spec)
    whole = fixed_layers(recipe.keep_layers, len(spec.layers)) if recipe.keep else ()
    layers = [layer for i, layer in enumerate(spec.layers) if i not in whole and (layer.reach or math.inf) > exact]
    heads = len(layers) * spec.kv_heads
    wanted = max(1, round(recipe.keep * heads)) if recipe.keep else 0
    if wanted >= heads:
        raise UserError(f"--keep {recipe.keep} would keep all {heads} KV heads, and leave nothing to convert.")
    return max(0, wanted - sum(len(layer.kept) for layer in layers))


def budgets_to_choose(recipe: Recipe, spec: Spec, length: int) -> Budgets | str | None:
    """What a run on sequences of up to `length` tokens chooses from, or why it cannot. Chosen budgets stay."""
    method = get_method(spec.kind)
    if method.describe_budgets(spec):
        if recipe.budgets == "equal":
            raise UserError("This model's budgets are learned, and stay so. Pass --budgets learned, or swap again.")
        return None
    return None if recipe.budgets == "equal" else method.budgets_or_cause(spec, length)


def make_plan(
    recipe: Recipe,
    config: PreTrainedConfig,
    spec: Spec,
    device: torch.device,
    available: int,
    history: History,
    schedule: Schedule | None = None,
) -> TrainingPlan:
    """`available` is the device's memory. A resumed run passes its `schedule`, and is only placed anew."""
    plan = _make_plan(recipe, config, spec, device, available, history, schedule)
    if schedule or not (stage := next((x for x in plan.schedule.stages if x.name == "budgets"), None)):
        return plan
    equal = _make_plan(replace(recipe, budgets="equal"), config, spec, device, available, history, None)
    if not (obstacle := _obstacle_to_budgets(plan, stage, equal)):
        return plan
    note = f"{obstacle}, so all heads keep equal budgets. A lower --seq-len would make room."
    return replace(equal, notes=(*equal.notes, note))


def _obstacle_to_budgets(plan: TrainingPlan, stage: Stage, equal: TrainingPlan) -> str | None:
    """Why a run must do without its budgets `stage`, if it must. `equal` is its plan without one."""
    peak, offloaded = max(map(plan.peak, plan.schedule.stages)), plan.offloaded_bytes()
    if plan.device.type != "cuda":
        peak, offloaded = max(peak, plan.peak(stage) + offloaded), 0  # The host's memory is the device's.
    if peak > plan.capacity:
        return f"Learning budgets would need about {short_bytes(peak, 1000)}"
    if equal.schedule.ends_end_to_end and not plan.schedule.ends_end_to_end:
        return "The largest budgets would leave no room for the end-to-end stage"
    # torch keeps the layerwise stage's pinned buffer for reuse.
    buffer = plan.streamed * plan.buffer_tokens(plan.schedule.stages[0]) * plan.footprint.hidden
    on_host = (offloaded + buffer + plan.footprint.trained(plan.footprint.converted, stored=True)) * local_world_size()
    if offloaded and on_host > HOST_FRACTION * host_memory():
        return f"Learning budgets would need about {short_bytes(on_host, 1000)} of host memory"
    return None


def _make_plan(
    recipe: Recipe,
    config: PreTrainedConfig,
    spec: Spec,
    device: torch.device,
    available: int,
    history: History,
    schedule: Schedule | None,
) -> TrainingPlan:
    dtype, processes = pick_dtype(recipe.dtype, device), world_size()
    if recipe.placement == "sharded" and processes == 1:
        raise UserError("--placement sharded needs several processes. Start them with torchrun or accelerate launch.")
    shapes = schedule.shapes if schedule else step_shapes(recipe, spec, device.type, processes)
    if uneven := [batch_size for batch_size, _ in shapes if batch_size % processes]:
        raise UserError(
            f"The unfinished run has steps of {uneven[0]} sequences, which {processes} processes cannot share. "
            "Start as many as before, or pass --restart."
        )
    heads, layers, longest = heads_to_choose(recipe, spec), layers_to_choose(recipe, spec), max(n for _, n in shapes)
    budgets, notes = budgets_to_choose(recipe, spec, longest), []
    if isinstance(budgets, str):
        notes.append(f"{budgets}, so all heads keep equal budgets.")
        budgets = None
    if schedule and all(stage.name != "budgets" for stage in schedule.stages):
        budgets = None
    # A layer's memory follows its largest budget, and any layer may get the largest of all.
    footprint = Footprint.of(config, budgets.variants[-1] if budgets else spec, recipe.lora_rank, device, dtype, layers)
    placement = _place_blocks(recipe, footprint, longest, available, processes)
    if schedule is None:
        layerwise_share = _layerwise_share(recipe, spec, device, history)
        if (
            layerwise_share < 1
            and placement == "streamed"
            and (recipe.placement == "auto" or recipe.layerwise_share is None)
        ):
            layerwise_share = 1.0
            notes.append(
                _without_end_to_end(recipe, footprint.end_to_end(longest, Checkpointing.OFFLOAD, footprint.layers))
            )
        selects: Literal["heads", "layers"] | None = "heads" if heads else "layers" if layers else None
        schedule = make_schedule(
            recipe, spec, shapes, device.type, layerwise_share, selects, history.steps, bool(budgets)
        )
    # The weights and their moments, and a copy of them on the way to or from a file.
    if (on_host := 2 * footprint.trained(footprint.converted, stored=True) * local_world_size()) > host_memory():
        notes.append(
            f"The mixers may need {short_bytes(on_host, 1000)} of host memory, and this machine has "
            f"{short_bytes(host_memory(), 1000)}. Listing more --keep-layers would lower that."
        )
    too_large = footprint.layerwise(longest, streamed=False) > available
    streamed = too_large or placement == "sharded" if recipe.placement == "auto" else recipe.placement != "resident"
    if placement == "sharded" and any(stage.name == "layerwise" for stage in schedule.stages[1:]):
        placement = "streamed"  # Blocks that FSDP has sharded cannot be loaded one at a time again.
    return TrainingPlan(
        schedule=schedule,
        footprint=footprint,
        device=device,
        dtype=dtype,
        processes=processes,
        capacity=available,
        buffer=min(parse_size(recipe.activation_memory), host_memory() // (4 * local_world_size())),
        streamed=streamed,
        placement=placement,
        graphs=recipe.cuda_graphs
        and processes == 1
        and runs_kernels(device, dtype)
        and spec.head_size <= MAX_HEAD_SIZE,
        layers_to_keep=layers,
        notes=tuple(notes),
    )


def _blocks(placement: Placement, footprint: Footprint, processes: int) -> float:
    """The weights on one device, counted in blocks. FSDP gathers one block and prepares the next."""
    return {"resident": footprint.layers, "sharded": footprint.layers / processes + 3, "streamed": 1}[placement]


def _place_blocks(recipe: Recipe, footprint: Footprint, longest: int, available: int, processes: int) -> Placement:
    if recipe.placement != "auto":
        return recipe.placement
    if processes > 1 and launched_with_fsdp():
        return "sharded"
    options: list[Placement] = ["resident", "sharded"] if processes > 1 else ["resident"]
    for option in options:
        if footprint.end_to_end(longest, Checkpointing.OFFLOAD, _blocks(option, footprint, processes)) <= available:
            return option
    return "streamed"


def _layerwise_share(recipe: Recipe, spec: Spec, device: torch.device, history: History) -> float:
    if recipe.layerwise_share is not None:
        return recipe.layerwise_share
    # Training layer by layer again would undo what the layers have learned together.
    return 0.0 if history.end_to_end else training_defaults(spec, device.type).layerwise_share


def _without_end_to_end(recipe: Recipe, needed: int) -> str:
    if recipe.placement == "streamed":
        return (
            "Streamed blocks make the end-to-end stage slow, so it is left out. --layerwise-share 0.4 runs it anyway."
        )
    return (
        f"The end-to-end stage would need about {short_bytes(needed, 1000)}, so this run does without it. "
        "A lower --seq-len or more GPUs would make room."
    )


def check_plan(recipe: Recipe, config: PreTrainedConfig, spec: Spec, history: History | None = None) -> TrainingPlan:
    """The plan of a run that would start now, or a UserError that says which setting prevents it."""
    device = pick_device(recipe.device)
    available = capacity(device, recipe.max_memory, local_world_size())
    return make_plan(recipe, config, spec, device, available, history or History())
