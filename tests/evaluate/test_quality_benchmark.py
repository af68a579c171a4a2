import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationConfig

from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.evaluate import recall
from support.numerics import DEVICE
from support.runs import write_text
from support.students import make_student, random_ids
from support.tiny import SHAPE, make_teacher, make_tokenizer, save_teacher

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "quality.py"


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))


def test_a_reply_must_give_the_code_and_no_longer_number(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    gives = import_module("quality_conversation").gives
    assert [gives(reply, "65125") for reply in ("It is 65125.", "It is 651251", "165125")] == [True, False, False]
    assert [gives(reply, "mitten") for reply in ("A mitten!", "She is smitten.")] == [True, False]
    assert [gives(reply, "a1@b.example") for reply in ("It is a1@b.example.", "a1@b-example")] == [True, False]


class Parrot:
    """Answers by repeating the first `span` tokens of each prompt, and then stops."""

    device = torch.device("cpu")

    def __init__(self, tokenizer, span):
        self.config, self.dtype = make_student().config, torch.float32
        self.span, self.generation_config = span, GenerationConfig(eos_token_id=tokenizer.eos_token_id)

    def generate(self, ids, attention_mask, pad_token_id, **_):
        heard = [row[mask.bool()][: self.span].tolist() for row, mask in zip(ids, attention_mask, strict=True)]
        replies = [reply + [pad_token_id] * (self.span + 1 - len(reply)) for reply in heard]
        return torch.cat([ids, torch.tensor(replies)], 1)


@pytest.mark.parametrize(("span", "score"), [(250, 1), (20, 0)])
def test_a_conversation_scores_only_if_the_reply_has_the_fact(span, score, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr(import_module("quality_conversation"), "REPLY_TOKENS", 300)
    measure, tokenizer = import_module("quality_conversation").measure_conversations, make_tokenizer()
    turns = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "There is no more to say."}]
    write_rows(tmp_path / "chat.jsonl", [{"messages": turns}])
    figures = measure(Parrot(tokenizer, span), tokenizer, tmp_path / "chat.jsonl", 4, 400)
    assert (figures["answered"], figures["answered_others"], figures["stopped"]) == (score, score, 1)


