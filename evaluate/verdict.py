"""A report's conclusion in a sentence, and what to try next."""

from typing import Any

from linconvert.convert.tables import Report

PERPLEXITY_LIMIT = 1.05
"""Over the teacher's."""
RECALL_LIMIT = 0.9
"""As a fraction of the teacher's."""


def _recall(figures: dict[str, Any]) -> float:
    """At the longest length measured, or 0."""
    by_length = figures.get("recall")
    return by_length[max(by_length, key=int)]["mean"] if by_length else 0.0


def verdict(report: Report, remedy: str) -> str:
    """`remedy` is the flag that buys this kind of layer more quality with more cache."""
    teacher, window, student = report["teacher"], report["window"], report["student"]
    ratio = student["perplexity"] / teacher["perplexity"]
    found = f"its perplexity at {report['length']:,} tokens is {ratio:.3f} times the teacher's"
    forgets = _recall(student) < RECALL_LIMIT * _recall(teacher)
    if _recall(teacher):
        length = max(map(int, teacher["recall"]))
        found += f", and it recalls {_recall(student) / _recall(teacher):.0%} as many facts at {length:,}"
    else:
        found += ", and its recall is not known"

    if window["tokens"] >= report["length"]:
        return (
            f"This text is too short to tell: the teacher's cache is no larger. Evaluate a longer --seq-len; {found}."
        )
    if window["kl"] <= student["kl"] and _recall(window) >= _recall(student):
        return (
            f"A plain window of the same bytes is as close to the teacher as the student is: {found}. "
            "Distil on more --tokens, with long documents as --data."
        )
    if ratio > PERPLEXITY_LIMIT or forgets:
        return f"The student falls short of its teacher: {found}. Distil on more --tokens, or convert with {remedy}."
    return f"The student is close to its teacher: {found}."
