import pytest
import torch

from linconvert.convert.recipe import MOST_TOKENS_CACHED
from linconvert.linattn.batch import Batch
from linconvert.linattn.exact import choose_held
from linconvert.linattn.exact.types import BlockTables
from linconvert.linattn.memory import Memory
from linconvert.linattn.mixer.hybrid import Mixer
from support.compiling import compile_for
from support.mixers import small_spec

OWN_KERNELS = {
    *(
        "rotate_kernel",
        "write_cache_kernel",
        "gather_evicted_kernel",
        "count_held_kernel",
        "sort_ranks_kernel",
        "scan_held_kernel",
        "step_attend_kernel",
        "step_evicted_kernel",
        "step_slide_kernel",
    ),
    *("forward_kernel", "query_gradient_kernel", "key_gradient_kernel"),
    *("project_kernel", "gates_kernel", "priority_kernel", "features_kernel", "merge_kernel"),
}


def train_and_decode(size, dtype):
    dtype = getattr(torch, dtype)
    spec = small_spec(hidden_size=576, head_size=size, window=128, sinks=4, hold=384, priority_width=128)
    mixer = Mixer(spec, 0)
    mixer.backend = "triton"
    shapes = (576,), (6, size), (2, size), (2, size)
    inputs = [torch.zeros(512, *shape, dtype=dtype, requires_grad=True) for shape in shapes]
    memory = Memory.empty(spec, 0, 1, dtype, "cpu")
    mixer(*inputs, Batch.dense(1, 512, "cpu"), memory).sum().backward()
    with torch.no_grad():
        mixer(*inputs, Batch.dense(1, 512, "cpu"), memory)
        choose_held(torch.zeros(8192, 2), BlockTables.of(Batch.dense(1, 8192, "cpu"), 128, 4, 384), triton=True)
    first = torch.zeros(1, dtype=torch.long)
    mixer.step(*(x[:1] for x in inputs), memory, first, first)


WIDER = [(16, "bfloat16"), (32, "bfloat16"), (64, "float16"), (256, "bfloat16"), (128, "float32"), (256, "float32")]


@pytest.mark.parametrize(
    ("size", "dtype"), [(128, "bfloat16"), *(pytest.param(*c, marks=pytest.mark.slow) for c in WIDER)]
)
def test_the_mixers_kernels_compile_and_fit_each_gpu(size, dtype):
    kernels = compile_for([80, 89, 90], train_and_decode, size, dtype)
    for capability in (80, 89, 90):
        assert {kernel.name for kernel in kernels if kernel.capability == capability} >= OWN_KERNELS


RAGGED_KERNELS = {"ragged_attend_kernel", "ragged_reselect_kernel", "filter_held_kernel"}


def attend_with_budgets(size, dtype, bits, budgets):
    """The sparse softmax branch of one layer for each of `budgets`, in training and in decoding."""
    dtype, first = getattr(torch, dtype), torch.zeros(1, dtype=torch.long)
    for holds in budgets:
        spec = small_spec(head_size=size, window=128, sinks=4, hold=384, holds=tuple(holds), hold_bits=bits)
        mixer, memory = Mixer(spec, 0), Memory.empty(spec, 0, 1, dtype, "cpu")
        mixer.backend, mixer.use_state = "triton", False
        shapes = (24,), (6, size), (2, size), (2, size)
        inputs = [torch.zeros(20_000, *shape, dtype=dtype, requires_grad=True) for shape in shapes]
        mixer(*inputs, Batch.dense(1, 20_000, "cpu")).sum().backward()
        mixer.step(*(x[:1] for x in inputs), memory, first, first)


def test_layers_with_other_budgets_share_their_kernels():
    alone, among = (
        compile_for(90, attend_with_budgets, 64, "bfloat16", 4, budgets)
        for budgets in ([[64, 3964]], [[64, 3964], [3964, 701], [3964, 3964]])
    )
    assert {kernel.name for kernel in alone} >= RAGGED_KERNELS | {"quantize_kernel", "near_and_far_kernel"}
    assert len(among) == len(alone)


def test_another_largest_budget_compiles_only_the_selection():
    alone, among = (
        compile_for(90, attend_with_budgets, 64, "bfloat16", 4, budgets)
        for budgets in ([[64, 3964]], [[64, 3964], [704, 176], [1408, 2816]])
    )
    selection = {"sort_ranks_kernel", "scan_held_kernel", "filter_held_kernel", "view_kernel"}
    assert {kernel.name for kernel in among[len(alone) :]} <= selection


def continue_and_decode(hold):
    spec, first = small_spec(head_size=64, window=128, hold=hold, state=False), torch.zeros(1, dtype=torch.long)
    mixer, memory = Mixer(spec, 0), Memory.empty(spec, 0, 1, torch.bfloat16, "cpu")
    mixer.backend = "triton"
    inputs = [torch.zeros(2, *shape, dtype=torch.bfloat16) for shape in ((24,), (6, 64), (2, 64), (2, 64))]
    with torch.no_grad():
        mixer(*inputs, Batch(torch.tensor([0, 2]), 2, 2, first), memory)
    mixer.step(*(x[:1] for x in inputs), memory, first, first)


def test_the_largest_hold_compiles_without_spilling():
    kernels = compile_for(90, continue_and_decode, MOST_TOKENS_CACHED)
    spilled = {kernel.name: kernel.stack for kernel in kernels}
    assert spilled["view_kernel"] == spilled["ragged_reselect_kernel"] == spilled["step_slide_kernel"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(128, "bfloat16"), (80, "bfloat16"), *WIDER])
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_the_ragged_kernels_compile_and_fit_each_gpu(size, dtype, bits):
    kernels = compile_for([80, 89, 90], attend_with_budgets, size, dtype, bits, [[64, 3964]])
    assert {kernel.name for kernel in kernels if kernel.capability == 89} >= RAGGED_KERNELS
