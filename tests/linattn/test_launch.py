"""`compiled_together` overlaps compilations, and leaves launches in their order."""

import subprocess
import sys
import threading

import pytest

from linconvert.linattn.ops_launch import Kernel, compiled_together


class Function:
    def __init__(self, compile):
        self.compile, self.launched = compile, []

    def __getitem__(self, grid):
        return lambda number: self.run(number, grid=grid, warmup=False)

    def run(self, number, *, grid, warmup):
        if warmup:
            self.compile()
        else:
            self.launched.append(number)


def test_only_the_first_block_of_a_kind_waits_and_its_kernels_compile_at_once():
    meeting, met = threading.Barrier(3, timeout=30), []
    function = Function(lambda: met.append(meeting.wait()))
    for launched_inside in ([], [0, 1, 2, 0, 1, 2]):
        with compiled_together(function):
            for number in range(3):
                Kernel(function)[(1,)](number)
            assert function.launched == launched_inside
    assert sorted(met) == [0, 1, 2]


def test_a_failed_compilation_is_left_to_the_launch_and_a_failed_block_launches_nothing():
    function = Function(lambda: 1 / 0)
    with pytest.raises(KeyError), compiled_together(function):
        Kernel(function)[(1,)](0)
        raise KeyError
    with compiled_together(function):
        Kernel(function)[(1,)](1)
    assert function.launched == [1]


OUTLIVING = """
import threading, types
from linconvert.linattn.ops_launch import Kernel, compiled_together

def train():
    threading.main_thread().join()
    with compiled_together("kind"):
        Kernel(types.SimpleNamespace(run=lambda grid, warmup: print(warmup)))[(1,)]()

threading.Thread(target=train).start()
"""


def test_a_thread_that_outlives_the_main_one_still_launches():
    assert subprocess.check_output([sys.executable, "-c", OUTLIVING], text=True) == "False\n"
