"""The teacher's tokenizer and chat template, carried over so that they give the same token ids."""

from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, cast

from jinja2 import TemplateSyntaxError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, TokenizersBackend
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, write_json
from linconvert.common.terminal import warn
from linconvert.convert.config import parse_config, without_local
from linconvert.convert.contents import is_tokenizer_file
from linconvert.convert.folder import CONFIG, require_converted
from linconvert.convert.source import Source

_SETTINGS, _VOCABULARY, _TEKKEN = "tokenizer_config.json", "tokenizer.json", "tekken.json"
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


def require_tokenizer(folder: Path) -> None:
    """Refuses a folder whose tokenizer or chat template is missing or damaged."""
    if not (folder / _SETTINGS).is_file():
        raise UserError(f"{folder} has no tokenizer: {_SETTINGS} is missing. Restore the tokenizer's files.")
    tokenizer = _load(folder, parse_config(read_json(folder / CONFIG), str(folder)), str(folder))
    if (folder / "chat_template.jinja").is_file() and not tokenizer.chat_template:
        raise UserError(f"The chat template in {folder} is empty. Restore chat_template.jinja, or delete it.")
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise UserError(f"The chat template in {folder} is damaged at line {error.lineno}: {error.message}") from error
    except Exception:
        return  # There may be no template, and a sound one may raise anything at a conversation that it dislikes.


def teacher_tokenizer(source: Source, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """The tokenizer that `AutoTokenizer.from_pretrained` gives a user of the teacher, in a form that can be saved."""
    for name in source.files:
        if is_tokenizer_file(name) or (trust_remote_code and name.endswith(".py")):
            source.fetch(name)
    if source.has(_SETTINGS) and source.json(_SETTINGS).get("auto_map") and not trust_remote_code:
        raise UserError(f"{source.name} has a tokenizer with code of its own. Pass --trust-remote-code to run it.")
    # transformers chooses the class by the published config, and repairs some tokenizers by the model's Hub id.
    with suppress(Exception):
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    config = copy(config)
    config.name_or_path = source.id or str(source.folder)
    tokenizer = _load(source.folder, config, source.name, trust_remote_code)
    if source.has(_VOCABULARY) and not _keeps_spaces(tokenizer):
        return _as_stored(source, tokenizer)
    return tokenizer


def _as_stored(source: Source, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """For a copy of a model that transformers repairs only under its own id: tokenizer.json as it is, if it works."""
    stored: PreTrainedTokenizerBase = TokenizersBackend.from_pretrained(source.folder)
    if not _keeps_spaces(stored):
        return tokenizer
    warn(f"As a {type(tokenizer).__name__}, {source.name}'s tokenizer loses spaces, so {_VOCABULARY} is used as it is.")
    return stored


def _keeps_spaces(tokenizer: PreTrainedTokenizerBase) -> bool:
    text = "two red kites"
    return text in tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))


def _from_tekken(folder: Path, loaded: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """mistral_common's tokenizer cannot be saved for plain transformers, so its file is converted."""
    template = read_json(folder / _SETTINGS).get("chat_template") if (folder / _SETTINGS).is_file() else None
    tokenizer: Any = convert_tekken_tokenizer(str(folder / _TEKKEN), template if isinstance(template, str) else None)
    # Mistral's models expect it, and the conversion leaves it out.
    tokenizer.add_bos_token = True
    for text in _PROBES:
        if tokenizer.encode(text, add_special_tokens=False) != loaded.encode(text, add_special_tokens=False):
            raise ValueError(f"{_TEKKEN} gives other token ids once it is converted")
    return cast(PreTrainedTokenizerBase, tokenizer)


def _load(folder: Path, config: PreTrainedConfig, name: str, trust: bool = False) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust
        )
        only_tekken = (folder / _TEKKEN).is_file() and not (folder / _VOCABULARY).is_file()
        if only_tekken or type(tokenizer).__name__ == "MistralCommonBackend":
            tokenizer = _from_tekken(folder, tokenizer)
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
    # An engine with mistral_common would prefer a tekken.json to the file that is checked here.
    for path in (*folder.glob("*.py"), *folder.glob(_TEKKEN)):
        path.unlink()
    saved = read_json(folder / _SETTINGS)
    settings = without_local(saved)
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
    """All that must be the same after saving."""
    texts = [*_PROBES, " a".join(["", *tokenizer.all_special_tokens[:8]])]
    ids = [tokenizer.encode(text) for text in texts]
    return [ids, tokenizer.decode(ids), tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token_id]
