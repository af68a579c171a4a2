"""Every constant of the mixer, as `config.json` stores it under "linconvert"."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from typing import Any, Literal

STUDENT_PREFIX = "linconvert_"
"""A student's `model_type` is this and its teacher's."""
FORMAT = 2
"""Format 2 added fields, and changed none. Their defaults are what format 1 computed, so it needs no migration."""
LARGEST_DENSE = 4096
"""The most held and window tokens in a cache that is not ragged. Its kernels have them all in one tile, and its
prefill copies the held keys for each block."""

Decay = Literal["scalar", "key", "constant", "none"]


@dataclass(frozen=True)
class Rotation:
    """RoPE: dimensions i and i + n are rotated by the angle position * frequencies[i].

    Dimensions from 2n on stay as they are, so a layer without RoPE has no frequencies.
    """

    frequencies: tuple[float, ...] = ()
    gain: float = 1.0
    """The factor on the rotated dimensions, which transformers calls `attention_scaling`."""
    interleaved: bool = False
    """Whether the teacher pairs dimensions 2i and 2i + 1 instead. Its q and k are reordered before they are mixed."""
    offset: int = 0
    """The teacher's first rotated dimension. Those before it are moved to the end of q and k."""


@dataclass(frozen=True)
class Layer:
    """One softmax attention layer of the teacher. A hybrid teacher's recurrent layers are not listed."""

    scale: float
    """The teacher's factor on q . k."""
    rotation: int = 0
    """An index into `Spec.rotations`."""
    softcap: float | None = None
    reach: int | None = None
    """The teacher's own sliding window: a query sees this many tokens, itself included."""
    kept: tuple[int, ...] = ()
    """KV heads that keep softmax. The mixer covers the others, and a layer that keeps all has none."""
    chunk: int | None = None
    """Chunked attention: a query sees only its own chunk of this many tokens. Such a layer is always kept."""
    bidirectional: bool = False
    """Whether the tokens of one image see each other."""
    shared_kv: bool = False
    """Whether the teacher reuses an earlier layer's keys and values here, and so caches none."""
    latent_size: int | None = None
    """With latent attention, the values that the teacher caches for a token, in place of each head's key and value."""
    kv_heads: int | None = None
    head_size: int | None = None
    """These two are set where the layer's shape is not the spec's. Such a layer is always kept."""
    holds: tuple[int, ...] = ()
    """Each KV head's budget of held tokens, if it is not `Spec.hold`. A kept head's entry means nothing."""


