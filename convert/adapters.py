"""The LoRA adapters of a conversion: merged into its weights, and shipped so that distilling can go on."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from linconvert.common.errors import UserError
from linconvert.common.files import read_json
from linconvert.convert.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTERS
from linconvert.convert.shards import Layout, Shard, write_shard

if TYPE_CHECKING:
    from peft import LoraConfig

_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapters:
    """Plain LoRA, in peft's format."""

    config: "LoraConfig"
    weights: dict[str, Tensor]
    """As `peft.get_peft_model_state_dict` gives them."""

    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """LoRA's A [rank, inputs] and B [outputs, rank], by the name of the weight that they adapt."""
        config = self.config
        if config.use_dora or config.use_rslora or config.alpha_pattern:
            raise ValueError("only plain LoRA can be merged")
        weights = {name.removeprefix(_PREFIX): tensor for name, tensor in self.weights.items()}
        modules = [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]
        if 2 * len(modules) != len(weights):
            raise ValueError(f"expected only pairs of lora_A.weight and lora_B.weight, not {sorted(weights)[:4]}")
        return {f"{m}.weight": (weights[f"{m}.lora_A.weight"], weights[f"{m}.lora_B.weight"]) for m in modules}

    def merge(self, weight: Tensor, factors: tuple[Tensor, Tensor], transposed: bool) -> Tensor:
        """weight + alpha / rank * B A, summed in float32 and rounded once."""
        a, b = (factor.detach().cpu().float() for factor in factors)
        left, right = (a.T, b.T) if transposed else (b, a)
        return weight.float().addmm(left, right, alpha=self.config.lora_alpha / len(a)).to(weight.dtype)

    def save(self, folder: Path) -> None:
        """Writes the adapters/ of the conversion in `folder`."""
        (folder / ADAPTER_CONFIG).parent.mkdir(exist_ok=True)
        # peft records the path that the model was loaded from, and keeps module names in a set.
        fields = replace(self.config, base_model_name_or_path=None, revision=None).to_dict()
        (folder / ADAPTER_CONFIG).write_text(json.dumps(fields, indent=2, sort_keys=True, default=sorted) + "\n")
        weights = {_PREFIX + n.removeprefix(_PREFIX): t for n, t in self.weights.items()}
        write_shard(folder / ADAPTER_WEIGHTS, {n: Layout.of(t) for n, t in weights.items()}, weights.__getitem__)


def read_adapters(folder: Path) -> Adapters | None:
    """The adapters that are merged into `folder`'s weights, if it has been distilled."""
    from peft import LoraConfig

    present = [(folder / name).is_file() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    if not any(present):
        return None
    if not all(present):
        raise UserError(f"{folder} needs both {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} to be distilled further.")
    stored = read_json(folder / ADAPTER_CONFIG)
    shard = Shard(folder / ADAPTER_WEIGHTS)
    weights = {name: shard.read(name).clone() for name in shard.layouts}
    # A newer peft adds fields, which plain LoRA leaves at their defaults.
    fields = {key: value for key, value in stored.items() if key in LoraConfig.__dataclass_fields__}
    try:
        adapters = Adapters(LoraConfig(**fields), weights)
        if {len(a) for a, _ in adapters.factors().values()} - {adapters.config.r}:
            raise ValueError(f"its weights do not have rank {adapters.config.r}")
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{folder / ADAPTERS} is damaged ({error}). Restore it, or swap again.") from error
    return adapters
