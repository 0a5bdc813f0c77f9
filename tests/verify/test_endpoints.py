"""Mock endpoints: tool calls, API keys and failures."""

import json
import socket
import time
from email.utils import formatdate

import pytest

from localspec.evaluation.output_directory import OutputDirectory
from localspec.system.progress import ignore_progress
from localspec.verify import runner
from localspec.verify.config import VerifyConfig

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
VALID_CALL = "f", '{"n": 1}'
KEY = "sk-the-first-key"
OTHER_KEY = "sk-the-second-key"


def build_reply(finish, *calls):
    tool_calls = [{"function": {"name": name, "arguments": text}} for name, text in calls]
    return {"choices": [{"finish_reason": finish, "message": {"tool_calls": tool_calls}}]}


def build_event_stream(*chunks):
    data = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
    return 200, {"Content-Type": "text/event-stream"}, f": hello\n\n{data}".encode()


def build_delta(finish=None, **function):
    delta = {"tool_calls": [{"index": 0, "function": function}]}
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


CALL = build_reply("tool_calls", VALID_CALL)
STOP = build_reply("stop")
EXAMPLE_REPLIES = [  # the endpoint's answer, and the reference's
    (CALL, CALL),
    (build_reply("tool_calls", VALID_CALL, ("f", {"n": 2})), CALL),
    (
        build_event_stream(
            build_delta(name="f"),
            build_delta(arguments='{"n"'),
            build_delta("tool_calls", arguments=": 3}"),
        ),
        CALL,
    ),
    (build_reply("tool_calls", VALID_CALL, ("f", '{"n": "one"}')), CALL),
    (build_reply("tool_calls", ("f", '{"n": ')), STOP),
    (build_reply("tool_calls", ("g", "{}")), STOP),
    (build_reply("tool_calls"), CALL),
    (STOP, CALL),
    (build_reply("length", VALID_CALL), STOP),
    (STOP, STOP),
    ((400, {}, b'{"error": {"message": "too long"}}'), CALL),
]


def get_case_index(body):
    return int(body["messages"][0]["content"])


@pytest.fixture
def tool_options(tmp_path):
    def write_cases(count):
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
        bodies = (
            {"messages": [{"role": "_input", "content": str(n)}], "tools": tools}
            for n in range(count)
        )
        text = "\n\n".join(map(json.dumps, bodies))
        (path := tmp_path / "cases.jsonl").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return "--check", "tools", "--requests", path

    return write_cases


