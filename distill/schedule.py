"""The stages of a run, and the shape and learning rate of each step."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from linconvert.common.errors import UserError
from linconvert.convert.recipe import Recipe
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method
from linconvert.methods.base import TrainingDefaults

StageName = Literal["layerwise", "selection", "budgets", "end to end"]

CPU_DEFAULTS = TrainingDefaults(tokens=48_000, step_tokens=1024, seq_len=1024, layerwise_share=1.0)
SELECTION_STEPS = {"heads": {"cuda": 80, "cpu": 16}, "layers": {"cuda": 8, "cpu": 2}}
BUDGET_STEPS = {"cuda": 32, "cpu": 8}
SHORTEST = 2048
SHORT_LENGTH, LONG_PER_SHORT = 64, 6
WARM_UP = 0.05


@dataclass(frozen=True)
class Stage:
    name: StageName
    first: int
    """The number of its first step in the model's whole training, which decides the step's batch."""
    steps: int

    def rate(self, step: int) -> float:
        """The fraction of the peak learning rate at a step of the stage: warm up, hold until half way, then fall."""
        return min(1.0, (step + 1) / math.ceil(WARM_UP * self.steps), 2 * (self.steps - step) / self.steps)


@dataclass(frozen=True)
class Schedule:
    shapes: tuple[tuple[int, int], ...]
    """Pairs of batch size and sequence length. The steps of each stage cycle through them."""
    stages: tuple[Stage, ...]
    short_batch: int = 0
    """The batch size of the end-to-end stage's steps of short sequences. With 0 it has none."""

    def of(self, stage: Stage) -> "Schedule":
        """With the shapes that `stage` cycles through. Budgets are measured on the longest sequences alone."""
        if stage.name == "budgets":
            return Schedule((max(self.shapes, key=lambda shape: shape[1]),), self.stages)
        if stage.name == "end to end" and self.short_batch:
            long = self.shapes * math.ceil(LONG_PER_SHORT / len(self.shapes))
            return Schedule((*long, (self.short_batch, SHORT_LENGTH)), self.stages)
        return self

    def stage_tokens(self, stage: Stage) -> int:
        return self.of(stage).tokens(stage.steps)

    def shape(self, step: int) -> tuple[int, int]:
        return self.shapes[step % len(self.shapes)]

    def tokens(self, steps: int) -> int:
        """The tokens in the first `steps` steps of a stage."""
        sizes = [batch_size * length for batch_size, length in self.shapes]
        cycles, rest = divmod(steps, len(sizes))
        return cycles * sum(sizes) + sum(sizes[:rest])

    def steps(self, tokens: float) -> int:
        """The fewest steps that hold `tokens`."""
        steps = int(tokens // self.tokens(len(self.shapes))) * len(self.shapes)
        while self.tokens(steps) < tokens:
            steps += 1
        return steps

    @property
    def total_tokens(self) -> int:
        return sum(map(self.stage_tokens, self.stages))

    @property
    def longest(self) -> int:
        return max(length for _, length in self.shapes)

    @property
    def ends_end_to_end(self) -> bool:
        return self.stages[-1].name == "end to end"

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schedule":
        shapes = tuple((batch_size, length) for batch_size, length in stored["shapes"])
        return cls(shapes, tuple(Stage(**stage) for stage in stored["stages"]), stored.get("short_batch", 0))


def step_shapes(recipe: Recipe, spec: Spec, device_type: str, processes: int) -> tuple[tuple[int, int], ...]:
    """One cycle of (batch size, sequence length). Every process gets the same number of sequences."""
    lengths = recipe.lengths or _mixed_lengths(recipe.seq_len or _default_seq_len(spec, device_type), spec)
    source = "lengths in the recipe" if recipe.lengths else "--seq-len"
    exact = get_method(spec.kind).exact_length(spec)
    if max(lengths) > spec.context:
        raise UserError(f"The teacher reads at most {spec.context} tokens, not {max(lengths)}. Lower {source}.")
    if min(lengths) <= exact:
        raise UserError(
            f"Sequences of {min(lengths)} tokens fit in the window and sinks ({exact}), so there is nothing to learn. "
            f"Raise {source}, or swap with a smaller --window."
        )
    tokens = recipe.step_tokens or training_defaults(spec, device_type).step_tokens
    return tuple((math.ceil(max(1, tokens // length) / processes) * processes, length) for length in lengths)


def make_schedule(
    recipe: Recipe,
    spec: Spec,
    shapes: tuple[tuple[int, int], ...],
    device_type: str,
    layerwise_share: float,
    selects: Literal["heads", "layers"] | None,
    first: int,
    learns_budgets: bool = False,
) -> Schedule:
    """`layerwise_share` of the tokens go to the layerwise stage. Selection and budgets come on top."""
    batch_size, length = shapes[0]
    short = training_defaults(spec, device_type).short_steps and not recipe.lengths and length > SHORT_LENGTH
    cycle = Schedule(shapes, (), batch_size * (length // SHORT_LENGTH) if short else 0)
    tokens = recipe.tokens or training_defaults(spec, device_type).tokens
    layerwise = cycle.steps(tokens * layerwise_share)
    hardware, most = "cuda" if device_type == "cuda" else "cpu", max(8, cycle.steps(tokens))
    end_to_end = cycle.of(Stage("end to end", first, 0)).steps(tokens * (1 - layerwise_share))
    # A head's state and adapters fit its budget. Training must go on once that has changed, or even a larger one hurts.
    again = layerwise // 2 if learns_budgets and not end_to_end else 0
    counts: list[tuple[StageName, int]] = [
        ("layerwise", layerwise - again),
        ("selection", min(most, SELECTION_STEPS[selects][hardware]) if selects else 0),
        ("budgets", min(most, BUDGET_STEPS[hardware]) if learns_budgets else 0),
        ("layerwise", again),
        ("end to end", end_to_end),
    ]
    stages = []
    for name, steps in counts:
        if steps:
            stages.append(Stage(name, first, steps))
            first += steps
    return Schedule(shapes, tuple(stages), cycle.short_batch)


def training_defaults(spec: Spec, device_type: str) -> TrainingDefaults:
    """Where the recipe is silent. Any accelerator but a GPU is treated as a CPU."""
    return get_method(spec.kind).training if device_type == "cuda" else CPU_DEFAULTS


def _default_seq_len(spec: Spec, device_type: str) -> int:
    usual = training_defaults(spec, device_type).seq_len
    return min(spec.context, max(usual, _shortest_useful(spec)))


def _shortest_useful(spec: Spec) -> int:
    """A length at which the mixer must choose among many more tokens than it holds."""
    return 1 << (3 * get_method(spec.kind).cached_tokens(spec) // 2).bit_length()


def _mixed_lengths(longest: int, spec: Spec) -> tuple[int, ...]:
    """4096, 8192, 4096, 2048. Most sequences are long, since only those teach a head to hold a fact for long."""
    lengths = [longest]
    while lengths[-1] // 2 >= max(SHORTEST, _shortest_useful(spec)):
        lengths.append(lengths[-1] // 2)
    cycle: tuple[int, ...] = ()
    for length in reversed(lengths[:-1]):
        cycle = (*cycle, length, *cycle)
    return (*cycle, lengths[-1])
