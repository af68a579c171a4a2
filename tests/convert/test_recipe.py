import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from linconvert.common.errors import UserError
from linconvert.common.terminal import plain, say, short_count
from linconvert.convert.recipe import (
    UNSAVED,
    Recipe,
    parse_count,
    read_recipe,
    read_saved_recipe,
    recipe_text,
    with_settings,
    write_recipe,
)
from linconvert.data import Corpus
from linconvert.data.sampler import Sampler
from support.tiny import make_tokenizer

CLEAN = "to: loglinear\nseq_len: 2048\nkeep: 0.1\nkeep_layers: [3, 17]\ndata:\n  - café.txt\n"
MEANT = Recipe(to="loglinear", seq_len=2048, keep=0.1, keep_layers=(3, 17), data=("café.txt",))
AS_JSON = {"to": "loglinear", "seq_len": 2048, "keep": 0.1, "keep_layers": [3, 17], "data": "café.txt"}


def read(tmp_path, content, name="recipe.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("  -", "\t-").replace(": ", ":\t"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace("seq_len", "--Seq-Len").replace("to:", "TO:").replace("loglinear", "Log-Linear"),
        CLEAN.replace("[3, 17]", "3; 17").replace("0.1", "10%").replace("2048", "2,048"),
        f"# Mine\n```yaml\n{CLEAN}```\n",
        json.dumps(AS_JSON, indent="\t"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == MEANT


def test_toml(tmp_path):
    text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in AS_JSON.items())
    assert read(tmp_path, text, "recipe.toml") == MEANT


def test_text_is_not_taken_for_a_number_or_a_truth(tmp_path):
    assert read(tmp_path, "revision: 0123\ntext_field: no") == Recipe(revision="0123", text_field="no")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("hold: 1\nwindwo: 64", r'line 2: unknown key "windwo". Did you mean "window"\?'),
        ("window: 1\nWindow: 2", 'line 2: "window" is set twice'),
        ("window: wide", "line 1: window: 'wide' is not a whole number"),
        ("window: -1", "line 1: window must be at least 0"),
        ("keep: nan", "keep must be between 0 and 1"),
        ("keep: 0,1", "'0,1' is not a number"),
        ("tokens: 64.000", "could mean 64 or 64000"),
        ("to: mamba", "not one of gated, loglinear"),
        ("fact_share: 0.8\nhard_share: 0.25", "add up to more than 1"),
        ("hold: [1, 2]", "expected one value"),
        ("shape:\n  window: 3", "line 1: a recipe has no sections"),
        ("novelty: 1\nformat: 3", "line 2: this recipe has format 3"),
        ("window: [1", "line 1: not valid YAML"),
        ('out: "C:\\U99999999"', "not valid YAML"),
        ("window=3", "line 1: a recipe is made of lines"),
        ("", "empty"),
        ("data: " + "[" * 5000, "nested more than 8 deep"),
        ("#" * 2**21, "larger than the limit"),
        ("a: &a [x, x]\nb: [*a, *a]", "line 2: a recipe has no sections"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_recipe_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_saved_recipe_repeats_the_run_but_not_its_permissions(tmp_path):
    recipe = replace(MEANT, model="a: b #c", revision="null", data=("x,\ty\xa0", "//s/😀", "- z"), priority_slope=1e-5)
    write_recipe(tmp_path / "saved.yaml", replace(recipe, overwrite=True, trust_remote_code=True, push_to_hub="a/b"))
    assert read_recipe(tmp_path / "saved.yaml") == recipe


def test_a_recipe_in_a_download_grants_nothing(tmp_path):
    assert read(tmp_path, "trust_remote_code: true\npush_to_hub: a/b\nhold: 8").trust_remote_code
    assert read_saved_recipe(tmp_path / "recipe.yaml") == Recipe(hold=8)


@pytest.mark.parametrize(
    ("content", "fraction"),
    [
        ("seed: 0", 0.25),
        ("fact_share: 0.8", 0.075),
        ("fact_share: 1\nrepeat_share: 0", 0),
        ("fact_share: 0", 0),
        ("fact_share: 0\nhard_share: 0.5", 0.5),
        ("format: 1\nfact_share: 0.8", 0),
    ],
)
def test_hard_look_ups_take_only_the_room_that_other_sequences_leave(tmp_path, content, fraction):
    recipe = read(tmp_path, content)
    sampler = Sampler.from_recipe(recipe, Corpus(np.empty(0, np.int32)), make_tokenizer(), 512)
    assert sampler.hard_share == pytest.approx(fraction)
    assert read(tmp_path, recipe_text(recipe)) == recipe


def test_only_given_flags_override():
    flags = {"window": 0, "tokens": "64k", "keep_layers": "1,2", "to": None, "data": []}
    assert with_settings(MEANT, flags) == replace(MEANT, window=0, tokens=64_000, keep_layers=(1, 2))
    with pytest.raises(UserError, match="--seq-len must be at least 16"):
        with_settings(MEANT, {"seq_len": 3})


def test_counts():
    spelled = ["64k", "20M", "1.5m", "2e6", "1B", "1,000,000", "20_000", "4096.0", 7]
    assert list(map(parse_count, spelled)) == [64e3, 20e6, 1.5e6, 2e6, 1e9, 1e6, 2e4, 4096, 7]
    assert list(map(short_count, [999, 64_000, 1_234_567])) == ["999", "64K", "1.2M"]
    for bad in ("", "k", "1.5", "1,5M", "-3", "64 kilo"):
        with pytest.raises(UserError):
            parse_count(bad)


def test_outside_text_stays_text_in_the_terminal(capsys):
    say("[bold]a[/x] :smile: \x1b[2J\u202e\nb")
    assert capsys.readouterr() == ("", "[bold]a[/x] :smile: \\x1b[2J\\u202e\nb\n")
    assert plain("one\ntwo three", limit=7) == "one\\ntwo..."


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference/recipes.md").read_text()
    assert [field.name for field in fields(Recipe) if f"`{field.name}`" not in page] == []


_VALUES = st.one_of(
    st.text(max_size=12),
    st.from_regex(r"-?[0-9]{0,25}(\.[0-9]{0,25})?(e[+-]?[0-9]{1,3})?(/[0-9])?[kKmMB%]?(i?B)?", fullmatch=True),
    st.sampled_from(["nan", ".inf", "[]", "[[1]]", "{}", "null", "true", "*a", "&a 1", "!!binary x", "2026-01-01"]),
    st.sampled_from(['"\\ud800"', '"\\0"', "0x" + "f" * 4000, "1" * 5000, "[1, x]", "3::4", "1:2:0", "25%"]),
)
_KEYS = st.sampled_from(["format", "<<", "?", *(field.name for field in fields(Recipe))])


@st.composite
def _recipe_files(draw):
    """Lines of real keys with odd values, in some encoding, with a few bytes spliced in."""
    suffix, sign = draw(st.sampled_from([(".yaml", ": "), (".toml", " = ")]))
    text = "".join(f"{key}{sign}{value}\n" for key, value in draw(st.lists(st.tuples(_KEYS, _VALUES), max_size=2)))
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8", "utf-16", "cp1252"])), "replace")
    place = draw(st.integers(0, len(content)))
    return suffix, content[:place] + draw(st.just(b"") | st.binary(max_size=40)) + content[place:]


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(file=_recipe_files())
def test_any_bytes_give_a_recipe_that_can_be_saved_or_our_error(file, tmp_path_factory):
    folder, (suffix, content) = tmp_path_factory.getbasetemp(), file
    try:
        recipe = read(folder, content, f"any{suffix}")
    except UserError:
        return
    saved = read(folder, recipe_text(recipe), "saved.yaml")
    assert replace(saved, **{name: getattr(recipe, name) for name in UNSAVED}) == recipe
