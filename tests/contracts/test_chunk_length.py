"""On a GPU, its memory decides how much of a long prompt runs at once."""

import pytest
import torch

from linconvert.linattn.modeling.attention import attention_modules
from support import bundled
from support.numerics import assert_close
from support.students import make_student, random_ids


@pytest.mark.gpu
@pytest.mark.parametrize(("margin", "expected"), [(0, [20, 20, 9]), (-1, [40, 9])])
@torch.no_grad()
def test_a_large_gpu_takes_chunks_twice_as_long(monkeypatch, margin, expected):
    student, ids, lengths = make_student().cuda(), random_ids(1, 49).cuda(), []
    whole, hooks = student(ids).logits, bundled.model.BaseHooks
    monkeypatch.setattr(hooks, "large_gpu_bytes", torch.cuda.get_device_properties(0).total_memory + margin)
    monkeypatch.setattr(hooks, "chunk_elements", 20 * student.config.hidden_size)
    monkeypatch.setattr(hooks, "shortest_chunk", 1)
    attention_modules(student)[0].register_forward_hook(lambda _, __, output: lengths.append(output[0].shape[1]))
    assert_close("logits", student(ids).logits, whole, 1e-4)
    assert lengths == expected
