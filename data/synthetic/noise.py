"""Random tokens in a text. A layer that trains in full otherwise fails on tokens that its training text lacks."""

import numpy as np

from linconvert.data.tokens import Encoder, Tokens

MOST_REPLACED = 0.1


class NoiseWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._special = encoder.special
        self._ordinary = np.setdiff1d(np.arange(min(encoder.vocabulary, encoder.vocab_size)), self._special)

    def with_noise(self, text: Tokens, rng: np.random.Generator) -> Tokens:
        """`text` with up to a tenth of its tokens replaced. Special tokens stay.

        The first is always replaced, since the model must make an attention sink of whatever a text begins with.
        """
        replaced = rng.random(len(text)) < rng.uniform(0, MOST_REPLACED)
        replaced[0] = True
        return np.where(replaced & ~np.isin(text, self._special), rng.choice(self._ordinary, len(text)), text)
