"""Quality and recall of converted models beside their teacher's. docs/guide/evaluation.md explains each figure.

python benchmarks/quality.py gated loglinear --text wikitext2_test.jsonl.gz --out quality.json --plot quality.png

Results are added to --out as they come, and a teacher's that are already there are not measured again.
"""

import argparse
import json
import time
import traceback
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from quality_conversation import measure_conversations, texts_checksum
from quality_ruler import measure_ruler
from quality_summary import draw, markdown
from quality_tasks import short_tasks
from transformers import PreTrainedModel

from linconvert.common.devices import pick_device, pick_dtype
from linconvert.common.files import write_json
from linconvert.common.terminal import say
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.folder import SPEC_KEY, teacher_record
from linconvert.convert.load import find_teacher, load_student, load_teacher, load_tokenizer, read_spec
from linconvert.convert.recipe import Recipe
from linconvert.data import Corpus, open_evaluation
from linconvert.evaluate.metrics import Predictions, measure_perplexity, predict
from linconvert.evaluate.recall import Probes, make_probes, measure_recall
from linconvert.evaluate.tasks import Tasks
from linconvert.evaluate.variants import student_variants, teacher_variants
from linconvert.linattn.spec import Spec

FIGURES = ("perplexity", "recall", "far-recall", "long", "conversation", "tasks", "ruler", "far-perplexity")
Figures = dict[str, Any]


