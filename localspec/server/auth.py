"""Access control. Loopback needs it too, as any web page can make a browser send requests there."""

import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec.server.errors import APIError
from localspec.system.hardware import is_loopback


class AuthMiddleware:
    """Requires `api_key` as a bearer token, and then allows any Host header, as a proxy needs.

    With no `api_key`, it requires a loopback Host, against DNS rebinding, and no Origin header.
    """

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check_access(Headers(scope=scope), scope["path"])
        await (error.to_response() if error else self._app)(scope, receive, send)

    def _check_access(self, headers: Headers, path: str) -> APIError | None:
        if self._api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_key = secrets.compare_digest(token.strip().encode("latin-1"), self._api_key.encode())
            if path != "/health" and not (is_key and scheme.lower() == "bearer"):
                return APIError(401, "the API key is missing or invalid", "invalid_api_key")
        elif not is_loopback(_parse_hostname(headers.get("host", ""))):
            return APIError(403, "without --api-key, the Host must be localhost or its address")
        elif "origin" in headers:
            return APIError(403, "without --api-key, requests with an Origin header are rejected")
        return None


def _parse_hostname(host_header: str) -> str:
    with suppress(ValueError):
        return "" if "@" in host_header else urlsplit(f"//{host_header}").hostname or ""
    return ""
