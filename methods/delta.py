"""--to delta."""

from collections.abc import Mapping
from typing import Any

import torch

from linconvert.linattn.mixer.delta import DeltaMixer
from linconvert.linattn.spec import Spec
from linconvert.methods import register
from linconvert.methods.base import Description, TeacherSample
from linconvert.methods.recurrent import Recurrent, set_decay
from linconvert.methods.recurrent.calibration import fit_teacher

# The sizes that the kernels of all engines take.
_HEAD_SIZES = (32, 64, 128)
_STEP = 0.31


class DeltaMethod(Recurrent):
    def sizes(self, teacher: Spec, settings: Mapping[str, Any]) -> dict[str, int]:
        """One key head for each of the teacher's query heads, and values of about twice the hidden size."""
        head_size = next((size for size in _HEAD_SIZES if size >= 2 * teacher.head_size), _HEAD_SIZES[-1])
        group = max(1, round(2 * teacher.hidden_size / (teacher.query_heads * head_size)))
        return {
            "key_heads": teacher.query_heads,
            "value_heads": teacher.query_heads * group,
            "head_size": head_size,
        }

    def start(self, mixer: DeltaMixer, sample: TeacherSample) -> None:
        value_size = mixer.out_proj.in_features // mixer.spec.query_heads
        fit = fit_teacher(mixer.spec, mixer.layer, sample, mixer.head_size, value_size)
        mixer.in_proj_z.weight.copy_(fit.z)
        mixer.in_proj_qkv.weight.copy_(torch.cat([fit.q, fit.k, fit.v]))
        set_decay(mixer, torch.full_like(fit.distance, _STEP), fit.distance)

    def describe(self, spec: Spec) -> Description:
        options = spec.options
        heads = f"{options['key_heads']} key and {options['value_heads']} value heads of size {options['head_size']}"
        return Description(
            f"A converted layer is {self.title}: it has a state of fixed size, and no softmax.", [("Heads", heads)]
        )


register(DeltaMethod("delta", "Gated DeltaNet"))
