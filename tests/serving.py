"""The `serve` fixture."""

import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
import pytest


@dataclass
class RunningServer:
    process: subprocess.Popen
    client: openai.OpenAI
    http: httpx.Client
    port: int
    notices: str


@pytest.fixture(scope="session")
def serve():
    """Runs `localspec serve` in a subprocess, on a free loopback port."""

    @contextmanager
    def start_server(*arguments, key="none"):
        command = [sys.executable, "-m", "localspec", "serve", "--port", "0", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as process:
            try:
                stderr_lines = []
                while not (url_match := re.search(r"(http://\S+:(\d+))/v1", "".join(stderr_lines))):
                    stderr_lines.append(process.stderr.readline())
                    if not stderr_lines[-1]:
                        raise ChildProcessError("".join(stderr_lines))
                http_client = openai.DefaultHttpxClient(trust_env=False)
                options = {"api_key": key, "max_retries": 0, "http_client": http_client}
                with (
                    openai.OpenAI(base_url=url_match[0], **options) as client,
                    httpx.Client(base_url=url_match[1], trust_env=False, timeout=60) as http,
                ):
                    yield RunningServer(
                        process, client, http, int(url_match[2]), "".join(stderr_lines[:-1])
                    )
            finally:
                process.kill()

    return start_server
