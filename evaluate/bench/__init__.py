"""`linconvert bench`: students against their teacher, on one device in one run."""

import gc
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import LlamaConfig, PreTrainedConfig

from linconvert.common.devices import free_memory, pick_device, pick_dtype
from linconvert.common.errors import UserError
from linconvert.common.files import write_json
from linconvert.common.terminal import say, warn
from linconvert.convert.download import find_conversion
from linconvert.convert.families import family_of, make_spec
from linconvert.convert.folder import is_hub_id
from linconvert.convert.load import read_spec, teacher_config
from linconvert.convert.multimodal import language_model
from linconvert.convert.recipe import Recipe, flag, with_settings
from linconvert.data.teacher.cache import static_decoding
from linconvert.evaluate.bench import models, timing
from linconvert.evaluate.bench.report import Results, plot, print_results
from linconvert.linattn.mixer.softmax import grown
from linconvert.linattn.modeling.cache import cache_bytes, teacher_cache_bytes
from linconvert.linattn.spec import Spec

__all__ = ["bench", "parse_lengths", "print_results"]

FORMAT = 1
KINDS = ("gated", "loglinear")
GPU_LENGTHS = (1024, 2048, 8192, 32768, 131072)
CPU_LENGTHS = (512, 2048, 8192)
LONGEST = 2**22
BATCH_LENGTH = 32768
"""The largest batch is timed at the longest length up to this."""

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-3-8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}


def parse_lengths(text: str) -> tuple[int, ...]:
    """Lengths such as "512,2k,32k", where k is 1,024."""
    lengths = set()
    for part in text.split(","):
        if not (match := re.fullmatch(r"([1-9][0-9]{0,8})([kK]?)", part.strip())):
            raise UserError(f"--lengths {text}: expected positive lengths such as 512,2k,32k, not {part!r}.")
        lengths.add(int(match[1]) * (1024 if match[2] else 1))
    if max(lengths) > LONGEST:
        raise UserError(f"--lengths {text}: the limit is {LONGEST:,} tokens.")
    return tuple(sorted(lengths))


