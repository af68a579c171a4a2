"""Files as people have them give the clean file's text, or a message that names the cause."""

import gzip
import json
import os
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from linconvert.common.errors import UserError
from linconvert.convert.recipe import Recipe
from linconvert.data import open_corpus, open_evaluation
from linconvert.data.sampler import Sampler
from linconvert.data.tokens import Encoder
from support.texts import prose, read_documents, write_rows
from support.tiny import make_tokenizer

TEXTS = [prose(i, 12) for i in range(40)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def tsv(texts):
    return "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))


@pytest.mark.parametrize("name", ["a.jsonlines", "a.jl", "a.jsonl.1", "a.jsonl-00000-of-00002", "a.log", "a.csv", "a"])
def test_json_lines_under_any_name(name, tmp_path):
    (tmp_path / name).write_bytes(LINES)
    (tmp_path / f"{name} (1).gz").write_bytes(gzip.compress(LINES))
    assert read_documents(tmp_path / name) == read_documents(tmp_path / f"{name} (1).gz") == (TEXTS, "")


@pytest.mark.parametrize(("start", "skips"), [(b"# Export\n", False), (b"```json\n", False), (b'of a row"}\n', True)])
def test_json_lines_under_another_name_need_not_start_with_a_row(start, skips, tmp_path):
    (tmp_path / "a.txt").write_bytes(start + LINES)
    documents, told = read_documents(tmp_path / "a.txt")
    assert (documents, "not valid JSON" in told) == (TEXTS, skips)


@pytest.mark.parametrize("at", [0, 20])
def test_a_cut_row_among_bare_conversations_with_any_keys(at, tmp_path):
    lines = [json.dumps([{"speaker": "user", "text": text}]) for text in TEXTS]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:at], '[{"spe', *lines[at:]]))
    documents, told = read_documents(tmp_path / "a.jsonl")
    assert documents == [[{"role": "user", "content": text}] for text in TEXTS]
    assert f"line {at + 1}" in told


@pytest.mark.parametrize("name", ["a.tsv.bak", "a.csv (2)", "unicode text.txt"])
def test_a_table_under_another_name(name, tmp_path):
    (tmp_path / name).write_text(tsv(TEXTS), encoding="utf-16")
    assert read_documents(tmp_path / name) == (TEXTS, "")


def test_missing_values_in_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("instruction,input,output\nWhy?,NaN,So.\nWhy?,NA,So.\n")
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    assert read_documents(tmp_path / "a.csv") == ([chat, chat], "")


@pytest.mark.parametrize(("opens", "closes"), [(5, 25), (5, None), (None, 5), (600, 620), (600, None)])
def test_stray_quotes_in_a_tsv_are_text(opens, closes, tmp_path):
    texts = ['"' * (i == opens) + f"row {i}" + '"' * (i == closes) for i in range(700)]
    (tmp_path / "a.tsv").write_text(tsv(texts))
    assert read_documents(tmp_path / "a.tsv") == (texts, "")


