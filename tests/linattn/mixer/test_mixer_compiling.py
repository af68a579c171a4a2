import pytest
import torch

from linconvert.linattn.batch import Batch
from linconvert.linattn.memory import Memory
from linconvert.linattn.mixer.hybrid import Mixer
from support.compiling import compile_for
from support.mixers import small_spec

OWN_KERNELS = {
    *(
        "rotate_kernel",
        "write_cache_kernel",
        "gather_evicted_kernel",
        "sort_ranks_kernel",
        "scan_held_kernel",
        "step_attend_kernel",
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
