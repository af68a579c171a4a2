"""A tokenizer as GGUF metadata. llama.cpp has no general tokenizer: it must be told which of its own this is."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from linconvert.common.errors import UserError
from linconvert.convert.targets.host import Fields

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+@|{_LEAD}{_UPPER}+{_LOWER}*@|#| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
# llama.cpp's pre-tokenizers by name, as the patterns that split a text in turn.
_PRE_TOKENIZERS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "tekken": [_CASED.replace("@", "").replace("#", r"\p{N}")],
    "gpt-4o": [_CASED.replace("@", f"{_CONTRACTIONS}?").replace("#", r"\p{N}{1,3}")],
}
_PROBE = "I'LL say it's 1234567 or  89.5,\n\n  camelCase HTTPServer (x)!\r\n/a \t cafe\u0301 \u4f60\u597d \U0001f642  "
# llama.cpp needs at least one merge. This one is of the byte 0xFF, which UTF-8 never has.
_NO_MERGE = "\u00ff \u00ff"


def gguf_vocabulary(tokenizer: Any, size: int, end_tokens: list[int]) -> Fields:
    """The "tokenizer." keys for a model with `size` embeddings, whose generation stops at `end_tokens`."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise UserError("llama.cpp has no tokenizer like this teacher's, which is not BPE. Use --format native.")
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    byte_fallback = bool(model.get("byte_fallback"))
    keys = _sentencepiece(tokenizer, tokens, merges) if byte_fallback else _byte_level(backend, merges, model)

    added = tokenizer.added_tokens_decoder
    types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(size)]
    for index, token in enumerate(tokens):
        if byte_fallback and len(token) == 6 and token.startswith("<0x"):
            types[index] = TokenType.BYTE
        elif byte_fallback and index == tokenizer.unk_token_id:
            types[index] = TokenType.UNKNOWN
        elif index in added:
            types[index] = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED

    ends = dict.fromkeys(token for token in (tokenizer.eos_token_id, *end_tokens) if token is not None)
    special = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    special |= zip(("eos", "eot", "eom"), ends, strict=False)
    ids = tokenizer.encode("a")
    keys |= {f"{name}_token_id": token for name, token in special.items() if token is not None and token < size}
    keys |= {
        "tokens": tokens,
        "token_type": list(map(int, types)),
        "add_bos_token": ids[0] == tokenizer.bos_token_id,
        "add_eos_token": ids[-1] == tokenizer.eos_token_id,
    }
    template = chat_template(tokenizer)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (
        {"tokenizer.chat_template": template} if template else {}
    )


def chat_template(tokenizer: Any) -> str | None:
    """The default one, where there are several."""
    template = tokenizer.chat_template
    return template.get("default") if isinstance(template, dict) else template or None


def _byte_level(backend: Any, merges: list[list[str]], model: Fields) -> Fields:
    """The pre-tokenizer is recognised by where it splits a text."""
    splits = _splits(backend.pre_tokenizer) if backend.pre_tokenizer else None
    for name, patterns in _PRE_TOKENIZERS.items():
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        if _splits(pre_tokenizers.Sequence([*steps, as_bytes])) == splits:
            # These two split alike. Only Llama's takes a whole word from the vocabulary without merging.
            name = "dbrx" if name == "llama-bpe" and not model.get("ignore_merges") else name
            return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges)) or [_NO_MERGE]}
    raise UserError(
        f"This teacher's tokenizer splits words like none of {', '.join(_PRE_TOKENIZERS)}, so llama.cpp would give "
        "other token ids. Use --format native."
    )


def _splits(pre_tokenizer: Any) -> list[str]:
    return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]


def _sentencepiece(tokenizer: Any, tokens: list[str], merges: list[list[str]]) -> Fields:
    """llama.cpp joins the pair whose result scores highest, so a token's score is minus its first merge's rank."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": tokenizer.tokenize("a")[0].startswith("\u2581"),
    }
