"""The Python API. Each command is the function of its name, and each flag the keyword of its name.

Values are spelled as on the command line (`tokens="4M"`) or given as Python values. Results are returned, messages go
to stderr, and what can be foreseen raises `UserError` or `Failure`. Importing this module imports no torch.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from linconvert.common.errors import Failure, UserError, translating_errors
from linconvert.common.files import cache_folder, user_path
from linconvert.common.progress import Callback, Update, notify, reporting_to
from linconvert.common.version import __version__
from linconvert.convert.folder import default_folder, is_hub_id, require_converted
from linconvert.convert.recipe import Recipe, parse_count
from linconvert.convert.targets.manifest import FORMATS, default_output
from linconvert.data.in_memory import Sources, as_sources, save_rows
from linconvert.workflow import (
    RecipeSource,
    Result,
    conversion_recipe,
    evaluation_recipe,
    make_recipe,
    run_convert,
    run_distill,
    run_swap,
    training_recipe,
)

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

__all__ = [
    "Failure",
    "Recipe",
    "Result",
    "Sources",
    "Update",
    "UserError",
    "__version__",
    "bench",
    "convert",
    "distill",
    "evaluate",
    "export",
    "load",
    "load_tokenizer",
    "push",
    "swap",
]

PathLike = str | os.PathLike[str]
Model: TypeAlias = "PathLike | PreTrainedModel"
Data = PathLike | Iterable[Any]
"""One source or a list of them, as for --data. Or rows: a `datasets.Dataset`, or any iterable of strings or chats."""

# How much of an endless iterable is read when no `tokens` says.
_USUAL_TOKENS = 20_000_000


def convert(
    model: "Model | None" = None,
    *,
    to: str | None = None,
    out: PathLike | None = None,
    data: Data | None = None,
    tokens: int | str | None = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    recipe: RecipeSource = None,
    progress: Callback | None = None,
    **settings: Any,
) -> Result:
    """Swaps, distils and evaluates `model`. The same call resumes a stopped run.

    Args:
        model: a Hub id, a folder, or a loaded model with its `tokenizer`. It may also come from the recipe.
        to: the kind of layer.
        out: the folder to write; by default ./<model name>-<kind>.
        data: the text to train on; by default the teacher writes its own.
        tokens: how many to train on, such as "4M".
        recipe: a file of settings, or a `Recipe`. Keywords override it.
        progress: called with an `Update` as the work goes on, in place of the progress bar.
        settings: any other flag or recipe key, such as `window=64`.
    """
    with _running(progress) as scope:
        settings |= {"model": model, "to": to, "out": out, "data": data, "tokens": tokens}
        return run_convert(conversion_recipe(_on_disk(settings, recipe, scope, tokenizer), recipe))


def swap(
    model: "Model | None" = None,
    *,
    to: str | None = None,
    out: PathLike | None = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    recipe: RecipeSource = None,
    progress: Callback | None = None,
    **settings: Any,
) -> Result:
    """Replaces the attention of `model` with untrained mixers, on the CPU. The arguments are those of `convert`."""
    with _running(progress) as scope:
        settings |= {"model": model, "to": to, "out": out}
        return run_swap(make_recipe(_on_disk(settings, recipe, scope, tokenizer), recipe))


def distill(
    folder: PathLike | None = None,
    *,
    data: Data | None = None,
    tokens: int | str | None = None,
    teacher: "Model | None" = None,
    out: PathLike | None = None,
    revision: str | None = None,
    recipe: RecipeSource = None,
    progress: Callback | None = None,
    **settings: Any,
) -> Result:
    """Trains a conversion to match its teacher, from its saved recipe. The same call resumes a stopped run.

    Args:
        folder: by default the current folder, or the only unfinished conversion in it. A Hub id, at `revision`, is
            first copied to `out`, by default ./<its name>.
        teacher: where the teacher is, if it is not where `swap` found it.
    """
    with _running(progress) as scope:
        settings = _on_disk(settings | {"data": data, "tokens": tokens, "teacher": teacher}, recipe, scope)
        if folder is None or not is_hub_id(folder):
            if out is not None or revision is not None:
                raise UserError("--out and --revision are for a conversion on the Hub. A folder is distilled in place.")
            local = default_folder() if folder is None else user_path(folder)
            return run_distill(local, training_recipe(local, settings, recipe))

        from linconvert.convert.download import copy_out, find_conversion

        copy = user_path(out or Path(folder).name)
        if make_recipe(settings, recipe).dry_run:
            snapshot = find_conversion(str(folder), revision).folder
            return run_distill(snapshot, training_recipe(snapshot, settings, recipe), copy)
        copy_out(str(folder), revision, copy)
        return run_distill(copy, training_recipe(copy, settings, recipe))


def evaluate(
    folder: PathLike,
    *,
    data: Data | None = None,
    text_field: str | None = None,
    seq_len: int | str | None = None,
    texts: int | str | None = None,
    tasks: str | Sequence[str] = (),
    include_path: PathLike | None = None,
    limit: int | str | None = None,
    keep_card: bool = False,
    teacher: "Model | None" = None,
    revision: str | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    seed: int | str | None = None,
    trust_remote_code: bool | None = None,
    recipe: RecipeSource = None,
    progress: Callback | None = None,
) -> dict[str, Any]:
    """Compares a conversion, in a folder or on the Hub, with its teacher. Returns what `evaluation.json` holds.

    Args:
        data: the text to measure on; by default that held out from the last run, or else the teacher's own.
        texts: recall texts for each length; 0 leaves recall out.
        tasks: lm-eval tasks, from its own or from `include_path`, each on `limit` examples.
        keep_card: leaves the folder as it is. Otherwise the results go on its card.
    """
    with _running(progress) as scope:
        settings: dict[str, Any] = {"data": data, "text_field": text_field, "seq_len": seq_len, "teacher": teacher}
        settings |= {"device": device, "dtype": dtype, "seed": seed, "trust_remote_code": trust_remote_code}
        settings = _on_disk(settings, recipe, scope)
        local = _local_folder(folder, revision)
        settled = evaluation_recipe(local, settings, recipe)

        from linconvert.evaluate import evaluate

        return evaluate(
            local,
            settled,
            teacher=settled.teacher,
            length=settled.seq_len,
            texts=texts if isinstance(texts, int | None) else parse_count(texts),
            tasks=tasks.replace(",", " ").split() if isinstance(tasks, str) else tasks,
            include_path=None if include_path is None else user_path(include_path),
            limit=limit if isinstance(limit, int | None) else parse_count(limit),
            publish=not keep_card and not is_hub_id(folder),
        )


def load(
    folder: PathLike,
    *,
    device: "int | str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    revision: str | None = None,
) -> "PreTrainedModel":
    """A conversion, from a folder or the Hub, on the installed runtime. None of its own code is run.

    By default it is on the best device here, in the dtype that suits that. Weights that do not fit are offloaded.
    """
    with _running():
        local = _local_folder(folder, revision)

        from linconvert.common.devices import pick_device, pick_dtype
        from linconvert.convert.load import load_student

        place = pick_device(_device_name(device))
        return load_student(local, place, pick_dtype(str(dtype or "auto"), place)).requires_grad_()


def load_tokenizer(folder: PathLike, *, revision: str | None = None) -> "PreTrainedTokenizerBase":
    """A conversion's tokenizer. Unlike `AutoTokenizer`, this never asks to run the model's code."""
    with _running():
        local = _local_folder(folder, revision, weights=False)

        from linconvert.convert.tokenizer import load_tokenizer

        return load_tokenizer(local)


def export(
    folder: PathLike,
    *,
    format: str = "native",
    out: PathLike | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    progress: Callback | None = None,
) -> Path:
    """Writes a mamba2 or delta conversion, in a folder or on the Hub, for engines without linconvert. Returns `out`.

    Args:
        format: "native" is a stock architecture for transformers, vLLM and SGLang. "gguf" is for llama.cpp.
        out: the folder to write; by default ./<its name>-native or ./<its name>-GGUF.
        overwrite: replaces an earlier export in `out`.
    """
    with _running(progress):
        if format not in FORMATS:
            raise UserError(f"--format must be {' or '.join(FORMATS)}, not {format!r}.")
        local = _local_folder(folder, revision)
        target = user_path(out) if out else default_output(user_path(folder).resolve().name, format)

        from linconvert.convert.targets.export import export_stock

        export_stock(local, format, target, overwrite)
        return target


def push(
    folder: PathLike, repo_id: str, *, private: bool = False, overwrite: bool = False, progress: Callback | None = None
) -> str:
    """Uploads a conversion or an export in one commit, and returns the repository's URL. Working files stay here."""
    with _running(progress):
        from linconvert.convert.hub import push

        notify("push", 0, 1, "commits")
        url = push(user_path(folder), repo_id, private, overwrite)
        notify("push", 1, 1, "commits")
        return url


