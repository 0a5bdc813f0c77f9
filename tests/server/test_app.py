"""Access control, the request queue and client disconnects, on tiny models."""

import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest

import tiny
from localspec.server.app import MAX_BODY_BYTES

CHAT_PATH = "/v1/chat/completions"
SHORT_REQUEST = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 5}
LONG_REQUEST = SHORT_REQUEST | {"max_tokens": 60_000, "n": 16, "logit_bias": {"260": -100}}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(context=65536)


@pytest.fixture(scope="module")
def server(serve, model):
    with serve("-m", model, "-t", 1, "--queue", 8) as running_server:
        yield running_server


def open_request(server, body, length_header=""):
    """Send `body`, and return the open connection without reading the response."""
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    data = json.dumps(body)
    length_header = length_header or f"Content-Length: {len(data)}"
    headers = f"Host: localhost\r\n{length_header}\r\n"
    connection.sendall(f"POST {CHAT_PATH} HTTP/1.1\r\n{headers}\r\n{data}".encode())
    return closing(connection)


def wait_for_status(server, status):
    deadline = time.monotonic() + 30
    while server.http.post(CHAT_PATH, json=SHORT_REQUEST).status_code != status:
        assert time.monotonic() < deadline


def test_health_is_ok_and_unknown_routes_return_api_errors(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    for path, status in (("/docs", 404), ("/openapi.json", 404), (CHAT_PATH, 405)):
        response = server.http.get(path)
        assert (response.status_code, response.json()["error"]["type"]) == (
            status,
            "invalid_request_error",
        )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:1"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_non_loopback_host_and_any_origin_are_403(server, headers, status):
    for response in (
        server.http.post(CHAT_PATH, json=SHORT_REQUEST, headers=headers),
        server.http.get("/health", headers=headers),
    ):
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"messages": "\\ud800"}']
)
def test_malformed_body_is_400(server, body):
    assert server.http.post(CHAT_PATH, content=body).status_code == 400


def test_byte_order_mark_and_nulls_are_ignored(server):
    body = json.dumps(SHORT_REQUEST | {"stop": None, "tools": None, "n": None}).encode("utf-8-sig")
    assert server.http.post(CHAT_PATH, content=body).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_are_listed_in_the_response(server, stream):
    extra_body = {
        "keep_alive": "5m",
        "repetition_penalty": 1.1,
        "options": {"num_ctx": 1, "top_k": 3},
        "chat_template_kwargs": {"messages": [], "style": "brief"},
    }
    options = {"verbosity": "low", "stop": [""], "stream": stream, "extra_body": extra_body}
    response = server.client.chat.completions.create(**SHORT_REQUEST, **options)
    expected = ["chat_template_kwargs.messages", "keep_alive", "options.num_ctx", "verbosity"]
    assert (list(response)[-1] if stream else response).localspec["ignored_fields"] == expected


@pytest.mark.parametrize(("accept", "notice_count"), [("exact", 0), ("top-k:3", 1)])
def test_rule_without_a_draft_model_adds_a_notice(server, accept, notice_count):
    notices = server.http.post(CHAT_PATH, json=SHORT_REQUEST | {"accept": accept}).json()[
        "localspec"
    ]["notices"]
    assert len(notices) == notice_count
    assert all(accept in notice and "acts as exact" in notice for notice in notices)


@pytest.mark.parametrize("arguments", ['{"path": "a.t', {"path": "a.txt"}, "a.txt", "[1]", ""])
def test_any_arguments_are_accepted_in_a_history(server, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": arguments}}
    messages = [
        *SHORT_REQUEST["messages"],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "ok", "tool_call_id": "1"},
    ]
    body = SHORT_REQUEST | {"messages": messages, "tools": [{"function": {"name": "read"}}]}
    assert server.http.post(CHAT_PATH, json=body).status_code == 200


def test_the_requests_of_real_clients_are_accepted(server):
    """pydantic-ai's and langchain-openai's, from `benchmarks/clients.py --record`."""
    lines = Path(__file__).with_name("client_requests.jsonl").read_text().splitlines()
    assert len(lines) == 7
    for body in map(json.loads, lines):
        response = server.http.post(CHAT_PATH, json=body | {"max_completion_tokens": 5})
        assert response.status_code == 200, response.text
        assert response.json()["localspec"]["ignored_fields"] == []


def test_cache_prompt_false_reuses_no_tokens(server):
    bodies = SHORT_REQUEST, SHORT_REQUEST, SHORT_REQUEST | {"cache_prompt": False}
    _, cached, uncached = (
        server.http.post(CHAT_PATH, json=body).json()["usage"] for body in bodies
    )
    assert cached["prompt_tokens_details"]["cached_tokens"] > 0
    assert uncached["prompt_tokens_details"]["cached_tokens"] == 0


def test_too_many_messages_are_400(server):
    response = server.http.post(
        CHAT_PATH, json=SHORT_REQUEST | {"messages": SHORT_REQUEST["messages"] * 20_000}
    )
    assert response.status_code == 400
    assert "20,000 messages; the limit is" in response.json()["error"]["message"]


