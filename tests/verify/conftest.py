import json
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class MockEndpoint(ThreadingHTTPServer):
    """`respond(path, body)` returns JSON, or (status, headers, bytes), or None to disconnect."""

    daemon_threads = True

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), MockEndpointHandler)
        self.respond = respond
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"


class MockEndpointHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append((self.path, body, self.headers.get("Authorization")))
        response = {"data": [{"id": "m"}]} if body is None else self.server.respond(self.path, body)
        if isinstance(response, dict):
            response = 200, {}, json.dumps(response).encode()
        with suppress(OSError):
            if response:
                self.send_response(response[0])
                for header in response[1].items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(response[2])

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def start_endpoint():
    with ExitStack() as stack:

        def start_server(respond):
            server = stack.enter_context(MockEndpoint(respond))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server

        yield start_server


@pytest.fixture
def run_verify(cli):
    def run_command(url, *arguments, code=0):
        process = cli("verify", url, "--json", *arguments)
        assert process.returncode == code, process.stderr
        return json.loads(process.stdout)

    return run_command
