"""The mixers of a model that has just been swapped."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from linconvert.convert.families import family_of
from linconvert.linattn.mixer import Mixer
from linconvert.linattn.spec import Spec


def new_mixers(teacher: PreTrainedConfig, spec: Spec, seed: int) -> dict[str, Tensor]:
    """Untrained weights, by their names in the student."""
    family, generator = family_of(teacher), torch.Generator().manual_seed(seed)
    weights: dict[str, Tensor] = {}
    for layer in filter(spec.mixed_heads, range(len(spec.layers))):
        mixer = Mixer(spec, layer)
        mixer.reset_parameters(generator)
        weights |= mixer.state_dict(prefix=f"{family.attention_path(layer)}.mixer.")
    return weights
