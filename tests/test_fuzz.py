"""Mutation fuzzing of every parser. It may raise LocalspecError, and no other exception.

Set FUZZ_ROUNDS=20000 for a long run.
"""

import json
import os
import random
import re
from contextlib import suppress
from pathlib import Path
from typing import get_args

import pydantic
import pytest
from typer import BadParameter

from localspec import LocalspecError, Request, Setup, Tool
from localspec.api.reply_parser import InvalidReplyError, parse_reply
from localspec.api.requests import ChatCompletionRequest, CompletionRequest
from localspec.chat import archive
from localspec.chat.settings import Settings
from localspec.chat.widgets import markdown
from localspec.chat.widgets.palette import DARK
from localspec.cli.options import MaxMemory
from localspec.compare.prompts import read_prompts
from localspec.compare.report import render_comparison
from localspec.compare.storage import load_comparison
from localspec.engine.validation import validate_request
from localspec.evaluation.output_directory import OutputDirectory
from localspec.evaluation.tool_metrics import BUILTIN_CASES, read_tool_cases
from localspec.plugin import find_rule
from localspec.prompting.detokenizer import Detokenizer
from localspec.prompting.tools.formats import GENERIC
from localspec.prompting.tools.parser import ToolCallParser
from localspec.prompting.tools.syntax import CallSyntax
from localspec.prompting.tools.tags import TagNotation
from localspec.runtime.metadata import read_metadata
from localspec.store.reference import parse_reference
from schemas import SCHEMAS

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 200))
FRAGMENTS = [
    *"\"'\\[]{}()<>,;:=|*+?#$%^&-./_ \t\r\n\0\x1f\ufeff\u2028²٣é🙂09",
    "\\u",
    "\\x",
    "9" * 5000,
]
JSON_VALUES = [
    None,
    True,
    -1,
    0,
    2**64,
    1e308,
    0.5,
    "",
    "\ud800",
    "#",
    [],
    [[]],
    {},
    {"": None},
    ["a"],
]
TOOL = Tool("get", "", {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}})
TAGGED_SYNTAX = CallSyntax(
    "<call=", ">", "</call><call=", "</call>", TagNotation("<p=", ">", "</p>")
)
TOOL_CASE = BUILTIN_CASES.read_text(encoding="utf-8").partition("\n")[0]
RESPONSE = {
    "choices": [
        {
            "finish_reason": "stop",
            "message": {
                "content": "a",
                "tool_calls": [{"function": {"name": "b", "arguments": ""}}],
            },
            "logprobs": {
                "content": [{"token": "a", "top_logprobs": [{"token": "a", "logprob": 0}]}]
            },
        }
    ],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1},
}


def mutate_text(rng, text):
    """Replace one JSON value, or else delete, replace or duplicate up to three spans of `text`."""
    with suppress(ValueError):
        if rng.random() < 0.7:
            return json.dumps(mutate_json(rng, json.loads(text)))
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 1, 3, 12])
        replacement = rng.choice(["", rng.choice(FRAGMENTS), text[start:end] * 2])
        text = text[:start] + replacement + text[end:]
    return text


def mutate_json(rng, value):
    if value and isinstance(value, dict | list) and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_json(rng, value[key])
        return value
    return rng.choice(JSON_VALUES)


def create_file_target(relative_path, read_file):
    """A fuzz target that writes its input to `relative_path`, then calls `read_file`."""

    def parse_text(text):
        path = Path(os.environ["LOCALSPEC_HOME"], relative_path)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(errors="replace"))
        return read_file(path)

    return parse_text


def validate_schema(text):
    with suppress(json.JSONDecodeError):
        json_schema = json.loads(text, parse_int=lambda digits: int(digits[:99]))
        validate_request(Request("", json_schema=json_schema))


def create_request_target(body_class):
    def parse_text(text):
        with suppress(pydantic.ValidationError):
            request_body = body_class.model_validate_json(text.encode(errors="replace"))
            for request in request_body.build_requests(Request("")):
                validate_request(request)

    return parse_text


def create_tool_call_target(syntax):
    def parse_text(text):
        detokenizer = Detokenizer(["stop"], "")
        reader = ToolCallParser(syntax, [TOOL])
        for start in range(0, len(text) + 3, 3):
            is_last = start >= len(text)
            chunk = detokenizer.add_bytes(text[start : start + 3].encode(), last=is_last)[0]
            reader.parse_chunk(chunk, last=is_last)

    return parse_text


def parse_response(text):
    with suppress(InvalidReplyError):
        parse_reply([(0.0, text)])


def parse_memory_size(text):
    _, option = get_args(MaxMemory)
    with suppress(BadParameter):
        option.parser(text)


def render_reports(path):
    comparison = load_comparison(OutputDirectory(path.parent))
    for report_format in ("tables", "csv", "markdown"):
        render_comparison(report_format, comparison, list)