def test_a_template_error_is_400_and_a_modified_model_is_503(serve, tiny_model, tmp_path):
    template = tiny.CHATML + "{{ raise_exception('no style') if style }}"
    path = shutil.copy(tiny_model(template=template), tmp_path)
    with serve("-m", path, "-t", 1) as server:
        response = server.http.post(
            CHAT_PATH, json=SHORT_REQUEST | {"chat_template_kwargs": {"style": "brief"}}
        )
        assert (response.status_code, "no style" in response.text) == (400, True)
        assert server.http.get("/health").status_code == 200
        os.utime(path, (0, 0))
        for response in server.http.post(CHAT_PATH, json=SHORT_REQUEST), server.http.get("/health"):
            assert (response.status_code, response.json()["error"]["type"]) == (503, "server_error")
            assert "was modified" in response.text


def test_oversized_body_is_413(server):
    with open_request(server, SHORT_REQUEST, f"Content-Length: {MAX_BODY_BYTES + 1}") as connection:
        assert b" 413 " in connection.recv(99)
    assert server.http.post(CHAT_PATH, content=(b" " * 2**20 for _ in range(9))).status_code == 413


@pytest.mark.parametrize("name", ["/etc/hostname", "owner/repository:Q4_0", "smollm2-135m"])
def test_a_request_cannot_choose_a_model(server, model, name):
    assert (
        server.client.chat.completions.create(**SHORT_REQUEST | {"model": name}).model == model.name
    )


@pytest.mark.parametrize("stream", [True, False])
def test_full_queue_is_429_and_disconnects_free_it(server, stream):
    with ExitStack() as connections:
        for _ in range(9):
            connections.enter_context(open_request(server, LONG_REQUEST | {"stream": stream}))
        time.sleep(1)
        with pytest.raises(openai.RateLimitError) as exception_info:
            server.client.chat.completions.create(**SHORT_REQUEST, timeout=20)
        assert exception_info.value.response.headers["Retry-After"] == "1"
        assert server.http.get("/health").is_success
    wait_for_status(server, 200)


def test_requests_run_in_fifo_order(server):
    """`cache_n` shows the order: each prompt extends the previous request's."""
    with ExitStack() as connections:
        with open_request(server, LONG_REQUEST | {"stream": True}) as first:
            first.recv(1)
            queued = []
            for length in range(1, 6):
                body = SHORT_REQUEST | {
                    "messages": [{"role": "user", "content": "z" * 10 * length}]
                }
                queued.append(connections.enter_context(open_request(server, body, "")))
                time.sleep(0.2)
        cached = []
        for connection in queued:
            data = b""
            while not data.endswith(b"}}"):
                data += connection.recv(9999)
            cached.append(json.loads(data.partition(b"\r\n\r\n")[2])["timings"]["cache_n"])
    assert [count - cached[0] for count in cached] == [0, 10, 20, 30, 40]


def test_concurrent_responses_are_isolated(kernels, server):
    def send_request(index, disconnect=False):
        body = SHORT_REQUEST | {"seed": index % 12, "max_tokens": 40, "stream": True}
        body["messages"] = [{"role": "user", "content": f"Number {index % 12}"}]
        with server.client.chat.completions.create(**body) as stream:
            if disconnect:
                return next(stream) and None
            return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    expected = [send_request(index) for index in range(12)]
    assert len(set(expected)) == 12
    with ThreadPoolExecutor(4) as clients:
        actual = list(clients.map(lambda index: send_request(index, index % 10 == 3), range(100)))
    assert actual == [None if index % 10 == 3 else expected[index % 12] for index in range(100)]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_separate_from_content(serve, tiny_model, stream):
    template = tiny.CHATML + "{{ '<think>\\n' if enable_thinking }}"
    model = tiny_model(template=template, script=(b"hmm", b"</think>", b"yes"))
    with serve("-m", model) as server:

        def send_request(**options):
            body = SHORT_REQUEST | {"max_tokens": 20, "temperature": 0, "stream": stream}
            response = server.client.chat.completions.create(
                **body, **options, extra_body={"regex": "yes"}
            )
            parts = (
                [chunk.choices[0].delta for chunk in response]
                if stream
                else [response.choices[0].message]
            )
            keys = "reasoning_content", "content"
            return ["".join(getattr(part, key, None) or "" for part in parts) for key in keys]

        assert send_request() == ["hmm", "yes"]
        assert send_request(reasoning_effort="none") == ["", "yes"]


def test_api_key_is_required_except_for_health_and_nothing_is_logged(serve, model):
    with serve("-m", model, "--api-key", "sesame", "-a", "tiny", key="sesame") as server:
        private = SHORT_REQUEST | {"messages": [{"role": "user", "content": "a private matter"}]}
        assert server.client.chat.completions.create(**private).model == "tiny"
        assert server.http.get("/health").is_success
        for header in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer \xe9"}):
            assert server.http.get("/v1/models", headers=header).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").chat.completions.create(**private)
        with pytest.raises(openai.BadRequestError):
            server.client.chat.completions.create(**private, top_p=9)
        with server.client.chat.completions.create(**LONG_REQUEST, stream=True) as stream:
            next(stream)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(20) == 130
        assert server.process.communicate() == ("", "")


def test_invalid_options_fail_before_the_model_loads(refused, server):
    assert "--api-key" in refused(2, "serve", "-m", "missing.gguf", "--host", "0.0.0.0")
    assert "--api-key" in refused(2, "serve", "-m", "missing.gguf", "--api-key", "")
    assert "in use" in refused(1, "serve", "-m", "missing.gguf", "--port", server.port)
