"""Everything but a command's result goes to stderr, and text from outside stays text there."""

import re

from rich.console import Console

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

# Control characters start terminal escapes, the bidirectional ones reorder a line, and surrogates cannot be printed.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object, *, lines: bool = False, limit: int | None = None) -> str:
    """`text` with whatever a terminal would act on spelled out, cut to `limit`, and on one line unless `lines`."""
    shown = str(text)
    if limit is not None and len(shown) > limit:
        shown = shown[:limit] + "..."
    shown = _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], shown)
    return shown if lines else shown.replace("\n", "\\n").replace("\t", "\\t")


def say(text: object, *, style: str | None = None) -> None:
    """Print to stderr. Neither rich's markup nor terminal escapes in `text` take effect."""
    console.print(plain(text, lines=True), style=style)


def warn(text: object) -> None:
    say(f"Warning: {text}", style="yellow")


def short_count(count: float) -> str:
    """1234567 as 1.2M."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + suffix
    return f"{count:.0f}"


def short_bytes(count: float, base: int = 1024) -> str:
    """13800000 as 13.2 MiB, or in base 1000 as 13.8 MB, which is how --max-memory and disks are sized."""
    for power, prefix in ((3, "G"), (2, "M"), (1, "K")):
        if count >= base**power:
            return f"{count / base**power:.1f} {prefix}{'i' if base == 1024 else ''}B"
    return f"{count:.0f} B"