def test_ruler_scores_the_answers_that_a_reply_contains(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    measure, tokenizer = import_module("quality_ruler").measure_ruler, make_tokenizer()
    record = {
        "context": "Oak, elm. " + "Fog. " * 20 + "Ash.",
        "question": "?",
        "answer_prefix": "",
        "max_new_tokens": 40,
    }
    answers = {"list": ["oak", "elm", "ash", "yew"], "qa_1": ["yew", "elm"], "qa_2": ["ash"]}
    write_rows(
        file := tmp_path / "ruler.jsonl", [record | {"length": 128, "task": t, "answers": answers[t]} for t in answers]
    )
    by_task = {"list": 50, "qa_1": 100, "qa_2": 0}
    assert measure(Parrot(tokenizer, 40), tokenizer, file, 24) == {"128": {"mean": 50, "by_task": by_task}}


def test_recall_is_scored_as_a_fraction_of_the_teachers(tmp_path, monkeypatch, capsys):
    """A random model recalls nothing, so each model's predictions are replaced by the truth for a part of the texts."""
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.chdir(tmp_path)

    def predict(model, ids, device, last):
        targets, every = ids[:, -last:], 4 if hasattr(model.config, "linconvert") else 2
        said = targets * (torch.arange(len(ids)) % every == 0)[:, None]
        return SimpleNamespace(targets=targets, likeliest=lambda _: said)

    monkeypatch.setattr(recall, "predict", predict)
    swap(Recipe(str(save_teacher("llama", tmp_path / "teacher")), **SHAPE), tmp_path / "student")
    write_text("text.jsonl")
    arguments = "quality.py student --figures recall --text text.jsonl --length 256 --texts 4"
    monkeypatch.setattr(sys, "argv", arguments.split())
    assert import_module("quality").main() == 0
    table = capsys.readouterr().out
    assert "| recall at 256: student / teacher | 0.25 / 0.50 |" in table
    assert "| recall at 256, fraction: mean over kinds | 0.50 |" in table


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "student"])
def test_batched_replies_are_those_of_each_prompt_alone(name, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    decoding, tokenizer = import_module("quality_decoding"), make_tokenizer()
    monkeypatch.setattr(decoding, "MOST_ROWS", 4)
    monkeypatch.setattr(decoding, "CHECK_EVERY", 3)
    model = (make_student() if name == "student" else make_teacher(name)).to(DEVICE)
    assert decoding._is_plain_softmax(model) == (name in ("llama", "gpt2"))
    prompts = [row[:size] for row, size in zip(random_ids(5, 40), (40, 9, 33, 21, 27), strict=True)]
    limits, greedy = (11, 4, 11, 7, 1), {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    alone = [
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, **greedy)[0, -limit:].tolist()
        for ids, limit in zip((prompt[None].to(DEVICE) for prompt in prompts), limits, strict=True)
    ]
    model.generation_config.eos_token_id = end = alone[2][5]
    tokenizer.decode = lambda ids, **_: " ".join(map(str, ids))
    expected = [(tokenizer.decode(ids[: ids.index(end)] if end in ids else ids), end in ids) for ids in alone]
    requests = [decoding.Request(prompt.tolist(), limit) for prompt, limit in zip(prompts, limits, strict=True)]
    assert decoding.greedy_replies(model, tokenizer, requests) == expected

    requests[0] = requests[0]._replace(is_enough=lambda text: True)
    first, *others = decoding.greedy_replies(model, tokenizer, requests)
    assert first.text.split() == expected[0][0].split()[:3] and others == expected[1:]


@pytest.mark.slow
def test_every_figure_is_measured_and_the_teachers_only_once(tmp_path):
    pytest.importorskip("lm_eval")
    random = Random(0)
    texts = ["".join(random.choices("abcdef .", k=300)) for _ in range(20)]
    write_rows(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    turns = [[{"role": "user", "content": text[:30]}, {"role": "assistant", "content": text[30:60]}] for text in texts]
    write_rows(tmp_path / "chat.jsonl", [{"messages": messages} for messages in turns])
    write_rows(tmp_path / "last.jsonl", [{"context": text[:20] + "a", "continuation": "b"} for text in texts])
    # Any random model finds one token likelier than twelve, so it gets three of four right.
    choices = ["a", "bcdefbcdefbc"]
    picks = [{"query": text[:20], "choices": choices, "gold": int(i % 4 == 3)} for i, text in enumerate(texts)]
    write_rows(tmp_path / "pick.jsonl", picks)
    teacher = str(save_teacher("llama", tmp_path / "teacher"))
    swap(Recipe(teacher, **SHAPE), tmp_path / "small")
    swap(Recipe(teacher, to="loglinear", window=32, hold=0), tmp_path / "large")

    arguments = (
        "small large --figures perplexity recall far-recall long far-perplexity conversation tasks --text text.jsonl "
        "--task-files last.jsonl pick.jsonl --limit 4 --length 256 --windows 3 --texts 1 --far-texts 1 "
        "--chat chat.jsonl --conversations 2 --conversation-length 400 --plot plot.png"
    )
    run = subprocess.run([sys.executable, SCRIPT, *arguments.split()], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("teacher, recall:") == 1 and run.stderr.count(", recall:") == 3
    assert "| mean points lost on short tasks | 0.00 | 0.00 |" in run.stdout
    assert "| conversations answered, others: student / teacher | 0.00 / 0.00 |" in run.stdout
    small, large = json.loads((tmp_path / "quality.json").read_text())["students"].values()
    assert small["perplexity"]["student"]["kl"] > large["perplexity"]["student"]["kl"] > 0
    assert [small["tasks"][model]["local_pick"]["acc"] for model in ("student", "teacher")] == [0.75, 0.75]
    assert small["far-recall"]["student"]["length"] == 1024 and small["long"]["student"]["before"] == 4096
    assert "| perplexity at 1,024 over the teacher's at 256 |" in run.stdout
    assert "| recall at 1,024, chains: student / teacher | 0.00 / 0.00 |" in run.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
