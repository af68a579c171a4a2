"""With no `--data` the teacher writes its own, which is kept in the user's cache for every later run."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
from filelock import FileLock
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.common.devices import free_memory, release_memory
from linconvert.common.errors import UserError
from linconvert.common.files import cache_folder, write_text
from linconvert.common.progress import Progress
from linconvert.common.terminal import say, short_count
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.families import teacher_spec
from linconvert.convert.load import load_teacher
from linconvert.data import Purpose, TextWriter
from linconvert.data.teacher import prompts
from linconvert.data.teacher.sampling import FREE, sample
from linconvert.data.tokens import Encoder

FORMAT = 1
MOST_TOKENS = 2**21
ADVICE = (
    "Real text saves the time of writing, and gave SmolLM2-135M a slightly lower perplexity than its own text did. "
    "Pass a file, a folder or a Hub data set, as in --data notes.jsonl or --data HuggingFaceFW/fineweb-edu:sample-10BT."
)

# Tokens times parameters that take a few minutes. A clock would make the text, and so the weights, differ by run.
_WORK = {"cpu": 40 * 1024 * 135e6, "mps": 256 * 1024 * 135e6}
_LEAST_TEXTS = 8
_MOST_BATCHES = 8
_HOST_BATCH_BYTES = 1.25 * 2**30
_GPU_FRACTION = 0.7


def teacher_writer(
    teacher: Checkpoint, tokenizer: PreTrainedTokenizerBase, seed: int, device: torch.device, dtype: torch.dtype
) -> TextWriter:
    """For `open_corpus`. The teacher is loaded only if the cache has too little, and is freed again."""
    return _Writer(teacher, Encoder(tokenizer, teacher.config.get_text_config().vocab_size), seed, device, dtype)


@dataclass(frozen=True)
class _Writer:
    teacher: Checkpoint
    encoder: Encoder
    seed: int
    device: torch.device
    dtype: torch.dtype

    def __call__(self, tokens: int, length: int, purpose: Purpose) -> list[Path]:
        length = min(length, 2048 if self.device.type == "cuda" else 1024, teacher_spec(self.teacher.config).context)
        key = hashlib.sha256(repr((FORMAT, self.teacher.fingerprint, self.encoder.fingerprint)).encode())
        folder = cache_folder() / "teacher-text" / f"{key.hexdigest()[:16]}-{purpose}-seed{self.seed}-length{length}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"{folder} cannot be made ({error.strerror}). Set LINCONVERT_CACHE.") from None
        # A tenth of the text will be held out.
        wanted, batch = max(math.ceil(tokens / 0.9 / length), _LEAST_TEXTS), self._batch_size(length)
        with FileLock(folder / ".lock"):
            missing = min(wanted, self._most_texts(length, batch, purpose)) - sum(map(_texts_in, _saved(folder)))
            if missing > 0:
                say(f"The teacher writes {short_count(missing * length)} tokens of text, kept for reuse in {folder}.")
                self._write(folder, purpose, missing, length, batch)
                release_memory()
            else:
                say(f"Reusing the teacher's own text from {folder}.")
        if purpose == "training":
            say(ADVICE)
        files: list[Path] = []
        for path in _saved(folder):
            if sum(map(_texts_in, files)) < wanted:
                files.append(path)
        return files

    def _most_texts(self, length: int, batch: int, purpose: Purpose) -> int:
        if self.device.type in _WORK:
            texts = round(min(_WORK[self.device.type] / self.teacher.parameters, MOST_TOKENS) / length)
        else:
            texts = min(MOST_TOKENS // length, _MOST_BATCHES * batch)
        return max(texts if purpose == "training" else texts // 4, _LEAST_TEXTS)

    def _batch_size(self, length: int) -> int:
        spec = teacher_spec(self.teacher.config)
        cache = 2 * len(spec.layers) * spec.kv_heads * spec.head_size * length * self.dtype.itemsize
        logits = 5 * self.teacher.config.get_text_config().vocab_size * torch.float32.itemsize
        room = _HOST_BATCH_BYTES
        if self.device.type == "cuda":
            free, weights = free_memory(self.device), self.teacher.parameters * self.dtype.itemsize
            # A teacher that leaves less than a fifth free is offloaded, and then leaves half.
            room = _GPU_FRACTION * (free - weights if weights <= 0.8 * free else free / 2)
        return max(1, int(room // (cache + logits)))

    def _write(self, folder: Path, purpose: Purpose, texts: int, length: int, batch: int) -> None:
        """In batches of equal size, each saved as soon as it is written."""
        model, done = load_teacher(self.teacher, self.device, self.dtype), 0
        with Progress("teacher's text", texts * length) as progress:
            for left in range(math.ceil(texts / batch), 0, -1):
                number, size = len(_saved(folder)), math.ceil((texts - done) / left)
                written = self._batch(model, Random(f"{self.seed} {purpose} {number}"), size, length, progress)
                lines = (json.dumps({"text": self.encoder.decode(ids, special=True)}) + "\n" for ids in written)
                write_text(folder / f"{number:04}-{size}.jsonl", "".join(lines))
                done += size

    def _batch(
        self, model: PreTrainedModel, rng: Random, size: int, length: int, progress: Progress
    ) -> list[list[int]]:
        before, stops = progress.done, self._stops()
        scripts = [self._script(rng, chat=i % 2 == 1, length=length) for i in range(size)]
        vocabulary = min(self.encoder.vocabulary, self.teacher.config.get_text_config().vocab_size)
        return sample(
            model,
            scripts,
            length,
            stops=stops,
            banned=[token for token in self.encoder.special if token not in stops and token < vocabulary],
            vocabulary=vocabulary,
            seed=rng.getrandbits(63),
            device=self.device,
            on_step=lambda position: progress.update(before + position * size),
        ).tolist()

    def _script(self, rng: Random, chat: bool, length: int) -> list[int]:
        """A conversation in the teacher's template, or else a text's first words. They leave half of it free."""
        if chat and (form := self.encoder.chat_form):
            first, *later = prompts.requests(rng)
            turns = [form.opening + first, *(form.to_user + request for request in later)]
            opening, *rest = self.encoder.encode([turn + form.to_assistant for turn in turns])
            if len(opening) < length // 2:
                return [*self.encoder.opened(opening), FREE, *(token for turn in rest for token in (*turn, FREE))]
        opening = self.encoder.encode([prompts.opening(rng)])[0]
        return [*self.encoder.opened(opening[: length // 2]), FREE]

    def _stops(self) -> list[int]:
        """The end token, and the one with which the template closes a turn."""
        closing = self.encoder.encode([self.encoder.chat_form.closing])[0] if self.encoder.chat_form else []
        return [token for token in sorted({*self.encoder.end, *closing}) if token in self.encoder.special]


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*-[0-9]*.jsonl"))


def _texts_in(path: Path) -> int:
    return int(path.stem.partition("-")[2])
