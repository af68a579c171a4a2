"""--to mamba2 and --to loglinear-mamba2."""

from collections.abc import Mapping
from typing import Any

import torch

from linconvert.linattn.mixer.mamba2 import Mamba2Mixer
from linconvert.linattn.spec import Spec
from linconvert.methods import register
from linconvert.methods.base import Description, TeacherSample
from linconvert.methods.recurrent import Recurrent, set_decay
from linconvert.methods.recurrent.calibration import fit_teacher

# llama.cpp takes only this inner width, and its Vulkan kernels no smaller state.
_EXPAND, _STATE_SIZE = 2, 128
_MAX_HEAD_SIZE = 128
_LEVELS = 12
"""The last one holds all that lies more than 1,024 to 2,048 tokens back."""
_TOTAL_STEP = 5.0
"""dt starts at this over the state size and the attention distance. The state's output is then of the order of x."""


class Mamba2Method(Recurrent):
    def sizes(self, teacher: Spec, settings: Mapping[str, Any]) -> dict[str, int]:
        """One group for each of the teacher's query heads."""
        inner, groups = _EXPAND * teacher.hidden_size, teacher.query_heads
        if inner % groups:
            raise ValueError(
                f"--to {self.name} needs twice the hidden size, {inner}, to be a multiple of the "
                f"{teacher.query_heads} query heads. Use --to delta."
            )
        sizes = [size for size in range(1, _MAX_HEAD_SIZE + 1) if inner // groups % size == 0]
        head_size = max(sizes, key=lambda size: (size % 16 == 0, size))
        return {
            "heads": inner // head_size,
            "head_size": head_size,
            "groups": groups,
            "state_size": min(_STATE_SIZE, 1 << (2 * teacher.head_size - 1).bit_length()),
            **({"levels": settings.get("levels", _LEVELS)} if "levels" in self.options else {}),
        }

    def start(self, mixer: Mamba2Mixer, sample: TeacherSample) -> None:
        state_size = mixer.spec.options["state_size"]
        fit = fit_teacher(mixer.spec, mixer.layer, sample, state_size, mixer.norm.group_size)
        mixer.in_proj_z.weight.copy_(fit.z)
        mixer.in_proj_xbc.weight.copy_(torch.cat([fit.v, fit.k, fit.q]))
        set_decay(mixer, _TOTAL_STEP / (state_size * fit.distance), fit.distance)

    def describe(self, spec: Spec) -> Description:
        options = spec.options
        rows = [
            ("Heads", f"{options['heads']} of size {options['head_size']}, in {options['groups']} groups"),
            ("State size", str(options["state_size"])),
            *([("Levels", str(options["levels"]))] if "levels" in options else []),
        ]
        return Description(f"A converted layer is {self.title}: it has a state of fixed size, and no softmax.", rows)


register(Mamba2Method("mamba2", "Mamba-2"))
register(Mamba2Method("loglinear-mamba2", "log-linear Mamba-2", ("levels",)))
