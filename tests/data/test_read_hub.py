"""The real `datasets` library streams from a stand-in for the Hub on loopback."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from support.texts import prose

pytestmark = pytest.mark.skipif(not find_spec("datasets"), reason="needs datasets")

SHA = "1" * 40
CARD = """---
configs:
- {config_name: en, data_files: [{split: train, path: en/train*}, {split: test, path: en/test*}]}
- {config_name: fr, data_files: [{split: validation, path: fr/*}]}
---
"""


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), out)
    return out.getvalue()


REPOS = {
    "someone/plain": {"train.jsonl": lines("one", "two")},
    "someone/parts": {
        "README.md": CARD.encode(),
        "en/train.jsonl": lines("en train"),
        "en/test.jsonl": lines("en test"),
        "fr/a.jsonl": lines("fr"),
    },
    "someone/large": {
        f"data/train-{shard:05}-of-00016.parquet": parquet([f"{shard} {prose(row, 5)}" for row in range(200)])
        for shard in range(16)
    },
    "someone/gated": {"README.md": b"", "train.jsonl": lines("secret")},
    "someone/script": {"script.py": b"raise SystemExit(7)"},
    "someone/broken": {"train.parquet": b"PAR1 and no more"},
}

READER = """
import json, sys
import datasets.config, huggingface_hub.constants
from linconvert.common.errors import UserError
from linconvert.data.sources import Tally, parse_source, read_source

# It would ask a second host, named after the endpoint, for what the data set viewer knows.
datasets.config.USE_PARQUET_EXPORT = False
results = {}
for name in sys.argv[1:]:
    if name == "someone/offline":
        datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
    try:
        results[name] = [passage.content for passage in read_source(parse_source(name), Tally(), None, limit=8000)]
    except UserError as error:
        results[name] = str(error)
print(json.dumps(results))
"""

READ = {
    "someone/plain": ["one", "two"],
    "someone/parts:en": ["en train"],
    f"someone/parts@{SHA}:en:test": ["en test"],
    "someone/parts:fr:2.5": ["fr"],
}
REFUSED = {
    "someone/parts": r"\['en', 'fr'\].*as in someone/parts:CONFIG",
    "someone/parts:de": r"'de' not found.*\['en', 'fr'\]",
    "someone/parts:en:dev": r'no split "dev" \(found train, test\)',
    "someone/plain@v9": "Revision 'v9' doesn't exist",
    "someone/missing": "doesn't exist on the Hub",
    "someone/gated": "gated.*hf auth login",
    "someone/script": "scripts are no longer supported",
    "someone/broken": "cannot be read.*Parquet",
    "someone/offline": "cannot be reached.*Offline",
}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        url = urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        status, content, headers = self.route(unquote(url.path), "recursive=true" in url.query.lower(), form)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, content = 206, content[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = answer

    def route(self, path, recursive, form):
        pattern = r"(?:/api)?/datasets/(\w+/\w+)(?:/([\w-]+)/([^/]+)/?(.*))?"
        repo, action, revision, name = re.fullmatch(pattern, path).groups()
        files = REPOS.get(repo, {})
        entries = {str(up): {"type": "directory"} for file in files for up in PurePosixPath(file).parents[:-1]}
        entries |= {file: {"type": "file", "size": len(content)} for file, content in files.items()}
        entries = {entry: {"path": entry, "oid": SHA, **about} for entry, about in entries.items()}
        if not files or revision not in (None, "main", SHA):
            return 404, {}, {"X-Error-Code": "RevisionNotFound" if files else "RepoNotFound"}
        if action == "resolve" and repo == "someone/gated":
            return 403, {}, {"X-Error-Code": "GatedRepo"}
        if name and name not in entries:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": SHA}
        if action == "resolve":
            self.server.fetched.add(name)
            return 200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": SHA}
        if action == "tree":
            under = [entry for entry in entries if entry.startswith(f"{name}/" if name else "")]
            return 200, [entries[entry] for entry in under if recursive or "/" not in entry[len(name) + 1 :]], {}
        if action == "paths-info":
            return 200, [entries[entry] for entry in form["paths"] if entry in entries], {}
        return 200, {"id": repo, "sha": SHA, "siblings": [{"rfilename": file} for file in files]}, {}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """What one process got from every source, and the files that it fetched."""
    home = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
            "USE_TORCH": "0",
        }
        command = [sys.executable, "-c", READER, "someone/large", *READ, *REFUSED]
        done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), server.fetched


@pytest.mark.parametrize("source", READ)
def test_config_split_and_revision(outcome, source):
    assert outcome[0][source] == READ[source]


@pytest.mark.parametrize("source", REFUSED)
def test_a_refusal_is_one_line_with_its_cause(outcome, source):
    assert re.fullmatch(f"--data someone/.*{REFUSED[source]}.*", outcome[0][source])


def test_a_large_data_set_is_sampled_from_several_shards_and_not_downloaded(outcome):
    results, fetched = outcome
    assert len({text.split()[0] for text in results["someone/large"]}) == 4
    assert sum(name.startswith("data/") for name in fetched) <= 5
