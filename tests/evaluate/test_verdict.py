import pytest

from linconvert.evaluate.verdict import verdict


def report(student, window=(12, 0.2, 0.1), window_tokens=500):
    """From each model's perplexity, KL and recall at 8,192 tokens."""

    def figures(perplexity, kl, recall):
        return {
            "perplexity": perplexity,
            "kl": kl,
            "recall": {"8192": {"mean": recall, "by_depth": {"0.5": recall}}, "900": {"mean": 1.0}},
        }

    models = {"teacher": figures(10, 0, 0.8), "student": figures(*student), "window": figures(*window)}
    models["window"]["tokens"] = window_tokens
    return {"length": 2048, **models}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (report((10.1, 0.01, 0.76)), "close to its teacher: its perplexity at 2,048 tokens is 1.010 times"),
        (
            report((10.1, 0.01, 0.4)),
            "at 8,192 it recalls 50% as many facts. Distil on more --tokens, or convert with --more.",
        ),
        (report((11, 0.1, 0.8)), "falls short"),
        (report((13, 0.3, 0.1)), "A plain window"),
        (report((10.2, 0.02, 0.8), window=(10.1, 0.01, 0.1)), "close to its teacher"),
        (report((10.1, 0.01, 0.8), window_tokens=2048), "too short to tell"),
    ],
)
def test_the_verdict_follows_from_the_figures(given, expected):
    assert expected in verdict(given, "--more")


def with_hard(teacher, student, questions=40):
    """A student that is close on all else, with its fractions of chains and prose."""
    given = report((10.1, 0.01, 0.8))
    for name, fractions in (("teacher", teacher), ("student", student), ("window", (0, 0))):
        by_kind = dict(zip(("chains", "prose"), fractions, strict=True))
        given[name]["recall"]["8192"]["hard"] = {"by_kind": by_kind, "questions": dict.fromkeys(by_kind, questions)}
    return given


@pytest.mark.parametrize(
    ("given", "close", "expected"),
    [
        (with_hard((0.5, 0.9), (0.1, 0.3)), False, "facts and answers 16 hard look-ups to the teacher's 56."),
        (with_hard((0.1, 0.9), (0.0, 0.9)), True, "36 hard look-ups to the teacher's 36."),
        (with_hard((0.1, 0.05), (0.0, 0.0)), True, "100% as many facts."),
        (with_hard((0.5, 0.5), (0.5, 0.25), questions=4), True, "3 hard look-ups to the teacher's 4."),
    ],
)
def test_hard_kinds_count_only_where_the_teacher_answers_them(given, close, expected):
    assert expected in (said := verdict(given, "--more")) and ("is close" in said) == close


def test_a_teacher_that_recalls_next_to_nothing_gives_no_ratio():
    given = report((10.1, 0.01, 0.18))
    given["teacher"]["recall"]["8192"]["mean"] = 0.09
    assert "the teacher itself fails at 8,192" in (said := verdict(given, "--more")) and "%" not in said


def test_facts_at_a_depth_that_the_teacher_misses_do_not_flatter_the_student():
    given = report((10.1, 0.01, 0.6))
    given["teacher"]["recall"]["8192"] = {"mean": 0.55, "by_depth": {"0.05": 0.1, "0.5": 1.0}}
    given["student"]["recall"]["8192"]["by_depth"] = {"0.05": 0.7, "0.5": 0.5}
    assert "falls short" in (said := verdict(given, "--more")) and "50% as many facts at the depths where" in said
