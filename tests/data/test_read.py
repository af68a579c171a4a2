import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from linconvert.common import text as text_module
from linconvert.common.errors import UserError
from linconvert.data.readers import fields, files
from linconvert.data.readers.hub import HubData
from linconvert.data.sources import Tally, parse_source, read_source
from support.texts import prose, write_rows

TEXTS = ["Café, and “other” things.", 'He said "yes"; then left.\nA second line.', "Müller paid 12 €"]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Add these.\n\n1 2"}, {"role": "assistant", "content": "3"}]


def table(delimiter=",", header=("id", "text"), rows=None):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(rows or enumerate(TEXTS))])
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def contents(source, text_field=None, tally=None, **options):
    return [p.content for p in read_source(parse_source(str(source)), tally or Tally(), text_field, **options)]


@pytest.fixture
def read(tmp_path):
    def read(name, content, text_field=None, tally=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return contents(tmp_path / name, text_field, tally)

    return read


FORMATS = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "pretty.JSON": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "fenced.json": f"```json\n// mine\n{json.dumps(ROWS, indent=2)}\n```",
    "fenced.jsonl": f"```\n# mine\n{LINES}```",
    "case.jsonl": LINES.replace('"text"', '" Text"'),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.csv": "sep=;\n" + table(";", ("ID", "TEXT")),
    "title.csv": "Text\nExported on Monday, by hand\n\n" + table(),
    "single.csv": table(";", ["text"], [[text] for text in TEXTS]),
    "joined.csv": table(rows=[(0, TEXTS[0]), ("", ""), ("id", "text"), (1, TEXTS[1]), (2, TEXTS[2])]),
}
SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_format_gives_the_same_text_however_it_was_saved(read, saving):
    for name, content in FORMATS.items():
        assert read(name, SAVINGS[saving](content)) == TEXTS, name
    assert read("a.md", SAVINGS[saving]("  " + "\n\n".join(TEXTS))) == ["  " + "\n\n".join(TEXTS)]


@pytest.mark.parametrize("chunk", range(41, 49))
def test_nothing_depends_on_where_a_chunk_ends(read, monkeypatch, chunk):
    monkeypatch.setattr(text_module, "CHUNK", chunk)
    for name, content in FORMATS.items():
        for saving in ("clean", "crlf", "utf-16", "windows-1252"):
            assert read(name, SAVINGS[saving](content)) == TEXTS, (name, saving)


@pytest.mark.parametrize(
    ("suffix", "compress"), [("gz", gzip.compress), ("zst", zstd), ("bz2", bz2.compress), ("xz", lzma.compress)]
)
def test_compressed_files_whole_joined_and_cut_short(read, suffix, compress):
    assert read(f"a.csv.{suffix}", compress(table().encode("utf-16"))) == TEXTS
    assert read("misnamed.jsonl", compress(LINES.encode()) * 2) == TEXTS * 2
    with pytest.raises(UserError, match="cut short"):
        read(f"a.txt.{suffix}", compress(prose(0, 500).encode())[:-40])


def test_parquet(read):
    assert read("a.parquet", parquet([{"Text": text, "image": b"\xff"} for text in TEXTS])) == TEXTS
    assert read("chat.parquet", parquet([{"messages": CHAT}])) == [CHAT]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        CHAT,
        {"Conversations": [{"From": "human", "Value": CHAT[0]["content"]}, {"from": "GPT", "value": "3"}]},
        {"instruction": "Add these.", "input": "1 2", "output": 3, "text": "### Instruction: Add these."},
        {"instruction": "Add these.", "context": "1 2", "response": "3"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"messages": [CHAT[0], {"role": "assistant", "content": [{"type": "image"}, {"type": "text", "text": "3"}]}]},
        {"messages": json.dumps(CHAT)},
    ],
)
def test_conversations(read, row):
    assert read("a.jsonl", f"{json.dumps(row)}\n" * 2) == [CHAT] * 2


def test_text_field(read):
    assert read("a.csv", table(header=("id", "Body Text")), "body_text") == TEXTS
    assert read("a.jsonl", '{"text": "no", "post": {"body": "yes \\ud83d"}}', "post.body") == ["yes ?"]


def test_quotes_in_a_raw_tsv_are_text(read):
    assert read("a.tsv", 'id\ttext\n1\t"Go," she said\n2\t5" wide\n') == ['"Go," she said', '5" wide']


