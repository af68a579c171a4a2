"""The order of work behind `swap`, `distill` and `convert`: settle the recipe, refuse early, resume, push.

Each function imports what needs torch only after its cheap checks, so that a typo is answered at once.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from linconvert.common.errors import UserError
from linconvert.common.files import user_path
from linconvert.common.launcher import is_main_process, world_size
from linconvert.common.metrics import check_trackers
from linconvert.common.terminal import say
from linconvert.convert.commit import is_interrupted, writing
from linconvert.convert.folder import (
    is_converted,
    is_finished,
    output_folder,
    read_state,
    require_converted,
    teacher_record,
    update_state,
)
from linconvert.convert.provenance import require_same_shape, saved_recipe
from linconvert.convert.recipe import (
    FORMAT_1_DEFAULTS,
    Recipe,
    default_recipe,
    is_same_request,
    read_recipe,
    recipe_text,
    settings_of,
    with_settings,
)
from linconvert.data import check_sources
from linconvert.data.sources import parse_source

if TYPE_CHECKING:
    from linconvert.distill.dry_run import Estimate

RecipeSource = str | Path | Recipe | None
"""A recipe's file, or a whole recipe."""


@dataclass(frozen=True)
class Result:
    """What a conversion came to. It stands for its folder wherever a path is taken."""

    folder: Path
    report: dict[str, Any] | None = None
    """The closing report, with the keys of `evaluation.json`. Under a launcher, only the main process has it."""
    url: str | None = None
    """The repository's, after `push_to_hub`."""
    plan: "Estimate | None" = None
    """After `dry_run`, which writes nothing."""

    def __fspath__(self) -> str:
        return str(self.folder)


def make_recipe(settings: Mapping[str, object], source: RecipeSource = None, base: Recipe | None = None) -> Recipe:
    """`base`, overridden by `source`, overridden by `settings`, which are spelled as flags' values are."""
    if isinstance(source, Recipe):
        recipe = with_settings(Recipe(), settings_of(source))
    elif source is None:
        recipe = base or Recipe()
    else:
        recipe = read_recipe(user_path(source), base)
    # A recipe's revision belongs to its own model, not to another that the command names.
    if recipe.model and str(settings.get("model") or recipe.model) != recipe.model:
        recipe = replace(recipe, revision=None)
    return with_settings(recipe, settings)


def conversion_recipe(settings: Mapping[str, object], source: RecipeSource) -> Recipe:
    """`make_recipe`, except that a command which resumes a conversion means the defaults under which that began."""
    recipe = make_recipe(settings, source)
    out = output_folder(recipe)
    if not _holds_unfinished_run(out, recipe):
        return recipe
    as_then = _with_absolute_data(make_recipe(settings, source, default_recipe(1)))
    if as_then == _with_absolute_data(recipe) or _replaces_run(out, as_then):
        return recipe
    # The saved recipe's format says nothing, since every attempt writes it anew.
    saved = saved_recipe(out)
    began_then = all(getattr(saved, name) == getattr(as_then, name) for name in FORMAT_1_DEFAULTS)
    return as_then if began_then and _if_same_teacher(out, as_then) else recipe


def evaluation_recipe(folder: Path, settings: Mapping[str, object], source: RecipeSource) -> Recipe:
    """The folder's recipe without what describes its training text, which is no text to evaluate on."""
    require_converted(folder)
    return make_recipe(settings, source, replace(saved_recipe(folder), data=(), text_field=None, seq_len=None))


def training_recipe(folder: Path, settings: Mapping[str, object], source: RecipeSource) -> Recipe:
    """The recipe for more work on a conversion. Its teacher and its shape are already decided."""
    require_converted(folder)
    saved = saved_recipe(folder)
    recipe = _with_absolute_data(make_recipe(settings, source, saved))
    # A text field belongs to its data. An unfinished run keeps it, since its files may only have moved.
    if recipe.data and set(saved.data).isdisjoint(recipe.data) and (recipe.restart or is_finished(folder)):
        recipe = replace(recipe, text_field=make_recipe(settings, source).text_field)
    return _with_teacher_of(folder, recipe)


def run_swap(recipe: Recipe) -> Result:
    recipe, out = _with_absolute_data(recipe), output_folder(recipe)
    _require_one_process()
    if plan := _check_swap(recipe, out, training=None):
        return Result(out, plan=plan)

    from linconvert.convert.swap import swap

    swap(recipe, out)
    return Result(out, url=_push(out, recipe))


def run_convert(recipe: Recipe) -> Result:
    recipe, out = _with_absolute_data(recipe), output_folder(recipe)
    _require_one_process()
    if resumed := _resumed_recipe(out, recipe):
        require_same_shape(out, recipe)
        say(f"{out} is already swapped, and its distillation goes on.")
        return run_distill(out, _with_teacher_of(out, resumed))
    with ExitStack() as meanwhile:
        if plan := _check_swap(recipe, out, training=meanwhile):
            return Result(out, plan=plan)

        from linconvert.convert.swap import swap

        swap(recipe, out, check=partial(_rehearse, recipe))
    return run_distill(out, _with_teacher_of(out, recipe))


def run_distill(folder: Path, recipe: Recipe, out: Path | None = None) -> Result:
    """A dry run may be for a copy of `folder` in `out`."""
    check_sources(recipe)

    from linconvert.convert.config import read_spec, teacher_config
    from linconvert.distill.dry_run import estimate
    from linconvert.distill.run import train_and_export

    if recipe.dry_run:
        out = out or folder
        return Result(out, plan=estimate(recipe, teacher_config(folder), read_spec(folder), out))
    _prepare_push(recipe, teacher_record(folder)["id"])
    report = train_and_export(folder, recipe)
    return Result(folder, report, _push(folder, recipe))


