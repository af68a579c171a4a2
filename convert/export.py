"""A student's repository: the teacher's weights with the adapters merged in, the mixers, the config and the code."""

import itertools
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from linconvert.common.files import require_disk
from linconvert.common.progress import notify
from linconvert.convert.adapters import Adapters
from linconvert.convert.card import write_card
from linconvert.convert.checkpoint import Checkpoint, empty_model
from linconvert.convert.commit import staging
from linconvert.convert.config import export_config, teacher_config
from linconvert.convert.contents import goes_with_weights, model_files
from linconvert.convert.families import family_of
from linconvert.convert.folder import CONFIG, teacher_record
from linconvert.convert.provenance import saved_recipe
from linconvert.convert.recipe import parse_size
from linconvert.convert.shards import Layout, write_weights
from linconvert.convert.stub import write_remote_code
from linconvert.convert.training_record import TrainingRun, read_runs, write_runs
from linconvert.linattn.mixer import mixer_class
from linconvert.linattn.spec import Spec

# Room for the tokenizer, the code and the adapters.
SMALL_FILES = 64 * 2**20


def export(
    folder: Path,
    teacher: Checkpoint,
    spec: Spec,
    mixers: dict[str, Tensor],
    adapters: Adapters | None,
    max_shard_size: str | None = None,
    run: TrainingRun | None = None,
) -> None:
    """Replace the model in `folder`, atomically. `mixers` are named as in the student's `state_dict()`.

    `run` is the training that these weights have had beyond the folder's.
    """
    limit = parse_size(max_shard_size or saved_recipe(folder).max_shard_size)
    config = export_config(teacher_config(folder), spec, teacher_record(folder))
    with staging(folder) as stage:
        require_disk(folder, export_bytes(folder), "the new weights beside the old")
        write_model(stage, config, teacher, mixers, adapters, limit)
        if adapters is not None:
            adapters.save(stage)
            if runs := read_runs(folder) + ([run] if run else []):
                write_runs(stage, runs)
        write_card(folder, stage=stage)


def export_bytes(folder: Path) -> int:
    """The free disk that an export needs: the old weights stay until the new ones are whole."""
    return sum((folder / name).stat().st_size for name in model_files(folder) if goes_with_weights(name)) + SMALL_FILES


def write_model(
    folder: Path,
    config: PreTrainedConfig,
    teacher: Checkpoint,
    mixers: dict[str, Tensor],
    adapters: Adapters | None,
    limit: int,
) -> None:
    """Write weights, config and code, with one of the teacher's tensors in memory at a time."""
    factors = adapters.factors() if adapters else {}
    layouts = _layouts(config, teacher, mixers)
    if strays := sorted(factors.keys() - layouts.keys()):
        raise ValueError(f"an adapter is for {strays[0]}, which the teacher does not have")
    family, written = family_of(teacher.config), itertools.count(1)

    def read(name: str) -> Tensor:
        notify("export", next(written), len(layouts), "tensors")
        if name in mixers:
            return _finite(name, mixers[name].to(layouts[name].dtype))
        if adapters and name in factors:
            return _finite(name, adapters.merge(teacher.read(name), factors[name], family.transposed))
        return teacher.read(name)

    with teacher.unchanged():
        write_weights(folder, layouts, read, limit)
    write_remote_code(folder, config)
    # Mistral Small 3.1 has its own head, yet its config ties it by default. An engine would believe the config.
    if getattr(config, "tie_word_embeddings", False) and f"{family.head}.weight" in layouts:
        config = deepcopy(config)
        config.tie_word_embeddings = False
    config.to_json_file(folder / CONFIG)


def _layouts(config: PreTrainedConfig, teacher: Checkpoint, mixers: dict[str, Tensor]) -> dict[str, Layout]:
    """Every tensor of the export, in the student's order, having checked that the mixers are the ones it expects."""
    student = empty_model(config, torch.float32).state_dict()
    expected = {name: tuple(tensor.shape) for name, tensor in student.items() if name not in teacher}
    given = {name: tuple(tensor.shape) for name, tensor in mixers.items()}
    if given != expected:
        name = min(name for name, _ in given.items() ^ expected.items())
        raise ValueError(f"the spec needs {name} with shape {expected.get(name)}, not {given.get(name)}")
    float32 = mixer_class(Spec.from_dict(config.linconvert)).float32_weights
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else teacher.dtype
    layouts = teacher.layouts | {
        name: Layout(shape, torch.float32 if name.partition(".mixer.")[2].startswith(float32) else dtype)
        for name, shape in expected.items()
    }
    return {name: layouts[name] for name in student if name in layouts}


def _finite(name: str, tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise FloatingPointError(f"{name} is not finite, so nothing was exported")
    return tensor
