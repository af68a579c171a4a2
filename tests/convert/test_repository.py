"""What stands beside the weights: tokenizer, generation config, licence, card and the teacher's own code."""

import ast
import json
import re
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoTokenizer, dynamic_module_utils

from linconvert.common.errors import UserError
from linconvert.convert.card import escape, write_card
from linconvert.convert.load import load_tokenizer
from support.converting import SHAPE_FLAGS, edit_json, linconvert, swap_tiny
from support.tiny import make_tokenizer, save_teacher

CHAT = [{"role": "user", "content": "It's 1984,  isn't it?\n"}]


def test_the_tokenizer_keeps_its_ids_when_the_model_type_chose_its_class(tmp_path):
    folder = save_teacher("qwen2", tmp_path / "teacher")
    edit_json(folder / "tokenizer_config.json", tokenizer_class=None)
    teacher, student = AutoTokenizer.from_pretrained(folder), load_tokenizer(swap_tiny(folder, tmp_path / "out"))
    # Qwen2's class composes accents, and the saved tokenizer.json does not.
    text = "cafe\u0301"
    assert student.encode(text) == teacher.encode(text) != make_tokenizer().encode(text)


def test_every_chat_template_carries_over(teacher, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "terse": "{{ messages[0]['content'] }}"}
    tokenizer.save_pretrained(teacher)
    student = load_tokenizer(swap_tiny(teacher, tmp_path / "out"))
    for name in ("default", "terse"):
        assert student.apply_chat_template(CHAT, chat_template=name) == tokenizer.apply_chat_template(
            CHAT, chat_template=name
        )


def test_the_generation_config_carries_over_without_the_teachers_cache(teacher, tmp_path):
    settings = {"eos_token_id": [2, 7], "temperature": 0.6, "do_sample": False}
    (teacher / "generation_config.json").write_text(json.dumps(settings | {"cache_implementation": "hybrid"}))
    assert json.loads((swap_tiny(teacher, tmp_path / "out") / "generation_config.json").read_text()) == settings
    (teacher / "generation_config.json").unlink()
    assert (
        json.loads((swap_tiny(teacher, tmp_path / "bare") / "generation_config.json").read_text())["eos_token_id"] == 2
    )


@pytest.mark.parametrize("declared_in", ["card", "text"])
def test_llamas_licence_and_attribution(declared_in, teacher, tmp_path):
    heading = "LLAMA 3.2 COMMUNITY LICENSE AGREEMENT" if declared_in == "text" else "Terms"
    files = {"LICENSE.txt": heading, "USE_POLICY.md": "Be good.", "Notice": "An earlier notice."}
    for name, text in (files | {"README.md": "---\nlicense: llama3.2\n---\n" * (declared_in == "card")}).items():
        (teacher / name).write_text(text)
    out = tmp_path / "out"

    assert 'name begin with "Llama"' in linconvert("swap", teacher, "--out", out, *SHAPE_FLAGS).stderr

    assert [(out / name).read_text() for name in ("LICENSE.txt", "USE_POLICY.md")] == [heading, "Be good."]
    notice, card = (out / "NOTICE").read_text(encoding="utf-8"), ModelCard.load(out / "README.md")
    assert notice.startswith("An earlier notice.")
    assert "Llama 3.2 is licensed under the Llama 3.2 Community License, Copyright © Meta Platforms, Inc." in notice
    assert "**Built with Llama**" in card.text
    assert card.data.license == "llama3.2"


def test_a_licence_that_is_only_in_the_card(hub, teacher, tmp_path):
    metadata = "license: other\r\nlicense_name: tiny-1.0\r\nlicense_link: https://example.org/l\r\nlanguage: [no, en]"
    (teacher / "README.md").write_text(f"\ufeff---\r\n{metadata}\r\nextra_gated_prompt: Ask.\r\n---\r\nHello", "utf-8")
    hub.publish("maker/tiny", teacher)
    out = swap_tiny("maker/tiny", tmp_path / "out")
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.license_name, card.data.language) == ("other", "tiny-1.0", ["no", "en"])
    assert card.data.base_model == "maker/tiny"
    assert "extra_gated_prompt" not in card.data
    assert "Built with" not in card.text
    assert "tiny-1.0 (https://example.org/l)" in (out / "NOTICE").read_text()


HOSTILE = '[red]x" + exit() + "``` <img src=x> ![a](b) | *b* \x1b[2J\n# $(id) &lt;'


