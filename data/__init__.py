"""From `--data` to a `Corpus`, in memory that depends neither on the size of the data nor on the budget."""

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
from linconvert.common.terminal import say, short_count
from linconvert.convert.recipe import Recipe
from linconvert.data.corpus import FORMAT, HELD_OUT, MANIFEST, Corpus, fingerprint_of
from linconvert.data.pool import Entry, Pool, open_pool, split_long_chats, tokenised
from linconvert.data.readers.fields import NoTextField
from linconvert.data.sources import DataSource, Tally, parse_source, read_source
from linconvert.data.split import Part, SpanIndex, Trained, decontaminate, hold_out, write_training
from linconvert.data.summary import describe, describe_unembedded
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
# A small budget would be a handful of documents. The sampler then picks from this many times more tokens.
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
    vocab_size: int | None = None,
) -> Corpus:
    """Text for a run of `tokens` tokens in sequences of about `length`, tokenised once and kept in `work_dir`.

    Tokens from `vocab_size` on, which the model cannot embed, are left out. Any number of processes may call this at
    once: one does the work.
    """
    encoder, root = Encoder(tokenizer, vocab_size), work_dir / "corpus"
    folder = _corpus_folder(root, recipe, encoder, tokens, length)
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
    vocab_size: int | None = None,
) -> Corpus:
    """All of the data in its own order, less what runs in `work_dir` trained on, and sampled if beyond `tokens`.

    Without data it is the latest run's held-out text, or else the teacher's own. `work_dir` is only read.
    """
    encoder, root = Encoder(tokenizer, vocab_size), work_dir / "corpus" if work_dir else None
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
    return _probed(Part(0, DataSource("The teacher's own text", tuple(write_text(tokens, length, purpose))), None))


def _corpus_folder(root: Path, recipe: Recipe, encoder: Encoder, tokens: int, length: int) -> Path:
    """Named by a hash of the request and of its files' sizes and times."""

    def named(files: list[Path]) -> Path:
        stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        request = (FORMAT, recipe.data, recipe.text_field, recipe.seed, stamps, encoder.fingerprint, tokens, length)
        return root / hashlib.sha256(ascii(request).encode()).hexdigest()[:16]

    sources = list(map(parse_source, recipe.data))
    files = [file for source in sources for file in source.files]
    linked = {file for source in sources if source.listing for file in source.listing.linked}
    # Format 1 runs did not follow links to folders, and must find their tokens to resume.
    unlinked = named([file for file in files if file not in linked])
    return unlinked if linked and _is_older_corpus(unlinked) else named(files)


def _is_older_corpus(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and b'"follows_links"' not in (folder / MANIFEST).read_bytes()


def _fill(pool: Pool, parts: list[Part], encoder: Encoder, tokens: int, seed: int, *, distinct: bool) -> list[Part]:
    """Read the sources and give each its fraction of the mix: by weight, or by size if no weight is given."""
    for part in parts:
        limit = _CHARACTERS_PER_TOKEN * tokens + (_EXTRA_HUB_CHARACTERS if part.source.hub else _EXTRA_CHARACTERS)
        passages = read_source(part.source, part.tally, part.text_field, limit=limit, seed=seed)
        part.characters = pool.add(part.number, split_long_chats(passages, encoder), part.tally, distinct=distinct)
    weighted = any(part.source.weight for part in parts)
    weights = [(part.source.weight or 1) if weighted and part.characters else part.characters for part in parts]
    for part, weight in zip(parts, weights, strict=True):
        part.fraction = weight / sum(weights)
    return parts


def _build(
    recipe: Recipe, encoder: Encoder, tokens: int, length: int, write_text: TextWriter | None, folder: Path
) -> None:
    trained = Trained(folder.parent)
    parts = _parts(recipe) if recipe.data else [_teacher_part(write_text, tokens, length, "training")]
    wanted = max(tokens, min(_VARIETY * tokens, _VARIETY_TOKENS))
    held, files = [], []
    with open_pool(folder) as pool:
        for part in _fill(pool, parts, encoder, wanted, recipe.seed, distinct=True):
            held += hold_out(
                pool, part, encoder, part.fraction * HELD_OUT_TOKENS, int(part.fraction * 2 * length), trained
            )
            files.append(write_training(pool, part, encoder, part.fraction * wanted, recipe.seed, folder))
    evaluation, files = decontaminate(SpanIndex(np.array(held, np.int32)).absent_from(trained.files), files)
    summary = [
        line
        for part, file in zip(parts, files, strict=True)
        for line in describe(part, len(file), part.fraction * tokens, mixed=len(parts) > 1)
    ]
    summary += describe_unembedded(encoder)
    if len(evaluation) >= max(LEAST_TOKENS, min(length, len(held)) / 4):
        summary.append(_held_out_line(len(evaluation), len(held)))
    elif write_text is not None:
        trained.files += files
        own = _teacher_part(write_text, 4 * length, length, "evaluation")
        evaluation, _ = _unseen([own], encoder, HELD_OUT_TOKENS, trained)
        summary.append(f"{_NONE_TO_SPARE}, so evaluation uses the teacher's own text.")
    else:
        raise UserError(f"{_NONE_TO_SPARE}. Pass more with --data.")
    _save(folder, evaluation, files, [part.fraction for part in parts], encoder, summary)


def _held_out_line(kept: int, before: int) -> str:
    removed = f", after removing {short_count(before - kept)} that training also sees" if kept < before else ""
    return f"Held out for evaluation: {short_count(kept)} tokens{removed}."


def _save(
    folder: Path,
    evaluation: Tokens,
    files: list[TokenFile],
    fractions: list[float],
    encoder: Encoder,
    summary: list[str],
) -> None:
    total = sum(map(len, files))
    sizes = {file: max(1, round(part * total)) for file, part in zip(files, fractions, strict=True) if len(file)}
    if not sizes:
        raise UserError("The data gives no tokens to train on. Pass more with --data.")
    manifest = {
        "format": FORMAT,
        "files": [file.path.name for file in sizes],
        "sizes": list(sizes.values()),
        "opening": encoder.opening,
        "fingerprint": fingerprint_of(list(sizes), list(sizes.values())),
        "follows_links": True,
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
        for part in _fill(pool, parts, encoder, tokens, seed=0, distinct=False):
            sample = dict(_sample_unseen(pool, part, encoder, part.fraction * tokens, trained))
            texts += [sample[number] for number in sorted(sample)]
            summary += describe(part, sum(map(len, sample.values())))
    summary += describe_unembedded(encoder)
    joined = np.concatenate([np.empty(0, np.int32), *texts])
    unseen = SpanIndex(joined).absent_from(trained.files) if trained.files else joined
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
