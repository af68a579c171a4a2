import itertools
from functools import partial

import pytest
import torch
from torch.nn.utils import prune

from linconvert.linattn.batch import Batch
from linconvert.linattn.common import streams
from linconvert.linattn.common.streams import Branches
from linconvert.linattn.exact.eager import rope_tables
from linconvert.linattn.memory import Memory, slot_bytes
from linconvert.linattn.mixer.quantizer import Quantizer
from linconvert.linattn.modeling.cuda_graph import capture
from linconvert.linattn.ragged.eager import dequantize_torch, store_torch
from linconvert.linattn.ragged.kernels.quantize import launch_quantize
from linconvert.linattn.rotary import rotate
from support.mixers import mixer_reference, random_inputs, random_mixer, small_spec
from support.numerics import DEVICE, assert_close

SPECS = {
    "gated": small_spec(),
    "loglinear": small_spec("loglinear"),
    "capped distance": small_spec(max_distance=24, decay="constant", lse_limit=3.0),
    "key decay, partial rope": small_spec(decay="key", rotated=2, gain=1.2, features=32),
    "softcap and reach": small_spec("loglinear", softcap=1.5, reach=27, decay="none"),
    "no rope, nothing held": small_spec(rotated=0, hold=0, decay="none", query_heads=2),
    "more sinks than window": small_spec(window=3, sinks=7, hold=2, head_size=20, hidden_size=300),
    "several tiles of keys": small_spec(window=12, hold=60),
    "no sinks": small_spec(sinks=0, window=5),
    "no state": small_spec(state=False),
    "budgets": small_spec(holds=(3, 21), max_distance=24),
    "4 bits and budgets": small_spec(holds=(40, 5), hold_bits=4, max_distance=24, rotated=2, gain=1.2),
    "8 bits, odd halves": small_spec("loglinear", hold_bits=8, head_size=24, softcap=1.5, reach=27),
    "4 bits, rows that are no whole words": small_spec(hold_bits=4, head_size=20),
    "budgets, more sinks than window": small_spec(window=3, sinks=7, holds=(1, 4), hold_bits=4, rotated=0),
    "budgets, no sinks": small_spec(sinks=0, window=5, holds=(2, 2), max_distance=15, reach=40),
    "budgets, no rope": small_spec(holds=(30, 3), rotated=0),
    "two levels": small_spec("loglinear", levels=2),
    "pure gated": small_spec(window=0, sinks=0, hold=0),
    "pure loglinear": small_spec("loglinear", window=0, sinks=0, hold=0),
}
QUICK = ("gated", "loglinear", "capped distance", "4 bits and budgets")
CASES = [
    pytest.param(
        spec, backend, id=f"{name}-{backend}", marks=[pytest.mark.slow] * (backend == "triton" and name not in QUICK)
    )
    for backend in ("torch", "triton")
    for name, spec in SPECS.items()
]