def test_escaped_text_renders_as_itself():
    (_, inline, _) = MarkdownIt("commonmark").parse(escape(HOSTILE))
    assert [(part.type, part.content) for part in inline.children] == [
        ("text", HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n"))
    ]


def test_names_stay_text_in_the_terminal_the_card_and_the_code(teacher, student, tmp_path):
    (teacher / "README.md").write_text(f"---\n{yaml.safe_dump({'license': HOSTILE + chr(10) + '---' + chr(10)})}---\n")
    edit_json(teacher / "config.json", architectures=[HOSTILE + "ForCausalLM"])
    out = tmp_path / "out"

    shown = linconvert("swap", teacher.rename(tmp_path / HOSTILE), "--out", out, *SHAPE_FLAGS).stderr

    assert "[red]" in shown
    assert "\x1b" not in shown + (out / "NOTICE").read_text()
    assert (out / "modeling_student.py").read_text() == (student / "modeling_student.py").read_text()
    card = ModelCard.load(out / "README.md")
    assert card.data.tags[0] == "linconvert"
    html = MarkdownIt("commonmark").render(card.text)
    assert not re.search("<img|<em>|<a ", html)
    assert html.count("<h1>") == 1
    example = ast.parse(card.text.split("```python\n")[1].split("```")[0])
    calls = {node.func.id for node in ast.walk(example) if isinstance(node, ast.Call)}
    assert calls == {"pipeline", "print", "generate"}


def test_what_the_user_wrote_in_the_card_is_kept(student):
    card = student / "README.md"
    assert "has not been distilled yet" in card.read_text()
    edited = card.read_text().replace("tags:", "datasets: [mine]\ntags:") + "\n## Thanks\n"
    card.write_text(edited.replace("## Use", "## Stale"))
    write_card(student)
    assert card.read_text() == edited
    card.write_text("All my own.")
    write_card(student)
    assert card.read_text() == "All my own."


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_card_that_is_not_utf_8_is_left_alone(encoding, student, tmp_path, capsys):
    content = ((student / "README.md").read_text() + "By Zoë\n").encode(encoding)
    (student / "README.md").write_bytes(content)
    write_card(student)
    write_card(student, stage=shutil.copytree(student, tmp_path / "stage", ignore=shutil.ignore_patterns("*.md")))
    assert (student / "README.md").read_bytes() == (tmp_path / "stage/README.md").read_bytes() == content
    assert "is not UTF-8" in capsys.readouterr().err


def test_a_card_keeps_its_byte_order_mark_and_line_ends(student):
    content = (student / "README.md").read_text().replace("\n", "\r\n").encode("utf-8-sig")
    (student / "README.md").write_bytes(content.replace(b"## Use", b"## Stale"))
    write_card(student)
    assert (student / "README.md").read_bytes() == content


def test_the_card_of_pure_linear_attention_describes_no_window(llama, tmp_path):
    card = (swap_tiny(llama, tmp_path / "out", window=0) / "README.md").read_text().lower()
    assert "pure linear attention" in card
    assert not re.search("window|sinks|held", card)


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """A file that the teacher's own code writes when it is imported."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    return tmp_path / "ran"


def test_a_teachers_tokenizer_code_runs_only_when_trusted_and_is_not_exported(teacher, marker, tmp_path):
    (teacher / "own_tokenizer.py").write_text(f"""
from transformers import TokenizersBackend
open({str(marker)!r}, "w").close()
class Own(TokenizersBackend): ...
""")
    edit_json(
        teacher / "tokenizer_config.json",
        tokenizer_class="Own",
        auto_map={"AutoTokenizer": [None, "own_tokenizer.Own"]},
    )
    with pytest.raises(UserError, match="--trust-remote-code"):
        swap_tiny(teacher, tmp_path / "out")
    assert not marker.exists()

    out = swap_tiny(teacher, tmp_path / "out", trust_remote_code=True)

    assert marker.exists()
    assert not (out / "own_tokenizer.py").exists()
    assert load_tokenizer(out).apply_chat_template(CHAT) == make_tokenizer().apply_chat_template(CHAT)


def test_a_teachers_model_code_is_the_reference_when_trusted(teacher, marker, tmp_path):
    (teacher / "own_model.py").write_text(f"""
from transformers import LlamaForCausalLM
open({str(marker)!r}, "w").close()
class Own(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].self_attn.scaling *= 2
""")
    edit_json(teacher / "config.json", auto_map={"AutoModelForCausalLM": "own_model.Own"})
    assert "which was not run" in linconvert("swap", teacher, "--out", tmp_path / "plain", *SHAPE_FLAGS).stderr
    assert not marker.exists()
    with pytest.raises(UserError, match="layer 1's attention"):
        swap_tiny(teacher, tmp_path / "out", trust_remote_code=True)
    assert marker.exists()


def test_commands_never_run_the_code_in_a_conversions_folder(student):
    for code in student.glob("*.py"):
        code.write_text("raise SystemExit('ran the copy')")
    assert linconvert("chat", student, "--prompt", "Hello", "--max-new-tokens", "2").stdout.endswith("\n")
