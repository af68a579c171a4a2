"""From `--data` to a `Corpus`, in memory that depends neither on the size of the data nor on the budget.

The lines that tell a user what was read.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from filelock import FileLock

from linconvert.common.errors import UserError
from linconvert.common.terminal import plain, say, short_count
from linconvert.convert.recipe import Recipe
from linconvert.data.corpus import FORMAT, HELD_OUT, MANIFEST, Corpus
from linconvert.data.pool import Entry, Pool, open_pool, tokenised
from linconvert.data.readers.records import NoTextField
from linconvert.data.sources import Source, Tally, parse_source, read_source
from linconvert.data.split import Part, Passages, Trained, hold_out, separate, write_training
from linconvert.data.tokens import Encoder, TokenFile, Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Corpus", "Purpose", "TextWriter", "check_sources", "open_corpus", "open_evaluation"]

Purpose = Literal["training", "evaluation"]
TextWriter = Callable[[int, int, Purpose], Sequence[Path]]
"""(tokens, length of a text, purpose) -> files of the teacher's own text, which may hold fewer tokens.

Each purpose has its own texts: a downloaded model has no record of those that it trained on.
"""

HELD_OUT_TOKENS = 2**17
EVALUATION_TOKENS = 2**21
LEAST_CHARACTERS = 200
LEAST_TOKENS = 16

# Reading is some thirty times faster than tokenising, so we read well beyond the budget and sample from that.
_CHARACTERS_PER_TOKEN = 8
_EXTRA_CHARACTERS = 2**26
_EXTRA_HUB_CHARACTERS = 2**23
# A small budget would be a handful of documents. Rows then picks its slices from this many times more.
_VARIETY, _VARIETY_TOKENS = 8, 400_000
_PROBE_CHARACTERS = 2**18
_NONE_TO_SPARE = "The data is too short, or repeats itself too much, to hold any out"


def check_sources(recipe: Recipe) -> None:
    """Read the beginning of every source, so that bad data is refused before any work."""
    if recipe.data:
        _parts(recipe)


def open_corpus(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    work_dir: Path,
    tokens: int,
    write_text: TextWriter | None = None,
    *,
    length: int = 2048,
    quiet: bool = False,
) -> Corpus:
    """Text for a run of `tokens` tokens in rows of about `length`, tokenised once and kept in `work_dir`.

    Any number of processes may call this at once: one does the work.
    """
    encoder, root = Encoder(tokenizer), work_dir / "corpus"
    folder = root / _request_key(recipe, encoder, tokens, length)
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        if not folder.exists():
            partial = root / ".partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            _build(recipe, encoder, tokens, length, write_text, partial)
            _flush(partial)
            partial.rename(folder)
    corpus = Corpus.load(folder)
    if not quiet:
        say("\n".join(corpus.summary))
    return corpus


def open_evaluation(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    work_dir: Path | None,
    write_text: TextWriter | None = None,
    *,
    length: int = 2048,
    tokens: int = EVALUATION_TOKENS,
) -> Corpus:
    """All of the data in its own order, less what runs in `work_dir` trained on, and sampled if beyond `tokens`.

    Without data it is the latest run's held-out text, or else the teacher's own. `work_dir` is only read.
    """
    encoder, root = Encoder(tokenizer), work_dir / "corpus" if work_dir else None
    manifests = list(root.glob(f"[!.]*/{MANIFEST}")) if root and not recipe.data else []
    if manifests:
        return Corpus.load(max(manifests, key=lambda path: path.stat().st_mtime_ns).parent)
    parts = _parts(recipe) if recipe.data else [_teacher_part(write_text, HELD_OUT_TOKENS, length, "evaluation")]
    evaluation, summary = _unseen(parts, encoder, tokens, Trained(root))
    if len(evaluation) < LEAST_TOKENS:
        raise UserError("The model was trained on all of this text. Pass other text with --data.")
    say("\n".join(summary))
    return Corpus(evaluation, encoder.opening, summary=summary)


def _parts(recipe: Recipe) -> list[Part]:
    """The sources, each of which has shown some text. Among several, `--text-field` is for those that have it."""
    parts, refusals = [], []
    for number, source in enumerate(map(parse_source, recipe.data)):
        try:
            parts.append(_probed(Part(number, source, recipe.text_field)))
        except NoTextField as error:
            if recipe.text_field is None or len(recipe.data) == 1:
                raise
            refusals.append(error)
            parts.append(_probed(Part(number, source, None)))
    if len(refusals) == len(parts):
        raise refusals[0]
    return parts


def _probed(part: Part) -> Part:
    tally = Tally()
    texts = [
        passage.text[:400] for passage in read_source(part.source, tally, part.text_field, limit=_PROBE_CHARACTERS)
    ]
    if tally.characters < LEAST_CHARACTERS:
        raise UserError(f"--data {part.source.name}: only {tally.characters} characters of text, too few to use.")
    return replace(part, sample=texts[0].strip())


def _teacher_part(write_text: TextWriter | None, tokens: int, length: int, purpose: Purpose) -> Part:
    if write_text is None:
        raise UserError("There is no text to use. Pass some with --data.")
    return _probed(Part(0, Source("The teacher's own text", tuple(write_text(tokens, length, purpose))), None))


def _request_key(recipe: Recipe, encoder: Encoder, tokens: int, length: int) -> str:
    files = [file for name in recipe.data for file in parse_source(name).files]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    request = (FORMAT, recipe.data, recipe.text_field, recipe.seed, stamps, encoder.fingerprint, tokens, length)
    return hashlib.sha256(ascii(request).encode()).hexdigest()[:16]


def _fill(pool: Pool, parts: list[Part], tokens: int, seed: int, *, distinct: bool) -> list[Part]:
    """Read the sources and give each its share: by weight, or by size if no weight is given."""
    for part in parts:
        limit = _CHARACTERS_PER_TOKEN * tokens + (_EXTRA_HUB_CHARACTERS if part.source.hub else _EXTRA_CHARACTERS)
        passages = read_source(part.source, part.tally, part.text_field, limit=limit, seed=seed)
        part.characters = pool.add(part.number, passages, part.tally, distinct=distinct)
    weighted = any(part.source.weight for part in parts)
    weights = [(part.source.weight or 1) if weighted and part.characters else part.characters for part in parts]
    for part, weight in zip(parts, weights, strict=True):
        part.share = weight / sum(weights)
    return parts


def _build(
    recipe: Recipe, encoder: Encoder, tokens: int, length: int, write_text: TextWriter | None, folder: Path
) -> None:
    trained = Trained(folder.parent)
    parts = _parts(recipe) if recipe.data else [_teacher_part(write_text, tokens, length, "training")]
    wanted = max(tokens, min(_VARIETY * tokens, _VARIETY_TOKENS))
    held, files = [], []
    with open_pool(folder) as pool:
        for part in _fill(pool, parts, wanted, recipe.seed, distinct=True):
            held += hold_out(pool, part, encoder, part.share * HELD_OUT_TOKENS, int(part.share * 2 * length), trained)
            files.append(write_training(pool, part, encoder, part.share * wanted, recipe.seed, folder))
    evaluation, files = separate(Passages(np.array(held, np.int32)).absent_from(trained.files), files)
    summary = [
        line
        for part, file in zip(parts, files, strict=True)
        for line in describe(part, len(file), part.share * tokens, mixed=len(parts) > 1)
    ]
    if len(evaluation) >= max(LEAST_TOKENS, min(length, len(held)) / 4):
        summary.append(_held_out_line(len(evaluation), len(held)))
    elif write_text is not None:
        trained.files += files
        own = _teacher_part(write_text, 4 * length, length, "evaluation")
        evaluation, _ = _unseen([own], encoder, HELD_OUT_TOKENS, trained)
        summary.append(f"{_NONE_TO_SPARE}, so evaluation uses the teacher's own text.")
    else:
        raise UserError(f"{_NONE_TO_SPARE}. Pass more with --data.")
    _save(folder, evaluation, files, [part.share for part in parts], encoder, summary)


def _held_out_line(kept: int, before: int) -> str:
    removed = f", after removing {short_count(before - kept)} that training also sees" if kept < before else ""
    return f"Held out for evaluation: {short_count(kept)} tokens{removed}."


def _save(
    folder: Path, evaluation: Tokens, files: list[TokenFile], shares: list[float], encoder: Encoder, summary: list[str]
) -> None:
    total = sum(map(len, files))
    sizes = {file: max(1, round(share * total)) for file, share in zip(files, shares, strict=True) if len(file)}
    digest = hashlib.sha256(repr(list(sizes.values())).encode())
    for block in (block for file in sizes for block in file.blocks(2**20)):
        digest.update(block.tobytes())
    manifest = {
        "format": FORMAT,
        "files": [file.path.name for file in sizes],
        "sizes": list(sizes.values()),
        "opening": encoder.opening,
        "fingerprint": digest.hexdigest()[:16],
        "summary": summary,
    }
    (folder / HELD_OUT).write_bytes(evaluation.tobytes())
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("ab") as file:
            os.fsync(file.fileno())


def _unseen(parts: list[Part], encoder: Encoder, tokens: int, trained: Trained) -> tuple[Tokens, list[str]]:
    texts = []
    summary: list[str] = []
    with open_pool(None) as pool:
        for part in _fill(pool, parts, tokens, seed=0, distinct=False):
            sample = dict(_sample_unseen(pool, part, encoder, part.share * tokens, trained))
            texts += [sample[number] for number in sorted(sample)]
            summary += describe(part, sum(map(len, sample.values())))
    joined = np.concatenate([np.empty(0, np.int32), *texts])
    unseen = Passages(joined).absent_from(trained.files) if trained.files else joined
    if len(unseen) < len(joined):
        summary.append(f"Left out {short_count(len(joined) - len(unseen))} tokens in passages that training saw.")
    return unseen, summary


def _sample_unseen(
    pool: Pool, part: Part, encoder: Encoder, tokens: float, trained: Trained
) -> Iterator[tuple[int, Tokens]]:
    def fresh() -> Iterator[Entry]:
        for entry in pool.sample(part.number):
            if entry in trained:
                part.tally.skipped["the model was trained on it"] += 1
            else:
                yield entry

    for entry, ids in tokenised(fresh(), encoder, tokens):
        yield entry.number, np.array(ids, np.int32)
        if (tokens := tokens - len(ids)) <= 0:
            return


def describe(part: Part, tokens: int, budget: float = 0, mixed: bool = False) -> Iterator[str]:
    """`tokens` were taken from the source, and training will read `budget` of its tokens."""
    tally = part.tally
    read = f"{'' if tally.complete else 'a sample of '}{_counted(tally.rows, 'row')}"
    if len(part.source.files) > 1:
        read += f" in {len(part.source.files) - len(tally.strays):,} files"
    if fields := +tally.fields:
        read += f" ({', '.join(name for name, _ in fields.most_common())})"
    line = f"{part.source.name}: {read}, {short_count(tokens)} tokens taken"
    if mixed:
        line += f", {part.share:.0%} of the mix"
    yield plain(line + ".")
    if 0 < 1.05 * tokens < budget:
        yield f"  The run needs {short_count(budget)} tokens of it, so it is repeated {budget / tokens:.1f} times."
    for reason, count in tally.skipped.most_common():
        first = f" (first: {tally.first_skipped[reason]})" if reason in tally.first_skipped else ""
        yield plain(f"  Skipped {_counted(count, 'row')}: {reason}{first}.")
    for stray in tally.strays[:3]:
        yield plain(f"  Skipped the file {stray}")
    if len(tally.strays) > 3:
        yield f"  Skipped {_counted(len(tally.strays) - 3, 'more such file')}."
    if part.sample:
        yield f"  Sample: {plain(part.sample, limit=160)}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
