"""Starts `localspec serve`, and builds requests for the OpenAI client."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
from common import LOCALSPEC

_SCHEMAS_PATH = Path(__file__).with_name("schemas.jsonl")
SCHEMA_CASES = list(map(json.loads, _SCHEMAS_PATH.read_text(encoding="utf-8").splitlines()))
"""Each has the keys `name`, `prompt` and `schema`."""


@contextmanager
def start_server(*arguments: object) -> Iterator[tuple[openai.OpenAI, int]]:
    """Start a server on a free port, and yield a client and the server's PID."""
    command = [*LOCALSPEC, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (url := re.search(r"http://\S+", line := server.stderr.readline())):
                if not line or "error" in line:
                    sys.exit(line)
            http_client = openai.DefaultHttpxClient(trust_env=False)
            options = {"api_key": "none", "max_retries": 0, "http_client": http_client}
            yield openai.OpenAI(base_url=url[0], **options), server.pid
        finally:
            server.kill()


def build_chat_request(prompt: str) -> dict:
    return {"model": "", "messages": [{"role": "user", "content": prompt}]}


def build_format_options(case: dict) -> dict:
    """Request fields that apply the schema of `case` as a response format."""
    json_schema = {"name": case["name"], "schema": case["schema"]}
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def build_tool_options(case: dict) -> dict:
    """Request fields that apply the schema of `case` as the parameters of a required tool."""
    function = {"name": case["name"], "parameters": case["schema"]}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
