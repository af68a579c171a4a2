"""The rows of one file, whatever its format and compression."""

import bz2
import gzip
import itertools
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from linconvert.common.errors import UserError
from linconvert.common.text import NotText, decode
from linconvert.data.readers.json import read_json, split_lines
from linconvert.data.readers.records import Row
from linconvert.data.readers.tables import read_delimited, read_parquet

PIECE = 2**17
"""A longer text is handled in pieces of at most this many characters."""

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = (".csv", ".tsv", ".tab")
SUFFIXES = (*_COMPRESSED, *_JSON, *_DELIMITED, ".parquet", ".txt", ".md")

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class Piece(str):
    """Part of a text file, which goes on in the next row unless this is its `last`."""

    last = False


def read_file(path: Path, text_field: str | None) -> Iterator[Row]:
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    try:
        with path.open("rb") as raw:
            magic = raw.peek(64)
            if magic.startswith(b"version https://git-lfs"):
                raise UserError(f"{path}: a Git LFS pointer, not the data. Run git lfs pull.")
            if magic.startswith(b"PAR1\x15") or suffix == ".parquet":
                yield from read_parquet(path, text_field)
                return
            with _decompressed(raw, magic) as stream:
                yield from _read_text_format(decode(stream, str(path)), str(path), suffix, text_field)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or "damaged or cut short: " + " ".join(str(error).split())
        raise UserError(f"{path}: cannot be read ({cause}).") from None


def pieces(chunks: Iterable[str]) -> Iterator[Piece]:
    """One text, cut between paragraphs where it can be, or else between lines or words."""
    text = ""
    for chunk in chunks:
        text, at = text + chunk, 0
        while len(text) - at > PIECE:
            cuts = (text.rfind(gap, at + PIECE // 2, at + PIECE) for gap in ("\n\n", "\n", " "))
            cut = next((cut for cut in cuts if cut > 0), at + PIECE)
            yield Piece(text[at:cut])
            at = cut
        text = text[at:]
    last = Piece(text)
    last.last = True
    yield last


def _decompressed(raw: IO[bytes], magic: bytes) -> IO[bytes]:
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=raw))
    if re.match(rb"BZh\d1AY&SY", magic):
        return bz2.BZ2File(raw)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(raw)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
        # Arrow reports a file that is cut short, where the zstandard package just stops.
        import pyarrow

        return cast(IO[bytes], pyarrow.CompressedInputStream(raw, "zstd"))
    return raw


def _read_text_format(chunks: Iterator[str], name: str, suffix: str, text_field: str | None) -> Iterator[Row]:
    if suffix in (".tar", ".tgz"):
        raise NotText(f"{name}: an archive. Unpack it and pass the folder.")
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    if suffix in _DELIMITED:
        return read_delimited(split_lines(chunks, name), name, text_field)
    if suffix in _JSON or (suffix in ("", ".txt") and _LOOKS_LIKE_JSON.match(head)):
        return read_json(chunks, name, text_field)
    return (Row(piece, name) for piece in pieces(_trimmed(chunks)))


def _trimmed(chunks: Iterator[str]) -> Iterator[str]:
    """Without the blank lines at either end, which editors add and drop at will."""
    gap, started = "", False
    for chunk in chunks:
        text = gap + chunk
        body = text.rstrip()
        gap = text[len(body) :][-PIECE:]
        if body and not started:
            indent = len(body) - len(body.lstrip())
            body, started = body[body.rfind("\n", 0, indent) + 1 :], True
        yield body
