"""An error with its HTTP status, and its body in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from outrider.errors import RequestError, shorten
from outrider_learning.errors import Conflict, LearningError, NotFound

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE, _MAX_PARAM = 600, 200  # in characters; either may quote the client


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(shorten(message, _MAX_MESSAGE))
        self.status = status
        self.param = param and shorten(param, _MAX_PARAM)
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {}
        if self.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            headers["Retry-After"] = "1"
        if self.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = "Bearer"
        if self.status == HTTPStatus.UNSUPPORTED_MEDIA_TYPE:
            headers["Accept-Encoding"] = "identity"
        return JSONResponse(self.body(), self.status, headers)


EXPECTED_ERRORS = (ApiError, RequestError, LearningError, ClientDisconnect)


def to_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param, error.code)
        case LearningError():
            status = 404 if isinstance(error, NotFound) else 409 if isinstance(error, Conflict) else 503
            return ApiError(status, str(error))
        case ClientDisconnect():
            return ApiError(400, "the body ended early")
    return ApiError(500, "internal error; the server's log has the cause")


def not_ready() -> ApiError:
    return ApiError(503, "the model is not loaded, or the server is stopping", code="not_ready")
