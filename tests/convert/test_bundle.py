"""The code that an export ships is the code that is tested."""

import ast
import builtins
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from linconvert import linattn
from linconvert.common.version import __version__
from linconvert.convert.bundle import KERNELS, MODEL, RUNTIME, TORCH, bundle, file_of, in_import_order
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.linattn.common import backend
from linconvert.linattn.modeling.attention import attention_modules
from support import bundled
from support.compiling import compile_for
from support.hub import running_hub
from support.numerics import assert_close
from support.students import make_student, random_ids
from support.tiny import SHAPE, make_teacher, save_teacher

SOURCE = Path(linattn.__file__).parent
ENTRIES = [f"{RUNTIME}.modeling", f"{RUNTIME}.mixer"]
MODULES = in_import_order(ENTRIES)


def statements(node):
    """Those that run in a module's own scope."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from statements(child)
        elif isinstance(child, ast.stmt):
            yield child


def bindings(module):
    """Each top-level name, with the module that defines it or the outside import that binds it."""
    for node in statements(module.tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, module.name
        elif isinstance(node, ast.Import):
            yield from ((name.asname or name.name.split(".")[0], "import") for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            if not node.module.startswith(RUNTIME):
                yield from ((name.asname or name.name, f"from {node.module}") for name in node.names)
        else:
            stored = (n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
            local = {n for c in ast.walk(node) if isinstance(c, ast.comprehension) for n in ast.walk(c.target)}
            yield from ((name.id, module.name) for name in stored if name not in local)


def test_top_level_names_are_unique():
    origins = defaultdict(set, {name: {"builtins"} for name in dir(builtins) if not name.startswith("__")})
    for module in MODULES:
        for name, origin in bindings(module):
            origins[name].add(origin)
    assert not {name: found for name, found in origins.items() if len(found) > 1 and name not in ("_", "__all__")}


def test_the_runtime_imports_itself_only_by_plain_names():
    for module in MODULES:
        assert not [name.asname for node in module.needs for name in node.names if name.asname], module.name
        imports = [node for node in ast.walk(module.tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        others = [ast.unparse(node) for node in imports if node not in module.needs]
        packages = {line.split()[1].split(".")[0] for line in others}
        assert packages - sys.stdlib_module_names <= {"torch", "transformers", "triton"}, module.name


def test_every_line_but_the_imports_is_shipped_verbatim():
    files = bundle(ENTRIES)
    for module in MODULES:
        imports = [node for node in statements(module.tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        skipped = {number for node in imports for number in range(node.lineno, node.end_lineno + 1)}
        lines = [line for n, line in enumerate(module.source.splitlines(), 1) if line and n not in skipped]
        shipped = iter(files[file_of(module.name)].split(f"# ---- {module.path} ----")[1].splitlines())
        assert not [line for line in lines if line not in shipped], module.name


def test_only_the_references_are_left_out():
    shipped = {SOURCE.parent / module.path for module in MODULES}
    left_out = Counter(path.name for path in SOURCE.rglob("*.py") if path not in shipped)
    assert set(left_out) == {"reference.py", "__init__.py"}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    return swap(Recipe(str(save_teacher("llama", root / "teacher")), **SHAPE), root / "student")


def test_an_export_has_four_files_of_code_with_the_version_and_the_licence(export):
    sources = {path.stem: path.read_text() for path in export.rglob("*.py")}
    assert sources.keys() == {"modeling_student", TORCH, KERNELS, MODEL}
    assert all(f"linconvert {__version__}" in source and "MIT" in source for source in sources.values())
    licence = (SOURCE.parent / "LICENSE").read_text().splitlines()
    assert all(line in sources[name] for name in (TORCH, KERNELS, MODEL) for line in licence)


@pytest.mark.parametrize("broken", [TORCH, KERNELS, MODEL])
def test_a_download_that_broke_off_is_completed(export, broken, tmp_path):
    repo = f"someone/{broken}"
    with running_hub(tmp_path) as hub:
        hub.publish(repo, export)
        hub.failures[f"{broken}.py"] = 403
        with pytest.raises(OSError):
            AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True)
        assert not hub.failures
        assert (
            AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True)(random_ids(1, 30))
            .logits.isfinite()
            .all()
        )


LOAD_AT_ONCE = """
import os, sys
from transformers import AutoModelForCausalLM, LlamaForCausalLM

def load():
    return AutoModelForCausalLM.from_pretrained("someone/model", trust_remote_code=True)

for _ in range(2):
    if os.fork() == 0:
        try:
            load()
        finally:
            os._exit(0)
os.wait(), os.wait()
print(type(load()).__name__)
"""


def test_two_processes_that_load_at_once_leave_code_that_loads(export, tmp_path):
    with running_hub(tmp_path) as hub:
        hub.publish("someone/model", export)
        loaded = subprocess.check_output([sys.executable, "-c", LOAD_AT_ONCE], text=True)
    assert loaded.strip() == "LinconvertLlamaForCausalLM"


def launch_bundled(variant, device, dtype):
    """A student's logits for a prompt and a decoding step, and the kernels that it launched, by their modules."""
    import triton

    student = make_student(teacher=make_teacher("llama", num_hidden_layers=1), variant=variant, window=16, block=16)
    student, ids, modules, run = student.to(device, dtype), random_ids(1, 41).to(device), set(), triton.JITFunction.run
    attention_modules(student)[0].mixer.backend = "triton"

    def recording(kernel, *args, **kwargs):
        modules.add(kernel.fn.__module__)
        return run(kernel, *args, **kwargs)

    with patch.object(triton.JITFunction, "run", recording), torch.no_grad():
        prompt = student(ids[:, :-1])
        step = student(ids[:, -1:], past_key_values=prompt[1])
    assert modules == {bundled.kernels.__name__}
    return student, ids, torch.cat([prompt.logits, step.logits], 1)


def compile_bundled():
    with patch.multiple(bundled.torch, INTERPRETED=True, assumed_gpu=backend.assumed_gpu):
        launch_bundled("gated", "cpu", torch.bfloat16)


def test_the_bundled_kernels_compile():
    assert len({kernel.name for kernel in compile_for(90, compile_bundled)}) >= 10


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["gated", "loglinear"])
def test_the_bundled_kernels_equal_the_torch_path(variant):
    student, ids, logits = launch_bundled(variant, "cuda", torch.float32)
    attention_modules(student)[0].mixer.backend = "torch"
    assert_close("logits", logits, student(ids).logits, 1e-4)
