"""A report's conclusion in a sentence, and what to try next."""

import math
from typing import Any

from linconvert.convert.tables import ANSWERABLE, Report

PERPLEXITY_LIMIT = 1.05
"""Over the teacher's."""
RECALL_LIMIT = 0.9
"""As a fraction of the teacher's."""


def hard_hits(recall: dict[str, Any], teacher: dict[str, Any]) -> int:
    """The right answers in one length's `recall` to the hard kinds that the teacher can answer."""
    if "hard" not in teacher:
        return 0
    kinds = [kind for kind, fraction in teacher["hard"]["by_kind"].items() if fraction >= ANSWERABLE]
    return sum(round(recall["hard"]["by_kind"][kind] * recall["hard"]["questions"][kind]) for kind in kinds)


def _recall(report: Report) -> tuple[str, bool, bool]:
    """At the longest length measured: in words, whether the student forgets, and whether it beats the plain window."""
    if not (by_length := report["teacher"].get("recall")):
        return "its recall is not known", False, False
    length = max(by_length, key=int)
    teacher, window, student = (report[name]["recall"][length] for name in ("teacher", "window", "student"))
    theirs, plain, ours = (hard_hits(figures, teacher) for figures in (teacher, window, student))
    found, forgets, beats_window = [], False, ours > plain
    if teacher["mean"] >= ANSWERABLE:
        # At the end of its context a teacher misses the earliest facts, which would flatter a student that holds them.
        depths = [depth for depth, fraction in teacher["by_depth"].items() if fraction >= ANSWERABLE]
        fraction = sum(student["by_depth"][x] for x in depths) / sum(teacher["by_depth"][x] for x in depths)
        where = " at the depths where the teacher finds them" if len(depths) < len(teacher["by_depth"]) else ""
        found.append(f"recalls {fraction:.0%} as many facts{where}")
        forgets = fraction < RECALL_LIMIT
        beats_window |= student["mean"] > window["mean"]
    if theirs:
        found.append(f"answers {ours:,} hard look-ups to the teacher's {theirs:,}")
        # The teacher itself gets many only just right, so a few go either way by chance.
        forgets |= ours < min(RECALL_LIMIT * theirs, theirs - math.sqrt(theirs))
    if not found:
        return f"its recall is not known, since the teacher itself fails at {int(length):,}", False, False
    return f"at {int(length):,} it {' and '.join(found)}", forgets, beats_window


def verdict(report: Report, remedy: str) -> str:
    """`remedy` is the flag that buys this kind of layer more quality with more cache."""
    teacher, window, student = report["teacher"], report["window"], report["student"]
    ratio = student["perplexity"] / teacher["perplexity"]
    recall, forgets, beats_window = _recall(report)
    found = f"its perplexity at {report['length']:,} tokens is {ratio:.3f} times the teacher's, and {recall}"

    if window["tokens"] >= report["length"]:
        return (
            f"This text is too short to tell: the teacher's cache is no larger. Evaluate a longer --seq-len; {found}."
        )
    if window["kl"] <= student["kl"] and not beats_window:
        return (
            f"A plain window of the same bytes is as close to the teacher as the student is: {found}. "
            "Distil on more --tokens, with long documents as --data."
        )
    if ratio > PERPLEXITY_LIMIT or forgets:
        return f"The student falls short of its teacher: {found}. Distil on more --tokens, or convert with {remedy}."
    return f"The student is close to its teacher: {found}."
