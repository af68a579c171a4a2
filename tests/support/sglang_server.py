"""Real SGLang servers on loopback. Without a GPU they run SGLang's torch fallbacks, with a few stand-ins."""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock

import httpx
import openai
import psutil
import torch

# Without these, SGLang and torch look for an address on the network.
os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
START_SECONDS = 600


class Server(NamedTuple):
    client: openai.OpenAI
    model: str
    http: httpx.Client
    log: Path


class StartError(RuntimeError):
    """The server exited. The message is the end of its log."""


def _launch_on_cpu(arguments, log):
    """SGLang's own entry point, in a fork of this process, so that its imports are paid for once."""
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    from sglang.srt.arg_groups import mamba_hook

    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = MagicMock()
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    torch.Tensor.pin_memory = lambda self: self
    sys.modules["vllm"] = sys.modules["vllm._custom_ops"] = MagicMock()
    sys.argv = ["launch_server", *arguments, "--device", "cpu"]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _start(arguments, log):
    if torch.cuda.is_available():
        with log.open("a") as file:
            command = [sys.executable, "-m", "sglang.launch_server", *arguments]
            return psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    import sglang.srt.entrypoints.http_server
    import sglang.srt.models.registry  # noqa: F401

    process = multiprocessing.get_context("fork").Process(target=_launch_on_cpu, args=(arguments, log))
    process.start()
    return psutil.Process(process.pid)


def _wait_for(process, http, log):
    deadline = time.monotonic() + START_SECONDS
    while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("/health").is_success:
                return
        time.sleep(0.5)
    raise StartError(log.read_text(errors="replace")[-8000:])


@contextmanager
def sglang_server(model, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", port]
    process = _start([str(word) for word in ("--model-path", model, *address, "--enable-cache-report", *options)], log)
    url = f"http://127.0.0.1:{port}"
    try:
        with httpx.Client(base_url=url, timeout=START_SECONDS, trust_env=False) as http:
            _wait_for(process, http, log)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)
            yield Server(client, str(model), http, log)
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