def bench(
    model: PathLike,
    *,
    lengths: int | str | Iterable[int] = (),
    compile: bool = False,
    out: PathLike | None = None,
    device: "int | str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    revision: str | None = None,
    to: str | None = None,
    hold: int | str | None = None,
    hold_bits: int | str | None = None,
    cache: str | None = None,
    budgets: str | None = None,
) -> dict[str, Any]:
    """Times a conversion, or a named shape, against its teacher. Returns what `bench.json` in `out` holds.

    The arguments from `to` on are those of `swap`, for a named shape.
    """
    settings = {"to": to, "hold": hold, "hold_bits": hold_bits, "cache": cache, "budgets": budgets}
    with _running():
        from linconvert.evaluate.bench import bench, parse_lengths

        spelled = str(lengths) if isinstance(lengths, int | str) else ",".join(map(str, lengths))
        return bench(
            os.fspath(model) if is_hub_id(model) else str(user_path(model)),
            parse_lengths(spelled) if spelled else (),
            _device_name(device),
            str(dtype or "auto"),
            compile,
            None if out is None else user_path(out),
            revision=revision,
            settings={name: value for name, value in settings.items() if value is not None},
        )


@contextmanager
def _running(progress: Callback | None = None) -> Iterator[ExitStack]:
    """The frame of every call. What enters the stack lasts until the call ends."""
    if progress is not None and not callable(progress):
        raise UserError(f"progress= takes a function of one argument, not {progress!r}.")
    with translating_errors(), reporting_to(progress), ExitStack() as scope:
        if "torch" in sys.modules:  # Only then can the caller have changed its modes.
            from linconvert.common.devices import default_torch_modes

            scope.enter_context(default_torch_modes())
        yield scope


