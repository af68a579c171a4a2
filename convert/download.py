"""A conversion on the Hub: read in place from the Hub's cache, or copied out of it to be distilled further."""

import shutil
from pathlib import Path

from filelock import FileLock

from linconvert.common.errors import Failure, UserError
from linconvert.common.files import cache_folder, require_disk
from linconvert.common.terminal import say
from linconvert.convert.commit import is_interrupted_swap, staging
from linconvert.convert.contents import goes_with_weights, is_tokenizer_file
from linconvert.convert.folder import CONFIG, RECIPE, SPEC_KEY, WORK, is_converted, read_state, update_state
from linconvert.convert.source import Source


def find_conversion(repo_id: str, revision: str | None = None) -> Source:
    """Downloads only its config and its recipe."""
    source = Source.resolve(repo_id, revision)
    if SPEC_KEY not in source.json(CONFIG):
        raise UserError(f"{repo_id} is not a converted model. Convert it with `linconvert convert {repo_id}`.")
    if source.has(RECIPE):
        source.fetch(RECIPE)
    return source


def download(source: Source, *, weights: bool = True) -> Path:
    """The conversion's snapshot in the Hub's cache. Nothing may be written there."""
    if source.is_partial and not any(map(goes_with_weights if weights else is_tokenizer_file, source.files)):
        raise _unlisted(source)
    for name in _wanted(source):
        if weights or not goes_with_weights(name):
            source.fetch(name)
    return source.folder


def copy_out(repo_id: str, revision: str | None, out: Path) -> None:
    """Makes `out` a copy of the conversion, unless an earlier call did."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    # Under a launcher, one process copies while the others wait.
    with FileLock(cache_folder() / "download.lock"):
        origin = f"{repo_id}@{revision}" if revision else repo_id
        if is_converted(out) and read_state(out).get("origin") == origin:
            return
        source = find_conversion(repo_id, revision)
        if out.exists() and any(path.name != WORK for path in out.iterdir()) and not is_interrupted_swap(out):
            raise UserError(f"{out} is in use, and is not a copy of {origin}. Pass another --out.")
        # An incomplete copy would be taken for the conversion from then on.
        if source.is_partial:
            raise _unlisted(source)
        require_disk(out, sum(_wanted(source).values()), f"a copy of {repo_id}")
        say(f"Copying {repo_id} to {out}.")
        with staging(out, fresh=True) as stage:
            for name in _wanted(source):
                cached = source.fetch(name)
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(cached, stage / name)
            update_state(stage, origin=origin)


def _unlisted(source: Source) -> Failure:
    return Failure(f"The Hub did not list the files of {source.id}. Check the connection, and repeat the command.")


def _wanted(source: Source) -> dict[str, int]:
    """Sizes by name. Working files describe another machine, and GGUF copies are for another runtime."""
    return {
        name: size for name, size in source.files.items() if not name.startswith(".") and not name.endswith(".gguf")
    }
