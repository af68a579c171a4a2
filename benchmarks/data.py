"""Time and peak memory of preparing a corpus, with ten times the data and with ten times the tokens.

python benchmarks/data.py [--teacher-text TOKENS]
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from linconvert.convert.recipe import Recipe, parse_count

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ((20, 400_000), (200, 400_000), (200, 4_000_000))


def write_data(path: Path, megabytes: int) -> None:
    """Rows of common words in random order."""
    chance = random.Random(0)
    words = "the of and to in is was for on that with as by at from it an be this which or are not were".split()  # noqa: SIM905
    sentences = [" ".join(chance.choices(words, k=12)) + "." for _ in range(50_000)]
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": " ".join(chance.choices(sentences, k=200))}) + "\n")


def prepare(model: str, path: Path, tokens: int) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB."""
    from transformers import AutoTokenizer

    from linconvert.data import open_corpus

    tokenizer, start = AutoTokenizer.from_pretrained(model), time.perf_counter()
    with tempfile.TemporaryDirectory() as work:
        open_corpus(Recipe(data=(str(path),)), tokenizer, Path(work), tokens, quiet=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / (1e6 if sys.platform == "darwin" else 1e3)


def compare_sizes(model: str, folder: Path) -> None:
    print("| Data | Tokens | Seconds | Peak memory | Over the first |\n|---|---|---|---|---|")
    peaks = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for megabytes, tokens in CASES:
            if not (path := folder / f"{megabytes}.jsonl").exists():
                write_data(path, megabytes)
            seconds, peak = processes.submit(prepare, model, path, tokens).result()
            peaks.append(peak)
            print(f"| {megabytes} MB | {tokens:,} | {seconds:.1f} | {peak:.0f} MB | {peak / peaks[0]:.2f} |")


def time_teacher_text(model: str, folder: Path, tokens: int) -> None:
    from transformers import AutoTokenizer

    from linconvert.common.devices import pick_device, pick_dtype
    from linconvert.convert.checkpoint import Checkpoint
    from linconvert.data.teacher import teacher_writer

    os.environ["LINCONVERT_CACHE"] = str(folder)
    device = pick_device()
    write = teacher_writer(Checkpoint(model), AutoTokenizer.from_pretrained(model), 0, device, pick_dtype(None, device))
    start = time.perf_counter()
    files = write(tokens, 2048, "training")
    print(f"Batches: {len(files)}, in {time.perf_counter() - start:.1f} s on {device}. The end of two texts:")
    for line in files[0].read_text().splitlines()[:2]:
        print(ascii(json.loads(line)["text"][-400:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--teacher-text", type=parse_count, metavar="TOKENS", help="time the teacher's writing instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.teacher_text:
            time_teacher_text(arguments.model, Path(scratch), arguments.teacher_text)
        else:
            compare_sizes(arguments.model, Path(scratch))
