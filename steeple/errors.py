"""What can go wrong with a call. The services raise the same classes, and each stands for one gRPC status."""

from collections.abc import Mapping

import grpc

# Of a failed call's trailing metadata.
RETRY_AFTER_KEY = "retry-after"
REASON_KEY = "reason"
PARAM_KEY = "param-bin"
RATE_LIMIT_PREFIX = "x-ratelimit-"


class SteepleError(Exception):
    """The base of every error that the SDK raises."""

    code = grpc.StatusCode.UNKNOWN
    # A word for programs to match on, which OpenAI's API calls the code.
    reason = "internal_error"
    # The request's field that is at fault, where that is known.
    param: str | None = None

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param or self.param


class InvalidRequestError(SteepleError):
    """The request is wrong, and sending it again will not help."""

    code = grpc.StatusCode.INVALID_ARGUMENT
    reason = "invalid_value"


class ContextOverflowError(InvalidRequestError):
    """The prompt, with the output asked for, does not fit the model's context."""

    reason = "context_length_exceeded"
    param = "prompt"


class ModelNotFoundError(InvalidRequestError):
    """No model has the name that the request gave."""

    code = grpc.StatusCode.NOT_FOUND
    reason = "model_not_found"
    param = "model"


class RequestNotFoundError(InvalidRequestError):
    """The caller has no unfinished request with that id."""

    code = grpc.StatusCode.NOT_FOUND
    reason = "request_not_found"


class AuthenticationError(SteepleError):
    """The API key is missing or wrong."""

    code = grpc.StatusCode.UNAUTHENTICATED
    reason = "invalid_api_key"


class PermissionDeniedError(SteepleError):
    """The API key is right, but may not do that."""

    code = grpc.StatusCode.PERMISSION_DENIED
    reason = "permission_denied"


class OverloadedError(SteepleError):
    """A queue or a buffer is full, or the tenant has reached a limit. Try again in `retry_after` seconds."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED
    reason = "rate_limit_exceeded"
    retry_after = 1.0
    # For a tenant's limit, OpenAI's x-ratelimit-* headers.
    rate_limits: Mapping[str, str] = {}


class UnavailableError(SteepleError):
    """No gateway, scheduler or worker could be reached."""

    code = grpc.StatusCode.UNAVAILABLE
    reason = "service_unavailable"


class DeadlineExceededError(SteepleError):
    """The call's timeout passed."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED
    reason = "timeout"


class CancelledError(SteepleError):
    """The call was cancelled."""

    code = grpc.StatusCode.CANCELLED
    reason = "cancelled"


class InternalError(SteepleError):
    """The server failed on this request."""

    code = grpc.StatusCode.INTERNAL


_KINDS: list[type[SteepleError]] = [*SteepleError.__subclasses__(), ModelNotFoundError]
_BY_CODE = {kind.code.value[0]: kind for kind in _KINDS}
# Those that share their status with another.
_BY_REASON = {kind.reason: kind for kind in (ContextOverflowError, RequestNotFoundError)}


def error_for(code: int, message: str) -> SteepleError:
    """The error that a numeric gRPC status code stands for."""
    return _BY_CODE.get(code, InternalError)(message)


def check_limit(name: str, count: int, unit: str, limit: int, param: str | None = None) -> None:
    """Refuses a request in which `name` has more than `limit` of the unit, such as bytes or entries."""
    if count > limit:
        raise InvalidRequestError(f"{name} has {count} {unit}; the limit is {limit}", param=param)


def context_overflow(max_model_len: int, details: str) -> ContextOverflowError:
    """In the words that LiteLLM and LangChain look for, before they shorten a history and try again."""
    return ContextOverflowError(
        f"the prompt is too long for this request. This model's maximum context length is {max_model_len} tokens: "
        + details
    )


def trailing_metadata(error: SteepleError) -> tuple[tuple[str, str | bytes], ...]:
    """What `refusal_in` needs beside the status and its message."""
    metadata: dict[str, str | bytes] = {REASON_KEY: error.reason}
    if error.param:
        metadata[PARAM_KEY] = error.param.encode()
    if isinstance(error, OverloadedError):
        metadata[RETRY_AFTER_KEY] = f"{error.retry_after:g}"
        metadata |= error.rate_limits
    return tuple(metadata.items())


def from_rpc_error(error: grpc.RpcError, address: str) -> SteepleError:
    result = refusal_in(error) or error_for(error.code().value[0], error.details() or error.code().name)
    if isinstance(result, UnavailableError):
        return UnavailableError(f"the server at {address} is unavailable: {result}")
    return result


def refusal_in(error: grpc.RpcError) -> SteepleError | None:
    """The error that a service raised. None if the status is gRPC's own."""
    metadata = dict(tuple(error.trailing_metadata() or ()))  # type: ignore[arg-type, var-annotated]
    if REASON_KEY not in metadata:
        return None
    result = error_for(error.code().value[0], error.details() or error.code().name)
    if kind := _BY_REASON.get(metadata[REASON_KEY]):
        result = kind(*result.args)
    if PARAM_KEY in metadata:
        result.param = metadata[PARAM_KEY].decode()
    if isinstance(result, OverloadedError):
        result.retry_after = float(metadata.get(RETRY_AFTER_KEY, result.retry_after))
        result.rate_limits = {key: value for key, value in metadata.items() if key.startswith(RATE_LIMIT_PREFIX)}
    return result