def tensor(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def poisoned_memory(spec, slots, dtype=torch.float32):
    """Full of NaN, with gaps between its slots, as a server's pages have."""
    tensors = Memory.empty(spec, 0, 2 * slots, dtype, DEVICE).tensors()
    poison = {torch.int32: 2**30, torch.uint8: 255}
    return Memory(**{name: x.fill_(poison.get(x.dtype, torch.nan))[::2] for name, x in tensors.items()})


def feed(mixer, memory, texts, slots, starts, lengths):
    """One pass over the next `lengths` tokens of each text. Returns each text's outputs."""
    chunks = [[x[start : start + n] for x in text] for text, start, n in zip(texts, starts, lengths, strict=True)]
    offsets = tensor([0, *itertools.accumulate(lengths)])
    batch = Batch(offsets, sum(lengths), max(lengths), tensor(starts), tensor(slots), max(starts) + max(lengths))
    return mixer(*map(torch.cat, zip(*chunks, strict=True)), batch, memory).split(lengths)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_an_infinite_value_stays_out_of_the_gradients_of_the_sequence_before(backend):
    spec, length = small_spec(), 20
    inputs = random_inputs(spec, 2 * length)
    inputs[3][length + 2] = torch.inf
    output = random_mixer(spec, backend)(*(x.requires_grad_() for x in inputs), Batch.dense(2, length, DEVICE))
    assert all(d[:length].isfinite().all() for d in torch.autograd.grad(output.sum(), inputs))


@pytest.mark.parametrize(("spec", "backend"), CASES)
def test_output_and_gradients_match_the_reference(spec, backend):
    mixer, length = random_mixer(spec, backend), 43
    inputs = [x.requires_grad_() for x in random_inputs(spec, 2 * length)]
    learned = {name: p for name, p in mixer.named_parameters() if not name.startswith(("priority", "quantizer"))}
    leaves = dict(zip("xqkv", inputs, strict=True)) | learned
    if not spec.state:  # Only the retention scores read x.
        del leaves["x"]
    actual = mixer(*inputs, Batch.dense(2, length, DEVICE))
    expected = torch.cat([mixer_reference(mixer, *row) for row in zip(*(x.split(length) for x in inputs), strict=True)])
    assert_close("output", actual, expected, 1e-5)

    weights = torch.randn_like(actual)
    gradients = [torch.autograd.grad((o * weights).sum(), list(leaves.values())) for o in (actual, expected)]
    for name, got, wanted in zip(leaves, *gradients, strict=True):
        assert_close(name, got, wanted, 5e-5)


@pytest.mark.parametrize(("spec", "backend"), CASES)
@torch.no_grad()
def test_any_mix_of_passes_and_steps_equals_one_pass(spec, backend):
    mixer, memory, slots = random_mixer(spec, backend), poisoned_memory(spec, 4), [2, 0]
    texts = [random_inputs(spec, 80, seed) for seed in range(2)]
    seen, outputs = [0, 0], [[], []]
    # A pair is a pass over that many tokens of each text, and a number is that many steps.
    for action in [(13, 0), 4, (1, 12), (14, 15), 3, (0, 30), (28, 1), 2]:
        if isinstance(action, tuple):
            results, lengths = feed(mixer, memory, texts, slots, seen, action), action
        else:
            steps, lengths = [], (action, action)
            for i in range(action):
                rows = [torch.stack([a[seen[0] + i], a[0], b[seen[1] + i]]) for a, b in zip(*texts, strict=True)]
                steps.append(mixer.step(*rows, memory, tensor([2, -1, 0]), tensor([seen[0] + i, 7, seen[1] + i])))
            results = torch.stack(steps, 1)[::2]
        for row in range(2):
            outputs[row].append(results[row])
            seen[row] += lengths[row]
    for text, parts, length in zip(texts, outputs, seen, strict=True):
        assert_close("output", torch.cat(parts), mixer_reference(mixer, *(x[:length] for x in text)), 1e-5)
    assert memory.state[[1, 3]].isnan().all() and memory.keys[[1, 3]].isnan().all()


@pytest.mark.parametrize(("spec", "backend"), CASES)
@torch.no_grad()
def test_steps_alone_equal_one_pass(spec, backend):
    mixer, memory, text = random_mixer(spec, backend), poisoned_memory(spec, 1), random_inputs(spec, 35)
    steps = [mixer.step(*(x[t : t + 1] for x in text), memory, tensor([0]), tensor([t])) for t in range(35)]
    assert_close("output", torch.cat(steps), mixer_reference(mixer, *text), 1e-5)


@pytest.mark.parametrize("bits", [8, 16])
@torch.no_grad()
def test_heads_with_many_keys_decode_apart(monkeypatch, bits):
    """As the text grows, the five heads go from one list of keys to five."""
    monkeypatch.setattr("linconvert.linattn.ragged.eager._JOINT_KEYS", 900)
    spec = small_spec(window=4, kv_heads=5, query_heads=10, holds=(3, 50, 9, 45, 20), hold_bits=bits)
    mixer, memory, text = random_mixer(spec), poisoned_memory(spec, 1), random_inputs(spec, 60)
    steps = [mixer.step(*(x[t : t + 1] for x in text), memory, tensor([0]), tensor([t])) for t in range(60)]
    assert_close("output", torch.cat(steps), mixer_reference(mixer, *text), 1e-5)


@pytest.mark.parametrize("largest_dense", [64, 32], ids=["dense", "ragged"])
def test_a_hold_that_fills_several_tiles(monkeypatch, largest_dense):
    monkeypatch.setattr("linconvert.linattn.spec.LARGEST_DENSE", largest_dense)
    monkeypatch.setattr("linconvert.linattn.exact.kernels.select.COLUMNS", 16)
    monkeypatch.setattr("linconvert.linattn.ragged.kernels.decode.RANKED", 16)
    spec = small_spec(window=12, hold=35, state=False, max_distance=40 if largest_dense == 32 else 128, reach=70)
    mixer, memory, text = random_mixer(spec, "triton"), poisoned_memory(spec, 1), random_inputs(spec, 100)
    assert (memory.held_codes is not None) == (largest_dense == 32)
    values, expected = text[3].requires_grad_(), mixer_reference(mixer, *text)
    actual, weights = mixer(*text, Batch.dense(1, 100, DEVICE)), torch.randn(expected.shape, device=DEVICE)
    assert_close("dv", *(torch.autograd.grad((o * weights).sum(), values)[0] for o in (actual, expected)), 5e-5)
    with torch.no_grad():
        outputs = [*feed(mixer, memory, [text], [0], [0], [59])]
        outputs += [mixer.step(*(x[t : t + 1] for x in text), memory, tensor([0]), tensor([t])) for t in range(59, 62)]
        outputs += feed(mixer, memory, [text], [0], [62], [38])
    assert_close("output", torch.cat(outputs), expected, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", SPECS)
@torch.no_grad()
def test_one_row_steps_between_passes_in_its_own_slot(name, dtype, tolerance):
    spec = SPECS[name]
    mixer, memory, text = random_mixer(spec, "auto"), poisoned_memory(spec, 3, dtype), random_inputs(spec, 80, 0, dtype)
    if spec.hold:  # The retention scores of a rounded MLP would hold other tokens than the reference does.
        mixer.priority.weight.mul_(dtype == torch.float32)
    outputs = [*feed(mixer, memory, [text], [1], [0], [21])]
    for t in range(21, 70):
        row = [x[t : t + 1] for x in text]
        assert not mixer.step(*row, memory, tensor([-1]), tensor([t])).any()
        outputs.append(mixer.step(*row, memory, tensor([1]), tensor([t])))
    outputs += feed(mixer, memory, [text], [1], [70], [10])
    assert_close("output", torch.cat(outputs), mixer_reference(mixer, *text), tolerance)
    assert memory.state[::2].isnan().all() and memory.keys[::2].isnan().all()


@pytest.mark.parametrize("name", ["gated", "loglinear", "no state", "4 bits and budgets"])
def test_a_step_leaves_nothing_that_autograd_refuses(name):
    spec = SPECS[name]
    mixer, memory, text = random_mixer(spec, "auto"), poisoned_memory(spec, 1), random_inputs(spec, 20)
    steps = [mixer.step(*(x[t : t + 1] for x in text), memory, tensor([0]), tensor([t])) for t in range(20)]
    assert not any(step.requires_grad or step.is_inference() for step in steps)
    q = text[1].requires_grad_()
    outputs = mixer(*text, Batch.dense(1, 20, DEVICE)), mixer_reference(mixer, *text)
    assert_close("gradient", *(torch.autograd.grad(o.square().sum(), q)[0] for o in outputs), 5e-5)


@torch.no_grad()
def test_steps_whose_own_key_scores_far_below_the_others():
    """The torch path reads the log-sum-exp at that key, whose softmax weight underflows here."""
    spec = small_spec()
    mixer, memory, (x, _, k, v) = random_mixer(spec, "auto"), poisoned_memory(spec, 1), random_inputs(spec, 35)
    text = x, -40 * k.repeat_interleave(spec.group, 1), k, v
    steps = [mixer.step(*(x[t : t + 1] for x in text), memory, tensor([0]), tensor([t])) for t in range(35)]
    assert_close("output", torch.cat(steps), mixer_reference(mixer, *text), 1e-5)


def as_data_parallel_does(module, name):
    setattr(module, name, module._parameters.pop(name).detach())


@pytest.mark.parametrize("move", [as_data_parallel_does, partial(prune.random_unstructured, amount=0.5)])
@torch.no_grad()
def test_layers_whose_weights_are_not_plain_parameters_use_their_own(move):
    batch, text = Batch.dense(1, 20, DEVICE), random_inputs(small_spec(), 20)
    for seed in range(2):
        mixer = random_mixer(small_spec(), "triton", seed)
        move(mixer.gates, "weight")
        assert_close("output", mixer(*text, batch), mixer_reference(mixer, *text), 1e-5)


@pytest.mark.parametrize("kind", ["gated", "loglinear"])
@torch.no_grad()
def test_packed_sequences_do_not_leak(kind):
    spec, lengths = small_spec(kind), [17, 0, 40, 1, 8]
    mixer, inputs = random_mixer(spec), random_inputs(spec, sum(lengths))
    packed = mixer(*inputs, Batch(tensor([0, *itertools.accumulate(lengths)]), sum(lengths), 64))
    alone = [
        mixer_reference(mixer, *row) for row in zip(*(x.split(lengths) for x in inputs), strict=True) if len(row[0])
    ]
    assert_close("output", packed, torch.cat(alone), 1e-5)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@torch.no_grad()
def test_on_a_tie_the_later_position_is_held(backend):
    spec = small_spec(priority_slope=0.0, hold=5)
    mixer, memory, text = random_mixer(spec, backend), poisoned_memory(spec, 1), random_inputs(spec, 32)
    mixer.priority.weight.zero_()
    feed(mixer, memory, [text], [0], [0], [23])
    assert memory.position[0].sort().values.tolist() == [[11, 12, 13, 14, 15]] * 2
    mixer.step(*(x[23:24] for x in text), memory, tensor([0]), tensor([23]))
    assert memory.position[0].sort().values.tolist() == [[19, 20, 21, 22, 23]] * 2
    feed(mixer, memory, [text], [0], [24], [8])
    assert memory.position[0].sort().values.tolist() == [[27, 28, 29, 30, 31]] * 2


@torch.no_grad()
def test_short_text_gets_plain_softmax():
    spec = small_spec()
    length = spec.sinks + spec.window
    x, q, k, v = random_inputs(spec, length)
    positions = torch.arange(length, device=DEVICE)
    heads_first = [t.transpose(0, 1) for t in (*(rotate(t, positions, spec.rotations[0]) for t in (q, k)), v)]
    softmax = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    assert_close(
        "output", random_mixer(spec)(x, q, k, v, Batch.dense(1, length, DEVICE)), softmax.transpose(0, 1), 1e-5
    )


@torch.no_grad()
def test_a_narrowed_mixer_computes_its_remaining_heads():
    spec = small_spec("loglinear")
    mixer, (x, q, k, v), batch = random_mixer(spec), random_inputs(spec, 40), Batch.dense(1, 40, DEVICE)
    narrow = mixer.narrowed(spec.keeping({0: (0,)}))
    assert_close("output", narrow(x, q[:, 3:], k[:, 1:], v[:, 1:], batch), mixer(x, q, k, v, batch)[:, 3:], 1e-5)


@torch.no_grad()
@pytest.mark.parametrize(
    ("stored", "stepped", "default"), [(0, 1, 0), (1, 0, 0), (1, 1, 1)], ids=["autocast", "after autocast", "default"]
)
def test_one_row_steps_among_other_dtypes(stored, stepped, default):
    dtypes, spec = (torch.float32, torch.bfloat16), small_spec(hold=0, max_distance=24)
    mixer, text = random_mixer(spec, "auto"), random_inputs(spec, 30, 0, torch.bfloat16)
    memory, expected = poisoned_memory(spec, 1, dtypes[stored]), mixer_reference(mixer, *text)
    rope_tables.cache_clear()
    torch.set_default_dtype(dtypes[default])
    try:
        rows = ([x[t : t + 1].to(dtypes[stepped]) for x in text] for t in range(30))
        steps = [mixer.step(*row, memory, tensor([0]), tensor([t])) for t, row in enumerate(rows)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close("output", torch.cat(steps), expected, 2e-2)


def test_memory_bytes_counts_every_tensor():
    spec = small_spec("loglinear")
    tokens, gates, priorities, positions, states = 2 * 22 * 16 * 2, 8 * 2 * 4, 20 * 4, 12 * 4, 4 * 16 * 17 * 4
    assert slot_bytes(Memory.layout(spec, 0, torch.bfloat16)) == 2 * (tokens + gates + priorities + positions + states)


def test_a_mixer_without_a_state_has_neither_its_weights_nor_its_bytes():
    whole, bare = (slot_bytes(Memory.layout(SPECS[name], 0, torch.bfloat16)) for name in ("gated", "no state"))
    assert whole - bare == 2 * 16 * 17 * 4
    assert {name.split(".")[0] for name in random_mixer(SPECS["no state"]).state_dict()} == {"priority"}


@pytest.mark.parametrize(("bits", "token"), [(16, 2 * 16 * 2), (8, 2 * (16 + 4)), (4, 2 * (8 + 4))])
def test_a_ragged_cache_stores_only_each_heads_budget_in_its_bits(bits, token):
    few, more = (Memory.layout(small_spec(holds=h, hold_bits=bits), 0, torch.bfloat16) for h in [(1, 9), (4, 9)])
    assert slot_bytes(more) - slot_bytes(few) == 3 * (token + 4 + 4)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.105)])
