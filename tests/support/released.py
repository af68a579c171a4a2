"""Describes models and interfaces in the form that tests/fixtures stores them."""

import importlib
import inspect
from operator import attrgetter
from pathlib import Path

import torch

from linconvert.convert.load import load_student
from support.runs import exported

LOGITS_TOLERANCE = 1e-4
"""Tight enough to notice a cache that is not quantised. make.py checks that the stored ids leave room for rounding."""
SAMPLED = (0, slice(None, None, 10), slice(64))
"""The logits that are stored."""


def logits_of(folder, ids):
    return load_student(Path(folder), torch.device("cpu"), torch.float32)(ids).logits[SAMPLED]


def weights_of(folder):
    """An export's weights and adapters, under the names that a checkpoint gives them."""
    return {name.removeprefix("base_model.model."): weight for name, weight in exported(folder).items()}


def find(path):
    """The object at "module:name"."""
    module, name = path.split(":")
    return attrgetter(name)(importlib.import_module(module))


def parameters_of(function):
    """Each one's name, kind, and whether it has a default."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is not p.empty] for p in parameters]


def flags_of(command):
    return sorted(flag for parameter in command.params for flag in parameter.opts if flag.startswith("--"))


def json_keys(value, prefix=""):
    """The paths of all keys, such as "student/perplexity". A list stands for its items."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, prefix)}
    if not isinstance(value, dict):
        return set()
    return {key for name, item in value.items() for key in (prefix + name, *json_keys(item, f"{prefix}{name}/"))}