def bench(
    model: str,
    lengths: tuple[int, ...] = (),
    device: str | None = None,
    dtype: str | None = None,
    compile: bool = False,
    out: Path | None = None,
    *,
    revision: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> Results:
    """Times a conversion's folder or Hub id, or both kinds at a named shape. Writes bench.json and .png to `out`.

    With `settings`, which are recipe keys, a named shape is timed with them and with 16-bit tokens in equal budgets.
    """
    place = pick_device(device)
    precision = pick_dtype(dtype, place)
    name, config, specs = _subjects(model, revision)
    students = {spec.kind: spec for spec in specs}
    if settings:
        if model.lower() not in SHAPES or Path(model).is_dir():
            raise UserError(f"{flag(next(iter(settings)))} is for a named shape. {model} is timed as it was converted.")
        config.dtype = precision
        asked = models.spec_for_timing(config, with_settings(Recipe(), settings))
        students = {f"{asked.kind} in 16 bits": make_spec(config, asked.kind)} if asked.kind in KINDS else {}
        students[" ".join(f"{flag(key)} {value}" for key, value in settings.items())] = asked
    lengths = tuple(sorted(lengths or (GPU_LENGTHS if place.type == "cuda" else CPU_LENGTHS)))
    lengths = _within_positions(lengths, config)
    if compile and (family_of(config).softmax_blocks or any(layer.shared_kv for layer in specs[0].layers)):
        raise UserError("--compile needs a model whose blocks each have a KV cache of their own. Leave it out.")
    out = out or Path(f"{name}-bench")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Pass another --out.") from error

    results: Results = {
        "format": FORMAT,
        "model": name,
        "device": torch.cuda.get_device_name(place) if place.type == "cuda" else place.type,
        "threads": torch.get_num_threads(),
        "dtype": str(precision).removeprefix("torch."),
        "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
        "measurements": [],
    }
    with torch.no_grad(), torch.cuda.device(place) if place.type == "cuda" else nullcontext():
        teacher = models.random_teacher(config, place, precision)
        subjects = [_Subject("teacher", teacher, specs[0])]
        subjects += [_Subject(label, models.student_of(teacher, spec), spec) for label, spec in students.items()]
        for measurement in _measure(subjects, lengths, compile):
            results["measurements"].append(measurement)
            write_json(out / "bench.json", results)
    plot(results).savefig(out / "bench.png", dpi=130)
    say(f"Wrote {out / 'bench.json'} and {out / 'bench.png'}.")
    return results


def _subjects(model: str, revision: str | None) -> tuple[str, PreTrainedConfig, list[Spec]]:
    folder = Path(model)
    if model.lower() in SHAPES and not folder.is_dir():
        config = LlamaConfig(**SHAPES[model.lower()])
        return model.lower(), config, [models.spec_for_timing(config, Recipe(to=kind)) for kind in KINDS]
    if is_hub_id(model):
        snapshot = find_conversion(model, revision).folder
        return folder.name, teacher_config(snapshot), [read_spec(snapshot)]
    if not folder.is_dir():
        raise UserError(f"{model} is neither a converted folder nor a named shape ({', '.join(SHAPES)}).")
    teacher = teacher_config(folder)
    text = language_model(teacher.to_dict(), model)
    return folder.resolve().name, text.config if text else teacher, [read_spec(folder)]


def _within_positions(lengths: tuple[int, ...], config: PreTrainedConfig) -> tuple[int, ...]:
    """A teacher with learned positions cannot read more than it has, and decoding needs some of them."""
    if family_of(config).positions is None:
        return lengths
    return tuple(sorted({min(length, config.max_position_embeddings * 3 // 4) for length in lengths}))


@dataclass
class _Subject:
    name: str
    model: Any
    spec: Spec

    @property
    def is_teacher(self) -> bool:
        return self.name == "teacher"

    def cache_bytes(self, length: int) -> int:
        return (teacher_cache_bytes if self.is_teacher else cache_bytes)(self.spec, length, self.model.dtype)

    def largest_batch(self, length: int) -> int:
        """The number of sequences whose caches and logits fit in nine tenths of the free memory."""
        room = length if self.is_teacher else grown(length)
        per_sequence = self.cache_bytes(room) + 8 * self.model.config.vocab_size
        return max(1, int(0.9 * free_memory(self.model.device)) // per_sequence)

    def prefill(self, length: int) -> dict[str, Any]:
        spec, sample = self.spec, min(length, 8192)
        shapes = ((1, heads, sample, spec.head_size) for heads in (spec.query_heads, spec.kv_heads))
        with timing.fastest_attention(next(shapes), next(shapes), self.model) if self.is_teacher else nullcontext():
            return timing.prefill(self.model, length) | {"cache_bytes": self.cache_bytes(length)}

    def decode(self, length: int, largest: bool, compiled: bool) -> dict[str, Any]:
        spec, batch_size = self.spec, self.largest_batch(length) if largest else 1
        with ExitStack() as stack:
            if self.is_teacher:
                shapes = [(batch_size, spec.kv_heads, tokens, spec.head_size) for tokens in (spec.group, length)]
                stack.enter_context(timing.fastest_attention(shapes[0], shapes[1], self.model))
                stack.enter_context(static_decoding(self.model))
            make_cache = models.teacher_cache if self.is_teacher else models.student_cache
            cache = make_cache(self.model, spec, batch_size, length)
            if compiled:
                stack.enter_context(models.compiled_blocks(self.model))
            return timing.decode(self.model, cache, batch_size, length) | {"rows": batch_size}

    def generate(self, length: int) -> dict[str, Any]:
        return timing.generate(self.model, length)


def _measure(subjects: list[_Subject], lengths: tuple[int, ...], compile: bool) -> Iterator[dict[str, Any]]:
    """What needs no compiler comes first, so that a run that is cut short still has every row of the table."""
    decodings = [("decode", length, False) for length in lengths]
    if subjects[0].model.device.type == "cuda":
        decodings.append(("batch", max([n for n in lengths if n <= BATCH_LENGTH] or lengths[:1]), True))

    for length in lengths:
        for subject in subjects:
            yield from _attempt(subject, "prefill", length, partial(subject.prefill, length))
    for subject in subjects:
        short = max(1, min(lengths[0], subject.spec.context - timing.GENERATED))
        yield from _attempt(subject, "generate", short, partial(subject.generate, short))
    for measure, length, largest in decodings:
        for subject in subjects:
            yield from _attempt(subject, measure, length, partial(subject.decode, length, largest, False))
    for subject in subjects if compile else ():
        # All the models' blocks have the same code, and would share one limit on recompilations.
        torch.compiler.reset()
        for measure, length, largest in decodings:
            yield from _attempt(subject, measure, length, partial(subject.decode, length, largest, True), compiled=True)


def _attempt(
    subject: _Subject, measure: str, length: int, run: Callable[[], dict[str, Any]], compiled: bool = False
) -> Iterator[dict[str, Any]]:
    """One measurement, or a warning where it does not fit or compile."""
    label = f"{subject.name}, {measure} at {length:,} tokens" + ", compiled" * compiled
    try:
        figures = run()
    except torch.OutOfMemoryError:
        warn(f"{label}: out of memory.")
    except torch._dynamo.exc.TorchDynamoException as error:
        warn(f"{label}: torch.compile failed: {str(error).strip().splitlines()[0]}")
    else:
        say(f"{label}: {figures['tokens_per_second']:,.1f} tokens a second")
        yield {"model": subject.name, "measure": measure, "length": length, "compiled": compiled, **figures}
    gc.collect()
    torch.cuda.empty_cache()
