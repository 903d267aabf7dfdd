"""Hub ids, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.model.driver import GOLDENS

REPO, COMMIT = "example/tiny-v4", "c0ffee" + "0" * 34
FILES = {file.name: file.read_bytes() for file in (GOLDENS / "mtp").iterdir()}
FILES["inference/config.json"] = b"{}"

# The hub's client reads its address and its cache from the environment when it is imported.
CLIENT = f"""
import os, jax
from jax._src import xla_bridge
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.opening import open_checkpoint

checkpoint = open_checkpoint("{REPO}")
print(xla_bridge.backends_are_initialized())
print(*sorted(os.listdir(checkpoint.folder)))
print(checkpoint.load(jax.numpy.float32).moe.down.shape)
try:
    open_checkpoint("example/absent")
except CheckpointError as error:
    print(str(error).partition(":")[0])
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.respond()

    def do_GET(self):
        self.wfile.write(self.respond())

    def respond(self) -> bytes:
        path, body = urlsplit(self.path).path, None
        if path.startswith(f"/api/models/{REPO}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in FILES.items()
            ]
            body = json.dumps(tree).encode()
        elif path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith(f"/{REPO}/resolve/{COMMIT}/"):
            body = FILES.get(path.partition(f"{COMMIT}/")[2])
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{digest(body)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body


def digest(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_only_what_is_needed_is_fetched_and_the_cache_then_serves_offline(endpoint, tmp_path):
    def client(**settings: str) -> list[str]:
        env = {k: v for k, v in os.environ.items() if not re.search("HF_|HUGGING|(?i:proxy)", k)}
        env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        command, root = [sys.executable, "-c", CLIENT], Path(__file__).parents[2]
        return subprocess.check_output(
            command, env=env | settings, cwd=root, text=True
        ).splitlines()

    backend_started, on_opening, *results = client()
    assert backend_started == "False"
    assert on_opening == "config.json model.safetensors.index.json"
    assert results == [
        "(4, 8, 128, 128)",
        "example/absent is not a folder, and cannot be fetched from the Hugging Face hub",
    ]
    [snapshot] = tmp_path.glob(f"hub/*/snapshots/{COMMIT}")
    assert FILES.keys() - {file.name for file in snapshot.iterdir()} == {
        "expected.npz",
        "inference/config.json",
        "model-00007-of-00007.safetensors",  # the draft head
    }
    assert client(HF_HUB_OFFLINE="1")[2:] == results