@dataclass(frozen=True)
class Spec:
    """The shape of a converted model's attention. Nothing that the mixer computes depends on any other constant."""

    kind: str
    """The name under which the mixer is registered, and the value of --to."""
    hidden_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    context: int
    """The longest text that the teacher was trained on."""
    max_distance: int
    """Sinks and held tokens further back than this are rotated as if they stood at this distance."""
    rotations: tuple[Rotation, ...]
    layers: tuple[Layer, ...]

    # The hybrid mixer's constants. Kept heads use `sinks` too.
    window: int = 128
    sinks: int = 4
    hold: int = 384
    """The held tokens of a KV head. Where layers give each head a budget, the mean that those were chosen for."""
    decay: Decay = "scalar"
    features: int = 0
    """The width of the state's keys; 0 means the head size."""
    levels: int = 5
    block: int = 128

    priority_width: int = 128
    """The hidden width of the retention score's MLP."""
    priority_slope: float = 1 / 4096
    """The retention score's recency bias, per token."""
    gate_gain: float = 0.1
    decay_offset: float = 6.0
    strength_limit: float = 6.0
    level_limit: float = 12.0
    lse_limit: float = 30.0
    mass_floor: float = 1e-9
    reach_decay: float = 32.0
    """In a sliding layer, the least log decay that a token undergoes before it leaves the teacher's window."""

    norm_eps: float = 1e-5
    """The epsilon of the teacher's RMS norms. A stock architecture uses it for a recurrent layer's norm too."""
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    """The constants of any other kind of mixer, as JSON values."""

    hold_bits: int = 16
    """8 or 4 quantises the held tokens' keys and values to that many bits. 16 leaves them in the model's dtype."""
    state: bool = True
    """Whether the hybrid mixer has its linear branch. Without it, a token that is not held is forgotten."""

    def __post_init__(self) -> None:
        if self.decay not in ("scalar", "key", "constant", "none"):
            raise ValueError(f"decay must be scalar, key, constant or none, not {self.decay!r}")
        if self.kind == "loglinear" and self.decay == "key":
            raise ValueError("log-linear attention has no per-key decay")
        counts = (self.window, self.sinks, self.hold, *(hold for layer in self.layers for hold in layer.holds))
        if not all(isinstance(count, Integral) for count in counts):
            raise ValueError("window, sinks, hold and budgets must be whole numbers")
        if min(self.window, self.sinks, self.hold) < 0:
            raise ValueError("window, sinks and hold cannot be negative")
        if self.window == 0 and (self.sinks or self.hold):
            raise ValueError("without a window there are no sinks and no held tokens")
        if not self.state and (self.kind != "gated" or not self.hold):
            raise ValueError("only a gated mixer with held tokens can do without its state")
        if self.hold_bits not in (4, 8, 16):
            raise ValueError(f"hold bits must be 4, 8 or 16, not {self.hold_bits}")
        for holds in (layer.holds for layer in self.layers if layer.holds):
            if not self.hold or len(holds) != self.kv_heads or min(holds) < 1:
                raise ValueError(f"budgets need a hold above 0, and a token or more for each KV head, not {holds}")
        if self.features % 2:
            raise ValueError(f"features must be even, not {self.features}")

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.query_heads // self.kv_heads

    @property
    def feature_size(self) -> int:
        return self.features or self.head_size

    @property
    def max_age(self) -> int:
        """The largest RoPE distance from a block's first query to a key. Keys further back are clamped to it."""
        return max(self.max_distance - self.window, self.window + self.sinks)

    def mixed_heads(self, layer: int) -> tuple[int, ...]:
        """The KV heads of `layer` that its mixer covers."""
        return tuple(head for head in range(self.kv_heads) if head not in self.layers[layer].kept)

    def holds(self, layer: int) -> tuple[int, ...]:
        """The number of held tokens of each of `mixed_heads`."""
        budgets = self.layers[layer].holds
        return tuple(budgets[head] if budgets else self.hold for head in self.mixed_heads(layer))

    def is_ragged(self, layer: int) -> bool:
        """Whether the layer's held tokens have a cache of their own, as budgets, bits and a large hold need."""
        is_large = self.hold + self.window > LARGEST_DENSE
        return bool(self.layers[layer].holds or (self.hold and (self.hold_bits < 16 or is_large)))

    def holding(self, holds: dict[int, tuple[int, ...]]) -> "Spec":
        """This spec with the budgets of some layers replaced."""
        layers = (replace(layer, holds=tuple(holds.get(i, layer.holds))) for i, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def keeping(self, kept: dict[int, tuple[int, ...]]) -> "Spec":
        """This spec with the kept heads of some layers replaced."""
        layers = (replace(layer, kept=tuple(sorted(kept.get(i, layer.kept)))) for i, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def layer_json(self, layer: int) -> str:
        """This spec with one layer alone, for a torch operator, whose constants must be numbers or strings."""
        return json.dumps(replace(self, layers=(self.layers[layer],)).to_dict(), default=lambda x: x.item())

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Spec":
        fields = dict(stored)
        if (number := fields.pop("format", None)) not in range(1, FORMAT + 1):
            raise ValueError(f"this model has format {number!r} and this code reads 1 to {FORMAT}: upgrade linconvert")
        fields["rotations"] = tuple(
            Rotation(**{**r, "frequencies": tuple(r["frequencies"])}) for r in fields["rotations"]
        )
        fields["layers"] = tuple(
            Layer(**{**layer, "kept": tuple(layer["kept"]), "holds": tuple(layer.get("holds", ()))})
            for layer in fields["layers"]
        )
        return cls(**fields)


RADIANS = 2 * math.pi / 2**32
"""The angle of one unit of RoPE's integer phase."""
