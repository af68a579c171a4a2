"""The folder that `export` writes. Its manifest lists the files that are ours to push and to replace."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, sync, write_json
from linconvert.convert.folder import CONFIG, WORK, lock

MANIFEST = "linconvert-{}.json"
"""By format, so that a repository's file names say what it holds."""
FORMATS = ("native", "gguf")


class Manifest(NamedTuple):
    format: str
    name: str
    """What the card's examples call the model, until `push` knows its id."""
    teacher: dict[str, Any]
    files: dict[str, int]
    """Each file's size."""


def default_output(name: str, format: str) -> Path:
    return Path(f"{name}-{'GGUF' if format == 'gguf' else format}")


def read_manifest(folder: Path) -> Manifest | None:
    """None unless `export` wrote this folder."""
    for path in (folder / MANIFEST.format(name) for name in FORMATS):
        if path.is_file():
            try:
                manifest = Manifest(**read_json(path))
                # The folder may have come from anyone.
                inside = {name: size for name, size in manifest.files.items() if _is_inside(name)}
            except (TypeError, AttributeError) as error:
                raise UserError(f"{path} is damaged. Export the model again, into an empty folder.") from error
            return manifest._replace(files=inside)
    return None


def check_output(out: Path, overwrite: bool) -> None:
    """Refuses a folder whose contents would be lost, unless they are an export and `overwrite` is set."""
    if file := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise UserError(f"{file} is a file, not a folder. Pass another --out.")
    if not out.exists() or all(path.name == WORK for path in out.iterdir()):
        return
    if read_manifest(out) is None:
        raise UserError(f"{out} is in use: it holds files that `linconvert export` did not write. Pass another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds an export. Pass --overwrite to replace it, or another --out.")


@contextmanager
def staging(out: Path, manifest: Manifest) -> Iterator[Path]:
    """An empty folder for the new files. They replace the old ones in `out` only if the block succeeds."""
    with lock(out):
        stage = out / WORK / "staging"
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
            _move_in(stage, out, manifest)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _move_in(stage: Path, out: Path, manifest: Manifest) -> None:
    """The config goes first and comes last, so that a folder left half way does not load."""
    new = {path.relative_to(stage).as_posix(): path.stat().st_size for path in stage.rglob("*") if path.is_file()}
    old, path = read_manifest(out), out / MANIFEST.format(manifest.format)
    for name in sorted(old.files, key=lambda name: name != CONFIG) if old else ():
        (out / name).unlink(missing_ok=True)
    write_json(path, manifest._replace(files=dict(sorted(new.items())))._asdict())
    if old and old.format != manifest.format:
        (out / MANIFEST.format(old.format)).unlink()
    for name in sorted(new, key=lambda name: name == CONFIG):
        sync(stage / name)
        (out / name).parent.mkdir(exist_ok=True)
        (stage / name).replace(out / name)
    sync(out)


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts
