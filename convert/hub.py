"""`push`: the model's own files to the Hub, in one commit."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from linconvert.common.errors import Failure, UserError
from linconvert.common.files import read_json
from linconvert.common.terminal import say, warn
from linconvert.convert.card import published_card
from linconvert.convert.commit import writing
from linconvert.convert.contents import goes_with_weights, is_tokenizer_file, model_files
from linconvert.convert.folder import CARD, CONFIG, require_converted, teacher_record
from linconvert.convert.licence import licence_warnings
from linconvert.convert.privacy import without_paths
from linconvert.convert.remote_code import require_whole_code
from linconvert.convert.shards import Shard, require_weights
from linconvert.convert.source import NETWORK_ERRORS, busy_reason
from linconvert.convert.stub import MODULE
from linconvert.convert.tokenizer import require_tokenizer

RETRY_SECONDS = (2.0, 8.0, 30.0)
"""The waits after a 429 or a 5xx, unless the Hub names its own."""
_LONGEST_WAIT = 300.0

# The client wraps a failed upload in a RuntimeError, and a rejected card in a ValueError.
_PUSH_ERRORS: tuple[type[Exception], ...] = (*NETWORK_ERRORS, RuntimeError, ValueError)

_OTHER_WEIGHTS = re.compile(
    r"(?!training_args)[^/]+\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx|onnx_data)(\.index\.json)?"
    r"|.+\.gguf|(onnx|openvino|original)/.+"
)
# Read by transformers, peft, vLLM, mistral_common, sentence-transformers or Ollama whenever they are there.
_OTHER_SETTINGS = re.compile(
    r"(?!handler\.py)[^/]+\.py|(\w+_)?config\.json|(params|modules)\.json|(tokenizer|tekken|tiktoken)[\w.-]*"
    r"|[^/]+\.(jinja|tiktoken|vocab)|vocab\.txt|template|params|system"
)

Result = TypeVar("Result")
Files = dict[str, Path | bytes]


class Repository(NamedTuple):
    id: str
    """With its owner."""
    url: str
    files: list[str]


def push(folder: Path, repo_id: str, private: bool = False, overwrite: bool = False) -> str:
    """Upload and return the repository's URL. Repeating it sends only what the Hub does not have yet."""
    require_converted(folder)
    check_repo_id(repo_id)
    with writing(folder):
        record, files = teacher_record(folder), _checked_files(folder)
        repository = prepare_repository(repo_id, record["id"], private, overwrite)
        for warning in licence_warnings(folder, record, repository.id.rpartition("/")[2]):
            warn(warning)
        _upload(repository, files | {CARD: published_card(folder, repository.id)})
    return repository.url


def check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except errors.HFValidationError as error:
        raise UserError(f"{repo_id} is not a repository id such as owner/name.") from error


def prepare_repository(repo_id: str, teacher: str | None, private: bool, overwrite: bool) -> Repository:
    """Create the repository, or check that the one that exists may be written to and replaced."""
    check_repo_id(repo_id)
    api = HfApi()
    url = _on_hub(repo_id, lambda: api.create_repo(repo_id, private=private or None, exist_ok=True))
    repo_id = url.repo_id
    info = _on_hub(repo_id, lambda: api.model_info(repo_id))
    remote = [file.rfilename for file in info.siblings or ()]
    if repo_id.lower() == (teacher or "").lower():
        raise UserError(f"{repo_id} is the teacher, which is never replaced. Push to another repository.")
    # Creating a repository that exists leaves its visibility as it is.
    if private and info.private is False:
        raise UserError(f"{repo_id} exists and is public. Make it private on the Hub, or leave out --private.")
    holds_model = CONFIG in remote or any(map(_OTHER_WEIGHTS.fullmatch, remote))
    if holds_model and f"{MODULE}.py" not in remote and not overwrite:
        raise UserError(f"{repo_id} holds a model that is not a conversion. `linconvert push --overwrite` replaces it.")
    _on_hub(repo_id, lambda: _require_write_access(api, repo_id))
    return Repository(repo_id, str(url), remote)


