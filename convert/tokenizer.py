"""The teacher's tokenizer and chat template, carried over so that they give the same token ids."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, write_json
from linconvert.convert.config import parse_config, without_local
from linconvert.convert.contents import is_tokenizer_file
from linconvert.convert.folder import CONFIG, require_converted
from linconvert.convert.source import Source

_SETTINGS = "tokenizer_config.json"
# Whatever tokenizer classes disagree on: leading spaces, digits, contractions, line ends, accents, other scripts.
_PROBES = (
    "The year 1984 wasn't 12,345.67 days long; I'LL SAY so.",
    "  def f(x):\r\n\treturn  x**2 \n\n",
    "cafe\u0301 caf\u00e9 \ufb01n \u4f60\u597d \u043c\u0438\u0440 \U0001f642",
)


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """A conversion's tokenizer."""
    require_converted(folder)
    return _load(folder, parse_config(read_json(folder / CONFIG), str(folder)), str(folder))


def teacher_tokenizer(source: Source, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    for name in source.files:
        if is_tokenizer_file(name) or (trust_remote_code and name.endswith(".py")):
            source.fetch(name)
    if source.has(_SETTINGS) and source.json(_SETTINGS).get("auto_map") and not trust_remote_code:
        raise UserError(f"{source.name} has a tokenizer with code of its own. Pass --trust-remote-code to run it.")
    return _load(source.folder, config, source.name, trust_remote_code)


def _load(folder: Path, config: PreTrainedConfig, name: str, trust: bool = False) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust
        )
    # The tokenizers library raises a bare Exception for a damaged file.
    except Exception as error:
        raise UserError(f"{name} has no tokenizer that loads: {' '.join(str(error).split())}") from error
    # Without its files, a tokenizer class still loads, with nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} has no tokenizer files. Save the tokenizer beside the weights.")
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase, student: PreTrainedConfig) -> None:
    """transformers picks a tokenizer's class by the model type, which the student changes, so check the result."""
    tokenizer.save_pretrained(folder)
    for code in folder.glob("*.py"):
        code.unlink()
    saved = read_json(folder / _SETTINGS)
    settings = without_local(saved) | {key: value for key, value in saved.items() if key.endswith("_token")}
    settings.pop("use_auth_token", None)
    # The generic class takes tokenizer.json as it is, where a named one may rebuild parts of it.
    for tokenizer_class in (saved["tokenizer_class"], "TokenizersBackend"):
        write_json(folder / _SETTINGS, settings | {"tokenizer_class": tokenizer_class})
        try:
            if _behaviour(_load(folder, student, "the export")) == _behaviour(tokenizer):
                return
        except UserError:
            continue
    raise UserError(f"The teacher's {saved['tokenizer_class']} would give other token ids without the teacher's code.")


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    texts = [*_PROBES, " a".join(["", *tokenizer.all_special_tokens[:8]])]
    ids = [tokenizer.encode(text) for text in texts]
    return [ids, tokenizer.decode(ids), tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token_id]