def test_tool_metrics_match_a_worked_example(run_verify, start_endpoint, tool_options, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_ENDPOINT_API_KEY", KEY)
    monkeypatch.setenv("LOCALSPEC_REFERENCE_API_KEY", OTHER_KEY)
    endpoint, reference = (
        start_endpoint(lambda p, b, side=side: EXAMPLE_REPLIES[get_case_index(b)][side])
        for side in (0, 1)
    )
    results = run_verify(
        endpoint.url, *tool_options(len(EXAMPLE_REPLIES)), "--reference-url", reference.url, code=1
    )
    counts = results["tools"]["endpoint"]
    expected = {
        "success_count": 10,
        "failure_count": 1,
        "finish_stop": 2,
        "finish_tool_calls": 7,
        "finish_others": 1,
        "successful_tool_call_count": 3,
        "schema_validation_error_count": 4,
        "schema_accuracy": 3 / 7,
        "tool_call_precision": 5 / 7,
        "tool_call_recall": 5 / 6,
        "tool_call_f1": 2 * (5 / 7) * (5 / 6) / (5 / 7 + 5 / 6),
    }
    assert {key: counts[key] for key in expected} == pytest.approx(expected)
    assert counts["finish_others_detail"] == {"length": 1}
    assert counts["schema_errors"].keys() == {
        "breaks the schema",
        "not JSON",
        "unknown tool",
        "no call",
    }
    assert (results["tools"]["verdict"], results["tools"]["reference"]["tool_call_f1"]) == (
        "breaks schemas",
        1,
    )
    assert {key for *_, key in endpoint.requests} == {f"Bearer {KEY}"}
    assert {key for *_, key in reference.requests} == {f"Bearer {OTHER_KEY}"}
    assert endpoint.requests[1][1]["messages"][0]["role"] == "system"


def test_an_endpoint_that_rarely_calls_differs(
    run_verify, start_endpoint, tool_options, monkeypatch
):
    monkeypatch.setenv("LOCALSPEC_ENDPOINT_API_KEY", KEY)
    rare_caller = start_endpoint(lambda p, b: STOP if get_case_index(b) % 3 else CALL)
    constant_caller = start_endpoint(lambda p, b: CALL)
    assert (
        run_verify(rare_caller.url, *tool_options(30), "--reference-url", constant_caller.url)[
            "tools"
        ]["verdict"]
        == "differs"
    )
    assert {key for *_, key in constant_caller.requests} == {None}
    assert (
        run_verify(constant_caller.url, *tool_options(30), "--parallel", 4)["tools"]["verdict"]
        == "valid"
    )


def test_a_local_model_can_be_the_reference(run_verify, start_endpoint, tiny_model):
    results = run_verify(
        start_endpoint(lambda p, b: STOP).url, "--check", "tools", "-m", tiny_model(context=4096)
    )
    assert results["tools"]["reference"]["success_count"] == 24


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: (503, {}, b"<h1>Busy \x1b[2J</h1>"), "HTTP 503"),
        (lambda: time.sleep(2), "within 0.5 s"),
        (lambda: None, "disconnected"),
        (lambda: build_event_stream(build_delta(name="f")), "no finish reason"),
        (
            lambda: build_event_stream(
                build_delta(name="f"), {"error": {"message": "out of memory"}}
            ),
            "out of memory",
        ),
        (lambda: (200, {}, b"<html>"), "OpenAI's format"),
        (lambda: {"choices": [{"message": 7}]}, "OpenAI's format"),
        (lambda: (307, {"Location": "/elsewhere"}, b""), "HTTP 307"),
        (lambda: (500, {}, f"no good: {KEY}".encode()), "no good: [the key]"),
    ],
)
def test_failures_are_counted_separately_and_a_run_resumes(
    cli, run_verify, start_endpoint, tool_options, tmp_path, monkeypatch, fault, cause
):
    monkeypatch.setenv("LOCALSPEC_ENDPOINT_API_KEY", KEY)
    endpoint = start_endpoint(lambda path, body: fault() if get_case_index(body) == 1 else CALL)
    options = *tool_options(3), "--out", tmp_path / "out", "--retries", 1, "--timeout", 0.5
    process = cli("verify", endpoint.url, *options)
    assert process.returncode == 1
    assert cause in " ".join(process.stdout.split())
    assert "at most 4 requests" in process.stderr.split("\n")[0]
    saved = "".join(file.read_text() for file in (tmp_path / "out").rglob("*.*"))
    assert KEY not in saved + process.stdout + process.stderr
    counts = json.loads((tmp_path / "out" / "results.json").read_text())["tools"]["endpoint"]
    assert (counts["failure_count"], counts["schema_accuracy"]) == (1, 1)

    endpoint.respond = lambda path, body: CALL
    endpoint.requests = []
    assert run_verify(endpoint.url, *options)["tools"]["endpoint"]["success_count"] == 3
    assert [get_case_index(body) for _, body, _ in endpoint.requests if body] == [1]


@pytest.mark.parametrize(
    "get_retry_after", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)]
)
def test_retry_after_is_honoured(run_verify, start_endpoint, tool_options, get_retry_after):
    times = []

    def handle_request(path, body):
        times.append(time.monotonic())
        return CALL if len(times) > 1 else (429, {"Retry-After": get_retry_after()}, b"")

    assert run_verify(start_endpoint(handle_request).url, *tool_options(1))["complete"]
    assert times[1] - times[0] >= 0.95


def test_requests_stop_after_consecutive_failures(run_verify, start_endpoint, tiny_model):
    endpoint = start_endpoint(lambda path, body: (500, {}, b""))
    results = run_verify(endpoint.url, "-m", tiny_model(), "--retries", 0, code=1)
    assert len(endpoint.requests) == 6
    checks = "tools", "quant", "acceptance", "temperature"
    assert {results[check]["verdict"] for check in checks} == {"can't tell"}


def test_rates_need_no_local_model(run_verify, serve, tiny_model):
    with serve("-m", tiny_model(), "-t", 1) as server:
        results = run_verify(f"http://127.0.0.1:{server.port}", "--check", "temperature")[
            "temperature"
        ]
    assert [point["temp"] for point in results["sweep"] if point["tps"]] == [0, 0.5, 1, 1.5, 2]


