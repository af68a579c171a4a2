"""--to gated and --to loglinear: softmax over sinks, a window and held tokens, plus a linear-attention state."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from linconvert.linattn.mixer import Mixer, SequenceMixer
from linconvert.linattn.spec import Spec
from linconvert.methods import register
from linconvert.methods.base import (
    LONGEST_TRAINING_TEXT,
    Ablation,
    AuxiliaryLoss,
    Budgets,
    Description,
    Method,
    ParameterGroup,
    Preconditioner,
    TeacherSample,
)
from linconvert.methods.hybrid.budgets import held_token_budgets
from linconvert.methods.hybrid.retention import RETENTION_LOSS

_OPTIONS = (
    *("window", "sinks", "hold", "hold_bits", "cache", "max_distance", "priority_slope"),
    *("state", "decay", "features", "levels"),
)
_QUANTIZER_SEQUENCES = 4
_LEVELS_BESIDE_QUANTIZED = 2
"""A level takes the bytes of as many 8-bit tokens as twice the head size, and those buy more quality."""
_REMEDY = "a larger --hold or --cache, or --keep 0.1"


class Hybrid(Method):
    def configure(self, teacher: Spec, settings: Mapping[str, Any]) -> Spec:
        if teacher.head_size % 2:
            raise ValueError(f"cannot convert this model: mixers need an even head size, not {teacher.head_size}")
        no_softmax: dict[str, Any] = {"sinks": 0, "hold": 0} if settings.get("window") == 0 else {}
        spec = replace(teacher, kind=self.name, **{**settings, **no_softmax})
        nearest = 2 * spec.window + spec.sinks
        if settings.get("max_distance", nearest) < nearest:
            raise ValueError(
                f"max distance {spec.max_distance} must be at least twice the window plus the sinks, {nearest}"
            )
        bits = spec.hold_bits if spec.hold else 16
        reached = levels_for(min(spec.context, LONGEST_TRAINING_TEXT), spec.block)
        levels = settings.get("levels", reached if bits == 16 else min(reached, _LEVELS_BESIDE_QUANTIZED))
        return replace(spec, max_distance=max(spec.max_distance, nearest), levels=levels, hold_bits=bits)

    def calibration_sequences(self, spec: Spec, fitting: int) -> int:
        return min(_QUANTIZER_SEQUENCES, fitting) if spec.hold_bits < 16 else 0

    @torch.no_grad()
    def calibrate(self, mixer: SequenceMixer, sample: TeacherSample) -> dict[str, Preconditioner]:
        """Fits the quantizer, unless it is fitted: the other weights have then been trained with its rounding."""
        assert isinstance(mixer, Mixer)
        if mixer.quantizer is not None and not mixer.quantizer.center.any():
            # The first token is a sink in the teacher, and unlike the rest, even with --sinks 0.
            first = max(1, min(mixer.spec.sinks, sample.k.shape[1] // 2))
            heads = list(mixer.spec.mixed_heads(mixer.layer))
            mixer.quantizer.fit(*(x[:, first:, heads].flatten(0, 1) for x in (sample.k, sample.v)))
        return {}

    def advice(self, spec: Spec) -> str | None:
        if spec.window:
            return None
        return "--window 0 loses most of the teacher's quality. For layers without softmax, use --to mamba2 or delta."

    def parameter_group(self, name: str) -> ParameterGroup:
        group = ParameterGroup("auxiliary" if name.startswith("priority.") else "mixer")
        if name in ("gates.weight", "priority.hidden_weight"):
            return group._replace(damped_by="inputs")
        return group._replace(damped_by="heads") if name.endswith(("features.weight", "key_decay.weight")) else group

    def auxiliary_loss(self, spec: Spec) -> AuxiliaryLoss | None:
        return RETENTION_LOSS if spec.hold else None

    def budgets_or_cause(self, spec: Spec, length: int) -> Budgets | str | None:
        return held_token_budgets(spec, length) if spec.hold else None

    def describe_budgets(self, spec: Spec) -> str | None:
        if spec == _equal_budgets(spec):
            return None
        counts = Counter(_all_holds(spec))
        return "KV heads by held tokens: " + ", ".join(f"{counts[size]:,} x {size:,}" for size in sorted(counts))

    def exact_length(self, spec: Spec) -> int:
        return spec.sinks + spec.window

    def cached_tokens(self, spec: Spec) -> int:
        return spec.sinks + spec.window + spec.hold

    def for_self_check(self, spec: Spec, length: int) -> Spec:
        """The sinks and the window together just cover the text, so both are exercised."""
        window = min(length // 2, *(layer.reach or length for layer in spec.layers))
        return replace(spec, window=window, sinks=length - window, max_distance=max(spec.max_distance, 2 * length))

    def eager_bytes(self, spec: Spec) -> int:
        return 8 * (2 * spec.window + max(_all_holds(spec))) + super().eager_bytes(spec)

    def kernel_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """A ragged cache attends in two passes, and to a second copy of the keys and values."""
        if not any(map(spec.is_ragged, range(len(spec.layers)))):
            return 0
        vectors = 4 * spec.head_size * dtype.itemsize
        tables = 2 * 3 * 4 * (spec.sinks + max(_all_holds(spec)) + 2 * spec.window) // spec.window  # 3 int32 a column.
        return vectors + (vectors + tables) // spec.group

    def ablations(self, spec: Spec) -> Mapping[str, Ablation]:
        return {"student_without_state": WITHOUT_STATE} if spec.state else {}

    def describe(self, spec: Spec) -> Description:
        state = ("State", f"{self.title}, decay: {spec.decay}" if spec.state else "none")
        if not spec.window:
            return Description("This is pure linear attention: a state sums up the whole text.", [state])
        rows = [
            state,
            ("Window", f"{spec.window:,} tokens"),
            ("Sinks", f"{spec.sinks:,} tokens"),
            ("Held tokens", _held_tokens(spec)),
        ]
        rest = "a state sums up the rest" if spec.state else "the rest is forgotten"
        return Description(f"Softmax covers the sinks, the window and the held tokens, and {rest}.", rows)


def _all_holds(spec: Spec) -> list[int]:
    return [hold for layer in range(len(spec.layers)) for hold in spec.holds(layer)]


def _held_tokens(spec: Spec) -> str:
    holds = _all_holds(spec)
    text = f"{max(holds):,} per KV head"
    if min(holds) < max(holds):
        text = f"{min(holds):,} to {text}, {sum(holds) / len(holds):,.0f} on average"
    return text if spec.hold_bits == 16 else f"{text}, in {spec.hold_bits} bits"


def levels_for(length: int, block: int = Spec.block) -> int:
    """The number of log-linear levels that a text of `length` tokens reaches."""
    return ((length - 1) // block).bit_length() + 1


def window_spec(spec: Spec, tokens: int) -> Spec:
    """The control that every student is compared with: with its state off, this is the teacher on `tokens` tokens.

    They are the latest ones and a few sinks, without which it would collapse (StreamingLLM).
    """
    sinks = min(spec.sinks or Spec.sinks, tokens - 1)
    # No mixer fits a chunked layer, or one with heads of another shape.
    unkept = spec.keeping({i: () for i, layer in enumerate(spec.layers) if not (layer.chunk or layer.head_size)})
    distance = max(spec.max_distance, 2 * tokens)
    plain = replace(_equal_budgets(unkept), kind="gated", hold=0, hold_bits=16, state=True)
    return replace(plain, window=tokens - sinks, sinks=sinks, max_distance=distance)


def _equal_budgets(spec: Spec) -> Spec:
    return spec.holding(dict.fromkeys(range(len(spec.layers)), ()))


def _use_state(mixer: Mixer, use: bool) -> None:
    mixer.use_state = use


WITHOUT_STATE = Ablation(_use_state, cache=("state", "mass", "gates"))

register(Hybrid("gated", "gated linear attention", _OPTIONS, _REMEDY))
register(Hybrid("loglinear", "log-linear attention", _OPTIONS, _REMEDY))
