"""The lines that tell a user what was read from each source, and what was not."""

from collections import Counter
from collections.abc import Iterator

from linconvert.common.terminal import plain, short_count
from linconvert.data.sources import Tally
from linconvert.data.split import Part
from linconvert.data.tokens import Encoder

_MOST_NOTES = 8


def describe(part: Part, tokens: int, budget: float = 0, mixed: bool = False) -> Iterator[str]:
    """`tokens` were taken from the source, and training will read `budget` of its tokens."""
    tally = part.tally
    read = f"{'' if tally.complete else 'a sample of '}{_counted(tally.rows, 'row')}"
    if len(part.source.files) > 1:
        read += f" in {_counted(tally.files, 'file')}"
    if fields := +tally.fields:
        read += f" ({', '.join(name for name, _ in fields.most_common())})"
    line = f"{part.source.name}: {read}, {short_count(tokens)} tokens taken"
    if mixed:
        line += f", {part.fraction:.0%} of the mix"
    yield plain(line + ".")
    if 0 < 1.05 * tokens < budget:
        yield f"  The run needs {short_count(budget)} tokens of it, so it is repeated {budget / tokens:.1f} times."
    yield from (plain(f"  {line}") for line in omissions(tally))
    if part.sample:
        yield f"  Sample: {plain(part.sample, limit=160)}"


def omissions(tally: Tally) -> Iterator[str]:
    """A line for each cause of skipping, with a count and an example."""
    for reason, count in tally.skipped.most_common():
        first = f" (first: {tally.first_skipped[reason]})" if reason in tally.first_skipped else ""
        yield f"Skipped {_counted(count, 'row')}: {reason}{first}."
    for kind, count in Counter(file.kind for file in tally.skipped_files).items():
        messages = [file.message for file in tally.skipped_files if file.kind == kind]
        yield from (f"Skipped {message}" for message in messages[:3])
        if count > 3:
            yield f"Skipped {count - 3:,} more like these."
    for note, count in tally.notes.most_common(_MOST_NOTES):
        yield f"{note}: {_counted(count, 'time')}."
    if len(tally.notes) > _MOST_NOTES:
        yield f"There are {len(tally.notes) - _MOST_NOTES:,} more such notes."


def describe_unembedded(encoder: Encoder) -> Iterator[str]:
    """A line if the text had tokens that are in the tokenizer but not in the model."""
    if encoder.unembedded:
        examples = (encoder.decode([token], special=True) for token, _ in encoder.unembedded.most_common(3))
        yield plain(f"Left out tokens that the model has no embedding for, such as {', '.join(examples)}.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
