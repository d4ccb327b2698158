"""What the command downloads, from a stand-in for the hub."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import signal
import threading

import pytest

from support.data import write_rows
from support.runs import started

COMMIT = "c" * 40


class Hub(http.server.ThreadingHTTPServer):
    """A stand-in for the hub on this machine, whose every repository has the same files."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.files, self.fetched, self.refusal = {}, set(), None
        self.is_stalled, self.resume = threading.Event(), threading.Event()
        self.resume.set()
        others = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        self.environment = others | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def run(self, *arguments, status=0, **environment) -> str:
        with started(*arguments, env=self.environment | environment) as child:
            _, err = child.communicate(timeout=120)
        assert child.returncode == status, err
        return err


class HubRequest(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.partition(f"/resolve/{COMMIT}/")[2]
        if hub.refusal:
            body = b"{}"
        elif name:
            body = hub.files[name]
            hub.fetched.add(name)
            hub.is_stalled.set()
            hub.resume.wait()
        elif "/tree/" in self.path:
            entry = {"type": "file", "oid": COMMIT}
            listing = [entry | {"path": path, "size": len(v)} for path, v in hub.files.items()]
            body = json.dumps(listing).encode()
        else:
            body = json.dumps({"id": "owner/name", "sha": COMMIT}).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(401 if hub.refusal else 200)
            self.send_header("X-Error-Code", hub.refusal or "")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model, tmp_path):
    with Hub(tmp_path / "cache") as hub:
        hub.files = {file.name: file.read_bytes() for file in model.iterdir()}
        threading.Thread(target=hub.serve_forever).start()
        yield hub
        hub.resume.set()
        hub.shutdown()


def test_only_the_needed_files_are_fetched_and_then_the_cache_serves(hub, settings):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(["onnx/model.safetensors", "onnx/config.json", "model.bin"], b"{}")
    command = ["train", *settings(), "model.path=owner/name", "trainer.resume_mode=disable"]
    hub.run(*command, "--dry-run")
    assert hub.fetched == needed - {"model.safetensors"}
    assert "offline mode" in hub.run(*command, status=1, HF_HUB_OFFLINE="1")
    assert "\r" not in hub.run(*command)
    assert hub.fetched == needed
    hub.refusal = "Down"
    hub.run(*command)


@pytest.mark.parametrize(
    ("refusal", "expected"), [("GatedRepo", "is gated"), ("RepoNotFound", "spelling")]
)
def test_the_hubs_refusals_are_explained(hub, tmp_path, refusal, expected):
    hub.refusal = refusal
    error = hub.run("export", "owner/name", "--output", tmp_path / "out", status=1)
    assert error.startswith("error: owner/name: ")
    assert expected in error


def test_ctrl_c_ends_a_download(hub, tmp_path):
    hub.resume.clear()
    with started(
        "export", "owner/name", "--output", tmp_path / "out", env=hub.environment
    ) as child:
        assert hub.is_stalled.wait(120)
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60) == ("", "")
    assert child.returncode == 130


def test_gsm8k_comes_from_the_hub(hub, tmp_path):
    for name, count in [
        ("main/train-0", 2),
        ("main/train-1", 3),
        ("main/test-0", 1),
        ("x/test", 9),
    ]:
        rows = [{"question": "One?", "answer": "#### 1"}] * count
        hub.files[f"{name}.parquet"] = write_rows(tmp_path / "part.parquet", rows).read_bytes()
    notes = hub.run("data", "gsm8k", "--output", tmp_path / "out")
    assert re.findall(r"Wrote (\d+) rows? to .*/(\w+).parquet", notes) == [
        ("5", "train"),
        ("1", "test"),
    ]
    assert all(name.startswith("main/") for name in hub.fetched)
