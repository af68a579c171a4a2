"""Conversations keep every turn, in whatever layout they come and whatever the teacher's template knows."""

import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from linconvert.convert.recipe import Recipe
from linconvert.data import open_corpus
from linconvert.data.readers.files import PIECE
from linconvert.data.tokens import Encoder
from support.texts import prose, read_documents, write_rows
from support.tiny import make_tokenizer


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, REPLY = turn("user", "Weather?"), turn("assistant", "Cold.")
EARLIER = [turn("user", "Hi"), turn("assistant", "Hello")]
FUNCTION = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL = turn("assistant", "", tool_calls=[{"type": "function", "function": FUNCTION}])
WITH_CALL = [ASK, CALL, turn("tool", "5 C"), REPLY]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside."}}]
OPENAI = FUNCTION | {"arguments": '{"city": "Oslo"}'}


def read_row(tmp_path, row):
    (document,), told = read_documents(write_rows(tmp_path / "a.jsonl", [row]))
    return document, told


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (turn("assistant", None, toolCalls=[FUNCTION]), CALL),
        (turn("assistant", None, function_calls="weather('Oslo')"), turn("assistant", "weather('Oslo')")),
        (turn("assistant", None, refusal="No."), turn("assistant", "No.")),
        (turn("tool", [{"city": "Oslo", "text": "cold"}, 5]), turn("tool", '[{"city": "Oslo", "text": "cold"}, 5]')),
    ],
)
def test_a_turn_that_has_no_plain_content_is_kept(given, expected, tmp_path):
    assert read_row(tmp_path, {"messages": [ASK, given]}) == ([ASK, expected], "")


def test_the_fields_beside_a_conversation_belong_to_it(tmp_path):
    assert read_row(tmp_path, {"history": [["Hi", "Hello"]], "messages": [ASK, REPLY]}) == ([*EARLIER, ASK, REPLY], "")
    exchange = {"instruction": "a", "input": "b", "context": "c", "response": "Cold."}
    assert read_row(tmp_path, exchange) == ([turn("user", "a\n\nb\n\nc"), REPLY], "")


@pytest.mark.parametrize(
    "turns",
    [
        [turn("assistant", None, tool_calls=[{"type": "function", "function": OPENAI}]), turn("tool", "5 C")],
        [{"role": "assistant", "function_call": OPENAI}, turn("function", "5 C")],
        [turn("assistant", "", tool_calls=json.dumps([FUNCTION])), turn("ipython", "5 C")],
        [{"from": "function_call", "value": json.dumps(FUNCTION)}, {"from": "observation", "value": "5 C"}],
        [
            turn("assistant", [{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]),
            turn("user", [{"type": "tool_result", "content": [{"type": "text", "text": "5 C"}]}]),
        ],
    ],
    ids=["openai", "older openai", "in a cell", "sharegpt", "content parts"],
)
def test_tool_calls_in_every_layout(turns, tmp_path):
    assert read_row(tmp_path, {"messages": [ASK, *turns, REPLY]}) == (WITH_CALL, "")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Weather?", "input": math.nan, "output": "Cold.", "system": math.nan}, [ASK, REPLY]),
        ({"instruction": "", "input": "Weather?", "output": "Cold."}, [ASK, REPLY]),
        ({"instruction": "Weather?", "context": "Now", "output": "Cold."}, [turn("user", "Weather?\n\nNow"), REPLY]),
        ({"instruction": "Weather?", "output": "Cold.", "history": [["Hi", "Hello"]]}, [*EARLIER, ASK, REPLY]),
        ({"prompt": "Weather?", "response": "Cold.", "history": json.dumps(EARLIER)}, [*EARLIER, ASK, REPLY]),
        ({"prompt": [*EARLIER, ASK], "completion": "Cold."}, [*EARLIER, ASK, REPLY]),
        ({"prompt": "Weather?", "completion": [REPLY]}, [ASK, REPLY]),
        ({"messages": [turn("Human", "Weather?"), turn("AI", "Cold.")]}, [ASK, REPLY]),
        ({"messages": [{"type": "human", "content": "Weather?"}, {"type": "ai", "content": "Cold."}]}, [ASK, REPLY]),
        ({"messages": [ASK, {"role": "model", "parts": [{"text": "Cold."}]}]}, [ASK, REPLY]),
        ({"messages": [turn("developer", "Be brief."), ASK]}, [turn("system", "Be brief."), ASK]),
        ({"messages": [ASK], "system_prompt": "Be brief."}, [turn("system", "Be brief."), ASK]),
        ({"messages": [ASK, turn("assistant", 0)]}, [ASK, turn("assistant", "0")]),
        ({"messages": [ASK, REPLY | {"thinking": "Hm."}]}, [ASK, turn("assistant", "<think>\nHm.\n</think>\n\nCold.")]),
        ({"messages": [ASK, REPLY], "tools": json.dumps(TOOLS)}, [ASK | {"tools": TOOLS}, REPLY]),
    ],
)
def test_every_part_of_a_row_is_read_from_json_and_parquet(row, expected, tmp_path):
    assert read_row(tmp_path, row) == (expected, "")
    if not isinstance(row.get("messages", [ASK])[-1].get("content"), int):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
        assert read_documents(tmp_path / "a.parquet") == ([expected], "")


