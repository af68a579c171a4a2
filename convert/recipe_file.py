"""A recipe's file as a flat list of keys and values, each with its place for messages."""

import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from linconvert.common.errors import UserError
from linconvert.common.text import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 8


class Entry(NamedTuple):
    key: str
    value: object
    where: str


def read_entries(path: Path) -> list[Entry]:
    """YAML's scalars stay text, for the field to parse: YAML alone reads revision 0123 as 83 and "no" as False."""
    text = _as_typed(read_text(path, MAX_BYTES))
    if path.suffix.lower() == ".toml":
        return _toml_entries(path, text)
    root = _compose(path, text)
    if root is None:
        raise UserError(f"{path}: the recipe is empty.")
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f'{path}, line {root.start_mark.line + 1}: a recipe is made of lines like "window: 128".')
    entries = []
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        value = (
            [_scalar(item, where) for item in node.value]
            if isinstance(node, yaml.SequenceNode)
            else _scalar(node, where)
        )
        entries.append(Entry(str(_scalar(key, where)), value, where))
    return entries


def dump_entries(entries: dict[str, Any]) -> str:
    return yaml.safe_dump(entries, sort_keys=False, default_flow_style=None, width=120)


def _as_typed(text: str) -> str:
    """Drop what copying and editors add and YAML forbids: fences, // comments, tabs and no-break spaces as spacing."""
    text = re.sub(r"(?m)^[ \t]*(```|//).*", "", text)
    spacing = r"(?m)^[ \t\xa0]+|(?<=[:,=-])[\t\xa0]+|(?<![\t\xa0])[\t\xa0]++(?=[#:=]|$)"
    return re.sub(spacing, lambda match: match[0].replace("\t", "  ").replace("\xa0", " "), text)


def _compose(path: Path, text: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{path}: nested more than {MAX_DEPTH} deep. A recipe holds values and lists only.")
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: not valid YAML ({str(error).splitlines()[0]}).") from None
    return root


def _scalar(node: yaml.Node, where: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{where}: a recipe has no sections: each key takes a value or a list of values.")
    if node.tag.endswith(":null"):
        return None
    # JSON spells a character beyond the first plane as two escapes, which YAML leaves apart.
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _toml_entries(path: Path, text: str) -> list[Entry]:
    try:
        table = tomllib.loads(text)
        str(table)  # A number in hexadecimal can be too long for Python to spell, as every field's parser does.
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML ({error}).") from None
    return [Entry(key, value, str(path)) for key, value in table.items()]
