"""The process that compiles ahead fails silently, so only these tests would notice that it no longer runs."""

import pytest
import torch

from linconvert.convert.families import make_spec
from linconvert.distill.precompile import precompiling, train_one_mixer
from linconvert.linattn.mixer import SequenceMixer
from support.numerics import DEVICE
from support.tiny import teacher_config

JOB = (2, 160), torch.device(DEVICE), torch.float32


@pytest.mark.parametrize("kind", ["gated", "loglinear", "mamba2", "loglinear-mamba2", "delta"])
def test_a_mixer_of_every_kind_takes_a_backward_pass(kind):
    mixers = []

    def note(module, *_):
        if isinstance(module, SequenceMixer):
            mixers.append(module)

    with torch.nn.modules.module.register_module_forward_hook(note):
        train_one_mixer(make_spec(teacher_config("llama"), kind), *JOB)
    assert [any(weight.grad is not None for weight in mixer.parameters()) for mixer in mixers] == [True]


def test_the_process_completes_its_pass():
    with precompiling(make_spec(teacher_config("llama"), "gated"), *JOB) as process:
        assert process.wait(300) == 0


def test_the_process_is_stopped_with_the_block():
    with pytest.raises(KeyboardInterrupt), precompiling(make_spec(teacher_config("llama"), "gated"), *JOB) as process:
        raise KeyboardInterrupt
    assert process.returncode not in (None, 0)


def test_the_block_leaves_cores_to_the_process_and_takes_them_back():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        with precompiling(make_spec(teacher_config("llama"), "gated"), *JOB):
            assert torch.get_num_threads() == 2
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)