def test_lines_that_quotes_join_in_a_single_column_are_reported(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"one\ntwo"\nthree\n')
    documents, told = read_documents(tmp_path / "a.tsv")
    assert documents == ["one\ntwo", "three"]
    assert "between quotes" in told


def test_all_of_a_folder_is_read_or_named(tmp_path):
    folder, disk = tmp_path / "data", tmp_path / "disk"
    for path in (folder / "model/.linconvert", disk):
        path.mkdir(parents=True)
    write_rows(folder / "a.jsonl", TEXTS[:2])
    write_rows(disk / "b.jsonl", TEXTS[2:])
    write_rows(folder / ".notes.jsonl", ["hidden"])
    (folder / "empty.csv").touch()
    for name, target in {"books": disk, "same books": disk, "loop": folder, "gone.jsonl": tmp_path / "away"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    documents, told = read_documents(folder)
    assert documents == TEXTS
    causes = {".notes.jsonl": "hidden", "empty.csv": "no rows", "model": "a conversion", "pipe": "not a regular file"}
    causes["gone.jsonl"] = "a link that leads nowhere"
    assert sorted(told.splitlines()) == sorted(f"Skipped {folder / name}: {cause}." for name, cause in causes.items())


def test_data_sets_saved_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": range(len(TEXTS)), "text": TEXTS})
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    assert read_documents(tmp_path / "one") == (TEXTS, "")
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "splits")
    (tmp_path / "splits/train/README.md").write_text("About these rows.")
    documents, told = read_documents(tmp_path / "splits")
    assert documents == TEXTS
    assert "test: outside the train split" in told
    assert "README.md: not among the rows" in told
    assert read_documents(tmp_path / "splits/test") == (TEXTS[:1], "")


def test_tokens_beyond_the_embeddings_are_left_out_and_named(tmp_path):
    tokenizer = make_tokenizer()
    size = len(tokenizer)
    tokenizer.add_tokens(["<picture>", "is"])
    recipe = Recipe(data=(write_rows(tmp_path / "a.jsonl", [f"{text} <picture>." for text in TEXTS]),))
    corpus = open_corpus(recipe, tokenizer, tmp_path / "work", 2000, length=64, vocab_size=size)
    evaluation = open_evaluation(recipe, tokenizer, None, vocab_size=size)
    for opened in (corpus, evaluation):
        assert "no embedding for, such as <picture>" in "".join(opened.summary)
        assert opened.evaluation.max() < size
    assert Sampler(corpus, tokenizer, 0, vocab_size=size).batch(0, 512, 8)[0].max() < size


@pytest.mark.parametrize("name", ["corpus.json", "train-0.tokens", "held-out.tokens"])
def test_damaged_tokens_are_refused_and_can_be_made_again(name, tmp_path):
    arguments = Recipe(data=(write_rows(tmp_path / "a.jsonl", TEXTS),)), make_tokenizer(), tmp_path / "work", 2000
    # The value that format 1 checkpoints hold for this text.
    assert open_corpus(*arguments, length=64).fingerprint == "282c1a75ef0ec1e1"
    next(tmp_path.glob(f"work/corpus/*/{name}")).write_bytes(b"")
    with pytest.raises(UserError, match="Delete that folder"):
        open_corpus(*arguments, length=64)


def _arrow(write):
    sink = pyarrow.BufferOutputStream()
    write(pyarrow.table({"text": TEXTS[:4]}), sink)
    return sink.getvalue().to_pybytes()


def _arrow_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


SAMPLES = {
    "a.jsonl": LINES[:400] + b'\n[{"role": "user", "content": "a"}]\n',
    "a.json": json.dumps({"data": [{"instruction": "a", "output": "b", "history": [["c", "d"]]}]}, indent=1).encode(),
    "a.csv": b'id,text\n1,"a ""b""\nc"\n2,d\n',
    "a.tsv": tsv(TEXTS[:3]).encode(),
    "a.txt": "Café\n".encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES[:400], mtime=0),
    "a.parquet": _arrow(pyarrow.parquet.write_table),
    "a.arrow": _arrow(_arrow_stream),
}
_WORDS = (
    "text messages conversations role content from value user assistant tool system tool_calls function name arguments "
    "type tool_use tool_result instruction input output prompt completion history tools thinking function_call data 0"
)
_words = st.sampled_from(_WORDS.split())
_leaves = st.none() | st.booleans() | st.integers() | st.floats() | _words | st.text(st.characters(), max_size=4)
_values = st.recursive(
    _leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_words, inner), max_leaves=9
)
_turns = st.builds(lambda role, more: {"role": role, "content": "a"} | more, _words, st.dictionaries(_words, _values))
_rows = _values | st.builds(lambda turns, more: more | {"messages": turns}, st.lists(_turns, max_size=2), _turns)
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
ENCODER = Encoder(make_tokenizer())


def assert_rows_or_our_error(path):
    with suppress(UserError):
        documents, _ = read_documents(path)
        assert documents
        assert all(ENCODER.encode([text if isinstance(text, str) else ENCODER.render(text) for text in documents]))


@pytest.mark.parametrize("name", SAMPLES)
@settings(seeded, max_examples=60)
@given(edits=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9) | st.just(9999), st.binary(max_size=12))))
def test_any_bytes_give_rows_or_our_error(name, tmp_path, edits):
    content = bytearray(SAMPLES[name])
    for place, removed, inserted in edits:
        start = place * len(content) // 1000
        content[start : start + (removed or len(inserted))] = inserted
    (tmp_path / name).write_bytes(content)
    assert_rows_or_our_error(tmp_path / name)


@settings(seeded, max_examples=200)
@given(row=_rows)
def test_any_json_gives_rows_or_our_error(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert_rows_or_our_error(tmp_path / "a.jsonl")