def _checked_files(folder: Path) -> Files:
    """The model's files, having checked that it would load: a push replaces what may be its only good copy."""
    require_weights(folder)
    require_tokenizer(folder)
    require_whole_code(folder)
    published_card(folder, "owner/name")
    files: Files = {name: _publishable(folder / name) for name in model_files(folder)}
    # The user's own, which belongs to the model but is never ours to replace.
    return files | {path.name: path for path in folder.glob("LICENSE") if path.is_file()}


def _publishable(path: Path) -> Path | bytes:
    """The file, or its content without the local paths that an earlier version or `save_pretrained` left in it."""
    if path.suffix == ".safetensors" and not Shard(path).layouts:
        raise UserError(f"{path} holds no weights.")
    if not path.name.endswith("config.json"):
        return path
    stored = read_json(path)
    public = without_paths(stored)
    return path if json.dumps(public) == json.dumps(stored) else (json.dumps(public, indent=2) + "\n").encode()


def _require_write_access(api: HfApi, repo_id: str) -> None:
    """`create_repo` accepts any repository that can be read. Nothing is uploaded here."""
    try:
        api.auth_check(repo_id, write=True)
    except errors.HfHubHTTPError as error:
        # A mirror may lack this route, and still refuses the first step of an upload.
        if error.response.status_code != 404:
            raise
    api.preupload_lfs_files(repo_id, [CommitOperationAdd(CONFIG, b"{}")])


def _upload(repository: Repository, files: Files) -> None:
    api = HfApi()
    say(f"Pushing {len(files)} files to {repository.id}.")
    if stale := _stale(repository.files, files):
        more = f" and {len(stale) - 8} more" if len(stale) > 8 else ""
        say(f"Removing old files that would be loaded with the new ones: {', '.join(stale[:8])}{more}.")

    def commit() -> None:
        # Listed again at each attempt: a commit may have been made although its answer was an error.
        remote = [file.rfilename for file in api.model_info(repository.id).siblings or ()]
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        deletions = map(CommitOperationDelete, _stale(remote, files))
        api.create_commit(repository.id, [*additions, *deletions], commit_message="Upload with linconvert")

    _on_hub(repository.id, commit)


def _stale(remote: list[str], files: Files) -> list[str]:
    """Old files that a loader or an engine could prefer to the new ones, or apply on top of them."""
    tests = (goes_with_weights, is_tokenizer_file, _OTHER_WEIGHTS.fullmatch, _OTHER_SETTINGS.fullmatch)
    return sorted(name for name in remote if name not in files and any(test(name) for test in tests))


def _on_hub(repo_id: str, request: Callable[[], Result]) -> Result:
    """Runs `request`, again while the Hub is busy, and turns its failure into one line."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return request()
        except errors.OfflineModeIsEnabled as error:
            raise UserError(f"Cannot push to {repo_id}: HF_HUB_OFFLINE is set. Unset it.") from error
        except _PUSH_ERRORS as error:
            cause = error if isinstance(error, NETWORK_ERRORS) else error.__cause__
            response = cause.response if isinstance(cause, errors.HfHubHTTPError) else None
            status = response.status_code if response is not None else 0
            if response is None or not busy_reason(status) or (wait := next(waits, None)) is None:
                raise _push_error(repo_id, status, " ".join(str(error).split())) from error
            asked = response.headers.get("Retry-After", "")
            wait = min(float(asked), _LONGEST_WAIT) if asked.isdecimal() else wait
            warn(f"Pushing to {repo_id}: {busy_reason(status)}. Trying again in {wait:.0f} s.")
            time.sleep(wait)


def _push_error(repo_id: str, status: int, detail: str) -> Exception:
    if status == 403 and re.search(r"storage|quota", detail, re.IGNORECASE):
        return UserError(f"The Hub has no room for {repo_id}: {detail}")
    if status in (401, 403):
        return UserError(f"You may not write to {repo_id}. Run `hf auth login` with a write token.")
    if status == 400:
        return UserError(f"The Hub refused {repo_id}: {detail}")
    return Failure(
        f"The push to {repo_id} failed: {busy_reason(status) or detail}. Nothing is lost: repeat `linconvert push`."
    )
