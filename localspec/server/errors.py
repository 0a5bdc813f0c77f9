"""Converts exceptions to OpenAI's error responses."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from localspec.errors import ContextError, LocalspecError, ResourceError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_logger = logging.getLogger("localspec.server")


class APIError(Exception):
    def __init__(
        self, status_code: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self._code = code
        self._param = param

    @classmethod
    def from_exception(cls, error: Exception) -> APIError:
        match error:
            case APIError():
                return error
            case ValidationError():
                return _convert_validation_error(error)
            case ContextError():
                return cls(400, str(error), "context_length_exceeded")
            case ResourceError():
                return cls(503, str(error))
            case LocalspecError():
                return cls(400, str(error))
            case HTTPException():
                return cls(error.status_code, error.detail)
        _logger.error("a request failed", exc_info=error)
        return cls(500, "internal server error; the traceback is in the server's log")

    @property
    def body(self) -> dict[str, Any]:
        error_type = _ERROR_TYPES.get(self.status_code, "invalid_request_error")
        fields = {
            "message": str(self),
            "type": error_type,
            "param": self._param,
            "code": self._code,
        }
        return {"error": fields}

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status_code, _HEADERS.get(self.status_code))


def _convert_validation_error(error: ValidationError) -> APIError:
    """Report the error with the longest `loc`: in a union, that is the intended member's."""
    detail = max(error.errors(), key=lambda detail: len(detail["loc"]))
    nested_path = [str(part) for part in detail["loc"][1:] if _is_field_name(part)]
    param = ".".join([*map(str, detail["loc"][:1]), *nested_path])[:200]
    return APIError(400, f"{param or 'the body'}: {detail['msg']}", param=param or None)


def _is_field_name(part: int | str) -> bool:
    """Pydantic's `loc` mixes field names and indices with the type names of union members."""
    return isinstance(part, int) or (part.isidentifier() and part.islower() and part != "str")
