"""Describes an interface in the form that tests/fixtures stores it."""

import inspect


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
