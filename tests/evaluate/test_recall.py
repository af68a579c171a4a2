import re
from random import Random

import numpy as np
import pytest
import torch

from linconvert.data.corpus import Corpus
from linconvert.data.synthetic import values, wordings
from linconvert.data.tokens import Encoder
from linconvert.evaluate.recall import DEPTHS, Probes, make_probes, measure_recall, recalled
from linconvert.evaluate.recall_facts import KINDS
from support.numerics import DEVICE
from support.students import make_student, random_ids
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
    assert set(zip(probes.kinds, probes.depths, strict=True)) == {(kind, depth) for kind in KINDS for depth in DEPTHS}
    for ids, size, depth in zip(probes.ids, probes.answer_lengths, probes.depths, strict=True):
        before, statement, _, ending = tokenizer.decode(ids).split("\n\n")
        assert ending.split("\n")[1] == statement
        assert statement.endswith(answer := tokenizer.decode(ids[-size:])) and answer.startswith(" ") and size > 5
        assert len(before) / 1850 == pytest.approx(depth, abs=0.04)
        assert before.startswith("<|start|>") and before.endswith(".")
        assert tokenizer.eos_token_id not in ids


def test_probes_follow_from_the_seed(tokenizer, corpus):
    first, again, other = (make_probes(tokenizer, corpus, 300, 1, seed).ids for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_length_with_no_room_for_a_fact_has_no_probes(tokenizer, corpus):
    assert make_probes(tokenizer, corpus, 64, 1) is None


def test_an_answer_counts_exactly_when_greedy_decoding_gives_it():
    student, device = make_student().to(DEVICE), torch.device(DEVICE)
    ids = student.generate(random_ids(4, 30).to(device), max_new_tokens=5, do_sample=False, eos_token_id=None).cpu()
    assert ids.shape[1] == 35
    ids[1, -1] = (ids[1, -1] + 1) % 200
    # The answers of the last two rows reach back into the random prompt, or just fail to.
    probes = Probes(ids, torch.tensor([3, 3, 6, 5]), ("a", "a", "a", "b"), (0.1, 0.5, 0.5, 0.1))
    assert recalled(student, probes, device) == [True, False, False, True]
    summary = {"texts": 4, "mean": 0.5, "by_kind": {"a": 1 / 3, "b": 1.0}, "by_depth": {"0.1": 1.0, "0.5": 0.0}}
    assert measure_recall(student, probes, device) == summary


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
