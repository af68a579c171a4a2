"""Tokenised text: what training reads, and what is held out from it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from linconvert.common.errors import UserError
from linconvert.data.tokens import TokenFile, Tokens

if TYPE_CHECKING:
    import torch

FORMAT = 1
MANIFEST = "corpus.json"
HELD_OUT = "held-out.tokens"


@dataclass(frozen=True)
class Corpus:
    """Training text is one stream in which each source fills its fraction, repeated or cut short to fit."""

    evaluation: Tokens
    """Text that no training in this folder has seen, joined by the end token."""
    opening: Sequence[int] = ()
    """The tokens that the teacher expects before any text."""
    files: Sequence[TokenFile] = ()
    sizes: Sequence[int] = ()
    """How many of the stream's tokens each file gives."""
    fingerprint: str = ""
    """Of the training tokens and their mix."""
    summary: Sequence[str] = ()

    @classmethod
    def load(cls, folder: Path) -> "Corpus":
        """Raises `UserError` unless the files are the ones that were written."""
        advice = "Delete that folder, and it is made again."
        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if stored["format"] != FORMAT:
                raise UserError(f"{folder} has format {stored['format']} and we read {FORMAT}. Upgrade linconvert.")
            files, sizes = [TokenFile(folder / name) for name in stored["files"]], list(stored["sizes"])
            evaluation = TokenFile(folder / HELD_OUT).read()
            corpus = cls(evaluation, stored["opening"], files, sizes, stored["fingerprint"], stored["summary"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"The tokens in {folder} are damaged ({error}). {advice}") from error
        if not len(evaluation) or corpus.fingerprint != fingerprint_of(files, sizes):
            raise UserError(f"The tokens in {folder} have changed since they were written. {advice}")
        return corpus

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def read(self, start: int, count: int) -> Tokens:
        """`count` consecutive tokens of the source in which `start` falls."""
        start %= self.size
        for file, size in zip(self.files, self.sizes, strict=True):
            if start < size:
                return file.read_cyclic(start, count)
            start -= size
        raise AssertionError("start is below the sum of the sizes")

    def held_out(self, length: int, count: int) -> "torch.Tensor":
        """[count, length] int64: evenly spaced, separate windows; fewer, or one shorter, if the text runs out."""
        import torch

        width = min(length - len(self.opening), len(self.evaluation))
        count = min(count, len(self.evaluation) // width)
        starts = np.linspace(0, len(self.evaluation) - width, count).astype(np.int64)
        windows = self.evaluation[starts[:, None] + np.arange(width)]
        opening = np.tile(np.array(self.opening, np.int64), (count, 1))
        return torch.from_numpy(np.concatenate([opening, windows], axis=1))


def fingerprint_of(files: Sequence[TokenFile], sizes: Sequence[int]) -> str:
    """A hash of the training tokens and their mix. Checkpoints store it, so its formula must stay."""
    digest = hashlib.sha256(repr(list(sizes)).encode())
    for file in files:
        for block in file.blocks(2**20):
            digest.update(block.tobytes())
    return digest.hexdigest()[:16]
