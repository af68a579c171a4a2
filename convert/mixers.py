"""The mixers of a model that has just been swapped."""

from functools import partial

import torch
from torch import Tensor

from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.families import family_of
from linconvert.linattn.mixer import make_mixer
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method


def new_mixers(teacher: Checkpoint, spec: Spec, seed: int) -> dict[str, Tensor]:
    """Untrained weights, by their names in the student."""
    family, generator = family_of(teacher.config), torch.Generator().manual_seed(seed)
    weights: dict[str, Tensor] = {}
    for layer in range(len(spec.layers)):
        if (mixer := make_mixer(spec, layer)) is not None:
            path = family.attention_path(layer)
            get_method(spec.kind).initialize(mixer, partial(_read, teacher, path), generator)
            weights |= mixer.state_dict(prefix=f"{path}.mixer.")
    return weights


def _read(teacher: Checkpoint, path: str, name: str) -> Tensor:
    return teacher.read(f"{path}.{name}").float()
