"""An error's HTTP status and headers, which all dialects share, and OpenAI's body for it, which most do."""

from math import ceil
from typing import Any

from steeple import errors

MAX_MESSAGE_LENGTH = 1000


class BodyTooLargeError(errors.InvalidRequestError):
    reason = "request_too_large"


# An error gets the status of the first class that it is an instance of.
_STATUSES = {
    errors.ModelNotFoundError: 404,
    BodyTooLargeError: 413,
    errors.InvalidRequestError: 400,
    errors.AuthenticationError: 401,
    errors.PermissionDeniedError: 403,
    errors.OverloadedError: 429,
    # As nginx has it. Unlike 409 or 5xx, clients do not try it again.
    errors.CancelledError: 499,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}


def status_of(error: errors.SteepleError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def headers_of(error: errors.SteepleError) -> dict[str, str]:
    if isinstance(error, errors.OverloadedError):
        return {"Retry-After": str(ceil(error.retry_after)), **error.rate_limits}
    return {"WWW-Authenticate": "Bearer"} if isinstance(error, errors.AuthenticationError) else {}


def error_body(
    message: str, kind: str = "invalid_request_error", code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    return {"error": {"message": message[:MAX_MESSAGE_LENGTH], "type": kind, "param": param, "code": code}}
