"""Selects the API key for an endpoint. A key is never sent to a service that it was not set for."""

import os
from collections.abc import Mapping

import httpx

from localspec.errors import UsageError

ENDPOINT_KEY_VARIABLE = "LOCALSPEC_ENDPOINT_API_KEY"
REFERENCE_KEY_VARIABLE = "LOCALSPEC_REFERENCE_API_KEY"
OPENAI_URL = "https://api.openai.com"


def select_api_key(url: str, variable: str, environment: Mapping[str, str] = os.environ) -> str:
    """The value of `variable`, else OPENAI_API_KEY if it belongs to the origin of `url`, else "".

    As in OpenAI's clients, that key belongs to OPENAI_BASE_URL, or to OpenAI if that is not set.
    """
    openai_origin = _parse_origin(environment.get("OPENAI_BASE_URL", "").strip() or OPENAI_URL)
    is_openai = openai_origin is not None and openai_origin == _parse_origin(url)
    for name in (variable, "OPENAI_API_KEY") if is_openai else (variable,):
        if key := environment.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{name} must contain only printable ASCII characters")
            return key
    return ""


def _parse_origin(text: str) -> tuple[str, bytes, int | None] | None:
    """The scheme, host and port, by the parser that sends the requests. None if `text` has none."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return None
    port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    return (url.scheme, url.raw_host, port) if url.raw_host else None
