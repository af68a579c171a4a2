"""A server of any engine as a child process on loopback, for the tests and benchmarks that talk to one."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import openai

_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}


class Server:
    """Starts at once, so that several can start side by side. Leaving its context stops it and all its workers."""

    def __init__(self, command: Sequence[str | Path], log: Path, environment: Mapping[str, str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log, self.model = f"http://127.0.0.1:{port}", log, ""
        self.stopped = False
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                stdout=output,
                stderr=output,
                env={**os.environ, **_OFFLINE, **(environment or {})},
                start_new_session=True,
            )

    def ready(self, seconds: float = 1200) -> Self:
        """Waits until the server answers."""
        deadline = time.monotonic() + seconds
        while not self.model:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{self.log.read_text(errors='replace')[-8000:]}")
            try:
                self.model = self.client.with_options(timeout=5).models.list().data[0].id
            except openai.APIError:
                time.sleep(0.3)
        return self

    def metric(self, name: str) -> float:
        """The sum of a Prometheus metric over its labels."""
        page = self.client.get(f"{self.url}/metrics", cast_to=str)
        return sum(map(float, re.findall(rf"^{re.escape(name)}(?:{{.*}})? (\S+)$", page, re.MULTILINE)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if not self.stopped:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.stopped = True