class Bench:
    """The texts for one teacher's tokenizer, each made once, and the figures that any model can be given."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.options = folder, options
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device)
        self.tokenizer = load_tokenizer(folder)
        self.probes = cache(self._probes)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return find_teacher(self.folder, self.options.teacher)

    @cached_property
    def teacher(self) -> PreTrainedModel:
        return load_teacher(self.checkpoint, self.device, self.dtype)

    @cached_property
    def windowed(self) -> PreTrainedModel:
        """A second teacher, to be turned into plain windows."""
        return load_teacher(self.checkpoint, self.device, self.dtype)

    @cached_property
    def corpus(self) -> Corpus:
        return open_evaluation(Recipe(data=(str(self.options.text),)), self.tokenizer, None)

    @cached_property
    def windows(self) -> torch.Tensor:
        return self.corpus.held_out(self.options.length, self.options.windows)

    @cached_property
    def far_windows(self) -> torch.Tensor:
        length = 4 * self.options.length
        if (windows := self.corpus.held_out(length, self.options.windows)).shape[1] < length:
            raise ValueError(f"--text has fewer than {length} tokens")
        return windows

    @cached_property
    def teacher_predictions(self) -> Predictions:
        return predict(self.teacher, self.windows, self.device)

    @cached_property
    def tasks(self) -> Tasks:
        return short_tasks(self.options.task_files, self.options.limit)

    def _probes(self, length: int, per_kind: int) -> Probes:
        if (probes := make_probes(self.tokenizer, self.corpus, length, per_kind)) is None:
            raise ValueError(f"{length} tokens have no room for a fact")
        return probes

    def settings(self, figure: str) -> str:
        """All that a teacher's figure depends on, so that a stored one is used only if it would come out the same."""
        o = self.options
        if figure == "tasks":
            return f"{self.dtype} {o.limit} {[file.name for file in o.task_files]}"
        if figure == "conversation":
            return f"{self.dtype} {o.conversations} {o.conversation_length} {texts_checksum(o.chat)}"
        if figure == "ruler":
            return f"{self.dtype} {o.ruler_texts} {zlib.crc32(o.ruler.read_bytes())}"
        return f"{self.dtype} {zlib.crc32(self._texts(figure).numpy().tobytes())}"

    def _texts(self, figure: str) -> torch.Tensor:
        if figure in ("perplexity", "far-perplexity"):
            return self.windows if figure == "perplexity" else self.far_windows
        probes = self._recall_probes(figure)
        return torch.cat([probes.ids, probes.hard.ids]) if probes.hard else probes.ids

    def _recall_probes(self, figure: str) -> Probes:
        o = self.options
        return self.probes(o.length, o.texts) if figure == "recall" else self.probes(4 * o.length, o.far_texts)

    def measure(self, figure: str, model: PreTrainedModel) -> Figures:
        if figure == "perplexity":
            return measure_perplexity(predict(model, self.windows, self.device), self.device, self.teacher_predictions)
        if figure == "far-perplexity":
            return self._far_perplexity(model)
        if figure == "long":
            return self._long(model)
        if figure == "conversation":
            o = self.options
            return measure_conversations(model, self.tokenizer, o.chat, o.conversations, o.conversation_length)
        if figure == "tasks":
            return self.tasks.run(model, self.tokenizer, self.device)
        if figure == "ruler":
            return measure_ruler(model, self.tokenizer, self.options.ruler, self.options.ruler_texts)
        probes = self._recall_probes(figure)
        return measure_recall(model, probes, self.device) | {"length": probes.ids.shape[1]}

    def _recent(self, ids: torch.Tensor, length: int) -> torch.Tensor:
        """Texts cut down to their last `length` tokens, of which the first are the usual opening."""
        opening = len(self.corpus.opening)
        return torch.cat([ids[:, :opening], ids[:, opening - length :]], dim=1)

    def _far_perplexity(self, model: PreTrainedModel) -> Figures:
        """The last half length of 4. The teacher reads only the last length, since it may break down beyond that."""
        length = self.options.length
        ids = self.far_windows if hasattr(model.config, SPEC_KEY) else self._recent(self.far_windows, length)
        figures = measure_perplexity(predict(model, ids, self.device, length // 2), self.device)
        return {"perplexity": figures["perplexity"], "length": ids.shape[1], "windows": len(ids)}

    def _long(self, model: PreTrainedModel) -> Figures:
        """The same passages after 16 lengths of text, and after only the last 2."""
        passage = self.options.length
        whole = self.corpus.held_out(17 * passage, 8)
        if whole.shape[1] < 17 * passage:
            raise ValueError(f"--text has fewer than {17 * passage} tokens")
        recent = self._recent(whole, 3 * passage)
        far, near = (
            measure_perplexity(predict(model, ids, self.device, passage), self.device) for ids in (whole, recent)
        )
        return {"passages": len(whole), "before": 16 * passage, "far": far["perplexity"], "near": near["perplexity"]}

    def perplexities(self, student: PreTrainedModel, spec: Spec) -> Figures:
        """The student's, also with its state off, and that of the plain window of the same bytes."""
        (teacher, window), (whole, *ablated) = teacher_variants(spec, self.dtype), student_variants(spec, self.dtype)
        length = self.options.length
        figures: Figures = {"length": self.windows.shape[1], "teacher_cache_bytes": teacher.cache_bytes(length)}
        # The whole student comes last, which leaves its state on.
        for variant, model in ((window, self.windowed), *((variant, student) for variant in (*ablated, whole))):
            variant.prepare(model, length)
            figures[variant.name] = self.measure("perplexity", model) | {"cache_bytes": variant.cache_bytes(length)}
        return figures


def timed(name: str, measure: Callable[..., Figures], *arguments: Any) -> Figures:
    start = time.perf_counter()
    figures = measure(*arguments)
    say(f"{name}: {time.perf_counter() - start:.1f} s")
    return figures


def measure_folder(folder: Path, bench: Bench, results: Figures) -> bool:
    """Adds the folder's figures to `results`. One that fails does not stop the others; returns whether none did."""
    name, record = folder.resolve().name, teacher_record(folder)
    stored = results["teachers"].setdefault(record["fingerprint"], {})
    own = results["students"].setdefault(name, {})
    student, complete = load_student(folder, bench.device, bench.dtype), True
    for figure in bench.options.figures:
        try:
            if figure == "perplexity":
                own[figure] = timed(f"{name}, {figure}", bench.perplexities, student, read_spec(folder))
            else:
                own[figure] = {"student": timed(f"{name}, {figure}", bench.measure, figure, student)}
            # The long text is beyond the teacher's context, and its figure compares the student with itself.
            if figure != "long":
                if (key := f"{figure} {bench.settings(figure)}") not in stored:
                    stored[key] = timed(f"{record['name']}, {figure}", bench.measure, figure, bench.teacher)
                own[figure]["teacher"] = stored[key]
        except Exception:
            traceback.print_exc()
            own.pop(figure, None)
            complete = False
        write_json(bench.options.out, results)
    return complete


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folders", nargs="*", type=Path, help="converted models; with none, --out is only shown and plotted")
    add("--figures", nargs="+", choices=FIGURES, default=FIGURES[:4])
    add("--text", type=Path, help="for perplexity, recall, their far- forms, and long")
    add("--chat", type=Path, help='for conversation: JSON Lines with "messages"')
    add("--task-files", nargs="+", type=Path, help="for tasks: JSON Lines, see quality_tasks.py")
    add("--ruler", type=Path, help="for ruler: JSON Lines, see quality_ruler.py")
    add("--out", type=Path, default=Path("quality.json"))
    add("--plot", type=Path, help="a PNG of quality against cache size")
    add("--length", type=int, default=2048, help="the far- figures take 4 times this, and long 16 times")
    add("--windows", type=int, default=48)
    add("--texts", type=int, default=200, help="for each kind of fact")
    add("--far-texts", type=int, default=20, help="for each kind of fact")
    add("--conversations", type=int, default=32)
    add("--conversation-length", type=int, default=3000)
    add("--limit", type=int, default=500, help="examples of each task")
    add("--ruler-texts", type=int, default=24, help="of each task and length")
    add("--teacher")
    add("--device")
    add("--dtype")
    options = parser.parse_args()
    for figure in options.figures if options.folders else ():
        needed = {"conversation": "chat", "tasks": "task_files", "ruler": "ruler"}.get(figure, "text")
        if getattr(options, needed) is None:
            parser.error(f"{figure} needs --{needed.replace('_', '-')}")
    return options


def main() -> int:
    options = parse_options()
    results = json.loads(options.out.read_text()) if options.out.exists() else {"teachers": {}, "students": {}}
    benches: dict[str, Bench] = {}
    complete = True
    for folder in options.folders:
        try:
            if (teacher := teacher_record(folder)["fingerprint"]) not in benches:
                benches[teacher] = Bench(folder, options)
            complete &= measure_folder(folder, benches[teacher], results)
        except Exception:
            traceback.print_exc()
            complete = False
    print(markdown(results["students"]))
    if options.plot:
        options.plot.write_bytes(draw(results["students"]))
    return 0 if complete else 1


if __name__ == "__main__":
    raise SystemExit(main())