def test_quantised_keys_lose_nothing_to_a_large_offset(bits, error):
    """The largest of 64 normal values is about 2.6, and rounding errs by a step over the root of 12."""
    spec = small_spec(hold_bits=bits, head_size=64)
    _, _, k, v = random_inputs(spec, 500)
    offset, quantizer = 100 * k[0], Quantizer(spec, 0).to(DEVICE)
    quantizer.fit(k + offset, v)
    keys, values = dequantize_torch(store_torch(k + offset, v, quantizer()), quantizer()).unbind(2)
    assert_close("keys", keys - offset, k, error)
    assert_close("values", values, v, error)
    centered = v - quantizer.center[:, 1]
    assert_close("along", ((values - v + centered) * centered).sum(-1), centered.square().sum(-1), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-12, 1e8])
@torch.no_grad()
def test_steps_sum_held_values_that_are_beyond_float16(size):
    spec = small_spec(hold=20, hold_bits=8, state=False)
    mixer, memory = random_mixer(spec, "triton"), poisoned_memory(spec, 1, torch.bfloat16)
    *text, values = random_inputs(spec, 42, 0, torch.bfloat16)
    text.append((size * values).index_fill(0, torch.arange(0, 42, 3, device=DEVICE), 0))  # 0 is the center.
    mixer.priority.weight.zero_()
    mixer.quantizer.center.zero_()
    feed(mixer, memory, [text], [0], [0], [40])
    steps = [mixer.step(*(x[t : t + 1] for x in text), memory, tensor([0]), tensor([t])) for t in (40, 41)]
    assert_close("steps", torch.cat(steps) / size, mixer_reference(mixer, *text)[40:] / size, 2e-2)


