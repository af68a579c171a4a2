"""`linconvert eval`, and the report that closes `distill`."""

import itertools
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.common.devices import pick_device, pick_dtype, release_memory
from linconvert.common.errors import UserError
from linconvert.common.files import replacing, write_json
from linconvert.common.progress import notify
from linconvert.common.terminal import say, warn
from linconvert.convert.card import write_card
from linconvert.convert.commit import writing
from linconvert.convert.families import family_of
from linconvert.convert.folder import CARD, WORK, require_converted
from linconvert.convert.load import find_teacher, load_student, load_teacher, load_tokenizer, read_spec, teacher_config
from linconvert.convert.provenance import training_text_is_recorded
from linconvert.convert.recipe import Recipe
from linconvert.convert.shards import require_weights
from linconvert.convert.tables import PLOTS, REPORT_NAME, Report, label_of
from linconvert.data import Corpus, check_sources, open_evaluation
from linconvert.data.teacher import teacher_writer
from linconvert.evaluate.metrics import Predictions, attention_outputs, error_by_layer, measure_perplexity, predict
from linconvert.evaluate.recall import Probes, make_probes, measure_recall
from linconvert.evaluate.recall_facts import KINDS
from linconvert.evaluate.report import draw_plots
from linconvert.evaluate.tasks import Tasks
from linconvert.evaluate.variants import Variant, student_variants, teacher_variants, window_tokens
from linconvert.evaluate.verdict import verdict
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method

FORMAT = 1
LENGTH = 2048
SHORTEST = 16
MOST_TEXTS = 100_000
EARLIER_REPORTS = f"{WORK}/evaluations"


@dataclass(frozen=True)
class Preset:
    """How much is measured."""

    windows: int
    recall_texts: int = 0
    """For each length."""
    recall_lengths: tuple[float, ...] = ()
    """As multiples of the windows' length."""


PRESETS = {
    ("gpu", "full"): Preset(48, 220, (0.5, 1, 4)),
    ("gpu", "quick"): Preset(16, 0, (1,)),
    ("cpu", "full"): Preset(4, 11, (0.5, 1)),
    ("cpu", "quick"): Preset(2, 0, (1,)),
}
CLOSING_RECALL_TEXTS = {"gpu": 55, "cpu": 11}


@dataclass(frozen=True)
class EvalInputs:
    """What every model is given."""

    device: torch.device
    tokenizer: PreTrainedTokenizerBase
    windows: Tensor
    probes: dict[int, Probes]
    tasks: Tasks | None
    by_layer: bool


@dataclass
class EvalOutputs:
    """One model's outputs. They wait in host memory, so that the next model has the device to itself."""

    predictions: Predictions
    attention: Tensor | None
    figures: dict[str, Any] = field(default_factory=dict)


def evaluate(
    folder: Path,
    recipe: Recipe,
    *,
    teacher: str | None = None,
    corpus: Corpus | None = None,
    quick: bool = False,
    length: int | None = None,
    texts: int | None = None,
    tasks: Sequence[str] = (),
    include_path: Path | None = None,
    limit: int | None = None,
    publish: bool = True,
) -> Report:
    """Compares the model in `folder` with its teacher and a plain window, and puts the result on its card.

    `quick` leaves out the error by layer, the ablations and, unless `texts` is given, recall. `texts` is the number of
    recall texts for each length. Without `publish`, nothing is written. The rest are flags of `linconvert eval`.
    """
    require_converted(folder)
    spec, device = read_spec(folder), pick_device(recipe.device)
    dtype, length = pick_dtype(recipe.dtype, device), _check_length(folder, spec, length)
    if texts is not None and not 0 <= texts <= MOST_TEXTS:
        raise UserError(f"--texts cannot be negative or above {MOST_TEXTS:,}, but is {texts}.")
    if not tasks and (include_path or limit is not None):
        raise UserError("--include-path and --limit are for lm-eval. Name its tasks with --tasks.")
    if corpus is None:
        check_sources(recipe)
    benchmarks = Tasks(tasks, include_path, limit) if tasks else None
    writable = publish and os.access(folder, os.W_OK)

    with writing(folder) if writable else nullcontext():
        require_weights(folder)
        checkpoint, tokenizer = find_teacher(folder, teacher), load_tokenizer(folder)
        if corpus is None:
            write_text = teacher_writer(checkpoint, tokenizer, recipe.seed, device, dtype)
            size = checkpoint.config.get_text_config().vocab_size
            corpus = open_evaluation(recipe, tokenizer, folder / WORK, write_text, length=length, vocab_size=size)
        preset = PRESETS[_hardware(device), "quick" if quick else "full"]
        windows = corpus.held_out(length, preset.windows)
        lengths = {min(int(multiple * length), max(spec.context, length)) for multiple in preset.recall_lengths}
        probes = _probes(tokenizer, corpus, lengths, preset.recall_texts if texts is None else texts, recipe.seed)
        inputs = EvalInputs(device, tokenizer, windows, probes, benchmarks, by_layer=not quick)

        outputs = _run_variants(inputs, lambda: load_teacher(checkpoint, device, dtype), teacher_variants(spec, dtype))
        students = student_variants(spec, dtype)[: 1 if quick else None]
        outputs |= _run_variants(inputs, lambda: load_student(folder, device, dtype), students)
        checkpoint.require_unchanged()
        report = _score(inputs, outputs, spec, dtype) | {"held_out": training_text_is_recorded(folder)}
        if writable:
            _publish(folder, report)
        elif publish:
            warn(f"{folder} is read-only, so it gets no plots and its card stays as it is.")
    return report


