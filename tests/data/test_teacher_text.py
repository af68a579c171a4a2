import json

import pytest
import torch

from linconvert.common.devices import pick_device
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.recipe import Recipe
from linconvert.data import open_corpus
from linconvert.data.teacher import cache, sampling, teacher_writer
from linconvert.data.teacher.kernels import decode_triton
from linconvert.data.teacher.sampling import FREE, LOOP, sample
from support.compiling import compile_for
from support.numerics import assert_close
from support.tiny import FAMILY_CASES, make_teacher, make_tokenizer, save_teacher

DEVICE = pick_device()
END = 2


def sampled(model, scripts, length):
    return sample(model, scripts, length, stops=[END], banned=[0, 1], vocabulary=259, seed=0, device=DEVICE)


@pytest.mark.parametrize("family", FAMILY_CASES)
def test_the_preallocated_cache_gives_the_teachers_own_logits(family, monkeypatch):
    monkeypatch.setattr(sampling, "GraphedStep", lambda step, _: step)  # A replay calls no hook.
    model = make_teacher(family, 0).eval().to(DEVICE)
    model.set_attn_implementation("eager")
    steps = []
    with model.register_forward_hook(lambda _, __, output: steps.append(output.logits.clone())):
        tokens = sampled(model, [[5, FREE], [6, 7, 8, FREE]], 40)
    with torch.no_grad():
        expected = model(tokens[:, :-1].to(DEVICE)).logits
    torch.testing.assert_close(torch.cat(steps, 1), expected, atol=2e-4, rtol=1e-3)
    assert tokens[1, :3].tolist() == [6, 7, 8]


@pytest.mark.parametrize(("group", "size", "options"), [(3, 64, {}), (1, 24, {"sliding_window": 70, "softcap": 2.0})])
def test_the_decoding_kernel_equals_its_torch_twin(group, size, options, monkeypatch):
    torch.manual_seed(0)
    stored, q = torch.randn(2, 2, 2, 160, size, device=DEVICE), torch.randn(2, 2 * group, 1, size, device=DEVICE)
    for end in (1, 64, 150):
        outputs = []
        for triton in (True, False):
            monkeypatch.setattr(cache, "use_triton", lambda *_, triton=triton: triton)
            k, v = stored.masked_fill(torch.arange(160, device=DEVICE)[:, None] >= end, torch.nan)
            cursor = cache.Cursor(torch.tensor([end - 1], device=DEVICE), end)
            outputs.append(cache._attend(None, q, k, v, None, cursor, **options)[0])
        assert_close("output", *outputs, 1e-5)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Decoding without a CUDA graph")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox"])
def test_the_graph_writes_what_eager_steps_do(family, monkeypatch):
    model, scripts = make_teacher(family, 0).to(DEVICE, torch.bfloat16), [[5, FREE], [6, 7, FREE, END, 8, FREE]]
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    graphed = sampled(model, scripts, 100)
    monkeypatch.setattr(sampling, "GraphedStep", lambda step, _: step)
    assert len(replays) == 97 and torch.equal(graphed, sampled(model, scripts, 100))


def launch_decoding(shapes):
    for dtype, group, size in shapes:
        stored = torch.zeros(2, 1, 1, 64, size, dtype=getattr(torch, dtype))
        decode_triton(stored[0, :, :, :group], *stored, torch.zeros(1, dtype=torch.long), 1.0, 64, float(group == 1))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_decoding_kernel_compiles_without_a_gpu(capability):
    shapes = [("bfloat16", 3, 64), ("bfloat16", 4, 128), ("bfloat16", 2, 16), ("float32", 1, 256)]
    assert len(compile_for(capability, launch_decoding, shapes)) == len(shapes)


def with_odds(odds):
    """A teacher that ignores its input."""
    model, logits = make_teacher("llama", 0).eval().to(DEVICE), torch.full((259,), -50.0, device=DEVICE)
    logits[list(odds)] = torch.tensor(list(odds.values()), device=DEVICE).log()
    model.lm_head.register_forward_hook(lambda _, __, output: logits.expand(*output.shape[:2], -1))
    return model


def test_tokens_follow_the_teachers_odds_without_the_tail_and_the_banned():
    odds = {10: 0.6, 20: 0.3, 258: 0.1, 30: 0.6 * sampling.MIN_P / 2, 1: 5.0, END: 5.0}
    tokens = sampled(with_odds(odds), [[5, FREE]] * 1000, 6)[:, 1:].flatten()
    assert tokens.unique().tolist() == [10, 20, 258]
    assert (tokens.bincount()[[10, 20, 258]] / len(tokens)).tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


def test_a_turn_ends_when_the_teacher_says_so_but_the_last_never():
    script = [5, FREE, END, 6, 7, FREE, END, 8, FREE]
    tokens = sampled(with_odds({END: 1.0, 10: 1e-4}), [script, [9, FREE]], 9)
    assert tokens.tolist() == [[5, END, 6, 7, END, 8, 10, 10, 10], [9] + [10] * 8]


def test_a_text_cannot_loop():
    (tokens,) = sampled(with_odds({10: 1.0, 11: 1e-4, 12: 1e-8}), [[5, FREE]], 100).tolist()
    runs = [tuple(tokens[i : i + LOOP + 1]) for i in range(len(tokens) - LOOP)]
    assert len(set(runs)) == len(runs)
    assert tokens.count(10) > 70


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.setenv("LINCONVERT_CACHE", str(tmp_path / "cache"))

    def writer(weights=0, seed=0):
        teacher = Checkpoint(save_teacher("llama", tmp_path / f"teacher{weights}", seed=weights))
        write = teacher_writer(
            teacher, make_tokenizer(), seed, DEVICE, torch.bfloat16 if DEVICE == "cuda" else torch.float32
        )
        return lambda tokens, length, purpose="training": write(tokens, length, purpose)

    return writer


def test_text_is_written_once_for_a_teacher_and_seed_and_added_to(writer, monkeypatch):
    first = writer()(200, 32)
    with monkeypatch.context() as patch:
        patch.delattr("linconvert.data.teacher.load_teacher")
        assert writer()(200, 32) == first
    more = writer()(600, 32)
    assert (len(more), more[:1]) == (2, first)
    assert writer()(200, 32) == first
    others = more[1:], writer(seed=1)(200, 32), writer(1)(200, 32), writer()(200, 32, "evaluation")
    assert len({files[0].read_text() for files in (first, *others)}) == 5


def test_an_interrupted_writer_keeps_its_batches_and_ends_with_the_same_text(writer, monkeypatch):
    monkeypatch.setattr("linconvert.data.teacher._Writer._batch_size", lambda *_: 3)
    unbroken = writer()(200, 32)
    texts = [path.read_text() for path in unbroken]
    assert len(texts) == 3
    for path in unbroken[1:]:
        path.unlink()
    assert [path.read_text() for path in writer()(200, 32)] == texts


def test_without_data_the_corpus_is_the_teachers_text_and_the_run_says_so(writer, tmp_path, capsys):
    write_text = writer()
    corpus = open_corpus(Recipe(), make_tokenizer(), tmp_path / "work", 1500, write_text, length=256)
    assert corpus.size > 1500
    assert "--data" in capsys.readouterr().err
    texts = [json.loads(line)["text"] for line in write_text(1500, 256)[0].read_text().splitlines()]
    assert len({text[:24] for text in texts[::2]}) == 4
    assert sum(text.startswith("<|start|>user\n") and "<|start|>assistant\n" in text for text in texts) >= 3