@torch.no_grad()
def test_a_step_that_repeats_a_position_writes_only_its_own_slot(monkeypatch):
    spec = small_spec(window=4, sinks=0, holds=(3, 5), state=False)
    mixer, memory, text = random_mixer(spec, "triton"), poisoned_memory(spec, 2), random_inputs(spec, 12)
    mixer.priority.weight.zero_()
    feed(mixer, memory, [text], [0], [0], [11])
    plain = torch.Tensor.new_empty

    def leading_to_the_next_slot(*args, **options):
        scratch = plain(*args, **options)
        return scratch.fill_(memory.held_priority.stride(0)) if scratch.dtype == torch.int32 else scratch

    monkeypatch.setattr(torch.Tensor, "new_empty", leading_to_the_next_slot)
    for _ in range(2):
        mixer.step(*(x[11:] for x in text), memory, tensor([0]), tensor([11]))
    assert memory.held_priority[1].isnan().all() and memory.held_priority[0].isfinite().all()


def test_a_center_that_overflows_stays_zero():
    quantizer = Quantizer(small_spec(hold_bits=8), 0)
    k, v = torch.ones(2, 5, *quantizer.center[:, 0].shape)
    k[0, 0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    quantizer.fit(k, v)
    assert quantizer.center[0, 0, :4].tolist() == [0, 0, 0, 1]


def test_a_vector_that_equals_the_center_is_stored_exactly():
    quantization = Quantizer(small_spec(hold_bits=4), 0).to(DEVICE)()
    zeros = torch.zeros(1, 2, 16, device=DEVICE)
    for stored in (store_torch(zeros, zeros, quantization), launch_quantize(zeros, zeros, quantization)):
        assert not dequantize_torch(stored, quantization).any()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@torch.no_grad()
def test_a_held_token_is_rounded_once(backend):
    spec = small_spec(hold=40, hold_bits=8)
    mixer, memory, text = (
        random_mixer(spec, backend),
        poisoned_memory(spec, 1, torch.float16),
        random_inputs(spec, 24, 0, torch.float16),
    )
    feed(mixer, memory, [text], [0], [0], [16])
    stored = {
        int(t): scales.clone() for t, scales in zip(memory.held_position[0, :14], memory.held_scales[0], strict=False)
    }
    feed(mixer, memory, [text], [0], [16], [8])
    later = dict(zip(memory.held_position[0, :22].tolist(), memory.held_scales[0], strict=False))
    assert len(stored) == 14 and all(torch.equal(scales, later[t]) for t, scales in stored.items())


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "auto") for name in ("gated", "loglinear", "no state", "budgets", "4 bits and budgets")]
    + [("4 bits and budgets", "triton")],
)
def test_a_step_compiles_as_one_graph(name, backend):
    spec = SPECS[name]
    mixer, memory, text = random_mixer(spec, backend), poisoned_memory(spec, 1), random_inputs(spec, 26)
    step = torch.compile(mixer.step, fullgraph=True, backend="aot_eager")
    steps = [step(*(x[t : t + 1].clone() for x in text), memory, tensor([0]), tensor([t])) for t in range(26)]
    assert_close("output", torch.cat(steps), mixer_reference(mixer, *text), 1e-5)