def test_what_cannot_be_used_of_a_conversation_is_named(tmp_path):
    document, told = read_row(tmp_path, [turn("user", [{"type": "image_url"}, "Weather?"]), turn("Narrator", "Cold.")])
    assert document == [ASK, turn("narrator", "Cold.")]
    assert '"image_url"' in told
    assert 'unknown role "narrator"' in told


@pytest.mark.parametrize("place", [0, 1, 15, 30])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_one_cut_row_among_bare_message_lists_is_skipped(name, place, tmp_path):
    lines = [json.dumps([ASK, REPLY])] * 30
    lines.insert(place, '[{"role": "user", "cont')
    (tmp_path / name).write_text("\n".join(lines))
    documents, told = read_documents(tmp_path / name)
    assert documents == [[ASK, REPLY]] * 30
    assert f"line {place + 1})" in told


def test_arrays_are_not_taken_for_lines(tmp_path):
    for text in (f"[{json.dumps(ASK)},\n{json.dumps(REPLY)}]", json.dumps([[ASK, REPLY]], indent=1)):
        (tmp_path / "a.json").write_text(text)
        assert read_documents(tmp_path / "a.json") == ([[ASK, REPLY]], "")
    (tmp_path / "a.json").write_text(json.dumps([{"content": "one"}, {"content": "two"}]))
    assert read_documents(tmp_path / "a.json") == (["one", "two"], "")


def test_tools_go_through_a_template_that_knows_them_and_else_into_the_text():
    chat, tokenizer = [ASK | {"tools": TOOLS}, *WITH_CALL[1:]], make_tokenizer()
    tokenizer.chat_template = (
        "{{ tools[0].function.description }}{% for m in messages %}|{{ m.content }}"
        "{% for call in m.tool_calls %}CALL {{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    assert Encoder(tokenizer).render(chat) == 'Looks outside.|Weather?|CALL {"city": "Oslo"}|5 C|Cold.'
    only_two_roles = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}|{% endfor %}"
    for tokenizer.chat_template in (make_tokenizer().chat_template, only_two_roles, None):
        text = Encoder(tokenizer).render(chat)
        places = [text.index(part) for part in ("Looks outside.", "Weather?", json.dumps(FUNCTION), "5 C", "Cold.")]
        assert places == sorted(places)


@pytest.mark.parametrize("turns", [2, 20_000])
def test_a_long_conversation_is_tokenised_in_pieces(turns, tmp_path, monkeypatch):
    sizes, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts))
    chat = [turn(("user", "assistant")[i % 2], prose(i, 60_000 // turns)) for i in range(turns)]
    recipe = Recipe(data=(write_rows(tmp_path / "a.jsonl", [chat]),))
    assert open_corpus(recipe, make_tokenizer(), tmp_path / "work", 2000, length=64).size >= 2000
    assert max(sizes) <= PIECE
