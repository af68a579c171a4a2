import pytest

from linconvert.linattn import replay


@pytest.fixture(autouse=True)
def _no_earlier_recordings():
    """An earlier test's traceback can keep its pass alive, whose recordings count against the limit."""
    replay._alive.clear()