FULL_SIZE = {"window": 128, "sinks": 4, "hold": 384, "block": 128, "max_distance": 768}
FULL_CACHES = {
    "equal": {},
    "budgets": {"holds": (60, 700)},
    "8 bits": {"hold_bits": 8},
    "4 bits and budgets": {"holds": (3964, 300), "hold_bits": 4},
}


@pytest.mark.gpu
@pytest.mark.parametrize("cache", list(FULL_CACHES)[1:])
@pytest.mark.parametrize("size", [64, 128])
def test_a_captured_training_step_on_a_ragged_cache_at_full_size(size, cache):
    spec, length = small_spec(head_size=size, **FULL_SIZE, **FULL_CACHES[cache]), 2304
    mixer, inputs = (
        random_mixer(spec, "triton"),
        [x.requires_grad_() for x in random_inputs(spec, length, 0, torch.bfloat16)],
    )
    mixer.priority.weight.detach().zero_()
    weights, batch = torch.randn_like(inputs[1]), Batch.dense(1, length, DEVICE)

    def with_gradients(output):
        return output.detach(), *torch.autograd.grad((output * weights).sum(), inputs[1:])

    with_gradients(mixer(*inputs, batch))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = with_gradients(mixer(*inputs, batch))
    graph.replay()
    for name, got, wanted in zip("oqkv", actual, with_gradients(mixer_reference(mixer, *inputs)), strict=True):
        assert_close(name, got, wanted, 3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "heads", "size"), [("gated", 6, 64), ("loglinear", 8, 128)])
