"""`generate` replays the mixers of a short prompt from CUDA graphs. Without a GPU, a tape of launches stands in."""

import copy
import gc
import pickle

import pytest
import torch
from torch.nn.utils import prune

from linconvert.linattn.modeling.attention import attention_modules
from linconvert.linattn.modeling.prefill_graph import graph_length
from support import bundled
from support.numerics import DEVICE, assert_close
from support.students import cache_of, make_student, padded, random_ids
from support.tape import record

pytestmark = pytest.mark.usefixtures("no_grad")

OPTIONS = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def replays(monkeypatch):
    """The graphs of prefill that were replayed."""
    graphs, capture = [], bundled.model.capture if DEVICE == "cuda" else record

    class Counted:
        def __init__(self, graph):
            self.graph, self.pool = graph, graph.pool

        def replay(self):
            graphs.append(self)
            self.graph.replay()

    monkeypatch.setattr(bundled.model, "capture", lambda *arguments: (Counted(capture(*arguments)[0]), None))
    monkeypatch.setattr(bundled.model, "SHORTEST_GRAPH", 32)
    monkeypatch.setattr(bundled.model.StudentGeneration, "_valid_auto_compile_criteria", lambda *_: False)
    if DEVICE != "cuda":
        monkeypatch.setattr(bundled.model.StudentGeneration, "_can_capture", lambda _: True)
    return graphs


def mixers_of(student):
    return [attention.mixer for attention in attention_modules(student) if attention.mixer is not None]


def use(student, backend):
    for mixer in mixers_of(student):
        mixer.backend = backend


def check(student, length, padding=0, backend="triton", **options):
    """`generate` reads a prompt as the torch path does, and leaves a cache from which that can go on."""
    ids = random_ids(1, padding + length + 9, seed=length).to(DEVICE)
    mask = (torch.arange(padding + length, device=DEVICE) >= padding).long()[None]
    use(student, backend)
    output = student.generate(ids[:, :-9], attention_mask=mask, **OPTIONS | options)
    use(student, "torch")
    later = student(ids[:, -9:], past_key_values=cache_of(output)).logits
    expected = student(ids[:, padding:]).logits[:, -10:]
    assert_close(f"logits after {length}", torch.cat([output.logits[0][:, None], later], 1), expected, 1e-4)
    return output


def test_the_lengths_of_graphs():
    lengths = {1: 256, 256: 256, 257: 384, 384: 384, 385: 512, 1024: 1024, 1025: 1536, 1537: 2048, 3000: 3072}
    assert {tokens: graph_length(tokens) for tokens in lengths} == lengths


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("llama", "gated"),
        pytest.param("gemma2", "loglinear-budgets-kept", marks=pytest.mark.gpu),
        pytest.param("phi", "gated-4bit", marks=pytest.mark.gpu),
        pytest.param("qwen3_5_text", "loglinear", marks=pytest.mark.gpu),
    ],
)
def test_prompts_of_like_length_share_their_graphs(family, variant, replays):
    student, counts = make_student(family, variant).to(DEVICE), []
    for length, padding in ((20, 0), (32, 0), (41, 0), (47, 0), (1, 0), (26, 9), (33, 0)):
        check(student, length, padding)
        counts.append(len(replays) // len(mixers_of(student)))
    assert counts == [0, 1, 1, 2, 3, 4, 5]
    assert len(set(replays)) == 2 * len(mixers_of(student))


def test_what_an_earlier_prompt_left_reaches_no_later_one(replays):
    student = make_student().to(DEVICE)
    check(student, 32)
    for tensor in bundled.model._model_graphs[student.model.hooks].tensors.values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else 12345)
    check(student, 21)
    assert replays


def test_graphs_follow_the_model(replays):
    student, other = make_student().to(DEVICE), make_student(seed=1).to(DEVICE)
    last = mixers_of(student)[-1]
    changes = (
        lambda: last.merge.coefficients.add_(1),
        lambda: last.load_state_dict(mixers_of(other)[-1].state_dict(), assign=True),
        lambda: prune.l1_unstructured(last.merge, "coefficients", 0.5),
        lambda: prune.remove(last.merge, "coefficients"),
        lambda: setattr(last, "use_state", False),
    )
    for change in changes:
        for _ in range(2):
            replays.clear()
            check(student, 30)
        assert len(replays) == len(mixers_of(student))
        change()
        check(student, 29)


def test_inference_mode_may_come_and_go(replays):
    student = make_student().to(DEVICE)
    with torch.inference_mode():
        check(student, 30)
    check(student, 25)
    with torch.inference_mode():
        check(student, 28)
    assert replays


def test_what_takes_no_graph(replays, monkeypatch):
    student, recurrent = make_student().to(DEVICE), make_student(variant="mamba2").to(DEVICE)
    ids, mask = (x.to(DEVICE) for x in padded([random_ids(1, n)[0] for n in (21, 6)], "left"))
    monkeypatch.setattr(bundled.model, "GRAPHED_ELEMENTS", 32 * student.config.hidden_size)
    for _ in range(2):
        check(student, 20, backend="auto", disable_compile=True)
        check(student, 33, backend="auto")
        check(recurrent, 20, backend="auto")
        use(student, "auto")
        student.generate(ids, attention_mask=mask, max_new_tokens=1)
        with bundled.model.generating():
            check(student, 20, backend="auto")
    assert not replays


def test_a_capture_that_fails_costs_one_warning(replays, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no room")

    student = make_student().to(DEVICE)
    monkeypatch.setattr(bundled.model, "capture", refuse)
    with pytest.warns(UserWarning, match="Prefill without CUDA graphs.*no room") as caught:
        for length in (20, 21, 22):
            check(student, length, backend="auto")
    assert sum("CUDA graphs" in str(warning.message) for warning in caught) == 1


def test_graphs_belong_to_neither_the_model_nor_its_cache(replays):
    student = make_student().to(DEVICE)
    check(student, 20)
    cache = check(student, 21).past_key_values
    assert b"Graph" not in pickle.dumps(cache)
    check(copy.deepcopy(student), 22)
    assert len(replays) == len(mixers_of(student))

    gc.collect()
    models = len(bundled.model._model_graphs)
    del student
    gc.collect()
    assert len(bundled.model._model_graphs) == models - 1
