import shutil

import pytest

from linconvert.distill.schedule import BUDGET_STEPS
from support.converting import swap_tiny
from support.hub import running_hub
from support.tiny import save_teacher


@pytest.fixture(scope="module", autouse=True)
def _brief_budgets():
    """These conversions have the default settings, and the whole budgets stage would take most of their time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BUDGET_STEPS, "cpu", 1)
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A teacher that no test changes."""
    return save_teacher("llama", tmp_path_factory.mktemp("teachers") / "tiny")


@pytest.fixture(scope="session")
def _swapped(llama, tmp_path_factory):
    return swap_tiny(llama, tmp_path_factory.mktemp("students") / "tiny-gated")


@pytest.fixture
def teacher(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "teacher")


@pytest.fixture
def student(_swapped, tmp_path):
    """A swap of `llama`."""
    return shutil.copytree(_swapped, tmp_path / "student")


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hub-home") as running:
        yield running


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty current folder."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"