def _with_teacher_of(folder: Path, recipe: Recipe) -> Recipe:
    saved = saved_recipe(folder)
    return replace(recipe, model=saved.model, revision=saved.revision)


def _with_absolute_data(recipe: Recipe) -> Recipe:
    """So that the saved recipe works from any folder."""
    data = [given if parse_source(given).hub else str(user_path(given).absolute()) for given in recipe.data]
    return replace(recipe, data=tuple(data))


def _require_one_process() -> None:
    if world_size() > 1:
        raise UserError("Run `linconvert swap` in one process, then start `linconvert distill` with the launcher.")


def _holds_unfinished_run(out: Path, recipe: Recipe) -> bool:
    """Completes an interrupted export first, except in a dry run."""
    if is_interrupted(out) and not recipe.dry_run:
        with writing(out):
            pass
    return is_converted(out) and not is_finished(out)


def _replaces_run(out: Path, recipe: Recipe) -> bool:
    """With --overwrite the very same command goes on, rather than lose the run that it started."""
    return recipe.overwrite and (recipe.restart or not is_same_request(read_state(out).get("request", ""), recipe))


def _resumed_recipe(out: Path, recipe: Recipe) -> Recipe | None:
    """The recipe to go on with, if `out` is this conversion, stopped part of the way."""
    if not _holds_unfinished_run(out, recipe) or _replaces_run(out, recipe):
        return None
    return _if_same_teacher(out, recipe)


def _if_same_teacher(out: Path, recipe: Recipe) -> Recipe | None:
    """`recipe`, if it names the teacher of `out`, with that teacher's new place if it has moved.

    It may ask the Hub, or read the teacher's weights.
    """
    model, record, known_path = user_path(str(recipe.model)), teacher_record(out), read_state(out).get("teacher")
    # With --teacher, MODEL may still name the place that the teacher has left.
    if str(model.resolve()) in (known_path, recipe.teacher and saved_recipe(out).model):
        return recipe

    from linconvert.convert.checkpoint import Checkpoint
    from linconvert.convert.integrity import teacher_mismatch
    from linconvert.convert.source import Source

    if not model.is_dir():
        same = recipe.model == record["id"] and (
            recipe.revision is None or Source.resolve(record["id"], recipe.revision).revision == record["revision"]
        )
        return recipe if same else None
    moved = known_path and not Path(known_path).exists() and not teacher_mismatch(out, Checkpoint(model))
    return replace(recipe, teacher=str(model)) if moved else None


def _check_swap(recipe: Recipe, out: Path, *, training: ExitStack | None) -> "Estimate | None":
    """Refuses whatever can be refused before weights are downloaded. Returns the plan of a dry run.

    If `training` will follow, its kernels compile in the background until that stack closes.
    """
    check_sources(recipe)
    check_trackers(recipe.report_to)

    from linconvert.common.devices import parse_device, pick_device, pick_dtype
    from linconvert.convert.keep_layers import layers_to_choose
    from linconvert.convert.swap import check_disk, check_output, plan_swap, warn_about_export
    from linconvert.distill.dry_run import estimate
    from linconvert.distill.plan import check_plan, heads_to_choose
    from linconvert.distill.precompile import precompiling

    # `swap` only records the device, which may be another machine's, and so may a dry run's.
    parse_device(recipe.device)
    pick_dtype(recipe.dtype, pick_device(recipe.device if training and not recipe.dry_run else "cpu"))
    teacher, spec = plan_swap(recipe)
    heads_to_choose(recipe, spec)
    layers_to_choose(recipe, spec)
    if recipe.dry_run:
        warn_about_export(teacher, spec, recipe)
        return estimate(recipe, teacher.config, spec, out)
    plan = check_plan(recipe, teacher.config, spec) if training else None
    check_output(out, teacher, recipe.overwrite)
    # Distilling keeps the swapped weights until the new ones are whole.
    check_disk(out, teacher, copies=2 if training else 1, working=plan.working_bytes if plan else 0)
    _prepare_push(recipe, teacher.source.id)
    # The other process takes memory, on which a tight plan and the teacher's own text would depend.
    if training and plan and plan.device.type == "cuda" and plan.placement == "resident" and recipe.data:
        training.enter_context(precompiling(spec, plan.schedule.shapes[0], plan.device, plan.dtype))
    return None


def _rehearse(recipe: Recipe, stage: Path) -> None:
    """Runs while the new swap is still in its staging folder, so that a refusal leaves the old model in place."""
    from linconvert.distill.run import rehearse

    rehearse(stage, _with_teacher_of(stage, recipe))
    update_state(stage, request=recipe_text(recipe))


def _prepare_push(recipe: Recipe, teacher: str | None) -> None:
    """A missing token should not show only after hours of training."""
    if recipe.push_to_hub is not None and is_main_process():
        from linconvert.convert.hub import prepare_repository

        prepare_repository(recipe.push_to_hub, teacher, recipe.private, overwrite=False)


def _push(folder: Path, recipe: Recipe) -> str | None:
    if recipe.push_to_hub is None or not is_main_process():
        return None

    from linconvert.convert.hub import push

    return push(folder, recipe.push_to_hub, recipe.private)