def _device_name(device: object) -> str:
    """0 is the first GPU, and so not the same as no device."""
    return "auto" if device in (None, "") else str(device)


def _local_folder(folder: PathLike, revision: str | None, *, weights: bool = True) -> Path:
    if not is_hub_id(folder):
        require_converted(user_path(folder))
        return user_path(folder)

    from linconvert.convert.download import download, find_conversion

    return download(find_conversion(str(folder), revision), weights=weights)


def _on_disk(settings: dict[str, Any], recipe: RecipeSource, scope: ExitStack, tokenizer: Any = None) -> dict[str, Any]:
    """`settings` with paths in place of loaded models and of rows, which are saved to the cache."""
    objects = {name: settings[name] for name in ("model", "teacher", "data") if settings.get(name) is not None}
    plain = {name: value for name, value in settings.items() if name not in objects}
    # A mistake in the other settings is refused before anything is saved.
    draft = make_recipe(plain, recipe)
    root = Path(scope.enter_context(tempfile.TemporaryDirectory())) if draft.dry_run else cache_folder()
    is_loaded = not isinstance(objects.get("model", ""), str | os.PathLike)
    if is_loaded != (tokenizer is not None):
        raise UserError("A loaded model needs tokenizer=, and a Hub id or a folder brings its own.")
    for name, value in objects.items():
        if name == "data":
            plain[name] = as_sources(value) or save_rows(value, root / "data", draft.tokens or _USUAL_TOKENS)
        elif isinstance(value, str | os.PathLike):
            plain[name] = os.fspath(value)
        else:
            from linconvert.convert.in_memory import save_teacher

            plain[name] = save_teacher(value, tokenizer, root / "teachers", weights=not draft.dry_run)
    return plain
