"""Bytes to text, for every file that a user hands us: the encoding is detected, and every line ends in LF."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from linconvert.common.errors import UserError

CHUNK = 2**18

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_LETTER_RUN = re.compile(rb"[\xc0-\xff][\x80-\xff]{2,}")


class NotText(UserError):
    """A file holds something other than text."""


def read_text(path: Path, limit: int) -> str:
    """A small file, whole. More than `limit` bytes are refused."""
    try:
        with path.open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None
    if len(content) > limit:
        raise UserError(f"{path}: larger than the limit of {limit:,} bytes.")
    return "".join(decode(io.BytesIO(content), str(path)))


def decode(stream: IO[bytes], name: str) -> Iterator[str]:
    """The stream's text in chunks. UTF-8, UTF-16, UTF-32 and Windows-1252 are read, and any other is refused."""
    chunk = stream.read(CHUNK)
    declared = _wide_or_marked(chunk)
    if _is_binary(chunk, declared):
        raise NotText(f"{name}: not a text file. Export it as text, JSON Lines, CSV or Parquet.")
    decoder = codecs.getincrementaldecoder(declared or "utf-8")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, undecided = 1, declared is None
    while True:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if not (undecided and _is_windows_1252(error.object)):
                raise _undecodable(error, name, line) from None
            chunk, decoder, undecided = error.object, codecs.getincrementaldecoder("cp1252")(), False
            continue
        undecided = undecided and text.isascii()
        if text := newlines.decode(text, final=not chunk).replace("\ufeff", ""):
            yield text
        if not chunk:
            return
        line += text.count("\n")
        chunk = stream.read(CHUNK)


def _wide_or_marked(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of its spaces and Latin letters.
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(len(head[:4096]) // 25, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_binary(head: bytes, encoding: str | None) -> bool:
    text = head[:4096].decode(encoding or "latin-1", "ignore")
    return head.startswith((b"%PDF-", b"PK\x03\x04")) or len(_CONTROL.findall(text)) > 2 + len(text) / 50


def _is_windows_1252(content: bytes) -> bool:
    """Nearly any bytes decode as Windows-1252, so rule out damaged UTF-8 and the code pages of other scripts."""
    high = sum(byte > 127 for byte in content)
    in_utf8 = sum(map(len, _UTF8_SEQUENCE.findall(content)))
    in_runs = sum(map(len, _LETTER_RUN.findall(content)))
    return in_utf8 <= high / 10 and in_runs <= high / 3


def _undecodable(error: UnicodeDecodeError, name: str, line: int) -> UserError:
    line += error.object[: error.start].count(b"\n")
    encoding = "Windows-1252" if error.encoding == "charmap" else error.encoding.upper()
    return UserError(
        f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not {encoding}, "
        "so the file is damaged, mixes encodings or has one that cannot be told. Save it as UTF-8."
    )
