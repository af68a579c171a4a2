"""Every setting of a conversion, and the file that holds them. Nothing here imports torch."""

import difflib
import math
import os
import re
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from linconvert.common.errors import UserError
from linconvert.common.files import write_text
from linconvert.convert.recipe_file import dump_entries, read_entries
from linconvert.methods import method_names

FORMAT = 2
"""Format 2 added keys and changed defaults. A key that a recipe of format 1 lacks has the value that it had then."""
RECIPE_NAME = "recipe.yaml"


@dataclass(frozen=True)
class Recipe:
    """A field is the flag of the same name. None leaves the choice to the run."""

    model: str | None = None
    revision: str | None = None

    to: str = "gated"
    window: int = 128
    sinks: int = 4
    hold: int = 704
    keep: float = 0.0
    keep_layers: tuple[int, ...] | str = ()
    """Layers, a slice such as "3::4", or a percentage for `distill` to choose. () is the kind's default."""
    decay: Literal["scalar", "key", "constant", "none"] = "scalar"
    features: int | None = None
    levels: int | None = None
    max_distance: int | None = None
    priority_slope: float | None = None

    data: tuple[str, ...] = ()
    text_field: str | None = None
    fact_share: float = 0.375
    """The fraction of training sequences with needles."""
    repeat_share: float = 0.125
    """The fraction of training sequences that quote their own earlier passages."""

    tokens: int | None = None
    seq_len: int | None = None
    seed: int = 0
    step_tokens: int | None = None
    """Tokens in an optimiser step, over all processes. A step has at least one sequence for each process."""
    lengths: tuple[int, ...] = ()
    """The sequence lengths that steps take in turn."""
    layerwise_share: float | None = None
    """The fraction of the tokens that the layerwise stage gets. The end-to-end stage gets the rest."""
    lora_rank: int = 16

    placement: Literal["auto", "resident", "streamed", "sharded"] = "auto"
    max_memory: str | None = None
    """A cap on the device's memory, such as 24GB."""
    activation_memory: str = "4GB"
    """The host memory for activations while blocks are streamed."""
    cuda_graphs: bool = True
    checkpoint_seconds: float = 60.0

    device: str = "auto"
    dtype: str = "auto"
    max_shard_size: str = "5GB"
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()

    out: str | None = None
    teacher: str | None = None
    trust_remote_code: bool = False
    overwrite: bool = False
    restart: bool = False
    dry_run: bool = False
    push_to_hub: str | None = None
    private: bool = False

    # Peak learning rates: the mixers' and the adapters', in each stage. None takes the stage's own.
    layerwise_lr: float | None = None
    layerwise_lora_lr: float | None = None
    end_to_end_lr: float | None = None
    end_to_end_lora_lr: float | None = None

    text_only: bool = False
    """Convert a multimodal teacher's language model alone."""
    unlisted_family: bool = False
    """Try a model type that has no row in the table of families."""
    state: bool = True

    hold_bits: int = 8
    cache: str | None = None
    """The fixed cache of one sequence, such as 100MB. It decides the number of held tokens, in place of `hold`."""
    budgets: Literal["equal", "learned"] = "learned"
    """Whether `distill` gives each KV head its own number of held tokens, with a mean of at most `hold`."""

    hard_share: float | None = None
    """The fraction of training sequences with many look-ups: in like records, along chains, or in their own prose."""
    noise_share: float | None = None
    """The fraction of training sequences, of any kind, in which some tokens are replaced by random ones."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if problem := _out_of_range(field.name, getattr(self, field.name)):
                raise UserError(f"{flag(field.name)} {problem}.")
        if self.cache and self.hold != Recipe.hold:
            raise UserError(_HOLD_AND_CACHE)
        if self.to == "loglinear" and self.decay == "key":
            raise UserError("--decay key needs --to gated: log-linear attention has no per-key decay.")
        if not self.state and not (self.to == "gated" and self.window and self.hold):
            raise UserError("--no-state needs --to gated, with a --window and a --hold above 0.")
        if not self.state and (self.decay != Recipe.decay or self.features):
            raise UserError("--decay and features describe the state, so they do not apply to --no-state.")
        if self.cache and not self.window:
            raise UserError("--cache sets the number of held tokens, and --window 0 holds none. Leave one out.")
        if self.fact_share + self.repeat_share + (self.hard_share or 0) > 1 + 1e-9:
            raise UserError("fact_share, hard_share and repeat_share add up to more than 1.")


# These say what one command may do, not what the model is. They are never saved, and never taken from a model's folder.
UNSAVED = ("out", "teacher", "trust_remote_code", "overwrite", "restart", "dry_run", "push_to_hub", "private")
FORMAT_1_DEFAULTS: dict[str, Any] = {"hold": 384, "hold_bits": 16, "budgets": "equal", "hard_share": 0.0}
_HOLD_AND_CACHE = "--hold and --cache both set the number of held tokens. Give only one of them."

_LEAST = {"tokens": 1, "seq_len": 16, "features": 2, "levels": 1, "max_distance": 1}
_LEAST |= {"step_tokens": 1, "lengths": 16, "lora_rank": 1}
LEARNING_RATES = ("layerwise_lr", "layerwise_lora_lr", "end_to_end_lr", "end_to_end_lora_lr")
LONGEST_SEQUENCE = 2**20
MOST_TOKENS_CACHED = 2**17
# Far beyond any use, but short of sizes that could only end in a failed allocation.
_MOST = {
    **dict.fromkeys(("keep", "layerwise_share", *LEARNING_RATES), 1),
    **dict.fromkeys(("fact_share", "hard_share", "repeat_share", "noise_share"), 1),
    **dict.fromkeys(("window", "sinks", "hold"), MOST_TOKENS_CACHED),
    **dict.fromkeys(("seq_len", "lengths"), LONGEST_SEQUENCE),
    **dict.fromkeys(("features", "lora_rank"), 1024),
    "levels": 32,
    "priority_slope": 1000,
    "max_distance": 2**24,
    "step_tokens": 2**24,
    "tokens": 10**12,
    "seed": 2**32 - 1,
}
_SIZES = ("max_memory", "activation_memory", "max_shard_size", "cache")
_LAYER_PATTERN = re.compile(r"\d{1,3}(\.\d{1,6})?%|\d{0,4}:\d{0,4}(:([1-9]\d{0,3})?)?", re.ASCII)
_SUFFIXES = {"": 1, "k": 1000, "m": 1000**2, "b": 1000**3}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def flag(name: str) -> str:
    """seq_len as --seq-len."""
    return "--" + name.replace("_", "-")


def parse_count(text: str | int) -> int:
    """64k, 1.5M, 2e6, 20_000 or 1,000,000 as a number. A k is 1,000."""
    spelled = str(text).strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}([,_ \u00a0\u202f']\d{3})+", spelled):
        spelled = re.sub(r"\D", "", spelled)
    match = re.fullmatch(r"\+?(\d{1,18}(?:\.\d{1,18})?(?:e\+?\d\d?)?) ?([kmb]?)", spelled)
    if match is None or (count := Fraction(match[1]) * _SUFFIXES[match[2]]) % 1:
        raise UserError(f"{str(text)!r} is not a whole number such as 4096, 64k or 20M.")
    if re.fullmatch(r"\d{1,3}\.000", spelled):
        raise UserError(f"{spelled!r} could mean {count} or {count}000. Leave out the point.")
    return int(count)


def parse_size(text: str) -> int:
    """24GB, 1.5 GiB or 500M in bytes. A bare number is refused: it is more likely to mean gigabytes than bytes."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([kmgt])(i?)b?", text.strip().lower())
    if match is None or not float(match[1]):
        raise UserError(f"{text!r} is not a size such as 24GB or 512MiB.")
    base: int = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1))


