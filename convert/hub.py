"""`push`: the model's own files to the Hub, in one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from linconvert.common.errors import Failure, UserError
from linconvert.common.terminal import say, warn
from linconvert.convert.card import published_card
from linconvert.convert.commit import writing
from linconvert.convert.contents import goes_with_weights, is_tokenizer_file, model_files
from linconvert.convert.folder import CARD, CONFIG, require_converted, teacher_record
from linconvert.convert.licence import licence_warnings
from linconvert.convert.shards import require_weights
from linconvert.convert.source import NETWORK_ERRORS
from linconvert.convert.stub import MODULE

# The client wraps a failed upload in a RuntimeError, and a rejected card in a ValueError.
_PUSH_ERRORS: tuple[type[Exception], ...] = (*NETWORK_ERRORS, RuntimeError, ValueError)


def push(folder: Path, repo_id: str, private: bool = False, overwrite: bool = False) -> str:
    """Upload and return the repository's URL. Repeating it sends only what the Hub does not have yet."""
    require_converted(folder)
    with writing(folder):
        require_weights(folder)
        record = teacher_record(folder)
        repo_id, url, remote = prepare_repository(repo_id, record["id"], private, overwrite)
        for warning in licence_warnings(folder, record, repo_id.rpartition("/")[2]):
            warn(warning)
        files: dict[str, Path | bytes] = {name: folder / name for name in model_files(folder)}
        # The user's own, which belongs to the model but is never ours to replace.
        files |= {path.name: path for path in folder.glob("LICENSE") if path.is_file()}
        files[CARD] = published_card(folder, repo_id).encode()
        say(f"Pushing {len(files)} files to {repo_id}.")
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        stale = [CommitOperationDelete(name) for name in remote if name not in files and _would_be_loaded(name)]
        with _push_errors(repo_id):
            HfApi().create_commit(repo_id, [*additions, *stale], commit_message="Upload with linconvert")
    return url


def _would_be_loaded(name: str) -> bool:
    """transformers prefers an old model.safetensors to new shards, and applies any chat template or root adapter."""
    return goes_with_weights(name) or is_tokenizer_file(name) or name == "adapter_config.json"


def check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except errors.HFValidationError as error:
        raise UserError(f"{repo_id} is not a repository id such as owner/name.") from error


def prepare_repository(repo_id: str, teacher: str | None, private: bool, overwrite: bool) -> tuple[str, str, list[str]]:
    """Create the repository, or check the one that exists. Returns its full id, its URL and its files."""
    check_repo_id(repo_id)
    api = HfApi()
    with _push_errors(repo_id):
        url = api.create_repo(repo_id, private=private or None, exist_ok=True)
        repo_id, info = url.repo_id, api.model_info(url.repo_id)
    remote = [file.rfilename for file in info.siblings or ()]
    if repo_id.lower() == (teacher or "").lower():
        raise UserError(f"{repo_id} is the teacher, which is never replaced. Push to another repository.")
    # Creating a repository that exists leaves its visibility as it is.
    if private and info.private is False:
        raise UserError(f"{repo_id} exists and is public. Make it private on the Hub, or leave out --private.")
    if CONFIG in remote and f"{MODULE}.py" not in remote and not overwrite:
        raise UserError(f"{repo_id} holds a model that is not a conversion. `linconvert push --overwrite` replaces it.")
    return repo_id, str(url), remote


@contextmanager
def _push_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise UserError(f"Cannot push to {repo_id}: HF_HUB_OFFLINE is set. Unset it.") from error
    except _PUSH_ERRORS as error:
        cause = error if isinstance(error, NETWORK_ERRORS) else error.__cause__
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if status in (401, 403):
            raise UserError(f"You may not write to {repo_id}. Run `hf auth login` with a write token.") from error
        detail = " ".join(str(error).split())
        if status == 400:
            raise UserError(f"The Hub refused {repo_id}: {detail}") from error
        raise Failure(f"The push to {repo_id} failed ({detail}). Nothing is lost: repeat `linconvert push`.") from error
