"""`--dry-run`: the sizes, the stages and the time of a run, from the config alone, on this device or another GPU."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from linconvert.common.devices import parse_device, pick_device
from linconvert.common.errors import UserError
from linconvert.common.progress import duration
from linconvert.common.terminal import short_bytes, short_count
from linconvert.convert.checkpoint import empty_model
from linconvert.convert.families import family_of
from linconvert.convert.recipe import Recipe, parse_size
from linconvert.convert.swap import describe_cache
from linconvert.distill.memory import Checkpointing
from linconvert.distill.plan import TrainingPlan, check_plan, heads_to_choose, make_plan
from linconvert.distill.resume import read_history
from linconvert.distill.schedule import Stage
from linconvert.linattn.modeling.cache import cache_bytes, teacher_cache_bytes
from linconvert.linattn.spec import Spec

# FLOP/s of a large bfloat16 matrix product, in round figures. The first stands in for a GPU that is not here.
_GPU_FLOPS = {"an H100": 700e12, "an RTX 4090": 160e12}
# The rest are fitted to the training speeds in docs/results.md.
_UTILISATION = {"cuda": 0.7, "cpu": 0.35}
_LAYER_FLOPS = 120e6
"""A GPU's small kernels take as long as this many FLOPs, for each token and layer of the layerwise stage."""
_STREAMED_SLOWDOWN = 1.7


@dataclass(frozen=True)
class Estimate:
    """What a run would take. `str()` gives the lines that `--dry-run` prints."""

    parameters: int
    disk_bytes: int
    """The export's."""
    cache_bytes: dict[int, dict[str, int]]
    """The "teacher" and the "student" cache of one sequence, by its length."""
    peak_memory: dict[str, int]
    """Bytes on the device, by stage."""
    seconds: float
    """Of training. For a GPU that is not here, on an H100."""
    lines: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.lines)


def estimate(recipe: Recipe, config: PreTrainedConfig, spec: Spec, folder: Path) -> Estimate:
    """For a run that would write `folder`. Nothing is downloaded or written."""
    if elsewhere := _is_elsewhere(recipe):
        recipe = replace(recipe, dtype="bfloat16") if recipe.dtype.lower() == "auto" else recipe
        room = parse_size(str(recipe.max_memory))
        plan = make_plan(recipe, config, spec, torch.device("cuda"), room, read_history(folder))
    else:
        plan = check_plan(recipe, config, spec, read_history(folder))
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    parameters, added = plan.footprint.parameters, plan.footprint.added_weights(plan.footprint.finally_converted)
    matrices = plan.footprint.matrix_weights * plan.footprint.finally_converted
    disk = (parameters + matrices) * stored.itemsize + 4 * (added - matrices)
    student = _with_any_heads_kept(spec, heads_to_choose(recipe, spec) + plan.layers_to_keep * spec.kv_heads)
    caches = {
        length: {"teacher": teacher_cache_bytes(spec, length, stored), "student": cache_bytes(student, length, stored)}
        for length in sorted({min(2048, spec.context), spec.context, max(131072, spec.context)})
    }
    speeds = _GPU_FLOPS if elsewhere else {"this device": _measure_flops(plan.device, plan.dtype)}
    work = _training_flops(plan, config) / plan.processes / _UTILISATION.get(plan.device.type, _UTILISATION["cpu"])
    times = {name: work / flops for name, flops in speeds.items()}
    lines = [
        f"Parameters: {short_count(parameters)}, and {short_count(added)} in mixers and adapters",
        *([describe_cache(recipe, spec)] if recipe.cache else []),
        f"Cache of one sequence in {str(stored).removeprefix('torch.')}, teacher -> student:",
        *(
            f"  at {length:,} tokens: {' -> '.join(short_bytes(size, 1000) for size in sizes.values())}"
            for length, sizes in caches.items()
        ),
        f"Disk: {short_bytes(disk, 1000)} for {folder}, as much again while it is replaced, "
        f"and {short_bytes(plan.working_bytes, 1000)} of working files",
        *([f"This plan is for a GPU of {recipe.max_memory} that is not here."] if elsewhere else []),
        *plan.describe(),
        f"Time: training takes roughly {', '.join(f'{duration(took)} on {name}' for name, took in times.items())}. "
        f"Downloading, compiling{'' if recipe.data else ', writing the training text'} and the export come on top.",
    ]
    peaks: dict[str, int] = {stage.name: plan.peak(stage) for stage in plan.schedule.stages}
    if max(peaks.values()) > plan.capacity:
        lines.append("This run will probably not fit in memory. Pass a shorter --seq-len, or use a larger device.")
    return Estimate(parameters, disk, caches, peaks, next(iter(times.values())), tuple(lines))


def _is_elsewhere(recipe: Recipe) -> bool:
    """Whether --device names a GPU that this machine lacks, or one that is smaller here than --max-memory."""
    kind, index = parse_device(recipe.device)
    if kind != "cuda":
        return False
    if int(index or 0) < torch.cuda.device_count():
        total = torch.cuda.get_device_properties(pick_device(recipe.device)).total_memory
        return recipe.max_memory is not None and parse_size(recipe.max_memory) > total
    if recipe.max_memory is None:
        raise UserError(f"--device {recipe.device} is not here. To plan for it, give its size, as --max-memory 24GB.")
    return True


def _training_flops(plan: TrainingPlan, config: PreTrainedConfig) -> float:
    """A forward pass costs 2 FLOPs for each weight and token, and so does a backward pass through frozen weights."""
    layers = plan.footprint.layers
    forward = 2 * _active_weights(config) + (2 / 3 * _LAYER_FLOPS * layers if plan.device.type == "cuda" else 0)

    def passes(stage: Stage) -> float:
        if stage.name == "layerwise":
            # The teacher's pass, and both of the student's through the attention alone.
            return 1.5 * (_STREAMED_SLOWDOWN if plan.streamed else 1)
        recomputes = plan.full_model_config(1, plan.schedule.longest).checkpointing != Checkpointing.NONE
        # Measuring budgets runs the mixers again for each size.
        return (3 + recomputes + 2 * (stage.name == "budgets")) * (
            _STREAMED_SLOWDOWN if plan.placement == "streamed" else 1
        )

    # A mixer's matrices train in full, at 6 FLOPs for each weight and token. Muon costs about as much again.
    matrices = 12 * plan.footprint.matrix_weights * plan.footprint.converted
    return sum(
        (forward * passes(stage) + matrices) * plan.schedule.stage_tokens(stage) for stage in plan.schedule.stages
    )


def _active_weights(config: PreTrainedConfig) -> float:
    """The weights of the blocks that one token passes through. Experts are stacked along their first dimension."""
    blocks = empty_model(config, torch.float32).get_submodule(family_of(config).blocks)
    routed = getattr(config.get_text_config(), "num_experts_per_tok", None) or 1
    return sum(
        weight.numel() * (routed / len(weight) if weight.ndim == 3 and "conv" not in name else 1)
        for name, weight in blocks.named_parameters()
    )


def _measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of the best of a few matrix products."""
    size = 8192 if device.type == "cuda" else 512
    matrix, best = torch.ones(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # Reading a value waits for the device.
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def _with_any_heads_kept(spec: Spec, count: int) -> Spec:
    """A spec with the cache that selection will leave, whichever heads it chooses."""
    layers = list(spec.layers)
    for layer, head in [(i, head) for i in range(len(layers)) for head in spec.mixed_heads(i)][:count]:
        layers[layer] = replace(layers[layer], kept=(*layers[layer].kept, head))
    return replace(spec, layers=tuple(layers))
