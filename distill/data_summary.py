"""The lines that tell a user what was read."""

from collections.abc import Iterator

from linconvert.convert.terminal import plain, short_count
from linconvert.distill.data_split import Part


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
