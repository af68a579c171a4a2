"""Whether the Python files in a folder are whole. They may be a stranger's, so they are parsed and never run."""

import ast
import builtins
import symtable
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from linconvert.common.errors import UserError
from linconvert.common.files import read_json
from linconvert.convert.config import parse_config
from linconvert.convert.folder import CONFIG
from linconvert.convert.stub import write_remote_code

_IMPLICIT = {*dir(builtins), "__file__", "__annotations__", "__conditional_annotations__"}


def require_whole_code(folder: Path) -> None:
    """Refuses code that is missing, cut short, not valid Python, or uses a name that nothing defines."""
    stored = read_json(folder / CONFIG)
    auto_map = stored.get("auto_map")
    if not isinstance(auto_map, dict) or not {"AutoConfig", "AutoModelForCausalLM"} <= auto_map.keys():
        raise UserError(f'{folder / CONFIG} has lost its "auto_map", so transformers cannot find the model\'s code.')
    with TemporaryDirectory() as scratch:
        written = write_remote_code(Path(scratch), parse_config(stored, str(folder)))
        current = {path.name: path.read_bytes() for path in written}

    wanted = [tuple(str(entry).partition(".")[::2]) for entry in auto_map.values()]
    defined: dict[str, set[str]] = {}
    while wanted:
        module, name = wanted.pop()
        path = folder / f"{module}.py"
        if module not in defined:
            tree, defined[module] = _parse(path, current.get(path.name, b""))
            wanted += _sibling_imports(tree)
        if name not in defined[module]:
            raise _damaged(path, f"it does not define {name}")


def _parse(path: Path, current: bytes) -> tuple[ast.Module, set[str]]:
    """The file's syntax tree and its global names. `current` is what this version would write there."""
    if not path.is_file():
        raise _damaged(path, "it is missing")
    source = path.read_bytes().replace(b"\r\n", b"\n")
    if len(source) < len(current) and current.startswith(source):
        raise _damaged(path, "it is cut short")
    try:
        tree, table = ast.parse(source), symtable.symtable(source.decode("utf-8-sig"), path.name, "exec")
    except (SyntaxError, ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not valid Python: {error}") from error
    names = _IMPLICIT | {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
    if undefined := sorted(set(_globals_used(table)) - names):
        raise _damaged(path, f"it does not define {undefined[0]}")
    return tree, names


def _globals_used(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global())
    for child in table.get_children():
        yield from _globals_used(child)


def _sibling_imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            yield from ((node.module, alias.name) for alias in node.names)


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is part of the model, but {cause}. Restore it, or download the model again.")
