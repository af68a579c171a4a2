"""Fills Triton's cache for the first training step in a second process, while the first swaps the model.

Triton compiles each kernel at its first launch, one after another. The process is only a head start: whatever it
has not compiled when it is stopped, or if it fails, training compiles as usual.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

import numpy as np
import torch

from linconvert.linattn.batch import Batch
from linconvert.linattn.mixer import make_mixer
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method


@contextmanager
def precompiling(
    spec: Spec, shape: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> Iterator[subprocess.Popen[bytes]]:
    """For a step of this (batch size, length). The process has left the GPU when the block ends.

    Meanwhile torch uses half of its threads: with one on every core, each small operation would wait for a busy core.
    """
    threads = torch.get_num_threads()
    command = [sys.executable, "-P", "-m", __name__]
    environment, quiet = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, subprocess.DEVNULL
    with TemporaryFile() as job:
        pickle.dump((spec, shape, device, dtype), job)
        job.seek(0)
        process = subprocess.Popen(command, stdin=job, stdout=quiet, stderr=quiet, env=environment)
    try:
        torch.set_num_threads(max(threads // 2, 1))
        yield process
    finally:
        torch.set_num_threads(threads)
        process.kill()
        process.wait()


def train_one_mixer(spec: Spec, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> None:
    """One forward and backward pass of the first mixer, and of the method's auxiliary loss."""
    layer = next(layer for layer in range(len(spec.layers)) if spec.mixed_heads(layer))
    mixer, (batch_size, length) = make_mixer(spec, layer), shape
    assert mixer is not None

    def noise(*sizes: int) -> torch.Tensor:
        return torch.randn(batch_size * length, *sizes, device=device, dtype=dtype)

    x, kv_heads = noise(spec.hidden_size), len(spec.mixed_heads(layer))
    heads = [noise(count, spec.head_size).requires_grad_() for count in (kv_heads * spec.group, kv_heads, kv_heads)]
    output = mixer.to(device)(x, *heads, Batch.dense(batch_size, length, device))
    output.backward(torch.randn_like(output))
    if loss := get_method(spec.kind).auxiliary_loss(spec):
        prepared = loss.prepare(spec, torch.ones(length), np.random.default_rng(0))
        teacher = [noise(n, spec.head_size).unflatten(0, shape) for n in (spec.query_heads, *[spec.kv_heads] * 2)]
        fields = tuple(torch.stack([field] * batch_size).to(device) for field in prepared)
        loss.compute(mixer, x.unflatten(0, shape), teacher, fields)


if __name__ == "__main__":
    train_one_mixer(*pickle.load(sys.stdin.buffer))
