import re
from itertools import islice
from random import Random

import numpy as np
import pytest
import torch

from linconvert.data.corpus import Corpus
from linconvert.data.synthetic import hard, values, wordings
from linconvert.data.tokens import Encoder
from linconvert.evaluate.recall import DEPTHS, Answer, Probes, make_probes, measure_recall, recalled, runs_on
from linconvert.evaluate.recall_facts import KINDS
from linconvert.evaluate.recall_hard import HARD_KINDS, LINKS, PROSE
from support.numerics import DEVICE
from support.students import make_student, random_ids
from support.texts import prose
from support.tiny import make_tokenizer

TEXT = "".join(f"Mill {i} stood by the weir. Its wheel was slow.<|end|>" for i in range(40))


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="module")
def corpus(tokenizer):
    return Corpus(np.array(tokenizer.encode(TEXT), np.int32), opening=[tokenizer.bos_token_id])


def test_a_probe_states_its_fact_once_at_its_depth_and_ends_with_the_answer(tokenizer, corpus):
    probes = make_probes(tokenizer, corpus, 2000, texts_per_kind=5)
    assert probes.ids.shape == (5 * len(KINDS), 2000)
    assert {(a.kind, a.depth) for a in probes.answers} == {(kind, depth) for kind in KINDS for depth in DEPTHS}
    for ids, (_, (span,), _, depth) in zip(probes.ids, probes.answers, strict=True):
        before, statement, _, ending = tokenizer.decode(ids).split("\n\n")
        assert ending.split("\n")[1] == statement
        assert statement.endswith(answer := tokenizer.decode(ids[span])) and answer.startswith(" ") and len(span) > 5
        assert len(before) / 1850 == pytest.approx(depth, abs=0.04)
        assert before.startswith("<|start|>") and before.endswith(".")
        assert tokenizer.eos_token_id not in ids


