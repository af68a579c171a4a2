import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

# What tests cache stays out of the user's caches, where it would also decide the next run's results. The libraries read
# these variables on import. Downloaded models stay where they are.
_CACHES = tempfile.TemporaryDirectory(prefix="linconvert-tests-", ignore_cleanup_errors=True)
for _name in ("HF_MODULES_CACHE", "HF_DATASETS_CACHE", "LINCONVERT_CACHE"):
    os.environ[_name] = str(Path(_CACHES.name, _name.lower()))

# Where these are installed, as fla is with the benchmarks, transformers runs a hybrid teacher's own layers on their
# kernels, which need not keep the precision of float32.
sys.modules |= dict.fromkeys(("fla", "mamba_ssm", "causal_conv1d"))

# Triton reads this when a kernel is defined, so it must be set before linattn is imported.
if not torch.cuda.is_available() and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from support.interpreter import patch_once_per_launch

    patch_once_per_launch()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
