"""What the plugins do to a batch, without an engine. These also run on a GPU."""

import pytest
import torch

from linconvert.linattn.batch import Batch
from linconvert.linattn.memory import Memory, slot_bytes
from linconvert.serve.runtime import (
    ALIGNMENT,
    Heads,
    Requests,
    decodes_in_graphs,
    memory_in,
    page_bytes,
    served_mixer,
    shard,
    shard_weight,
)
from support.mixers import random_inputs, random_mixer, small_spec
from support.numerics import DEVICE, assert_close

SHAPES = {
    "gated": {},
    "loglinear": {"kind": "loglinear"},
    "no held tokens": {"hold": 0},
    "budgets in 4 bits": {"holds": (9, 2), "hold_bits": 4},
    "no state": {"state": False},
    "no window": {"window": 0, "sinks": 0, "hold": 0},
}
SLOTS = 6
NEAR = small_spec().sinks + small_spec().window


def dirty_pages(spec, dtype=torch.float32):
    """Pages far apart, as in vLLM's pool, with every float NaN."""
    size = page_bytes(spec, 0, dtype)
    pool = torch.full((SLOTS, 2 * size), 255, dtype=torch.uint8, device=DEVICE)
    return pool, memory_in(pool[:, :size], spec, 0, dtype)


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_page_holds_every_tensor_once(shape):
    spec = small_spec(**SHAPES[shape], head_size=10)
    pool, memory = dirty_pages(spec, torch.bfloat16)
    layout = {name: (tensor.shape[1:], tensor.dtype) for name, tensor in memory.tensors().items()}
    assert layout == Memory.layout(spec, 0, torch.bfloat16)
    for tensor in memory.tensors().values():
        assert tensor[0].is_contiguous() and tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0
        tensor[2] = 0
    assert (pool == 0).sum(1).tolist() == [0, 0, slot_bytes(Memory.layout(spec, 0, torch.bfloat16)), 0, 0, 0]


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_requests_that_share_passes_and_slots_get_what_they_get_alone(shape):
    spec = small_spec(**SHAPES[shape])
    mixer, (pool, memory) = random_mixer(spec, "auto"), dirty_pages(spec)
    inputs = {name: random_inputs(spec, 48, seed) for seed, name in enumerate("abcd")}
    alone = {name: mixer(*tensors, Batch.dense(1, 48, DEVICE)) for name, tensors in inputs.items()}
    slots, seen = {"a": 4, "b": 1, "c": 3, "d": 4}, dict.fromkeys("abcd", 0)

    # c begins with a single token, and d takes over the slot of a.
    passes = [
        {"c": 1, "a": 31, "b": 5},
        {"a": 1, "b": 25, "c": 14},
        {"a": 1, "b": 1, "c": 1},
        {"b": 1, "c": 1, "d": 40},
    ]
    for counts in passes:
        decodes, prompts = ([name for name in counts if (counts[name] == 1) is one] for one in (True, False))
        rows = {name: slice(seen[name], seen[name] + count) for name, count in counts.items()}
        lengths = [counts[name] for name in prompts]
        offsets = indices([0, *lengths]).cumsum(0)
        starts, places = (indices([table[name] for name in prompts]) for table in (seen, slots))
        batch = Batch(offsets, sum(lengths), max(lengths), starts, places, 48) if prompts else None
        requests = Requests(*(indices([table[name] for name in decodes]).long() for table in (slots, seen)), batch)

        padding = random_inputs(spec, 3)
        packed = [torch.cat([*(inputs[name][i][rows[name]] for name in counts), padding[i]]) for i in range(4)]
        out = torch.full_like(packed[1], torch.nan)
        requests.mix(mixer, memory, *packed, out)
        assert_close("output", out[:-3], torch.cat([alone[name][rows[name]] for name in counts]), 1e-4)
        assert not out[-3:].any()
        seen |= {name: row.stop for name, row in rows.items()}
    assert (pool[[0, 2, 5]] == 255).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_a_captured_step_follows_its_slots_and_skips_padding(shape):
    spec = small_spec(**SHAPES[shape])
    mixer, (pool, memory) = random_mixer(spec, "triton"), dirty_pages(spec)
    texts = [random_inputs(spec, 40, seed) for seed in range(3)]
    alone = torch.stack([mixer(*tensors, Batch.dense(1, 40, DEVICE)) for tensors in texts])
    inputs, slots = [torch.stack(tensors) for tensors in zip(*texts, strict=True)], indices([4, -1, 2]).long()

    requests = Requests(torch.full_like(slots, -1), torch.zeros_like(slots), None)
    fixed = [tensor[:, 0].clone() for tensor in inputs]
    out = torch.empty_like(fixed[1])
    requests.mix(mixer, memory, *fixed, out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        requests.mix(mixer, memory, *fixed, out)

    for position in range(40):
        order = torch.arange(3, device=DEVICE).roll(position)
        for buffer, tensor in zip(fixed, inputs, strict=True):
            buffer.copy_(tensor[order, position])
        requests.slots.copy_(slots[order])
        requests.positions.fill_(position)
        graph.replay()
        assert_close(f"position {position}", out[order != 1], alone[order[order != 1], position], 1e-4)
    assert (pool[[0, 1, 3, 5]] == 255).all()


def test_heads_that_are_too_wide_for_the_kernels_stay_outside_graphs():
    assert decodes_in_graphs(small_spec(head_size=256))
    assert not decodes_in_graphs(small_spec(head_size=512))


@pytest.mark.parametrize(
    ("fields", "limit", "value"),
    [
        ({}, "PROMPTS_AT_ONCE", 2),
        ({"holds": (9, 2)}, "COPIED_AT_ONCE", 2 * (9 + NEAR)),
        # Of a ragged cache, short prompts copy only 512 entries for each head. A dense one is copied whole.
        ({"holds": (1000, 2)}, "COPIED_AT_ONCE", 2 * (512 + NEAR)),
        ({"hold": 1000}, "COPIED_AT_ONCE", 2 * (1000 + NEAR)),
    ],
)
@torch.no_grad()
def test_many_prompts_are_mixed_in_bounded_groups(monkeypatch, fields, limit, value):
    monkeypatch.setattr(f"linconvert.serve.runtime.{limit}", value)
    spec, lengths = small_spec(**fields), [3, 20, 2, 9, 14]
    mixer, (_, memory) = random_mixer(spec, "auto"), dirty_pages(spec)
    inputs, offsets, slots = (
        random_inputs(spec, sum(lengths)),
        indices([0, *lengths]).cumsum(0),
        indices([5, 0, 3, 1, 2]),
    )
    expected = mixer(*inputs, Batch(offsets, sum(lengths), max(lengths)))

    groups = []
    mixer.register_forward_pre_hook(lambda _, arguments: groups.append(arguments[4].places.tolist()))
    prompts, out = Batch(offsets, sum(lengths), max(lengths), 0 * slots, slots, 20), torch.empty_like(expected)
    Requests(slots[:0], slots[:0], prompts, lengths).mix(mixer, memory, *inputs, out)
    assert groups == [[5, 0], [3, 1], [2]]
    assert_close("output", out, expected, 1e-4)


@pytest.mark.parametrize("fields", [{}, {"holds": (2, 1, 11, 5), "hold_bits": 8}])
@torch.no_grad()
def test_the_ranks_of_tensor_parallelism_compute_the_whole_mixer(fields):
    spec = small_spec(query_heads=8, kv_heads=4, **fields).keeping({0: (1,)})
    mixer, batch = random_mixer(spec, "auto"), Batch.dense(1, 40, DEVICE)
    x, *heads = random_inputs(spec.keeping({0: ()}), 40)
    expected = mixer(x, *(Heads(spec, 0).split(part)[0] for part in heads), batch)

    outputs = []
    for rank, kept in enumerate([(1,), ()]):
        own = shard(spec, rank, 2)
        assert (own.query_heads, own.kv_heads, own.layers[0].kept) == (4, 2, kept)
        part = served_mixer(own, 0, torch.float32).to(DEVICE)
        part.load_state_dict({name: shard_weight(spec, 0, name, w, rank, 2) for name, w in mixer.state_dict().items()})
        local = [tensor.chunk(2, 1)[rank] for tensor in heads]
        outputs.append(part(x, *(Heads(own, 0).split(tensor)[0] if kept else tensor for tensor in local), batch))
    assert_close("output", torch.cat(outputs, 1), expected, 1e-4)
