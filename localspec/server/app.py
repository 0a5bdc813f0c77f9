"""The listening socket and the routes."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

import fastapi
import uvicorn
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from localspec.api.requests import ChatCompletionRequest, CompletionRequest, RequestBody
from localspec.api.responses import ResponseGenerator, encode_sse_event
from localspec.config.request import Request
from localspec.errors import LocalspecError, UsageError
from localspec.server.auth import AuthMiddleware
from localspec.server.errors import APIError
from localspec.server.request_queue import RequestHandle, RequestQueue
from localspec.system.hardware import is_loopback

MAX_BODY_BYTES = 8 * 2**20


def open_listener(host: str, port: int, api_key: str | None) -> socket.socket:
    """Call this before loading the model, so that a bad `host` or `port` fails fast."""
    if not api_key and not is_loopback(host):
        raise UsageError(f"other machines could reach {host!r}, so it needs --api-key")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise LocalspecError(f"can't listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class _UvicornServer(uvicorn.Server):
    """Skips uvicorn's graceful shutdown, which would drain the queue. There is no state to save."""

    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def run_app(app: fastapi.FastAPI, listener: socket.socket) -> None:
    """The access log is off, because a URL may contain private data."""
    log_options: dict[str, Any] = {
        "access_log": False,
        "log_level": "error",
        "server_header": False,
    }
    config = uvicorn.Config(app, ws="none", lifespan="off", **log_options)
    _UvicornServer(config).run([listener])


def create_app(
    queue: RequestQueue, model_name: str, defaults: Request, api_key: str | None
) -> fastapi.FastAPI:
    """`defaults` supplies the fields that a request body omits."""
    app = fastapi.FastAPI(
        openapi_url=None, exception_handlers={HTTPException: _handle_http_exception}
    )
    app.add_middleware(AuthMiddleware, api_key=api_key)
    model_card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "localspec",
    }
    model_card["meta"] = {"quant": queue.engine.quant, "accept": defaults.accept}
    disconnect_tasks: set[asyncio.Task[None]] = set()

    @app.get("/health")
    async def get_health() -> Any:
        try:
            queue.engine.check_health()
        except LocalspecError as error:
            return APIError(503, str(error)).to_response()
        return {"status": "ok"}

    @app.get("/v1/models")
    async def list_models() -> Any:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Any:
        if name != model_name:
            return APIError(404, f"the only model is {model_name}", "model_not_found").to_response()
        return model_card

    def build_endpoint(
        body_class: type[RequestBody],
    ) -> Callable[[fastapi.Request], Awaitable[Response]]:
        def parse_body(data: bytes) -> ResponseGenerator:
            body = body_class.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
            return ResponseGenerator(body, body.build_requests(defaults), model_name)

        async def handle_request(http_request: fastapi.Request) -> Response:
            try:
                generator = await asyncio.to_thread(parse_body, await _read_body(http_request))
                handle = queue.submit_request(generator.generate_body)
                disconnect_tasks.add(
                    disconnect_task := asyncio.create_task(
                        _abort_on_disconnect(http_request, handle)
                    )
                )
                disconnect_task.add_done_callback(disconnect_tasks.discard)
                # Delay the headers, so that an error before the first token sets the status code.
                first_chunk = await handle.read_output()
            except Exception as error:
                return APIError.from_exception(error).to_response()
            if not generator.body.stream:
                return Response(first_chunk, media_type="application/json")
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                _stream_output(first_chunk, handle), 200, headers, "text/event-stream"
            )

        return handle_request

    app.post("/v1/chat/completions")(build_endpoint(ChatCompletionRequest))
    app.post("/v1/completions")(build_endpoint(CompletionRequest))
    return app


async def _handle_http_exception(http_request: fastapi.Request, error: Exception) -> Response:
    return APIError.from_exception(error).to_response()


async def _read_body(http_request: fastapi.Request) -> bytes:
    body = bytearray()
    content_length = int(http_request.headers.get("content-length", 0))
    try:
        async for chunk in http_request.stream():
            body += chunk
            if max(len(body), content_length) > MAX_BODY_BYTES:
                raise APIError(
                    413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes"
                )
    except ClientDisconnect as error:
        raise APIError(400, f"client disconnected after {len(body):,} bytes") from error
    return bytes(body)


async def _abort_on_disconnect(http_request: fastapi.Request, handle: RequestHandle) -> None:
    """After the body, the only ASGI message is `http.disconnect`, also sent after a response."""
    await http_request.receive()
    handle.abort_request()


async def _stream_output(chunk: bytes, handle: RequestHandle) -> AsyncIterator[bytes]:
    try:
        while chunk:
            yield chunk
            chunk = await handle.read_output()
    except APIError as error:
        yield encode_sse_event(error.body)
