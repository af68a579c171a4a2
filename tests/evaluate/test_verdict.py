import pytest

from linconvert.evaluate.verdict import verdict


def report(student, window=(12, 0.2, 0.1), window_tokens=500):
    """From each model's perplexity, KL and recall at 8,192 tokens."""

    def figures(perplexity, kl, recall):
        return {"perplexity": perplexity, "kl": kl, "recall": {"8192": {"mean": recall}, "900": {"mean": 1.0}}}

    models = {"teacher": figures(10, 0, 0.8), "student": figures(*student), "window": figures(*window)}
    models["window"]["tokens"] = window_tokens
    return {"length": 2048, **models}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (report((10.1, 0.01, 0.76)), "close to its teacher: its perplexity at 2,048 tokens is 1.010 times"),
        (report((10.1, 0.01, 0.4)), "50% as many facts at 8,192. Distil on more --tokens, or convert with --more."),
        (report((11, 0.1, 0.8)), "falls short"),
        (report((13, 0.3, 0.1)), "A plain window"),
        (report((10.2, 0.02, 0.8), window=(10.1, 0.01, 0.1)), "close to its teacher"),
        (report((10.1, 0.01, 0.8), window_tokens=2048), "too short to tell"),
    ],
)
def test_the_verdict_follows_from_the_figures(given, expected):
    assert expected in verdict(given, "--more")