def closing_report(folder: Path, recipe: Recipe, corpus: Corpus, length: int) -> Report:
    """The quick report with recall, at the `length` of the longest sequence that was trained."""
    texts, length = CLOSING_RECALL_TEXTS[_hardware(pick_device(recipe.device))], max(length, SHORTEST)
    return evaluate(folder, recipe, teacher=recipe.teacher, corpus=corpus, quick=True, length=length, texts=texts)


def _hardware(device: torch.device) -> str:
    return "gpu" if device.type == "cuda" else "cpu"


def _check_length(folder: Path, spec: Spec, length: int | None) -> int:
    if length is None:
        return min(LENGTH, spec.context)
    if length < SHORTEST:
        raise UserError(f"--seq-len must be at least {SHORTEST}, not {length}.")
    if length > spec.context and family_of(teacher_config(folder)).positions:
        raise UserError(f"--seq-len {length} is too long: this model has embeddings for {spec.context} positions.")
    return length


def _probes(
    tokenizer: PreTrainedTokenizerBase, corpus: Corpus, lengths: Iterable[int], texts: int, seed: int
) -> dict[int, Probes]:
    per_kind = math.ceil(texts / len(KINDS))
    made = {length: make_probes(tokenizer, corpus, length, per_kind, seed) for length in sorted(lengths) if texts}
    return {length: probes for length, probes in made.items() if probes is not None}


def _run_variants(
    inputs: EvalInputs, load: Callable[[], PreTrainedModel], variants: list[Variant]
) -> dict[str, EvalOutputs]:
    """Loads one model for all its variants, and leaves the device empty."""
    model = load()
    outputs: dict[str, EvalOutputs] = {}
    for variant in variants:
        outputs[variant.name] = _run(inputs, model, variant)
        notify(f"evaluating the {variants[0].name}", len(outputs), len(variants), "variants")
    del model
    # Hooks tie the modules into cycles.
    release_memory()
    return outputs


def _run(inputs: EvalInputs, model: PreTrainedModel, variant: Variant) -> EvalOutputs:
    count, length = inputs.windows.shape
    say(f"Evaluating the {label_of(variant.name)} on {count} x {length:,} tokens")
    variant.prepare(model, length)
    attention = attention_outputs(model, inputs.windows[0], inputs.device) if inputs.by_layer else None
    outputs = EvalOutputs(
        predict(model, inputs.windows, inputs.device), attention, {"cache_bytes": variant.cache_bytes(length)}
    )
    if inputs.tasks is not None and variant.name in ("teacher", "student"):
        outputs.figures["tasks"] = inputs.tasks.run(model, inputs.tokenizer, inputs.device)
    for tokens, probes in inputs.probes.items():
        say(f"  recall in {len(probes.ids) + (len(probes.hard.ids) if probes.hard else 0)} texts of {tokens:,} tokens")
        variant.prepare(model, tokens)
        recall = measure_recall(model, probes, inputs.device) | {"cache_bytes": variant.cache_bytes(tokens)}
        outputs.figures.setdefault("recall", {})[str(tokens)] = recall
    return outputs


def _score(inputs: EvalInputs, outputs: dict[str, EvalOutputs], spec: Spec, dtype: torch.dtype) -> Report:
    count, length = inputs.windows.shape
    report: Report = {"format": FORMAT, "windows": count, "length": length, "dtype": str(dtype).removeprefix("torch.")}
    if inputs.probes:
        report["untrained_kinds"] = [name for name, kind in KINDS.items() if not kind.trained]
    teacher = outputs["teacher"]
    for name, own in outputs.items():
        report[name] = measure_perplexity(
            own.predictions, inputs.device, None if own is teacher else teacher.predictions
        )
        if not math.isfinite(report[name]["perplexity"]):
            raise UserError(f"The {label_of(name)} has no finite perplexity in {report['dtype']}. Try --dtype float32.")
        report[name] |= own.figures
        if own is not teacher and own.attention is not None and teacher.attention is not None:
            report[name]["error_by_layer"] = error_by_layer(own.attention, teacher.attention)
    report["window"]["tokens"] = window_tokens(spec, length, dtype)
    return report | {"verdict": verdict(report, get_method(spec.kind).remedy)}


def _keep_earlier_report(folder: Path) -> None:
    """It may have taken hours, or have been measured on other text."""
    if not (folder / REPORT_NAME).is_file():
        return
    kept = next(path for n in itertools.count(1) if not (path := folder / EARLIER_REPORTS / str(n)).exists())
    for name in (REPORT_NAME, CARD, *PLOTS):
        if (folder / name).is_file():
            with replacing(kept / name) as temporary:
                shutil.copyfile(folder / name, temporary)
    say(f"These results replace those on the model card, which are kept in {kept}. --keep-card would leave them.")


def _publish(folder: Path, report: Report) -> None:
    plots = draw_plots(report)
    _keep_earlier_report(folder)
    for name in PLOTS:
        if name in plots:
            with replacing(folder / name) as temporary:
                temporary.write_bytes(plots[name])
        else:
            (folder / name).unlink(missing_ok=True)
    write_json(folder / REPORT_NAME, report)
    write_card(folder, report)
