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
from linconvert.data.readers.fields import Row
from linconvert.data.readers.json import looks_like_json, read_json, split_lines
from linconvert.data.readers.tables import looks_like_table, read_arrow, read_delimited, read_parquet

PIECE = 2**17
"""A longer text is handled in pieces of at most this many characters."""

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_JSON = (".json", ".jsonl", ".jsonlines", ".jl", ".ndjson", ".ldjson")
_DELIMITED = (".csv", ".tsv", ".tab")
_ARROW = (".arrow", ".feather")
_COPIES = (".bak", ".old", ".orig", ".part", ".tmp", ".copy")
SUFFIXES = (*_COMPRESSED, *_JSON, *_DELIMITED, *_ARROW, ".parquet", ".txt", ".md")


class Piece(str):
    """Part of a text file, which goes on in the next row unless this is its `last`."""

    last = False


def read_file(path: Path, text_field: str | None) -> Iterator[Row]:
    """A structured file's records, or a text file's `Piece`s. The content decides the format where it can."""
    suffix = _format_suffix(path.name)
    try:
        with path.open("rb") as raw:
            magic = raw.peek(64)
            if magic.startswith(b"version https://git-lfs"):
                raise UserError(f"{path}: a Git LFS pointer, not the data. Run git lfs pull.")
            if magic.startswith(b"PAR1\x15") or suffix == ".parquet":
                yield from read_parquet(path, text_field)
                return
            if magic.startswith(b"ARROW1\0") or suffix in _ARROW:
                yield from read_arrow(path, text_field)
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


def _format_suffix(name: str) -> str:
    """The extension that names the format, as in "a.csv (1).gz", "a.jsonl.1" or "train.jsonl-00000-of-00002"."""
    suffixes = re.findall(r"\.[a-z][a-z0-9]*", name.lower())
    return next((suffix for suffix in reversed(suffixes) if suffix not in (*_COMPRESSED, *_COPIES)), "")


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
    if suffix in _JSON or looks_like_json(head):
        return read_json(chunks, name, text_field)
    if suffix in _DELIMITED or (suffix != ".md" and looks_like_table(head, text_field)):
        return read_delimited(split_lines(chunks, name), name, text_field)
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
