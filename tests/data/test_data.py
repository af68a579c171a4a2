import os
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from linconvert import data
from linconvert.common.errors import UserError
from linconvert.convert.recipe import Recipe
from linconvert.data import Corpus, check_sources, open_corpus, open_evaluation, pool, split
from linconvert.data.split import SPAN, SpanIndex
from linconvert.data.tokens import Encoder, TokenFile
from support.texts import prose, write_rows
from support.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
END = TOKENIZER.eos_token
TEXTS = [prose(i) for i in range(200)]


def corpus_of(tmp_path, *sources, tokens=10**6, write_text=None, **settings):
    recipe = Recipe(data=tuple(map(str, sources)), **settings)
    return open_corpus(recipe, TOKENIZER, tmp_path / "work", tokens, write_text, length=64)


def evaluation_of(tmp_path, *sources, **options):
    corpus = open_evaluation(Recipe(data=sources), TOKENIZER, tmp_path / "work", **options)
    return TOKENIZER.decode(corpus.evaluation)


def training_text(corpus):
    return "".join(TOKENIZER.decode(file.read()) for file in corpus.files)


def spans(tokens):
    return {tokens[i : i + SPAN].tobytes() for i in range(len(tokens) - SPAN + 1)}


def test_every_row_lands_whole_on_exactly_one_side(tmp_path):
    corpus = corpus_of(tmp_path, write_rows(tmp_path / "a.jsonl", TEXTS))
    held, trained = TOKENIZER.decode(corpus.evaluation).split(END)[:-1], training_text(corpus).split(END)[:-1]
    assert sorted(held + trained) == sorted(TEXTS)
    assert len(held) == pytest.approx(20, abs=2)


@pytest.mark.parametrize(
    "content",
    [
        TEXTS + [text.upper() for text in TEXTS] + TEXTS,
        [f"Copy {copy}: {text}" for copy in range(3) for text in TEXTS[:60]],
        [f"{TEXTS[0][:100]} {text}" for text in TEXTS],
        ["\n".join(TEXTS[:40] * 3)],
        [TEXTS[0]],
    ],
    ids=["duplicates", "retitled", "boilerplate", "one text thrice", "one short text"],
)
def test_training_and_evaluation_share_no_passage(tmp_path, content):
    corpus = corpus_of(tmp_path, write_rows(tmp_path / "a.jsonl", content), write_rows(tmp_path / "b.jsonl", content))
    assert SPAN < len(corpus.evaluation) < corpus.size
    assert not spans(corpus.evaluation) & set().union(*(spans(file.read()) for file in corpus.files))


def test_data_that_only_repeats_is_evaluated_on_the_teachers_text(tmp_path):
    source, own = write_rows(tmp_path / "a.jsonl", ["the same again. " * 500]), tmp_path / "own.jsonl"
    with pytest.raises(UserError, match="repeats itself"):
        corpus_of(tmp_path, source)
    corpus = corpus_of(tmp_path, source, write_text=lambda *_: [Path(write_rows(own, TEXTS[:2]))])
    assert TOKENIZER.decode(corpus.evaluation) == TEXTS[0] + END + TEXTS[1] + END


def test_overlap_is_found_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_BLOCK", 64)
    ours, theirs = np.arange(500, dtype=np.int32), np.arange(1000, 1500, dtype=np.int32)
    theirs[40 : 40 + SPAN], theirs[200 : 199 + SPAN] = ours[100 : 100 + SPAN], ours[300 : 299 + SPAN]
    theirs.tofile(tmp_path / "theirs")
    passages, file = SpanIndex(ours), TokenFile(tmp_path / "theirs")
    assert passages.absent_from([file]).tolist() == np.delete(ours, range(100, 100 + SPAN)).tolist()
    assert np.concatenate(list(passages.removed_from(file))).tolist() == np.delete(theirs, range(40, 88)).tolist()


def test_a_later_run_holds_out_nothing_that_an_earlier_one_trained_on(tmp_path):
    first = corpus_of(tmp_path, write_rows(tmp_path / "a.jsonl", TEXTS[:150]))
    second = corpus_of(tmp_path, write_rows(tmp_path / "b.jsonl", TEXTS[7:]), seed=1)
    assert len(second.evaluation) > 1000
    assert not spans(second.evaluation) & spans(first.files[0].read())


