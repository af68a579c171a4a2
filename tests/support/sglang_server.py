"""Real SGLang servers. Without a GPU they run SGLang's torch fallbacks, which takes a few stand-ins."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from importlib import import_module
from unittest.mock import MagicMock, patch

import torch

from linconvert.serve.server import Server

LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
PREEMPT = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "23"}
"""Preempts requests every so many steps. SGLang admits them too carefully for that to happen by chance."""
POPEN = subprocess.Popen


class _Forked(multiprocessing.get_context("fork").Process):
    """In place of `Popen`, runs SGLang in a fork of this process, so that its imports take half a minute only once."""

    def __init__(self, command, stdout, env, **_):
        super().__init__(target=_launch_on_cpu, args=(command[2:], stdout.fileno(), env))
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


def _launch_on_cpu(arguments, log, environment):
    os.setsid()
    os.environ |= environment
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout, sys.stderr, subprocess.Popen = sys.__stdout__, sys.__stderr__, POPEN
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = MagicMock()
    # SGLang allows checkpoints of the prefix cache only where its own layers can write them.
    import_module("sglang.srt.arg_groups.mamba_hook")._platform_supports_mamba_cache_extra_buffer = lambda: True
    if "SGLANG_TEST_RETRACT" in environment:  # Read at import, which was before the fork.
        scheduler = import_module("sglang.srt.managers.scheduler")
        scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, int(environment["SGLANG_TEST_RETRACT_INTERVAL"])
    import_module("sglang.srt.models.transformers").get_device = lambda: "cpu"
    torch.Tensor.pin_memory = lambda self: self
    sys.modules["vllm"] = sys.modules["vllm._custom_ops"] = MagicMock()
    sys.argv = [*arguments, "--device", "cpu"]
    runpy.run_module(arguments[0], run_name="__main__")


def sglang_server(model, log, flags="", **environment):
    """`python -m sglang.launch_server --model-path model`, started but perhaps not yet ready."""
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model), *flags.split()]
    command += ["--enable-cache-report", "--enable-metrics", "--skip-server-warmup"]
    if torch.cuda.is_available():
        return Server(command, log, LOOPBACK | environment)
    os.environ |= LOOPBACK | {"TORCHDYNAMO_DISABLE": "1"}  # SGLang's compiled helpers would each cost a run of g++.
    for module in ("entrypoints.http_server", "models.registry", "layers.attention.linear.gdn_backend"):
        import_module(f"sglang.srt.{module}")
    with patch.object(subprocess, "Popen", _Forked):
        return Server(command, log, environment)
