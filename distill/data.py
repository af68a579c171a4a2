"""The released path of these names."""

from linconvert.data import Corpus, Purpose, TextWriter, check_sources, open_corpus, open_evaluation

__all__ = ["Corpus", "Purpose", "TextWriter", "check_sources", "open_corpus", "open_evaluation"]
