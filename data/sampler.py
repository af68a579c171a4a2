"""A step's sequences, as a pure function of (seed, step, index): a resumed run and every rank see the same data."""

import math
import random
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from linconvert.convert.recipe import Recipe
from linconvert.data.corpus import Corpus
from linconvert.data.synthetic.hard import HardWriter
from linconvert.data.synthetic.noise import NoiseWriter
from linconvert.data.tokens import Encoder
from linconvert.methods import get_method

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ANSWER_WEIGHT = 11.0

_GOLDEN = (math.sqrt(5) - 1) / 2
_GROUP = 4


class Sampler:
    """Slices of a corpus. Some get needles, some a hard look-up puzzle, and some end in quotes of their own text.

    Before that, a slice of any kind may get noise.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: "PreTrainedTokenizerBase",
        seed: int,
        fact_share: float = Recipe.fact_share,
        repeat_share: float = Recipe.repeat_share,
        vocab_size: int | None = None,
        hard_share: float = 0.0,
        noise_share: float = 0.0,
    ) -> None:
        self.corpus, self.seed, self.fact_share, self.repeat_share = corpus, seed, fact_share, repeat_share
        self.hard_share, self.noise_share = hard_share, noise_share
        encoder = Encoder(tokenizer, vocab_size)
        self.writer, self._noise = HardWriter(encoder), NoiseWriter(encoder)

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, corpus: Corpus, tokenizer: "PreTrainedTokenizerBase", vocab_size: int
    ) -> "Sampler":
        """With the recipe's seed and its mix of sequences. `vocab_size` is the teacher's."""
        usual, plain = get_method(recipe.to).training, max(0.0, 1 - recipe.fact_share - recipe.repeat_share)
        hard = min(usual.hard_per_fact * recipe.fact_share, plain) if recipe.hard_share is None else recipe.hard_share
        noise = usual.noise_share if recipe.noise_share is None else recipe.noise_share
        return cls(corpus, tokenizer, recipe.seed, recipe.fact_share, recipe.repeat_share, vocab_size, hard, noise)

    def batch(
        self, step: int, length: int, count: int, indices: range | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """ids (int64) and loss weights (float32), both [len(indices), length], for `indices` of a batch of `count`.

        weights[t] belongs to the prediction made at t: `ANSWER_WEIGHT` if token t + 1 is in an answer, else 1.
        """
        indices = range(count) if indices is None else indices
        ids, weights = np.empty((len(indices), length), np.int64), np.ones((len(indices), length), np.float32)
        opening = list(self.corpus.opening)
        for place, index in enumerate(indices):
            text = self._text(step, index, length, count)
            rng, answers = random.Random(f"{self.seed} row {step} {index}"), list[range]()
            if (kind := self.kind(step, index, count)) == "facts":
                text, answers = self.writer.with_facts(text, rng)
            elif kind == "hard":
                text, answers = self.writer.with_puzzle(text, rng)
            elif kind == "repeat":
                text = self.writer.with_quotes(text, rng)
            ids[place] = opening + text
            for answer in answers:
                weights[place, len(opening) + answer.start - 1 : len(opening) + answer.stop - 1] = ANSWER_WEIGHT
        return torch.from_numpy(ids), torch.from_numpy(weights)

    def kind(self, step: int, index: int, count: int) -> Literal["facts", "hard", "repeat", "text"]:
        """Stratified: every four sequences draw once from each quarter of [0, 1), so the mix holds in short runs.

        Their order is shuffled, or a schedule of lengths with a period would give one length all the facts.
        """
        group, place = divmod(step * count + index, _GROUP)
        quarter = random.Random(f"{self.seed} kinds {group}").sample(range(_GROUP), _GROUP)[place]
        draw = (quarter + (group + 1) * _GOLDEN % 1) / _GROUP
        if draw < self.fact_share + self.hard_share:
            return "facts" if draw < self.fact_share else "hard"
        return "repeat" if draw >= 1 - self.repeat_share else "text"

    def _text(self, step: int, index: int, length: int, count: int) -> list[int]:
        text = self.corpus.read(self._start(step, index, length, count), length - len(self.corpus.opening))
        rng = np.random.default_rng(random.Random(f"{self.seed} noise {step} {index}").getrandbits(64))
        tokens: list[int] = (self._noise.with_noise(text, rng) if rng.random() < self.noise_share else text).tolist()
        return tokens

    def _start(self, step: int, index: int, length: int, count: int) -> int:
        """A step's sequences lie evenly around the corpus. Steps of one shape visit every slice before any twice."""
        slices = max(1, self.corpus.size // (length * count))
        stride = round(slices * _GOLDEN)
        while math.gcd(stride, slices) != 1:
            stride += 1
        shift = random.Random(f"{self.seed} pass {step // slices}").randrange(self.corpus.size)
        return shift + (index * slices + step * stride % slices) * self.corpus.size // (slices * count)
