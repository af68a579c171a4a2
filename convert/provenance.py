"""The recipe of a conversion, twice: whole among the working files, and without local details for the public."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from linconvert.common.errors import UserError
from linconvert.common.files import write_text
from linconvert.convert.folder import ADAPTERS, CORPUS, RECIPE, WORK, read_state, teacher_record, work_dir
from linconvert.convert.recipe import Recipe, flag, read_saved_recipe, recipe_text, write_recipe

# What `swap` fixes for good.
SHAPE = (
    "to",
    "window",
    "sinks",
    "hold",
    "hold_bits",
    "cache",
    "keep_layers",
    "decay",
    "features",
    "levels",
    "max_distance",
    "priority_slope",
    "state",
    "text_only",
)
# What describes the machine and not the model.
_LOCAL = ("device", "report_to", "max_memory", "activation_memory", "placement")


def save_recipe(folder: Path, recipe: Recipe, public_data: Sequence[str] = ()) -> None:
    """`public_data` are the sources that anyone can read. The public recipe only counts the others."""
    write_recipe(work_dir(folder) / RECIPE, recipe)
    write_text(folder / RECIPE, _public_text(folder, recipe, public_data))


def _public_text(folder: Path, recipe: Recipe, public_data: Sequence[str]) -> str:
    record = teacher_record(folder)
    neutral = {name: getattr(Recipe(), name) for name in _LOCAL}
    public = replace(recipe, model=record["name"], revision=record["revision"], data=tuple(public_data), **neutral)
    hidden = len(recipe.data) - len(public_data)
    return recipe_text(public) + (f"# Local data sources, which are not listed: {hidden}\n" if hidden > 0 else "")


def saved_recipe(folder: Path) -> Recipe:
    """The recipe of the folder's last run. A download has only the public one."""
    if (folder / WORK / RECIPE).is_file():
        try:
            return read_saved_recipe(folder / WORK / RECIPE)
        except UserError as error:
            raise UserError(f"{error} Mend the file, or delete it and repeat your flags.") from error
    if (folder / RECIPE).is_file():
        # A stranger's recipe must not start uploads of metrics.
        return replace(read_saved_recipe(folder / RECIPE), report_to=())
    return Recipe()


def training_text_is_recorded(folder: Path) -> bool:
    """Whether the working files hold all the text that the model was distilled on. A download's do not."""
    state = read_state(folder)
    # A lack of adapters alone proves nothing: `save_pretrained` leaves them out.
    untrained = state.get("finished") is False and not (folder / ADAPTERS).is_dir()
    return (untrained or any((folder / WORK / CORPUS).glob("[!.]*/"))) and not state.get("trained_elsewhere")


def require_same_shape(folder: Path, recipe: Recipe) -> None:
    """Refuses a recipe that describes other layers than those that `folder` was swapped to."""
    saved = saved_recipe(folder)
    changes = [
        f"{flag(name)} {_spelled(getattr(saved, name))}, not {_spelled(getattr(recipe, name))}"
        for name in SHAPE
        if getattr(saved, name) != getattr(recipe, name)
    ]
    if changes:
        raise UserError(
            f"{folder} was swapped with {'; '.join(changes)}. Swap again with --overwrite or another --out."
        )


def _spelled(value: object) -> object:
    return "unset" if value is None else value