def test_probes_follow_from_the_seed(tokenizer, corpus):
    first, again, other = (make_probes(tokenizer, corpus, 300, 1, seed).ids for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_length_with_no_room_for_a_fact_has_no_probes(tokenizer, corpus):
    assert make_probes(tokenizer, corpus, 64, 1) is None


class Spelling:
    """A tokenizer in which only the token `digit` would lengthen an answer."""

    def __init__(self, digit):
        self.digit = digit

    def decode(self, ids, **_):
        return "".join("5" if token == self.digit else "." for token in ids)


def test_an_answer_counts_exactly_when_greedy_decoding_gives_it_and_ends_there():
    student, device = make_student().to(DEVICE), torch.device(DEVICE)
    ids = student.generate(random_ids(4, 30).to(device), max_new_tokens=6, do_sample=False, eos_token_id=None).cpu()
    assert ids.shape[1] == 36
    ids[1, -2] = (ids[1, -2] + 1) % 200
    # The answers of the last two rows reach back into the random prompt, or just fail to.
    spans = [range(-4, -1), range(-4, -1), range(-7, -1), range(-6, -1)]
    answers = tuple(map(Answer, range(4), zip(spans), "aaab", (0.1, 0.5, 0.5, 0.1)))
    links = tuple(Answer(row, (range(-6, -4), range(-3, -1)), "chains") for row in (0, 1))
    probes = Probes(ids, answers, Spelling(None), Probes(ids[:2], links, Spelling(None)))
    assert measure_recall(student, probes, device) == {
        "texts": 4,
        "mean": 0.5,
        "by_kind": {"a": 1 / 3, "b": 1.0},
        "by_depth": {"0.1": 1.0, "0.5": 0.0},
        "hard": {"texts": 2, "questions": {"chains": 2}, "by_kind": {"chains": 0.5}},
    }
    # What the model would write next decides, and not the token that stands there.
    following, ids[0, -1] = int(ids[0, -1]), (ids[0, -1] + 1) % 200
    assert recalled(student, Probes(ids, answers[:1], Spelling(int(ids[0, -1]))), device) == [True]
    assert recalled(student, Probes(ids, answers[:1], Spelling(following)), device) == [False]


@pytest.mark.parametrize(
    ("following", "as_value", "in_prose"),
    [("5", True, True), ("s", True, True), (" ", True, False), ("/", True, False)]
    + [(end, False, False) for end in ("\n", ".", ",", '"', "<|end|>")],
)
def test_an_answer_that_runs_on_is_wrong(tokenizer, following, as_value, in_prose):
    answer, (token,) = (tokenizer.encode(text, add_special_tokens=False) for text in (" 1234", following))
    assert [runs_on(tokenizer, answer, token, kind) for kind in ("digits", PROSE)] == [as_value, in_prose]


def test_each_hard_question_has_one_answer_in_its_text(tokenizer):
    random = Random(0)
    names = ("".join(random.choices("abcdefgh", k=6)).capitalize() for _ in range(200))
    text = " ".join(f"On day {i} we all went up to see {name} at the mill." for i, name in enumerate(names))
    probes = make_probes(tokenizer, Corpus(np.array(tokenizer.encode(text), np.int32)), 3000, 2).hard
    assert probes.ids.shape == (2 * len(HARD_KINDS), 3000)
    assert all(sum(answer.text == row for answer in probes.answers) >= 4 for row in range(len(probes.ids)))
    for row, spans, kind, _ in probes.answers:
        ids = probes.ids[row]
        body = tokenizer.decode(ids[: min(answer.spans[0].start for answer in probes.answers if answer.text == row)])
        body = body.rpartition("\n\n")[0]
        assert len(spans) == (LINKS if kind == "chains" else 1)
        for span in spans:
            cue = tokenizer.decode(ids[: span.start]).rpartition("\n")[2].removeprefix("... ")
            assert body.count(cue) == 1 and cue + tokenizer.decode(ids[span]) in body


def test_prose_that_repeats_itself_is_not_asked_about(tokenizer, corpus):
    kinds = {answer.kind for answer in make_probes(tokenizer, corpus, 4000, 1).hard.answers}
    assert kinds == HARD_KINDS.keys() - {PROSE}


def _runs(texts, size=3):
    words = [re.findall(r"[a-z']+", text.lower()) for text in texts]
    return {tuple(text[i : i + size]) for text in words for i in range(len(text) - size + 1)}


def test_training_shares_no_wording_and_no_value_with_evaluation(tokenizer):
    random = Random(0)
    asked = [(kind, kind.draw(random)) for kind in KINDS.values() for _ in range(500)]
    draw = values.Draw(random, Encoder(tokenizer), tokenizer.encode(TEXT))
    needles = [wordings.new_fact(draw) for _ in range(10_000)]
    queries = [wordings.ask(fact, draw, chat=i % 2) for i, fact in enumerate(needles)]

    assert not {fact.answer.strip() for _, fact in asked} & {fact.value for fact in needles}
    training = [fact.statement for fact in needles] + [f"{query.question} {query.lead}" for query in queries]
    assert not _runs(text for _, fact in asked for text in (fact.statement, fact.prompt)) & _runs(training)
    # Training turns away every value that looks like one of the untrained kinds.
    untrained = [fact.answer for kind, fact in asked if not kind.trained]
    assert len(untrained) >= 1000 and all(map(values.RESERVED.search, untrained))


def test_training_shares_no_wording_with_the_hard_kinds(tokenizer):
    random, text = Random(0), " ".join(prose(i) for i in range(30))
    draw = values.Draw(random, Encoder(tokenizer), tokenizer.encode(text))
    streams = (puzzle.items(draw, True) for puzzle in hard.PUZZLES.values() for _ in range(100))
    items = [item for stream in streams for item in islice(stream, 3)]
    training = [" ".join([*item.statements, item.question.text, *item.question.reply]) for item in items]
    made = [make(random, 2000, text, "") for make in HARD_KINDS.values()]
    assert all(replies for _, replies in made)
    asked = [line for statements, replies in made for line in [*dict(statements).values(), *map("".join, replies)]]
    assert _runs(asked) & _runs(training) <= _runs([text])