@pytest.mark.parametrize("cache", ["equal", "4 bits and budgets"])
@torch.no_grad()
def test_a_large_prefill_overlaps_its_branches_and_gives_the_same_bits(monkeypatch, cache, kind, heads, size):
    spec = small_spec(kind, query_heads=heads, head_size=size, **FULL_SIZE, **FULL_CACHES[cache])
    mixer, text, results = random_mixer(spec, "triton"), random_inputs(spec, 1040, 0, torch.bfloat16), []
    side_stream, used = streams._side_stream, []

    def late_stream(*arguments):
        """Whatever does not wait for a branch then reads memory that it has not written yet."""
        used.append(stream := side_stream(*arguments))
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
        return stream

    monkeypatch.setattr(streams, "_side_stream", late_stream)
    for large in (streams.LARGE, 0):  # In this order, no compilation outlasts the delay.
        monkeypatch.setattr(streams, "LARGE", large)
        memory, used[:] = poisoned_memory(spec, 2, torch.bfloat16), []
        passes = [feed(mixer, memory, [text], [1], [start], [n])[0] for start, n in ((0, 500), (500, 390), (890, 150))]
        results.append(torch.cat(passes))
        assert bool(used) == (large == 0)
    assert torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize(("kind", "heads", "size"), [("gated", 6, 64), ("loglinear", 8, 128)])