def test_invalid_arguments_are_reported(cli, refused, start_endpoint, tmp_path):
    url = start_endpoint(lambda path, body: (401, {}, b"")).url
    assert "http://" in refused(2, "verify", "localhost:8080")
    assert "hunter2" not in refused(2, "verify", url.replace("//", "//me:hunter2@"))
    assert "-m" in refused(2, "verify", url, "--check", "quant")
    assert "choose" in refused(2, "verify", url, "--check", "speed")
    (file := tmp_path / "cases.jsonl").write_text('\n{"messages": [], "tools": [{}]}')
    assert "line 2" in refused(1, "verify", url, "--requests", file)
    file.write_text('{"messages": [], "temperature": NaN}')
    assert "line 1" in refused(1, "verify", url, "--requests", file)
    assert "set LOCALSPEC_ENDPOINT_API_KEY" in cli("verify", url).stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        process = cli("verify", f"http://127.0.0.1:{closed.getsockname()[1]}", "--retries", 0)
    assert (process.returncode, "can't list the models" in process.stderr) == (1, True)


@pytest.mark.parametrize(
    "answer",
    [
        build_reply("stop", ("f", '{"n": ')),
        {"choices": [{"finish_reason": "stop", "message": {"content": "<tool_call>f(n=1)"}}]},
    ],
    ids=["parsed", "in the content"],
)
def test_malformed_calls_that_finish_with_stop_are_invalid(
    run_verify, start_endpoint, tool_options, answer
):
    endpoint = start_endpoint(lambda path, body: CALL if get_case_index(body) < 12 else answer)
    check = run_verify(endpoint.url, *tool_options(15))["tools"]
    assert (check["verdict"], check["endpoint"]["schema_accuracy"]) == ("breaks schemas", 12 / 15)


def test_an_endpoint_that_always_calls_differs_from_one_that_never_does(
    run_verify, start_endpoint, tool_options
):
    endpoint = start_endpoint(lambda path, body: CALL)
    reference = start_endpoint(lambda path, body: STOP)
    check = run_verify(endpoint.url, *tool_options(12), "--reference-url", reference.url)["tools"]
    assert (check["verdict"], check["endpoint"]["tool_call_f1"]) == ("differs", 0)


def test_compare_reports_the_same_tool_metrics(cli, tiny_model, tmp_path):
    """The scripted model writes a malformed call unless it is constrained."""
    model = tiny_model(context=4096, script=(b"<tool_call>", b" f(", b"ok)"))
    schema = {"properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}
    body = {
        "messages": [{"role": "user", "content": "hi"}],
        "tools": [{"function": {"name": "f", "parameters": schema}}],
        "temperature": 0,
        "parallel_tool_calls": False,
    }
    (file := tmp_path / "cases.jsonl").write_text(f"{json.dumps(body)}\n" * 3)
    options = "--measure", "tools", "--requests", file, "--out", tmp_path / "out", "--json"
    process = cli("compare", model, "-md", model, *options)
    rows = [row for row in json.loads(process.stdout)["tools"] if not row["floor"]]
    results = [(row["accept"], row["constrained"], row["calls"]["schema_accuracy"]) for row in rows]
    assert results == [
        (rule, constrained, constrained)
        for rule in ("exact", "top-k:3")
        for constrained in (True, False)
    ]
    assert "Tool calls" in cli("report", tmp_path / "out").stdout


def test_changed_code_reuses_replies_and_archives_results(
    start_endpoint, tool_options, tmp_path, home, monkeypatch
):
    endpoint = start_endpoint(lambda path, body: CALL)
    output_directory = OutputDirectory(tmp_path / "out")
    config = VerifyConfig(endpoint.url, checks=("tools",), cases_path=tool_options(3)[-1])
    original = runner.verify_endpoint(config, output_directory, ignore_progress, print)
    monkeypatch.setattr(runner, "compute_build_digest", lambda: "other code")
    (requests,) = runner.verify_endpoint(config, output_directory, ignore_progress, print).requests
    assert (requests.answered, requests.reused) == (0, 3)
    assert (output_directory.path / "earlier" / original.id / "results.json").exists()
