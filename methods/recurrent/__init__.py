"""What --to mamba2, loglinear-mamba2 and delta share: how they start, and how they train."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from linconvert.linattn.mixer import SequenceMixer
from linconvert.linattn.mixer.recurrent import Projection, RecurrentMixer
from linconvert.linattn.spec import Spec
from linconvert.methods.base import Method, ParameterGroup, Preconditioner, Rates, TeacherSample, TrainingDefaults
from linconvert.methods.recurrent.calibration import fit_output, output_size, whitening

_CONV_SIZE = 4
_TUNED_WIDTH = 576
"""The hidden size of SmolLM2-135M, on which the rates were chosen."""
_GATE_RATE = 2.0
"""The factor on the rate of projections with a few outputs for each head, such as dt."""


class Recurrent(Method):
    """A layer that has its own projections and no softmax. It trains in full, with Muon on its matrices."""

    training = TrainingDefaults(
        tokens=19_500_000,
        step_tokens=8192,
        seq_len=4096,
        layerwise_share=0.5,
        # Kept layers need the first token to become an attention sink. After the layerwise stage the layers' small
        # errors add up and some first tokens do not, which ruins the whole text. Long sequences have too few of them.
        short_steps=True,
        keep_layers=0.25,
        adapts_mlp=True,
        hard_per_fact=0.0,  # They teach a retention score, and here they cost perplexity.
        noise_share=0.5,
        # At the default mixer's rates, the loss first rises.
        end_to_end_rates=Rates(mixer=4e-4, auxiliary=4e-4, lora=2e-4, matrix=7e-5),
    )

    def configure(self, teacher: Spec, settings: Mapping[str, Any]) -> Spec:
        options = self.sizes(teacher, settings) | {"conv_size": _CONV_SIZE, "norm_eps": teacher.norm_eps}
        return replace(teacher, kind=self.name, options=options)

    def sizes(self, teacher: Spec, settings: Mapping[str, Any]) -> dict[str, int]:
        """The options that shape this kind of layer."""
        raise NotImplementedError

    def start(self, mixer: Any, sample: TeacherSample) -> None:
        """Sets the input projections that are not to be zero, and the decays."""
        raise NotImplementedError

    def parameter_group(self, name: str) -> ParameterGroup:
        return ParameterGroup("matrix" if name.startswith(("in_proj", "out_proj")) else "mixer")

    def calibration_sequences(self, spec: Spec, fitting: int) -> int:
        return 8

    @torch.no_grad()
    def calibrate(self, mixer: SequenceMixer, sample: TeacherSample) -> dict[str, Preconditioner]:
        assert isinstance(mixer, RecurrentMixer)
        # Any training moves the norm's weight, so this also tells for a download, which has no record of its runs.
        if bool((mixer.norm.weight == 1).all()):
            for name, parameter in mixer.named_parameters():
                parameter.fill_(name == "norm.weight")
            mixer.conv1d.weight[..., -1] = 1
            self.start(mixer, sample)
            mixer.out_proj.weight.copy_(fit_output(mixer, sample))

        # At one rate, a step of Muon changes a matrix's output in proportion to the root of its width.
        scale, whitened = (_TUNED_WIDTH / mixer.spec.hidden_size) ** 0.5, whitening(sample.x)
        inputs = {
            f"{name}.weight": Preconditioner(scale * (_GATE_RATE if _is_gate(name) else 1), whitened)
            for name, module in mixer.named_children()
            if isinstance(module, Projection)
        }
        return inputs | {"out_proj.weight": Preconditioner(scale * output_size(sample))}

    def eager_bytes(self, spec: Spec) -> int:
        return 256 * spec.head_size


def _is_gate(projection: str) -> bool:
    return projection not in ("in_proj_z", "in_proj_xbc", "in_proj_qkv")


def set_decay(mixer: RecurrentMixer, dt: Tensor, distance: Tensor) -> None:
    """Gives each query head's heads the step size `dt`, and a decay of 1 / `distance` a token. Both are [Hq]."""
    dt, distance = (x.repeat_interleave(len(mixer.A_log) // len(x)) for x in (dt, distance))
    mixer.dt_bias.copy_(dt.expm1().log())
    mixer.A_log.copy_(-(dt * distance).log())