@pytest.mark.parametrize("cache", FULL_CACHES.values(), ids=FULL_CACHES)
@torch.no_grad()
def test_captured_steps_continue_a_prompt_at_full_size(cache, kind, heads, size, dtype, tolerance):
    spec = small_spec(kind, query_heads=heads, head_size=size, **FULL_SIZE, **cache)
    if spec.hold_bits < 16:  # Among so many values, a few lie on the border between two codes.
        tolerance = max(tolerance, 2e-3)
    mixer, memory, text = (
        random_mixer(spec, "triton"),
        poisoned_memory(spec, 2, dtype),
        random_inputs(spec, 1040, 0, dtype),
    )
    # The retention scores of a rounded MLP would hold other tokens than the reference does.
    mixer.priority.weight.mul_(dtype == torch.float32)
    outputs = [*feed(mixer, memory, [text], [1], [0], [500]), *feed(mixer, memory, [text], [1], [500], [390])]
    inputs, slots, positions = [x[890:891].clone() for x in text], tensor([1]), tensor([890])
    outputs.append(mixer.step(*inputs, memory, slots, positions))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = mixer.step(*inputs, memory, slots, positions)
    for t in range(891, 1040):
        for static, x in zip(inputs, text, strict=True):
            static.copy_(x[t])
        positions.fill_(t)
        graph.replay()
        outputs.append(output.clone())
    actual, expected = torch.cat(outputs), mixer_reference(mixer, *text)
    assert_close("prompt", actual[:890], expected[:890], tolerance)
    assert_close("steps", actual[890:], expected[890:], tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", FULL_CACHES.values(), ids=FULL_CACHES)
@torch.no_grad()
def test_a_captured_prefill_gives_the_same_bits_on_several_streams(cache):
    spec, batch = small_spec(query_heads=8, head_size=128, **FULL_SIZE, **cache), Batch.dense(1, 3000, DEVICE)
    mixer, text = random_mixer(spec, "triton"), random_inputs(spec, 3000, 0, torch.bfloat16)
    serial, captured = (Memory.empty(spec, 0, 1, torch.bfloat16, DEVICE) for _ in range(2))
    for stored in (*serial.tensors().values(), *captured.tensors().values()):
        stored.zero_()  # Entries that are not in use stay as they were.
    expected = mixer(*text, batch, serial)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = mixer(*text, batch, captured)
    for _ in range(20):
        graph.replay()
        assert torch.equal(actual, expected)
        assert all(map(torch.equal, captured.tensors().values(), serial.tensors().values()))


@pytest.mark.gpu
def test_an_error_in_a_branch_still_ends_the_capture():
    x = torch.ones(4, device=DEVICE)

    def fail():
        x.add_(1)
        raise KeyError

    def run():
        with Branches(x, enabled=True) as branches:
            branches.start(fail)

    with pytest.raises(KeyError):
        capture(run, x.device)
    assert x.sum().item() == 4


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size"), [(6, 64), (8, 128), (32, 32)])
@pytest.mark.parametrize("cache", ["equal", "8 bits"])
@torch.no_grad()
def test_a_batch_that_fills_the_gpu_decodes_in_tiles_of_its_own(cache, heads, size):
    spec, rows = small_spec(query_heads=heads, head_size=size, **FULL_SIZE, **FULL_CACHES[cache]), 512
    mixer, memory = random_mixer(spec, "triton"), poisoned_memory(spec, rows, torch.bfloat16)
    text, slots = random_inputs(spec, 900, 0, torch.bfloat16), torch.arange(rows, device=DEVICE)
    mixer.priority.weight.zero_()
    feed(mixer, memory, [text], [0], [0], [890])
    for stored in memory.tensors().values():
        stored[1:] = stored[0]
    steps = [
        mixer.step(*(x[t].expand(rows, *x.shape[1:]) for x in text), memory, slots, torch.full_like(slots, t))
        for t in range(890, 900)
    ]
    expected = mixer_reference(mixer, *text)[890:]
    for row in (0, rows - 1):
        assert_close("steps", torch.stack(steps)[:, row], expected, 2e-2)