def with_settings(recipe: Recipe, settings: Mapping[str, object]) -> Recipe:
    """`recipe` with flags' values, as typed or already parsed. None and () mean that the flag was not given."""
    if unknown := sorted(settings.keys() - _TYPES.keys()):
        raise UserError(f'There is no setting "{unknown[0]}". {_suggestion(unknown[0])}')
    given = {name: value for name, value in settings.items() if value not in (None, (), [])}
    return _overridden(recipe, {name: _parse_setting(name, value, flag(name)) for name, value in given.items()})


def _overridden(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """`hold` and `cache` are two ways to say one thing, so either overrides both."""
    if "hold" in settings and settings.get("cache"):
        raise UserError(_HOLD_AND_CACHE)
    unset: dict[str, Any] = {"hold": Recipe.hold, "cache": None} if "hold" in settings or settings.get("cache") else {}
    return replace(recipe, **unset | settings)


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """The settings that give `recipe` again."""
    return {name: x for name, x in vars(recipe).items() if x is not None and not (name == "hold" and recipe.cache)}


def read_settings(path: Path) -> dict[str, Any]:
    """The fields that a YAML, JSON or TOML recipe sets."""
    return _read_file(path)[1]


def _read_file(path: Path) -> tuple[Recipe, dict[str, Any]]:
    """What the keys that the file lacks stand for, and the fields that it sets."""
    settings: dict[str, Any] = {}
    entries = read_entries(Path(path))
    defaults = default_recipe(_format_of(entries))
    for key, value, where in entries:
        name = _field_name(key)
        if name == "format":
            continue
        if name not in _TYPES:
            raise UserError(f'{where}: unknown key "{key}". {_suggestion(name)}')
        if name in settings:
            raise UserError(f'{where}: "{name}" is set twice. Keep one.')
        settings[name] = _parse_setting(name, value, f"{where}: {name}")
    return defaults, settings


def _format_of(entries: Iterable[tuple[str, object, str]]) -> int:
    for key, value, where in entries:
        if _field_name(key) == "format":
            if str(value).strip() not in map(str, range(1, FORMAT + 1)):
                raise UserError(
                    f"{where}: this recipe has format {value} and we read 1 to {FORMAT}. Upgrade linconvert."
                )
            return int(str(value))
    return FORMAT


def default_recipe(format: int) -> Recipe:
    """The defaults of the releases that wrote this format."""
    return Recipe(**FORMAT_1_DEFAULTS) if format == 1 else Recipe()


def read_recipe(path: Path, base: Recipe | None = None) -> Recipe:
    """`base`, or else the defaults of the file's format, with what the user's file sets."""
    defaults, settings = _read_file(path)
    return _overridden(base or defaults, settings)


def read_saved_recipe(path: Path) -> Recipe:
    """The recipe in a model's folder, which a stranger may have written: it cannot run code, overwrite or push."""
    defaults, settings = _read_file(path)
    return _overridden(defaults, {name: value for name, value in settings.items() if name not in UNSAVED})


def recipe_text(recipe: Recipe) -> str:
    """The YAML that `read_recipe` reads back, without the settings in `UNSAVED`."""
    return dump_entries(
        {"format": FORMAT} | {name: x for name, x in settings_of(recipe).items() if name not in UNSAVED}
    )


def write_recipe(path: Path, recipe: Recipe) -> None:
    """Replace `path` atomically."""
    write_text(path, recipe_text(recipe))


def is_same_request(text: str, recipe: Recipe) -> bool:
    """Whether `recipe` has the settings in `text`, from `recipe_text` of any version. The model may have moved."""
    try:
        stored = yaml.safe_load(text)
        defaults = default_recipe(stored.get("format"))
        asked = with_settings(defaults, {name: value for name, value in stored.items() if name in _TYPES})
    except (yaml.YAMLError, AttributeError, UserError):
        return False
    return recipe_text(replace(asked, model=recipe.model)) == recipe_text(recipe)


def _suggestion(name: str) -> str:
    close = difflib.get_close_matches(name, _TYPES, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"The keys are {', '.join(_TYPES)}."


def _field_name(key: str) -> str:
    """seq_len, from --seq-len, Seq Len or seqLen."""
    squeezed = re.sub(r"[\s_-]", "", key).lower()
    return next((name for name in (*_TYPES, "format") if name.replace("_", "") == squeezed), key.strip().lower())


def _out_of_range(name: str, value: object) -> str | None:
    if isinstance(value, tuple):
        return next(filter(None, (_out_of_range(name, item) for item in value)), None)
    if name == "keep_layers" and isinstance(value, str) and not _LAYER_PATTERN.fullmatch(value):
        return f"must be layers such as 0,5,9, a slice such as 3::4 or a percentage such as 25%, not {value!r}"
    if name in _SIZES and isinstance(value, str):
        try:
            parse_size(value)
        except UserError:
            return f"must be a size such as 24GB or 512MiB, not {value!r}"
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        return f"must be valid UTF-8 without null characters, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if name == "hold_bits":
        return None if value in (16, 8, 4) else f"must be 16, 8 or 4, not {value}"
    least, most = _LEAST.get(name, 0), _MOST.get(name, math.inf)
    if not (least <= value <= most and math.isfinite(value)):
        bounds = (
            f"at least {least}" if (value < least and most > 1) or most == math.inf else f"between {least} and {most:,}"
        )
        return f"must be {bounds}, not {value}"
    return f"must be even, not {value}" if name == "features" and value % 2 else None


def _parse_setting(name: str, value: object, where: str) -> Any:
    try:
        parsed = _parse_layers(value) if name == "keep_layers" else _parse(_TYPES[name], value, _DEFAULTS[name])
        if name == "to":
            parsed = _parse_choice(parsed, method_names())
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    if problem := _out_of_range(name, parsed):
        raise UserError(f"{where} {problem}.")
    return parsed


def _parse_layers(value: object) -> Any:
    text = re.sub(r"\s", "", value).lower() if isinstance(value, str) else ""
    if text == "none":
        return "0%"
    return text if re.search("[%:]", text) else _parse(tuple[int, ...], value, ())


def _parse(kind: Any, value: object, default: object = None) -> Any:
    """`value` as the annotation `kind` asks."""
    origin, arguments = get_origin(kind), get_args(kind)
    if value is None:
        return default
    if origin in (Union, types.UnionType):
        automatic = str not in arguments and str(value).strip().lower() in ("auto", "none")
        return None if automatic else _parse(arguments[0], value)
    if origin is tuple:
        return tuple(_parse(arguments[0], item) for item in _items(value, split=arguments[0] is not str))
    if isinstance(value, list | tuple | dict):
        raise UserError("expected one value, not several.")
    text = str(value).strip()
    if origin is Literal:
        return _parse_choice(text, arguments)
    if kind is bool:
        return _TRUTH[_parse_choice(text, tuple(_TRUTH))]
    if kind is int:
        return -parse_count(text[1:]) if re.match(r"-\d", text) else parse_count(text)
    return _parse_number(text) if kind is float else str(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _items(value: object, split: bool) -> list[object]:
    items = [item for item in value if item is not None] if isinstance(value, list | tuple | range) else [value]
    if not split:
        return items
    return [part for item in items for part in re.split(r"[,;\s]+", str(item)) if part.lower() not in ("", "none")]


def _parse_choice(text: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if re.sub(r"[\s_-]", "", text).lower() == re.sub(r"[_-]", "", choice):
            return choice
    raise UserError(f"{text!r} is not one of {', '.join(choices)}.")


def _parse_number(text: str) -> float:
    """0.1, 1e-3, 10% or 1/4096."""
    numerator, slash, denominator = text.removesuffix("%").partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        raise UserError(f"{text!r} is not a number such as 0.1, 1e-3 or 10%.") from None


_TYPES = get_type_hints(Recipe)
_DEFAULTS = {field.name: field.default for field in fields(Recipe)}
