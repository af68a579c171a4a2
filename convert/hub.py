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
from linconvert.convert.adapters import read_adapters
from linconvert.convert.card import published_card
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.commit import writing
from linconvert.convert.config import check_generation_config
from linconvert.convert.contents import goes_with_weights, is_tokenizer_file, model_files
from linconvert.convert.folder import CARD, CONFIG, lock, require_converted, teacher_record
from linconvert.convert.licence import licence_warnings
from linconvert.convert.privacy import without_paths
from linconvert.convert.remote_code import require_whole_code
from linconvert.convert.shards import Shard, require_weights
from linconvert.convert.source import NETWORK_ERRORS, busy_reason
from linconvert.convert.stub import MODULE
from linconvert.convert.targets.manifest import FORMATS, MANIFEST, Manifest, read_manifest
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

_STUB = f"{MODULE}.py"
_MARKERS = (_STUB, *map(MANIFEST.format, FORMATS))

Result = TypeVar("Result")
Files = dict[str, Path | bytes]


class Repository(NamedTuple):
    id: str
    """With its owner."""
    url: str
    files: list[str]


def push(folder: Path, repo_id: str, private: bool = False, overwrite: bool = False) -> str:
    """Upload and return the repository's URL. Repeating it sends only what the Hub does not have yet."""
    if (manifest := read_manifest(folder)) is None:
        require_converted(folder)
    check_repo_id(repo_id)
    with lock(folder) if manifest else writing(folder):
        record = manifest.teacher if manifest else teacher_record(folder)
        files = _checked_export(folder, manifest) if manifest else _checked_conversion(folder)
        # The user's own, which belongs to the model but is never ours to replace.
        files |= {path.name: path for path in folder.glob("LICENSE") if path.is_file()}
        marker = MANIFEST.format(manifest.format) if manifest else _STUB
        repository = prepare_repository(repo_id, record["id"], private, overwrite, marker)
        for warning in licence_warnings(folder, record, repository.id.rpartition("/")[2]):
            warn(warning)
        if manifest:
            card = (folder / CARD).read_bytes().replace(manifest.name.encode(), repository.id.encode())
        else:
            card = published_card(folder, repository.id)
        _upload(repository, files | {CARD: card})
    return repository.url


def check_repo_id(repo_id: str) -> None:
    try:
        # The Hub's own check lets None pass.
        validate_repo_id(repo_id or "")
    except errors.HFValidationError as error:
        raise UserError(f"{repo_id} is not a repository id such as owner/name.") from error


def prepare_repository(
    repo_id: str, teacher: str | None, private: bool, overwrite: bool, marker: str = _STUB
) -> Repository:
    """Create the repository, or check that the one that exists may be written to and replaced.

    `marker` is the file that shows a model to be in the format that is about to be pushed.
    """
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
    if holds_model and marker not in remote and not overwrite:
        ours = any(name in remote for name in _MARKERS)
        held = "in another format, which needs a repository of its own" if ours else "that is not a conversion"
        raise UserError(f"{repo_id} holds a model {held}. `linconvert push --overwrite` replaces it.")
    _on_hub(repo_id, lambda: _require_write_access(api, repo_id))
    return Repository(repo_id, str(url), remote)


def _checked_conversion(folder: Path) -> Files:
    """The model's files, having checked that it would load: a push replaces what may be its only good copy."""
    require_weights(folder)
    require_tokenizer(folder)
    require_whole_code(folder)
    check_generation_config(folder)
    _ = Checkpoint(folder).layouts  # Listing the weights checks their names and shapes against the config.
    read_adapters(folder)
    published_card(folder, "owner/name")
    return {name: _publishable(folder / name) for name in model_files(folder)}


def _checked_export(folder: Path, manifest: Manifest) -> Files:
    """The files that `export` wrote. A user may leave out some of the GGUF files, and edit those that are text."""
    present = [name for name in manifest.files if (folder / name).is_file()]
    is_gguf = any(name.endswith(".gguf") for name in present)
    for name, size in manifest.files.items():
        if name not in present and not (is_gguf and name.endswith(".gguf")):
            raise UserError(f"{folder / name} is missing. Export the model again.")
        if name in present and name.endswith((".gguf", ".safetensors")) and (folder / name).stat().st_size < size:
            raise UserError(f"{folder / name} is cut short. Export the model again.")
    if not is_gguf:
        require_weights(folder)
        require_tokenizer(folder)
    try:
        (folder / CARD).read_bytes().decode()
    except UnicodeDecodeError:
        raise UserError(f"{folder / CARD} is not UTF-8, which the Hub needs. Save it as UTF-8.") from None
    return {name: _publishable(folder / name) for name in (*present, MANIFEST.format(manifest.format))}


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
    tests = (goes_with_weights, is_tokenizer_file, _OTHER_WEIGHTS.fullmatch, _OTHER_SETTINGS.fullmatch, _MARKERS.count)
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