def test_a_long_text_comes_in_pieces_that_join_up(tmp_path):
    text = "\n\n".join(prose(i) for i in range(1000))
    (tmp_path / "a.txt").write_text(text)
    for path in (tmp_path / "a.txt", write_rows(tmp_path / "a.jsonl", [text])):
        passages = list(read_source(parse_source(str(path)), tally := Tally(), None))
        assert "".join(passage.content for passage in passages) == text
        assert [(p.first, p.last) for p in passages] == [(True, False), (False, False), (False, True)]
        assert tally.rows == 1
        assert max(len(passage.content) for passage in passages) <= files.PIECE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "notes.jsonl",
            '\n{"id": "1", "body": "some text"}',
            r'notes.jsonl, line 2: no "text" or "messages" field \(found "id", "body"\). Pass --text-field body\.$',
        ),
        ("a.jsonl", LINES + '{"text": "cut', r"line 4: not valid JSON \(unterminated string\)"),
        ("a.jsonl", '{"a\\nb": 5}', r'found "a\\nb"'),
        ("a.jsonl", '{"text": 5}', "line 1: not text"),
        ("a.jsonl", '{"messages": ["a", {}]}', 'line 1: a message without "role"'),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": ', "line 3: not valid JSON"),
        ("a.csv", "Title\nid,body\n1,a", r'line 2: no "text" or "messages" field \(found "id", "body"\)'),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", r"line 3: not as many cells as the header \(3 against 2\)"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n3,more\n', "line 3: a quote is not closed"),
        ("a.csv", "text,Text\na,b\n", 'line 1: two columns are named "text"'),
        ("a.txt", "été\n".encode() + "\nété".encode("cp1252"), "line 3: byte 0xe9 is not UTF-8"),
        ("a.txt", "Привет, как дела".encode("cp1251"), "line 1: .* Save it as UTF-8"),
        ("a.txt", "日本語のテキストです".encode("shift_jis"), "line 1: .* Save it as UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "not a text file"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.parquet", parquet(ROWS)[:-9], "not a readable Parquet file"),
        ("a.jsonl", '{"text": " "}\n{"text": null}', "no text in it"),
        ("a.csv", "", "no text in it"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "line 1: nested more than 100 deep"),
        ("a.json", "[" * 200_000, "line 1: nested more than 100 deep"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_cannot_be_read_is_refused_with_its_place_and_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.json", '[\n"'), ("a.csv", 'text\n"')]
)
def test_a_row_beyond_the_limit_is_refused_before_its_end_is_read(read, monkeypatch, name, start):
    monkeypatch.setattr(fields, "MAX_ROW", 10_000)
    monkeypatch.setattr(text_module, "CHUNK", 1000)
    damaged_at_its_end = gzip.compress((start + prose(0, 40_000)).encode())[:-20]
    with pytest.raises(UserError, match="line 2: a row of more than 10,000 characters"):
        read(name, damaged_at_its_end)


def test_a_few_bad_rows_are_skipped_and_counted(read):
    assert read("a.jsonl", LINES * 9 + '{"text": ""}\n{oops\n{"id": 1}\n', tally=(tally := Tally())) == TEXTS * 9
    assert tally.rows == 30
    assert tally.skipped == {"empty": 1, "not valid JSON": 1, 'no "text" or "messages" field': 1}
    assert tally.first_skipped["not valid JSON"].endswith("a.jsonl, line 29")


def test_folders_and_patterns(tmp_path):
    written = {
        "b/2.md": b"two",
        "a [1].txt": b"one",
        "logo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01",
        "info.json": b'{"size": 3}',
        ".git/HEAD": b"hidden",
        "model/README.md": b"a conversion",
        "model/.linconvert/lock": b"",
    }
    for name, content in written.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert contents(tmp_path, tally=(tally := Tally())) == ["one", "two"]
    assert len(tally.skipped_files) == 4
    assert contents(tmp_path / "**" / "2.*") == ["two"]
    assert contents(tmp_path / "a [1].txt") == ["one"]


def test_a_limit_is_shared_among_files(tmp_path):
    for letter in "abc":
        write_rows(tmp_path / f"{letter}.jsonl", [letter * 10_000] * 300)
    tally = Tally()
    letters = [text[0] for text in contents(tmp_path, tally=tally, limit=4_500_000)]
    assert [letters.count(letter) for letter in "abc"] == pytest.approx([150] * 3, abs=2)
    assert not tally.complete


def test_source_names(tmp_path):
    for name in ("a.txt", "b:2"):
        (tmp_path / name).write_text("x")
    assert parse_source(f"{tmp_path}/a.txt:0.5").weight == 0.5
    assert parse_source(f"{tmp_path}/b:2").weight is None
    assert parse_source("owner/name").hub == HubData("owner/name", None, None, None)
    assert parse_source("owner/name::test").hub == HubData("owner/name", None, None, "test")
    source = parse_source("owner/name@v2:20231101.en:train:3")
    assert (source.hub, source.weight) == (HubData("owner/name", "v2", "20231101.en", "train"), 3)
    for name in ("nowhere/train.jsonl", "nowhere", f"{tmp_path}/*.csv", f"{tmp_path}/a.txt:0", ""):
        with pytest.raises(UserError, match="--data"):
            parse_source(name)
