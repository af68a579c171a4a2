"""`swap`: a teacher's checkpoint in, a loadable student with untrained mixers out."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from linconvert.common.errors import UserError
from linconvert.common.files import require_disk, write_json
from linconvert.common.terminal import say, short_count, warn
from linconvert.convert.card import write_card
from linconvert.convert.check import check_swap, looks_untrained
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.commit import is_interrupted_swap, staging
from linconvert.convert.config import check_generation_config, export_config, without_local
from linconvert.convert.contents import GENERATION_CONFIG, PROCESSOR_FILES
from linconvert.convert.export import SMALL_FILES, write_model
from linconvert.convert.families import FAMILIES, family_of, make_spec
from linconvert.convert.folder import (
    CONFIG,
    SPEC_KEY,
    WORK,
    is_converted,
    is_finished,
    lock,
    output_folder,
    update_state,
)
from linconvert.convert.integrity import weights_digest
from linconvert.convert.keep_layers import layers_to_choose
from linconvert.convert.licence import licence_warnings, read_licence, write_notices
from linconvert.convert.mixers import new_mixers
from linconvert.convert.multimodal import processor_template, write_processor
from linconvert.convert.provenance import SHAPE, save_recipe
from linconvert.convert.recipe import Recipe, default_recipe, flag, parse_size
from linconvert.convert.shards import shard_names
from linconvert.convert.source import PEFT_CONFIG
from linconvert.convert.targets.fit import export_warnings
from linconvert.convert.tokenizer import teacher_tokenizer, write_tokenizer
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method
from linconvert.methods.engines import ENGINES

_ANY_KIND = ("to", "keep_layers", "text_only")


def swap(
    recipe: Recipe, out: Path | None = None, overwrite: bool = False, *, check: Callable[[Path], None] | None = None
) -> Path:
    """Write the student of `recipe.model` to `out`, by default the recipe's or ./<model name>-<kind>.

    `check` gets the finished student in a staging folder. If it raises, `out` stays as it was.
    """
    out = out or output_folder(recipe)
    teacher, spec = plan_swap(recipe)
    check_output(out, teacher, overwrite or recipe.overwrite)
    check_disk(out, teacher)
    with lock(out):
        # Another run may have finished here since the first look.
        check_output(out, teacher, overwrite or recipe.overwrite)
        _write(out, teacher, spec, recipe, check)
    return out


def plan_swap(recipe: Recipe) -> tuple[Checkpoint, Spec]:
    """The teacher and its student's spec, or a refusal, from the config alone."""
    teacher = Checkpoint(str(recipe.model), recipe.revision, recipe.text_only)
    if hasattr(teacher.config, SPEC_KEY):
        raise UserError(f"{recipe.model} is already converted. `linconvert distill` trains it further.")
    if teacher.source.has(PEFT_CONFIG) and not teacher.adapter:
        raise UserError(f"{recipe.model} holds both a model and a peft adapter. Pass a folder with only one of them.")
    if teacher.config.model_type not in FAMILIES and not recipe.unlisted_family:
        raise UserError(
            f"{recipe.model}: model type {teacher.config.model_type!r} is not supported. Pass --unlisted-family to "
            "try it: the self-check then decides."
        )
    return teacher, student_spec(teacher.config, recipe)


def student_spec(config: PreTrainedConfig, recipe: Recipe) -> Spec:
    return make_spec(config, recipe.to, recipe.keep_layers, **_method_settings(recipe))


def _method_settings(recipe: Recipe) -> dict[str, Any]:
    """What the recipe says about the layer's shape. A setting that this kind of layer would ignore is refused."""
    options, today, format_1 = get_method(recipe.to).options, Recipe(), default_recipe(1)
    for name in SHAPE:
        defaults = getattr(today, name), getattr(format_1, name)
        if name not in (*options, *_ANY_KIND) and getattr(recipe, name) not in defaults:
            raise UserError(f"{flag(name)} does not apply to --to {recipe.to}. Leave it out.")
    settings = {name: getattr(recipe, name) for name in options}
    return settings | ({"cache": parse_size(recipe.cache)} if recipe.cache else {})


def describe_cache(recipe: Recipe, spec: Spec) -> str:
    """What --cache came to."""
    parts = " ".join(f"{name}: {size}." for name, size in get_method(spec.kind).describe(spec).rows)
    return f"Within --cache {recipe.cache}. {parts}"


def check_output(out: Path, teacher: Checkpoint, overwrite: bool) -> None:
    """Refuse a folder whose contents would be lost, unless they are a conversion and `overwrite` is set."""
    if any(source.folder.resolve().is_relative_to(out.resolve()) for source in (teacher.source, teacher.base)):
        raise UserError(f"{out} holds the teacher, which is never replaced. Pass another --out.")
    if file := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise UserError(f"{file} is a file, not a folder. Pass another --out.")
    if not out.exists() or all(path.name == WORK for path in out.iterdir()) or is_interrupted_swap(out):
        return
    if not is_converted(out):
        raise UserError(f"{out} is in use: it holds files that linconvert did not write. Pass another --out.")
    if not overwrite:
        resume = "" if is_finished(out) else " `linconvert distill` resumes it, with --teacher if the teacher moved."
        raise UserError(f"{out} already holds a conversion. Pass --overwrite to replace it, or another --out.{resume}")


