"""A model's files, in a folder or on the Hub, fetched one at a time and only when asked for."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.hf_api import RepoFile

from linconvert.common.errors import Failure, UserError
from linconvert.common.files import read_json, user_path
from linconvert.convert.folder import CONFIG, TEMPLATES

PEFT_CONFIG = "adapter_config.json"
# huggingface_hub 1 and 2 use different HTTP libraries; this is the base error of whichever is in use.
NETWORK_ERRORS: tuple[type[Exception], ...] = (errors.HfHubHTTPError.__bases__[0], errors.OfflineModeIsEnabled)


@dataclass(frozen=True)
class Source:
    folder: Path
    """The model's own folder, or its snapshot in the Hub cache, which holds what has been fetched so far."""
    id: str | None = None
    revision: str | None = None
    """A commit, so that every file comes from the same one."""

    @classmethod
    def resolve(cls, model: str | Path, revision: str | None = None) -> "Source":
        """Find a folder or a Hub id. Only its config is downloaded: a model's, or else an adapter's."""
        path = user_path(model)
        if path.is_dir():
            if not (path / CONFIG).is_file() and not (path / PEFT_CONFIG).is_file():
                refuse_gguf(model, (file.name for file in path.iterdir()))
                raise UserError(f"{model} has no {CONFIG}. Pass a model's folder or its id on the Hub.")
            return cls(path.resolve())
        refuse_gguf(model, [path.name])
        if path.exists():
            raise UserError(f"{model} is a file. Pass the model's folder or its id on the Hub.")
        with hub_errors(str(model), revision):
            snapshot = _download_config(str(model), revision).parent
        return cls(snapshot, str(model), snapshot.name)

    @property
    def name(self) -> str:
        """What may be said in public: the Hub id, or the folder's name without its path."""
        return self.id or self.folder.name

    @cached_property
    def _listing(self) -> dict[str, int] | None:
        if self.id is None:
            return None
        try:
            entries = HfApi().list_repo_tree(self.id, revision=self.revision, recursive=True)
            return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        except NETWORK_ERRORS:
            return None

    @property
    def is_partial(self) -> bool:
        """Whether the Hub cannot be asked, so that only the cached files are known."""
        return self.id is not None and self._listing is None

    @property
    def files(self) -> dict[str, int]:
        """The size of each file, by its path."""
        if self._listing is not None:
            return self._listing
        paths = [*self.folder.iterdir(), *self.folder.glob(f"{TEMPLATES}/*")]
        return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file() or name in self.files

    def fetch(self, name: str) -> Path:
        """The local path of one file. `name` may come from the model itself, so it must stay inside the folder."""
        parts = PurePosixPath(name).parts
        if not parts or parts[0] == "/" or ".." in parts or any(sign in name for sign in "\\:\0"):
            raise UserError(f"{self.name} names the file {name!r}, which is outside its folder.")
        if (self.folder / name).is_file():
            return self.folder / name
        if self.id is None:
            raise UserError(f"{self.folder} lacks {name}. Download or copy the model again.")
        with hub_errors(self.id, self.revision, name):
            return Path(hf_hub_download(self.id, name, revision=self.revision))

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.fetch(name))


def _download_config(model: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(model, CONFIG, revision=revision))
    except errors.EntryNotFoundError as missing:
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(model, PEFT_CONFIG, revision=revision))
        if isinstance(missing, errors.RemoteEntryNotFoundError):
            refuse_gguf(model, HfApi().list_repo_files(model, revision=revision))
        raise


def refuse_gguf(model: str | Path, files: Iterable[str]) -> None:
    if any(name.lower().endswith(".gguf") for name in files):
        raise UserError(f"{model} is in llama.cpp's GGUF format. Pass the safetensors model that it was made from.")


def busy_reason(status: int) -> str | None:
    """What an HTTP status means, if the same request may succeed later."""
    if status == 429:
        return "the Hub's rate limit was reached (429)"
    return f"the Hub had a server error ({status})" if status >= 500 else None


@contextmanager
def hub_errors(model: str, revision: str | None, file: str = CONFIG) -> Iterator[None]:
    """Turn the Hub client's download errors into one line each."""
    try:
        yield
    except errors.HFValidationError as error:
        raise UserError(f"{model} is neither a folder nor an id on the Hub, such as owner/name.") from error
    # A gated repository is also a RepositoryNotFoundError, so it comes first.
    except errors.GatedRepoError as error:
        raise UserError(f"{model} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(f"{model}: no such folder or Hub model. If it is private, run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{model} has no revision {json.dumps(revision)}. Check --revision.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise UserError(f"{model} has no {file}, so it is not a whole transformers model.") from error
    # The client reports a 403, a 5xx, a timeout and offline mode alike as a file that is not in the cache.
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(cause, errors.HfHubHTTPError):
            if busy := busy_reason(cause.response.status_code):
                raise Failure(f"The download of {file} from {model} failed: {busy}. Repeat the command.") from error
            reason = f"the Hub answered {cause.response.status_code}. Check the name and `hf auth login`"
        elif isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set. Unset it, or pass a folder"
        else:
            reason = "the Hub cannot be reached. Check the connection, or pass a folder"
        raise UserError(f"{model} is not a folder, its {file} is not in the cache, and {reason}.") from error
    except NETWORK_ERRORS as error:
        raise Failure(f"The download of {file} from {model} broke off ({error!r}). Repeat the command.") from error
