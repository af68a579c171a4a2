"""Compiles kernels for a GPU that is not there.

`compile_for(90, function)` calls `function` in a fresh process, without the interpreter. It calls the operations
as a user would, on CPU tensors with backend="triton". Every launch is compiled and none is run, so results are garbage.
"""

import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
PROCESSORS = {80: 108, 89: 128, 90: 132}


@dataclass
class Compiled:
    name: str
    capability: int
    warps: int
    shared: int
    registers: int
    stack: int
    """Bytes of local memory per thread: spilled registers."""
    wgmma: bool
    seconds: float


def _unset_reads(sass):
    """Instructions that read a uniform register which nothing before them has written.

    The ptxas of Triton 3.6 emits such code for some wgmma operands that are 16 columns wide. On the GPU it gives
    wrong results or an illegal memory access.
    """
    written, found = set(), []
    for operation, operands in re.findall(r"/\*[0-9a-f]{4,5}\*/\s+(?:@!?U?P\w\s+)?(\S+)\s+(.*?);", sass):
        target = re.match(r"(?:U?P\w, )?UR(\d+)\b", operands)
        sources = re.findall(r"(?<!gdesc\[)UR(\d+)", operands[target.end() :] if target else operands)
        if not written.issuperset(map(int, sources)):
            found.append(f"{operation} {operands}")
        if target:
            written |= {int(target[1]), int(target[1]) + (".64" in operation or "WIDE" in operation)}
    return found


def _describe(kernel, capability, seconds):
    import triton

    meta, wgmma = kernel.metadata, "wgmma.mma_async" in kernel.asm["ptx"]
    assert meta.enable_fp_fusion, f"{kernel.name} leaves floating-point fusion to Triton's default"
    with TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        dump = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([dump, "-res-usage", cubin], text=True)
        if wgmma:
            unset = _unset_reads(subprocess.check_output([dump, "-sass", cubin], text=True, stderr=subprocess.DEVNULL))
            assert not unset, f"ptxas miscompiled {kernel.name}: {unset}"
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, capability, meta.num_warps, meta.shared, registers, stack, wgmma, round(seconds, 1))


class _Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        # Triton keeps its compiled kernels per device.
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compiling(capability):
    """Turns launches into compilations, and yields the list of distinct kernels. The interpreter must be off."""
    from unittest.mock import patch

    import triton

    from linconvert.linattn.common import backend

    launch, seen, kernels = triton.JITFunction.run, set(), []

    def compile_only(self, *args, grid, warmup, **kwargs):
        start = perf_counter()
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            kernels.append(_describe(kernel, capability, perf_counter() - start))

    gpu = backend.Gpu(PROCESSORS[capability], SHARED_MEMORY[capability], capability)
    with (
        patch.object(triton.runtime.driver, "_active", _Driver(capability)),
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(backend, "INTERPRETED", True),
        patch.object(backend, "assumed_gpu", gpu),
    ):
        yield kernels


def compile_for(capabilities, function, *arguments):
    """The kernels that `function(*arguments)` launches on each GPU, checked to fit its shared memory.

    `function` stands at the top level of its file, and `arguments` can be written as JSON.
    """
    capabilities = [capabilities] if isinstance(capabilities, int) else list(capabilities)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # As from Triton 3.10 on.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    job = json.dumps([capabilities, function.__code__.co_filename, function.__name__, arguments])
    command = [sys.executable, "-m", "support.compiling", job]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    kernels = [Compiled(**fields) for fields in json.loads(result.stdout.splitlines()[-1])]
    assert {kernel.capability for kernel in kernels} == set(capabilities), "nothing was launched"
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[kernel.capability], f"too much shared memory: {kernel}"
    return kernels


def _main(capabilities, file, name, arguments):
    function, found = runpy.run_path(file)[name], []
    for capability in capabilities:
        with compiling(capability) as kernels:
            function(*arguments)
        found += kernels
    print(json.dumps([asdict(kernel) for kernel in found]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