def check_disk(out: Path, teacher: Checkpoint, copies: int = 1, working: int = 0) -> None:
    """Require room for the download, and in `out` for `copies` of the weights and `working` bytes. Fetches none."""
    source = teacher.base
    files = source.files
    sizes = {name: files.get(name, 0) for name in shard_names(source)}
    download = sum(size for name, size in sizes.items() if not (source.folder / name).exists())
    require_disk(source.folder, download, "the teacher's weights")
    place = next(path for path in (out.resolve(), *out.resolve().parents) if path.exists())
    shared = download if place.stat().st_dev == source.folder.stat().st_dev else 0
    size = teacher.parameters * teacher.plain_dtype.itemsize if teacher.quantization else sum(sizes.values())
    require_disk(out, copies * (size + SMALL_FILES) + shared + working, "the conversion")


def _write(out: Path, teacher: Checkpoint, spec: Spec, recipe: Recipe, check: Callable[[Path], None] | None) -> None:
    source = teacher.source
    say(f"Swapping the attention of {teacher.name}: {short_count(teacher.parameters)} parameters, to {spec.kind}.")
    if recipe.cache:
        say(describe_cache(recipe, spec))
    tokenizer = teacher_tokenizer(teacher.source_of("tokenizer_config.json"), teacher.config, recipe.trust_remote_code)
    processor = teacher.source_of(*PROCESSOR_FILES)
    tokenizer.chat_template = tokenizer.chat_template or processor_template(processor)
    record = {"id": source.id, "name": source.name, "revision": source.revision, **read_licence(teacher.base)}
    record |= {"fingerprint": teacher.fingerprint, "digest": weights_digest(teacher)}

    error = check_swap(teacher, spec, tokenizer, _runs_own_code(teacher, recipe.trust_remote_code))
    say(f"Self-check passed: on a short text, every layer's attention is within {error:.0e} of the teacher's.")

    if looks_untrained(teacher):
        warn(
            f"The weights of {teacher.name} look random: its final norm was never trained. If it was cut out of a "
            "multimodal model, convert that model itself, with --text-only."
        )

    config = export_config(deepcopy(teacher.config), spec, record)
    config.dtype = teacher.config.dtype or teacher.dtype
    mixers = new_mixers(teacher, spec, recipe.seed)
    with staging(out, fresh=True) as stage:
        write_tokenizer(stage, tokenizer, config)
        _write_generation_config(stage, teacher)
        if family_of(teacher.config).text_config and not write_processor(stage, processor, teacher.config.model_type):
            warn(f"{teacher.name} has no processor settings, so the export has none to prepare images with.")
        write_notices(stage, teacher.base, record)
        write_model(stage, config, teacher, mixers, None, parse_size(recipe.max_shard_size))
        save_recipe(stage, replace(recipe, model=source.id or str(source.folder), revision=source.revision))
        update_state(stage, finished=False, teacher=None if source.id else str(source.folder))
        write_card(stage)
        if check is not None:
            check(stage)

    if source.is_partial:
        warn(f"The Hub cannot be reached, so licence and tokenizer files of {source.id} may be missing from the cache.")
    if teacher.adapter:
        warn(f"The export carries the licence of {teacher.base.name}. Check that of the adapter {teacher.name} too.")
    if advice := get_method(spec.kind).advice(spec):
        warn(advice)
    for warning in licence_warnings(out, record, out.resolve().name):
        warn(warning)
    warn_about_export(teacher, spec, recipe)
    for engine in ENGINES:
        if reason := engine.refusal(teacher.config.model_type, spec):
            warn(f"{engine.name} cannot serve this model: {reason}.")


def warn_about_export(teacher: Checkpoint, spec: Spec, recipe: Recipe) -> None:
    """Says before any training what would keep the model from a stock engine."""
    for warning in export_warnings(teacher.config, spec, undecided=layers_to_choose(recipe, spec) > 0):
        warn(warning)


def _runs_own_code(teacher: Checkpoint, trusted: bool) -> bool:
    """Whether the self-check compares with modeling code that the teacher ships."""
    if "AutoModelForCausalLM" not in (teacher.base.json(CONFIG).get("auto_map") or {}):
        return False
    if not trusted:
        warn(
            f"{teacher.name} has modeling code of its own, which was not run: it is converted as transformers' "
            f"{teacher.config.model_type}. With --trust-remote-code, the self-check compares with that code."
        )
    return trusted


def _write_generation_config(folder: Path, teacher: Checkpoint) -> None:
    if (source := teacher.source_of(GENERATION_CONFIG)).has(GENERATION_CONFIG):
        # Not through GenerationConfig, which refuses to save settings that many published models have.
        fields = without_local(source.json(GENERATION_CONFIG))
        check_generation_config(source.folder)
    else:
        fields = GenerationConfig.from_model_config(teacher.config).to_diff_dict()
    # These describe the teacher's cache.
    dropped = ("cache_implementation", "cache_config", "compile_config", "use_cache")
    write_json(folder / GENERATION_CONFIG, {key: value for key, value in fields.items() if key not in dropped})
