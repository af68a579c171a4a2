"""llama.cpp's programs, where they are on the PATH: its quantiser, and its logits for the self-check."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from linconvert.common.errors import Failure

QUANTIZE, DEBUG = "llama-quantize", "llama-debug"


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def quantize(source: Path, target: Path, precision: str, unquantised: tuple[str, ...]) -> None:
    """`unquantised` names the tensors of each block that stay in bfloat16."""
    exceptions = [word for name in unquantised for word in ("--tensor-type", f"{re.escape(name)}=bf16")]
    _run(QUANTIZE, *exceptions, str(source.absolute()), str(target.absolute()), precision)


def last_logits(model: Path, text: str) -> tuple[list[int], Tensor]:
    """llama.cpp's token ids for `text`, and its logits [vocabulary] after them, on the CPU with a float32 cache."""
    with TemporaryDirectory() as scratch:
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0", "-c", "512"]
        threads = ["-t", str(torch.get_num_threads())]
        saving = ["--save-logits", "--logits-output-dir", scratch, "--no-escape"]
        _run(DEBUG, "-m", str(model.absolute()), "-p", text, *exact, *threads, *saving)
        (ids,) = Path(scratch).glob("*-tokens.bin")
        logits = np.fromfile(str(ids).removesuffix("-tokens.bin") + ".bin", np.float32)
        return np.fromfile(ids, np.int32).tolist(), torch.from_numpy(logits)


def _run(*command: str) -> None:
    # LLAMA_ARG_* variables would override what is asked for here.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), lines[-1])
        raise Failure(f"{command[0]} failed: {cause}")
