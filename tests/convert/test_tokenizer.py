"""Every usual form of tokenizer gives the student the ids that a user of the teacher gets."""

import base64
import io
import json

import pytest
import sentencepiece
from transformers import AutoConfig, AutoTokenizer

from linconvert.convert.config import export_config
from linconvert.convert.families import make_spec
from linconvert.convert.source import Source
from linconvert.convert.tokenizer import teacher_tokenizer, write_tokenizer
from support.converting import edit_json
from support.texts import prose
from support.tiny import SHAPE, teacher_config

TEXT = "two red kites\nover the hill"


def exported(model, out):
    """The tokenizer that a user of the student gets."""
    source = Source.resolve(model)
    config = AutoConfig.from_pretrained(source.folder)
    student = export_config(config, make_spec(config, "gated", **SHAPE), None)
    write_tokenizer(out, teacher_tokenizer(source, config, False), student)
    return AutoTokenizer.from_pretrained(out, config=student)


def test_a_tokenizer_that_transformers_repairs_by_its_id_keeps_its_spaces(hub, teacher, tmp_path, capsys):
    name = "deepseek-ai/DeepSeek-R1-Distill-Llama-Tiny"
    edit_json(teacher / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True)
    hub.publish(name, teacher)
    expected = AutoTokenizer.from_pretrained(name).encode(TEXT)
    assert len(expected) == len(TEXT)
    assert exported(name, tmp_path / "by id").encode(TEXT) == expected
    assert "loses spaces" not in capsys.readouterr().err
    assert exported(teacher, tmp_path / "copy").encode(TEXT) == expected
    # Newer releases of transformers repair a copy too.
    assert ("loses spaces" in capsys.readouterr().err) == (
        AutoTokenizer.from_pretrained(teacher).encode(TEXT) != expected
    )


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_sentencepiece_alone(family, tmp_path):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentences = (prose(i) for i in range(20))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, minloglevel=2, **options)
    teacher_config(family, vocab_size=330).save_pretrained(tmp_path / "teacher")
    (tmp_path / "teacher/tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "teacher/tokenizer_config.json").write_text(json.dumps(settings))
    expected = AutoTokenizer.from_pretrained(tmp_path / "teacher").encode(TEXT)
    tokenizer = exported(tmp_path / "teacher", tmp_path / "out")
    assert tokenizer.encode(TEXT) == expected
    assert tokenizer.decode(expected, skip_special_tokens=True) == TEXT
    assert len(expected) < len(TEXT)


def test_tekken_alone(tmp_path):
    """With mistral_common installed, transformers gives its backend here, and the ids are the same."""
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "[TOOL_CALLS]"]
    specials += ["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[PREFIX]", "[SUFFIX]"]
    ranks = [*(bytes([byte]) for byte in range(256)), b"re", b"red"]
    sizes = {"num_vocab_tokens": 258, "default_vocab_size": 271, "default_num_special_tokens": 13}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v3", **sizes},
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(b).decode(), "token_str": ""} for i, b in enumerate(ranks)
        ],
        "special_tokens": [{"rank": i, "token_str": token, "is_control": True} for i, token in enumerate(specials)],
    }
    teacher_config("mistral").save_pretrained(tmp_path / "teacher")
    (tmp_path / "teacher/tekken.json").write_text(json.dumps(tekken))
    tokenizer = exported(tmp_path / "teacher", tmp_path / "out")
    assert tokenizer.encode("a red") == [1, 13 + ord("a"), 13 + ord(" "), 13 + 257]
    assert tokenizer.eos_token_id == 2


def test_tiktoken_alone(tmp_path):
    ranks = [*(bytes([byte]) for byte in range(256)), b"re", b"red"]
    teacher_config("llama").save_pretrained(tmp_path / "teacher")
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(ranks))
    (tmp_path / "teacher/tokenizer.model").write_text("".join(lines))
    (tmp_path / "teacher/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    assert exported(tmp_path / "teacher", tmp_path / "out").encode("red a") == [257, ord(" "), ord("a")]
