"""A mock Hugging Face hub on localhost, for the real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "0" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        parts = self.path.partition("?")[0].strip("/").split("/")
        server.requested_paths.append(self.path)
        is_listing = parts[0] == "api"
        name = "/".join(parts[2:4] if is_listing else parts[:2])
        file = "/".join(parts[4:])
        if name == "own/gated" and not is_listing and self.headers["Authorization"] != "Bearer key":
            return self.write_response(403, b"", {"X-Error-Code": "GatedRepo"})
        if name not in ("own/model", "own/gated"):
            return self.write_response(404, b"", {"X-Error-Code": "RepoNotFound"})
        if is_listing:
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in server.files]}
            return self.write_response(200, json.dumps(info).encode(), {})
        data = server.files[file]
        if self.command == "GET":
            server.downloads.append(file)
        should_stall = self.command == "GET" and file == server.stall_at
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        return self.write_response(200, data, headers, should_stall)

    do_HEAD = do_GET

    def write_response(self, status, body, headers, should_stall=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if should_stall else body)
        if should_stall:
            self.server.stalled.set()
            self.rfile.read()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(home, tiny_model, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.downloads = []
    server.stall_at = None
    server.stalled = threading.Event()
    server.requested_paths = []
    server.files = {
        "mmproj-Q8_0.gguf": b"a projector",
        "tiny.q8_0.gguf": tiny_model().read_bytes(),
        "tiny-UD-Q4_K_XL.gguf": tiny_model(quant="Q4_0").read_bytes(),
    }
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(home / "hf"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setenv(name, "1500000000")  # as guides to hub proxies set them
    threading.Thread(target=server.serve_forever, args=(0.05,)).start()
    yield server
    server.shutdown()
    server.server_close()
