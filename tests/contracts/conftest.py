import pytest
import torch

from support import students


@pytest.fixture(autouse=True)
def _tolerance(request, monkeypatch):
    """The tiny Gemma 4 teacher is itself 2e-5 from its float64 run."""
    if "gemma4" in request.node.name:
        monkeypatch.setattr(students, "TOLERANCE", 1e-4)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
