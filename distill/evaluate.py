"""The released path of this name."""

from linconvert.evaluate import evaluate

__all__ = ["evaluate"]
