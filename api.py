"""What the commands do between their flags and the library: settle the recipe, refuse early, resume.

Each function imports what needs torch only after its cheap checks, so that a typo is answered at once.
"""

import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from linconvert.common.errors import UserError
from linconvert.common.files import user_path
from linconvert.common.metrics import check_trackers
from linconvert.common.terminal import say
from linconvert.convert.commit import is_interrupted, writing
from linconvert.convert.folder import (
    default_folder,
    is_converted,
    is_finished,
    output_folder,
    read_state,
    require_converted,
    teacher_record,
    update_state,
)
from linconvert.convert.provenance import require_same_shape, saved_recipe
from linconvert.convert.recipe import Recipe, read_recipe, recipe_text, with_settings
from linconvert.data import check_sources
from linconvert.data.sources import parse_source

Flags = Mapping[str, object]
"""Values as typed, by the recipe's field names; "recipe" is a file of them."""


def make_recipe(flags: Flags, base: Recipe | None = None) -> Recipe:
    """`base`, overridden by the recipe file, overridden by the flags."""
    recipe = base or Recipe()
    if flags.get("recipe") is not None:
        recipe = read_recipe(Path(str(flags["recipe"])), recipe)
    # A recipe's revision belongs to its own model, not to another that the command names.
    if recipe.model and flags.get("model") not in (None, recipe.model):
        recipe = replace(recipe, revision=None)
    return with_settings(recipe, {name: value for name, value in flags.items() if name in Recipe.__dataclass_fields__})


def evaluation_recipe(folder: Path, flags: Flags) -> Recipe:
    """The folder's recipe without what describes its training text, which is no text to evaluate on."""
    require_converted(folder)
    return make_recipe(flags, replace(saved_recipe(folder), data=(), text_field=None, seq_len=None))


def _training_recipe(folder: Path, flags: Flags) -> Recipe:
    """The recipe for more work on a conversion. Its teacher and its shape are already decided."""
    require_converted(folder)
    saved = saved_recipe(folder)
    recipe = _anchored(make_recipe(flags, saved))
    # A text field belongs to its data. An unfinished run keeps it, since its files may only have moved.
    if recipe.data and set(saved.data).isdisjoint(recipe.data) and (recipe.restart or is_finished(folder)):
        recipe = replace(recipe, text_field=make_recipe(flags).text_field)
    return _with_teacher_of(folder, recipe)


def _with_teacher_of(folder: Path, recipe: Recipe) -> Recipe:
    saved = saved_recipe(folder)
    return replace(recipe, model=saved.model, revision=saved.revision)


def run_swap(flags: Flags) -> None:
    recipe = _anchored(make_recipe(flags))
    out = output_folder(recipe)
    _require_one_process()
    _check_swap(recipe, out)
    if not recipe.dry_run:
        _swap(recipe, out)
        say(f"Wrote {out}. Next: linconvert distill {shlex.quote(str(out))}")
        _push(out, recipe)


def run_distill(folder: Path | None, flags: Flags) -> None:
    folder = folder or default_folder()
    _distill(folder, _training_recipe(folder, flags))


def run_convert(flags: Flags) -> None:
    recipe = _anchored(make_recipe(flags))
    out = output_folder(recipe)
    _require_one_process()
    if _resumes(out, recipe):
        require_same_shape(out, recipe)
        say(f"{out} is already swapped, and its distillation goes on.")
    else:
        _check_swap(recipe, out, training=True)
        if recipe.dry_run:
            return
        _swap(recipe, out)
        update_state(out, request=recipe_text(recipe))
    _distill(out, _with_teacher_of(out, recipe))


def _anchored(recipe: Recipe) -> Recipe:
    """With local data named by absolute paths, so that the saved recipe works from any folder."""
    data = [given if parse_source(given).hub else str(user_path(given).absolute()) for given in recipe.data]
    return replace(recipe, data=tuple(data))


def _require_one_process() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("Run `linconvert swap` in one process, then start `linconvert distill` with the launcher.")


def _resumes(out: Path, recipe: Recipe) -> bool:
    """Whether `out` is this conversion, stopped part of the way."""
    if is_interrupted(out) and not recipe.dry_run:
        with writing(out):
            pass
    if not is_converted(out) or is_finished(out):
        return False
    state, record = read_state(out), teacher_record(out)
    if recipe.overwrite:
        # The very same command goes on, rather than lose the run that it started.
        return state.get("request") == recipe_text(recipe) and not recipe.restart
    if (teacher := user_path(str(recipe.model))).is_dir():
        return state.get("teacher") == str(teacher.resolve())
    if recipe.model != record["id"] or recipe.revision is None:
        return bool(recipe.model == record["id"])

    from linconvert.convert.source import Source

    return bool(Source.resolve(record["id"], recipe.revision).revision == record["revision"])


def _check_swap(recipe: Recipe, out: Path, training: bool = False) -> None:
    """Whatever can be refused before weights are downloaded. A dry run prints the plan."""
    check_sources(recipe)
    check_trackers(recipe.report_to)

    from linconvert.common.devices import parse_device, pick_device, pick_dtype
    from linconvert.convert.swap import check_disk, check_output, plan_swap
    from linconvert.distill.plan import check_plan, heads_to_choose, print_plan

    # `swap` only records the device, which may be another machine's.
    parse_device(recipe.device)
    pick_dtype(recipe.dtype, pick_device(recipe.device if training else "cpu"))
    teacher, spec = plan_swap(recipe)
    heads_to_choose(recipe, spec)
    if recipe.dry_run:
        print_plan(recipe, teacher.config, spec, out)
        return
    working = check_plan(recipe, teacher.config, spec).working_bytes if training else 0
    check_output(out, teacher, recipe.overwrite)
    # Distilling keeps the swapped weights until the new ones are whole.
    check_disk(out, teacher, copies=2 if training else 1, working=working)
    _prepare_push(recipe, teacher.source.id)


def _swap(recipe: Recipe, out: Path) -> None:
    from linconvert.convert.swap import swap

    swap(recipe, out)


def _distill(folder: Path, recipe: Recipe) -> None:
    check_sources(recipe)

    from linconvert.convert.config import read_spec, teacher_config
    from linconvert.distill.plan import print_plan
    from linconvert.distill.run import distill

    first = int(os.environ.get("RANK", "0")) == 0
    if recipe.dry_run:
        if first:
            print_plan(recipe, teacher_config(folder), read_spec(folder), folder)
        return
    if first:
        _prepare_push(recipe, teacher_record(folder)["id"])
    distill(folder, recipe, recipe.teacher)
    if first:
        say(f"Done. Try it: linconvert chat {shlex.quote(str(folder))}")
        _push(folder, recipe)


def _prepare_push(recipe: Recipe, teacher: str | None) -> None:
    """A missing token should not show only after hours of training."""
    if recipe.push_to_hub is not None:
        from linconvert.convert.hub import prepare_repository

        prepare_repository(recipe.push_to_hub, teacher, recipe.private, overwrite=False)


def _push(folder: Path, recipe: Recipe) -> None:
    if recipe.push_to_hub is not None:
        from linconvert.convert.hub import push

        print(push(folder, recipe.push_to_hub, recipe.private))
