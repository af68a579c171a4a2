import os
from importlib.util import find_spec

import pytest
import torch

# Triton reads this when a kernel is defined, so it must be set before linattn is imported.
if not torch.cuda.is_available() and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from support.interpreter import patch_once_per_launch

    patch_once_per_launch()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the text that tiny teachers write out of the user's cache."""
    os.environ["LINCONVERT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
