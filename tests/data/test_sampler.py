import re
from collections import Counter
from itertools import islice
from random import Random

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from linconvert.convert.recipe import Recipe
from linconvert.data import Corpus
from linconvert.data.sampler import ANSWER_WEIGHT, Sampler
from linconvert.data.synthetic import facts, hard, wordings
from linconvert.data.synthetic.values import KINDS, Draw, make_value
from linconvert.data.tokens import Encoder, TokenFile
from linconvert.methods.hybrid.retention import with_questions
from support.texts import prose
from support.tiny import make_tokenizer

TEXT = " ".join(prose(i) for i in range(300))


def sentencepiece_like():
    """As Llama 2's: pieces that hold their space, one more before any text, a start token, and no template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = [*map(chr, range(33, 127)), *"\n£€"]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def corpus_of(tokens, tmp_path, opening=()):
    np.array(tokens, np.int32).tofile(tmp_path / "tokens")
    return Corpus(np.empty(0, np.int32), opening, [TokenFile(tmp_path / "tokens")], [len(tokens)])


@pytest.fixture(scope="module", params=[make_tokenizer, sentencepiece_like])
def setting(request, tmp_path_factory):
    encoder = Encoder(request.param())
    return corpus_of(encoder.encode([TEXT])[0], tmp_path_factory.mktemp("corpus"), encoder.opening), encoder.tokenizer


def answers_in(weights):
    edges = np.flatnonzero(np.diff(np.r_[0, weights.numpy() > 1, 0]))
    return [slice(start + 1, stop + 1) for start, stop in edges.reshape(-1, 2)]


def test_a_row_depends_on_seed_step_and_number_alone(setting):
    sampler = Sampler(*setting, seed=3)
    whole = [sampler.batch(step, 256, 8) for step in range(4)][2]
    parts = [Sampler(*setting, seed=3).batch(2, 256, 8, indices) for indices in (range(3), range(3, 8))]
    for field in range(2):
        assert torch.equal(whole[field], torch.cat([part[field] for part in parts]))
    assert not torch.equal(whole[0], Sampler(*setting, seed=4).batch(2, 256, 8)[0])


@pytest.mark.parametrize(
    ("to", "given", "share"), [("gated", None, 0.25), ("mamba2", None, 0), ("delta", 0.125, 0.125)]
)
def test_mamba2_and_delta_layers_get_hard_look_ups_only_if_asked(setting, to, given, share):
    sampler = Sampler.from_recipe(Recipe(to=to, hard_share=given), *setting, len(setting[1]))
    kinds = Counter(sampler.kind(step, 0, 1) for step in range(400))
    assert kinds["hard"] == pytest.approx(400 * share, rel=0.05)


@pytest.mark.parametrize(("to", "given", "share"), [("gated", None, 0), ("delta", None, 0.5), ("gated", 1, 1)])
def test_noise_replaces_the_first_token_and_a_few_others_in_its_share_of_sequences(setting, to, given, share):
    corpus, tokenizer = setting
    recipe, first = Recipe(to=to, fact_share=0, repeat_share=0, noise_share=given), len(corpus.opening)
    clean, _ = Sampler(*setting, 0, 0, 0).batch(0, 1000, 200)
    noisy, _ = Sampler.from_recipe(recipe, *setting, 200).batch(0, 1000, 200)
    changed = noisy != clean
    assert changed.any(1).float().mean() == pytest.approx(share, abs=0.08)
    assert changed[:, first].float().mean() == pytest.approx(share, abs=0.08) and not changed[:, :first].any()
    assert changed.float().mean() == pytest.approx(0.05 * share, rel=0.2) and changed.float().mean(1).max() < 0.14
    drawn = set(noisy[changed].tolist())
    assert drawn == (set(range(200)) - set(Encoder(tokenizer).special) if share else set())


def test_noise_leaves_the_ends_of_documents_alone(setting, tmp_path):
    end = setting[1].eos_token_id
    ids, _ = Sampler(corpus_of([end], tmp_path), setting[1], 0, 0, 0, noise_share=1).batch(0, 500, 8)
    assert (ids == end).all()


@pytest.mark.parametrize("count", [1, 2, 8])
def test_a_share_of_a_quarter_gives_one_row_in_every_four_facts(setting, count):
    sampler = Sampler(*setting, seed=0, fact_share=0.25)
    with_needles = torch.cat([sampler.batch(step, 64, count)[1].amax(1) > 1 for step in range(64 // count)])
    assert with_needles.view(-1, 4).sum(1).tolist() == [1] * 16


def test_other_shares_hold_at_every_place_of_a_periodic_schedule(setting):
    sampler = Sampler(*setting, seed=0, fact_share=0.4, repeat_share=0.1)
    for phase in range(4):
        kinds = Counter(sampler.kind(step, 0, 1) for step in range(phase, 4000, 4))
        assert [kinds["facts"], kinds["repeat"]] == pytest.approx([400, 100], abs=40)


@pytest.mark.parametrize("length", [16, 64, 100, 700, 4096])
def test_weights_mark_the_values_that_were_stated_before_and_what_ends_them(setting, monkeypatch, length):
    corpus, tokenizer = setting
    values, cued = [], facts.NeedleWriter._encode

    def recording(self, drawn, *rest):
        values.extend(fact.value for fact in drawn)
        return cued(self, drawn, *rest)

    monkeypatch.setattr(facts.NeedleWriter, "_encode", recording)
    sampler = Sampler(corpus, tokenizer, 0, fact_share=1, repeat_share=0)
    for step in range(40):
        values.clear()
        (ids,), (weights,) = sampler.batch(step, length, 1)
        assert ids.shape == weights.shape == (length,)
        assert ids[: len(corpus.opening)].tolist() == list(corpus.opening)
        assert set(weights.tolist()) == {1, ANSWER_WEIGHT} or length < 64
        for answer in answers_in(weights):
            said = tokenizer.decode(ids[answer][:-1] if answer.stop < length else ids[answer]).strip()
            # A token can reach a character beyond the value.
            value = max((value for value in values if value in said), key=len)
            assert len(said) <= len(value) + 2 or answer.stop == length
            assert not tokenizer.decode(ids[: answer.start]).endswith(" ")
            assert value in tokenizer.decode(ids[: answers_in(weights)[0].start])


def test_facts_lie_at_all_depths_in_plain_and_in_well_formed_chats(tmp_path):
    tokenizer = make_tokenizer()
    sampler = Sampler(corpus_of(tokenizer.encode(TEXT.replace("q", "<|end|>")), tmp_path), tokenizer, 0, 1, 0)
    depths, questions, exchanges, confirmed = [], set(), [], 0
    for ids, weights in zip(*sampler.batch(0, 2048, 100), strict=True):
        text, answers = tokenizer.decode(ids), [tokenizer.decode(ids[answer]) for answer in answers_in(weights)]
        values = [answer.strip()[:8] for answer in answers if len(answer) > 20]
        body = tokenizer.decode(ids[: answers_in(weights)[0].start])
        depths += [body.find(value) / len(body) for value in values]
        questions.add(len(answers))
        if "<|" in text:
            exchanges.append(text.count("<|start|>user") - len(answers))
            confirmed += sum(text.count(value) == 3 for value in values)
            bare = re.sub(r"<(?!\|(start|end)\|>)", "", text)
            assert re.fullmatch(r"(<\|start\|>user\n[^<]*<\|end\|>\n<\|start\|>assistant\n[^<]*<\|end\|>\n)+", bare)
    assert np.histogram(depths, bins=4, range=(0, 1))[0].min() > len(depths) / 8
    assert questions >= {1, 2, 3, 4}
    assert 45 < len(exchanges) < 75
    assert min(exchanges) == 0 and max(exchanges) > 6
    assert confirmed > 5


@pytest.fixture
def turns(tmp_path):
    tokenizer = make_tokenizer()
    sampler = Sampler(corpus_of(tokenizer.encode(TEXT.replace(". ", ".\n\n")), tmp_path), tokenizer, 0, 1, 0)
    texts = tokenizer.batch_decode(sampler.batch(0, 2048, 60)[0])
    return re.findall(r"<\|start\|>(\w+)\n(.*?)<\|end\|>", "".join(texts), re.DOTALL)


def test_no_turn_is_empty_and_no_question_opens_with_a_blank_line(turns):
    assert len(turns) > 300 and all(said.strip() for _, said in turns)
    assert not [said for _, said in turns if re.fullmatch(r"\n\n[^\n]*\?", said)]


def test_only_the_user_states_facts_of_their_own(turns):
    speakers = [role for role, said in turns if re.search("Before I forget, my|Here is my|I checked, and my", said)]
    assert len(speakers) > 5 and set(speakers) == {"user"}


def test_a_value_does_not_run_into_the_text_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr(wordings, "make_value", lambda kind, draw: "7070")
    tokenizer = make_tokenizer()
    sampler = Sampler(corpus_of(tokenizer.encode("letters" * 999), tmp_path), tokenizer, 0, 1, 0)
    text = "\n".join(tokenizer.batch_decode(sampler.batch(0, 2048, 60)[0]))
    assert text.count(": 7070") > 10 and not re.search("7070[a-zA-Z]", text)


def test_the_kinds_kept_for_evaluation_are_never_needles():
    encoder = Encoder(make_tokenizer())
    bait = "write to a@b.org or see https://c.net/d at 48.8566, 2.3522 in car KLM-482 " * 20
    draw = Draw(Random(0), encoder, encoder.encode([bait])[0])
    for kind in KINDS:
        values = {make_value(kind, draw) for _ in range(100)}
        assert len(values) > 30, kind
        assert not [value for value in values if re.search(r"@|://|\.org|8566, 2|KLM-4", value)]


def test_a_repeat_row_ends_in_passages_from_all_over_it(tmp_path):
    sampler = Sampler(corpus_of(range(1000, 9000), tmp_path), make_tokenizer(), 0, fact_share=0, repeat_share=1)
    sampler.writer._ends_sentence = lambda token: False
    for sequence in sampler.batch(0, 4096, 3)[0].tolist():
        body, quoted = sequence[:3072], [token for token in sequence[3072:] if token >= 1000]
        assert len(quoted) > 500
        assert {body.index(token) // 1024 for token in quoted} == {0, 1, 2}


def test_a_pass_reads_every_token_once(tmp_path):
    sampler = Sampler(corpus_of(range(64 * 30), tmp_path), make_tokenizer(), 5, fact_share=0, repeat_share=0)
    seen = torch.cat([sampler.batch(step, 32, 2)[0].flatten() for step in range(30)])
    assert sorted(seen.tolist()) == list(range(64 * 30))
    assert sampler.batch(0, 5000, 1)[0].unique().numel() == 64 * 30


def test_hard_rows_replace_only_plain_ones(setting):
    usual, harder = Sampler(*setting, seed=0), Sampler(*setting, seed=0, hard_share=0.25)
    kinds = [(usual.kind(0, index, 32), harder.kind(0, index, 32)) for index in range(32)]
    assert Counter(pair for pair in kinds if pair[0] != pair[1]) == {("text", "hard"): 8}
    changed = (usual.batch(0, 512, 32)[0] != harder.batch(0, 512, 32)[0]).any(1)
    assert changed.tolist() == [kind == "hard" for _, kind in kinds]


@pytest.mark.parametrize("length", [16, 40, 150, 600])
def test_a_hard_row_has_its_length_however_short(setting, length):
    ids, weights = Sampler(*setting, 0, 0, 0, hard_share=1).batch(0, length, 30)
    assert ids.shape == (30, length)
    assert (weights.amax(1) == ANSWER_WEIGHT).all() or length < 64


@pytest.mark.parametrize("kind", hard.PUZZLES)
def test_hard_answers_stand_in_the_text_and_the_retention_loss_finds_their_questions(setting, kind):
    corpus, tokenizer = setting
    writer, counts = hard.HardWriter(Encoder(tokenizer)), []
    for seed in range(12):
        ids, answers = writer.with_puzzle(corpus.read(3000 * seed, 4096).tolist(), Random(seed), kind)
        assert len(ids) == 4096 and answers[0].start > 3000
        body, weights = tokenizer.decode(ids[: answers[0].start]), torch.ones(4096)
        for answer in answers:
            # The last token ends the answer, and the first and the one before the last may reach a character beyond it.
            assert tokenizer.decode(ids[answer.start : answer.stop - 1]).strip()[1:-1] in body
            weights[answer.start - 1 : answer.stop - 1] = ANSWER_WEIGHT
        asking = with_questions(weights) > 1
        assert asking[answers[0].start - 20 :].all() and not asking[:3000].any()
        counts.append(len(answers))
    assert np.median(counts) >= 4


def items_of(kind, text=TEXT, seed=0):
    encoder = Encoder(make_tokenizer())
    return list(islice(hard.PUZZLES[kind].items(Draw(Random(seed), encoder, encoder.encode([text])[0]), True), 60))


@pytest.mark.parametrize("seed", range(8))
def test_each_record_and_each_link_has_one_answer(seed):
    records = items_of("records", TEXT[:999], seed)
    assert len({item.statements[0].rpartition(item.question.reply[1])[0] for item in records}) == len(records) > 30
    chains = items_of("chains", TEXT[:999], seed)
    names = [name for item in chains for name in item.question.reply[1::2]]
    assert len(set(names)) == len(names) == sum(len(item.statements) for item in chains)


def test_a_passage_is_asked_for_only_if_its_cue_stands_once():
    twice = "The old mill by the river was sold to Anna Berg in the spring of that year. "
    once = "Nobody in the village below had heard of Tom Reed before the flood of 1911 came. "
    chinese = "他们在山下的小村子里住了很多年才第一次见到那条传说中的大河。"
    answers = {
        item.question.reply[1] for seed in range(20) for item in items_of("passages", 2 * twice + once + chinese, seed)
    }
    assert {"Tom Reed", "1911"} <= answers and any(answer in chinese for answer in answers)
    assert all(answer in once + chinese for answer in answers)
