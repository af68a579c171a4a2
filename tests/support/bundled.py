"""linattn as an export ships it. The contracts run on this copy, and other tests on the installed one."""

import atexit
import importlib
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

from linconvert.convert.bundle import KERNELS, MODEL, RUNTIME, TORCH, bundle
from linconvert.convert.stub import MODULE, class_names, teacher_type, write_remote_code
from support import toy

PACKAGE = "exported_code"


@cache
def _package():
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    (root / PACKAGE).mkdir()
    sys.path.append(str(root))
    return root / PACKAGE


def student_class(config):
    """The class that an export of `config` defines. All families share one bundle, which has the toy mixers too."""
    stub = _package() / f"{config.model_type}.py"
    if not stub.exists():
        write_remote_code(_package(), config)
        (_package() / f"{MODULE}.py").rename(stub)
        for name, source in bundle([f"{RUNTIME}.modeling", toy.MODULE]).items():
            (_package() / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
    return getattr(importlib.import_module(f"{PACKAGE}.{stub.stem}"), class_names(teacher_type(config.model_type))[1])


def __getattr__(name):
    """`bundled.model`, `bundled.kernels` and `bundled.torch` are the three modules."""
    files = {"model": MODEL, "kernels": KERNELS, "torch": TORCH}
    if name not in files:
        raise AttributeError(name)
    from linconvert.convert.families import make_spec
    from linconvert.convert.stub import student_config
    from support.tiny import teacher_config

    student_class(student_config(teacher := teacher_config("llama"), make_spec(teacher)))
    return importlib.import_module(f"{PACKAGE}.{files[name]}")
