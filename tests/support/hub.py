"""A stand-in for the Hub on loopback, for the real huggingface_hub client."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_stand_in_token"
USER = "someone"
_REPO = r"([\w.-]+/[\w.-]+)"


class Refusal(Exception):
    def __init__(self, status, code=""):
        self.status, self.code = status, code


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)
    """Each commit's files, oldest first."""
    private: bool = False
    gated: bool = False
    writable: bool = True

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((len(self.commits), sorted(files.items()))).encode()).hexdigest()] = files

    def at(self, revision):
        revision = self.head if revision == "main" else revision
        if revision not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return revision, self.commits[revision]


class Hub(ThreadingHTTPServer):
    """`requests` lists every (method, path). `failures` maps a part of a path to its status, or a list of them."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests, self.failures = {}, {}, [], {}
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_MODULES_CACHE": str(home / "modules"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def publish(self, repo_id, folder, **settings):
        """Commit a folder's files directly, leaving out hidden ones."""
        paths = [path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()]
        repo = self.repos.setdefault(repo_id, Repo(**settings))
        repo.commit({p.as_posix(): (folder / p).read_bytes() for p in paths if not p.parts[0].startswith(".")})
        return repo

    def downloaded(self):
        return [path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _handle(self):
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, path))
        try:
            status, (content, headers) = 200, self._route(path)
        except Refusal as refusal:
            status, content, headers = refusal.status, {"error": refusal.code}, {"X-Error-Code": refusal.code}
            content["url"] = getattr(self, "repo_url", None)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _handle

    def _route(self, path):
        if failing := next((part for part in self.server.failures if part in path), None):
            statuses = self.server.failures.pop(failing)
            status, *later = statuses if isinstance(statuses, list) else [statuses]
            self.server.failures |= {failing: later} if later else {}
            raise Refusal(status)
        if self.command == "POST" and path != "/api/validate-yaml" and not self._signed_in():
            raise Refusal(401)
        routes = {
            "/api/repos/create": self._create,
            "/api/validate-yaml": dict,
            f"/api/models/{_REPO}/auth-check/write": self._may_write,
            f"/api/models/{_REPO}/preupload/main": self._preupload,
            f"/{_REPO}.git/info/lfs/objects/batch": self._batch,
            r"/blobs/(\w+)": self._put,
            f"/api/models/{_REPO}/commit/main": self._commit,
            f"/api/models/{_REPO}(?:/revision/([^/]+))?": self._info,
            f"/api/models/{_REPO}/tree/([^/]+)/?(.*)": self._tree,
            f"/{_REPO}/resolve/([^/]+)/(.+)": self._file,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, path):
                result = answer(*match.groups())
                return result if isinstance(result, tuple) else (result, {})
        raise Refusal(404)

    def _signed_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def _repo(self, repo_id):
        repo = self.server.repos.get(repo_id)
        if repo is None or (repo.private and not self._signed_in()):
            raise Refusal(404, "RepoNotFound")
        return repo

    def _may_write(self, repo_id):
        if not (self._signed_in() and self._repo(repo_id).writable):
            raise Refusal(403)
        return {}

    def _create(self):
        asked = json.loads(self.body)
        repo_id = f"{asked.get('organization') or USER}/{asked['name']}"
        self.repo_url = f"{self.server.url}/{repo_id}"
        if repo_id in self.server.repos:
            raise Refusal(409)
        repo = Repo(private=bool(asked.get("private")) or asked.get("visibility") == "private")
        repo.commit({})
        self.server.repos[repo_id] = repo
        return {"url": self.repo_url}

    def _preupload(self, _):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".gguf", ".png")) else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def _batch(self, _):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400)
        self.server.blobs[oid] = self.body
        return {}

    def _commit(self, repo_id):
        self._may_write(repo_id)
        repo = self._repo(repo_id)
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        repo.commit(files)
        return {"commitUrl": f"{self.server.url}/{repo_id}/commit/{repo.head}", "commitOid": repo.head}

    def _info(self, repo_id, revision):
        repo = self._repo(repo_id)
        sha, files = repo.at(revision or "main")
        return {"id": repo_id, "sha": sha, "private": repo.private, "siblings": [{"rfilename": n} for n in files]}

    def _tree(self, repo_id, revision, under):
        files = {name: data for name, data in self._repo(repo_id).at(revision)[1].items() if name.startswith(under)}
        if under and not files:
            raise Refusal(404, "EntryNotFound")
        return [{"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()]

    def _file(self, repo_id, revision, name):
        repo = self._repo(repo_id)
        if repo.gated:
            raise Refusal(403, "GatedRepo")
        sha, files = repo.at(revision)
        if name not in files:
            raise Refusal(404, "EntryNotFound")
        return files[name], {"ETag": f'"{_oid(files[name])}"', "X-Repo-Commit": sha}


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def running_hub(home):
    """A stand-in with its client's cache under `home`. This process and its children talk to no other Hub meanwhile."""
    with Hub(Path(home)) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.environment.items():
            patch.setenv(name, value)
        # The client has already read the environment.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": hub.environment["HF_HUB_CACHE"], "HF_HUB_DISABLE_XET": True}
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
