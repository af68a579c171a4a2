"""--keep-layers: a list or a slice is kept at the swap, and a percentage is chosen by `distill`."""

import math
from collections.abc import Iterable
from fractions import Fraction

import torch

from linconvert.common.errors import UserError
from linconvert.convert.recipe import Recipe
from linconvert.linattn.memory import slot_bytes
from linconvert.linattn.mixer import cache_layout, mixer_class
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method


def fixed_layers(keep_layers: Iterable[int] | str, count: int) -> tuple[int, ...]:
    """The layers that a list or a slice such as 3::4 names, among `count`. A percentage names none."""
    if not isinstance(keep_layers, str):
        return tuple(keep_layers)
    if keep_layers.endswith("%"):
        return ()
    if not (layers := range(count)[slice(*(int(part) if part else None for part in keep_layers.split(":")))]):
        raise UserError(f"--keep-layers {keep_layers} names none of this model's layers, 0 to {count - 1}.")
    return tuple(layers)


def layers_to_choose(recipe: Recipe, spec: Spec) -> int:
    """How many layers `distill` has yet to choose. The percentage is of the convertible ones, rounded up."""
    kept = [not spec.mixed_heads(i) for i in range(len(spec.layers))]
    kept = [is_kept for i, is_kept in enumerate(kept) if not (is_kept and stays(spec, i, torch.bfloat16))]
    if any(kept):
        return 0
    if not recipe.keep_layers:
        return min(math.ceil(get_method(spec.kind).training.keep_layers * len(kept)), len(kept) - 1)
    if not (isinstance(recipe.keep_layers, str) and recipe.keep_layers.endswith("%")):
        return 0
    count = math.ceil(Fraction(recipe.keep_layers.removesuffix("%")) / 100 * len(kept))
    if count >= len(kept):
        raise UserError(f"--keep-layers {recipe.keep_layers} keeps all {len(kept)} layers, so none would be converted.")
    if count and recipe.keep:
        raise UserError("A run chooses either heads or layers. With --keep, give --keep-layers a list.")
    return count


def stays(spec: Spec, index: int, dtype: torch.dtype) -> bool:
    """Whether a mixer cannot replace a layer, or the layer's cache is bounded already and no larger than a mixer's."""
    layer = spec.layers[index]
    alike = [later for later in spec.layers[index + 1 :] if later.reach == layer.reach]
    # Later layers read this one's keys and values, which a mixer with its own projections does not compute.
    if not layer.shared_kv and alike and alike[0].shared_kv and mixer_class(spec).replaces == "attention":
        return True
    if layer.reach is None:
        return False
    window_bytes = layer.reach * spec.kv_heads * 2 * spec.head_size * dtype.itemsize
    layout = cache_layout(spec.keeping({index: ()}), index, dtype)
    return bool(layer.chunk or layer.head_size) or window_bytes <= slot_bytes(layout)