def test_a_small_budget_samples_all_of_a_sorted_file_and_tokenises_little(tmp_path, monkeypatch):
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    monkeypatch.setattr(data, "HELD_OUT_TOKENS", 1000)
    monkeypatch.setattr(pool, "RUN", 1)
    source = write_rows(tmp_path / "a.jsonl", [f"{i} {prose(i, 20)}" for i in range(4000)])
    rows = training_text(corpus_of(tmp_path, source, tokens=1000)).split(END)[:-1]
    assert {int(row.split()[0]) // 1000 for row in rows} == {0, 1, 2, 3}
    assert len(encoded) < 400


def test_sources_mix_by_weight_or_else_by_size(tmp_path):
    digits = write_rows(tmp_path / "a.jsonl", [prose(i, letters="0123456789") for i in range(20)])
    letters = write_rows(tmp_path / "b.jsonl", TEXTS[:180])
    for sources, share in [((digits, letters), 0.1), ((f"{digits}:3", letters), 0.75)]:
        corpus = corpus_of(tmp_path, *sources)
        slices = [TOKENIZER.decode(corpus.read(start, 12)) for start in range(0, corpus.size, 200)]
        assert np.mean([any(map(str.isdigit, text)) for text in slices]) == pytest.approx(share, abs=0.02)


def test_the_summary_says_what_was_read_skipped_and_repeated(tmp_path, capsys):
    source = write_rows(tmp_path / "a.jsonl", ["\x1b[2J[red]first", *TEXTS[:30], TEXTS[3], ""])
    corpus = corpus_of(tmp_path, source, tokens=30_000)
    said = capsys.readouterr().err
    assert f"a.jsonl: 33 rows (text), {corpus.size / 1000:.1f}K tokens taken." in said.replace("9K", "9.0K")
    assert f"repeated {30_000 / corpus.size:.1f} times" in said
    assert "Skipped 1 row: duplicate" in said
    assert f"Skipped 1 row: empty (first: {source}, line 33)" in said
    assert "Sample: \\x1b[2J[red]first" in said


def test_a_corpus_is_made_once_and_its_fingerprint_follows_the_content(tmp_path, monkeypatch):
    source = write_rows(tmp_path / "a.jsonl", TEXTS[:50])
    first = corpus_of(tmp_path, source)
    with monkeypatch.context() as patch:
        patch.delattr(data, "_build")
        assert corpus_of(tmp_path, source).summary == first.summary
    os.utime(source, (0, 0))
    touched = corpus_of(tmp_path, source)
    assert (touched.fingerprint, touched.evaluation.tolist()) == (first.fingerprint, first.evaluation.tolist())
    write_rows(source, TEXTS[:51])
    assert corpus_of(tmp_path, source).fingerprint != first.fingerprint


def test_conversations_go_through_the_template_or_do_without():
    turns = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U"},
        {"role": "assistant", "content": "A"},
    ]
    tokenizer = make_tokenizer()
    tail = "U<|end|>\n<|start|>assistant\nA<|end|>\n"
    assert Encoder(tokenizer).render(turns) == "<|start|>system\nS<|end|>\n<|start|>user\n" + tail
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    assert Encoder(tokenizer).render(turns) == "<|start|>user\nS\n\n" + tail
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert Encoder(tokenizer).render(turns) == "2025-01-15"
    tokenizer.chat_template = None
    assert Encoder(tokenizer).render(turns) == "System: S\n\nUser: U\n\nAssistant: A"


def test_evaluation_takes_all_of_new_text_in_order_and_none_of_the_trained(tmp_path):
    short = [f"row {i}" for i in range(100)]
    trained = write_rows(tmp_path / "a.jsonl", short + TEXTS[:100])
    corpus = corpus_of(tmp_path, trained)
    new = write_rows(tmp_path / "b.jsonl", TEXTS[100:])
    assert evaluation_of(tmp_path, new) == END.join(TEXTS[100:]) + END
    assert 5000 <= len(evaluation_of(tmp_path, new, tokens=5000)) < 6000
    held = TOKENIZER.decode(corpus.evaluation)
    assert sorted(evaluation_of(tmp_path, trained).split(END)) == sorted(held.split(END))
    assert evaluation_of(tmp_path) == held
    seen = [text for text in TEXTS[:100] if text not in held]
    assert seen[0] not in evaluation_of(tmp_path, write_rows(tmp_path / "c.jsonl", [TEXTS[150] + seen[0]]))
    with pytest.raises(UserError, match="trained on all of this text"):
        evaluation_of(tmp_path, write_rows(tmp_path / "d.jsonl", seen))


def test_held_out_windows_are_separate_and_evenly_spaced():
    corpus = Corpus(np.arange(100, dtype=np.int32))
    assert corpus.held_out(10, 4)[:, 0].tolist() == [0, 30, 60, 90]
    assert corpus.held_out(33, 9)[:, 0].tolist() == [0, 33, 67]
    assert corpus.held_out(500, 2).shape == (1, 100)
    assert replace(corpus, opening=[7]).held_out(3, 2).tolist() == [[7, 0, 1], [7, 98, 99]]


def test_checking_sources(tmp_path):
    text = write_rows(tmp_path / "a.jsonl", TEXTS[:2])
    body = write_rows(tmp_path / "b.jsonl", [{"body": text} for text in TEXTS[2:9]])
    assert len(corpus_of(tmp_path, text, body, text_field="body").files) == 2
    with pytest.raises(UserError, match='no "bdy" field'):
        check_sources(Recipe(data=(text, text), text_field="bdy"))
    with pytest.raises(UserError, match="Pass --text-field body"):
        check_sources(Recipe(data=(text, body), text_field="bdy"))
    with pytest.raises(UserError, match="only 5 characters"):
        check_sources(Recipe(data=(write_rows(tmp_path / "c.jsonl", ["hello"]),)))


def test_no_source_is_ever_held_in_memory(tmp_path):
    peaks = []
    for rows in (150, 1500):
        source = write_rows(tmp_path / f"{rows}.jsonl", (f"{TEXTS[0] * 20} {i}" for i in range(rows)))
        tracemalloc.start()
        open_evaluation(Recipe(data=(source,)), TOKENIZER, None, tokens=1000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