FUZZ_TARGETS = {
    "catalog": (
        create_file_target("models.toml", lambda path: parse_reference("own").draft),
        'format = 1\n[models."own"]\nsource = "a/b"\nquant = "Q8_0"\ndraft = "~/x.gguf:Q4_0"\n',
    ),
    "model name": (parse_reference, "smollm2-135m:Q8_0", "own/repo:UD-Q4_K_XL", "~/a b/x.gguf"),
    "csv": (
        create_file_target("p.csv", read_prompts),
        'title\nprompt;answer\n"a ""b""\nc";12\nd;\n',
    ),
    "jsonl": (
        create_file_target("p.jsonl", read_prompts),
        '{"turns": ["a"], "reference": [["b"]], "system": "c"}',
        '{"messages": [{"role": "user", "content": [{"text": "a"}]}], "answer": 3}',
        '{"instruction": "a", "input": "b", "answers": ["c"]}',
        '```json\n[\n {"prompt": "a"},\n {"prompt": "b"}\n]\n```',
    ),
    "tool cases": (create_file_target("c.jsonl", read_tool_cases), TOOL_CASE),
    "schema": (validate_schema, *map(json.dumps, SCHEMAS.values())),
    "grammar": (
        lambda text: validate_request(Request("", grammar=text)),
        '# a\nroot ::= (a | "\\x41\\u00e9\\n")+ [^a-c\\]]{2,3} .?\na ::= "(" root* ")"\n',
    ),
    "regex": (
        lambda text: validate_request(Request("", regex=text)),
        r"(?i)\d{2,4}[^/\w]+(a|\u00e9)*\\",
    ),
    "rule": (find_rule, "top-k:3:0.5", "threshold:0.1"),
    "setting": (
        Settings(Setup("a:Q8_0")).parse_change,
        "temp 0.5",
        "seed 3",
        "Q4_0",
        "max-tokens auto",
    ),
    "size": (parse_memory_size, "1.5 GiB", "300M"),
    "chat request": (
        create_request_target(ChatCompletionRequest),
        TOOL_CASE,
        '{"messages": [{"role": "user"}], "logit_bias": {"1": 2}}',
    ),
    "completion": (
        create_request_target(CompletionRequest),
        '{"prompt": [[1], [2]], "stop": ["a"], "echo": true, "n": 2}',
    ),
    "calls": (
        create_tool_call_target(GENERIC),
        '<think>a</think>b<tool_call>\n{"name": "get", "arguments": {"a": "}"}}',
    ),
    "tagged calls": (
        create_tool_call_target(TAGGED_SYNTAX),
        "<call=get><p=a>x</p><p=b>1</p></call><call=get></call>",
    ),
    "reply": (parse_response, json.dumps(RESPONSE)),
    "saved chat": (
        create_file_target(
            "chats/a.jsonl",
            lambda path: (archive.list_chats(), archive.read_chat("a").to_markdown()),
        ),
        '{"format": 1, "title": "a", "system": "b"}\n{"role": "user", "text": "c", "files": []}\n',
        '{"format": 1, "title": "a", "system": "b"}',
    ),
    "comparison": (
        create_file_target("out/results.json", render_reports),
        (Path(__file__).parent / "compare/format-1/results.json").read_text(encoding="utf-8"),
    ),
    "markdown": (
        lambda text: markdown.render_markdown(text, 20, DARK, is_streaming=True),
        "# a\n1. *b* __c__ [d](e)\n\n```py\nf\n```\n| g | h |\n|-|-|\n| i | j |\n> k",
    ),
}
"""For each: the function to fuzz, then its seed corpus."""


@pytest.mark.parametrize("name", FUZZ_TARGETS)
def test_a_parser_raises_only_localspec_errors(home, name):
    parse_text, *corpus = FUZZ_TARGETS[name]
    rng = random.Random(name)
    crashes = {}
    for _ in range(ROUND_COUNT // (10 if name == "comparison" else 1)):
        text = mutate_text(rng, rng.choice(corpus))
        try:
            parse_text(text)
        except LocalspecError:
            pass
        except Exception as error:
            crashes.setdefault(re.sub(r"\d+", "", repr(error)[:50]), text[:200])
    assert crashes == {}


def test_a_corrupt_gguf_header_raises_only_localspec_errors(tiny_model, tmp_path):
    rng = random.Random(0)
    path = tmp_path / "corrupt.gguf"
    path.write_bytes(original := tiny_model("qwen35", "Q4_0").read_bytes())
    error_count = 0
    for _ in range(ROUND_COUNT):
        header = bytearray(original[:8000])
        header[rng.randrange(len(header))] = rng.choice([0, 1, 8, 9, 255])
        with path.open("r+b") as file:
            file.write(header)
        try:
            assert read_metadata(path).estimate_memory(512) > 0
        except LocalspecError:
            error_count += 1
    assert 0 < error_count < ROUND_COUNT
