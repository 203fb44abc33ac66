"""What every request body has in common: how it is parsed, and how it is refused."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from starlette.responses import Response

from gateway.http_front.errors import error_body, headers_of, status_of
from steeple.errors import InvalidRequestError, SteepleError

MAX_ITEMS = 10_000
# Each parses to a hundred bytes or more, and all streams stand still while a body is parsed.
MAX_BRACKETS = 500_000
_COUNTED = ("logit_bias", "messages", "tools")

Json = dict[str, Any]
# Without this, a long list of wrong items makes an error for each.
fail_fast = Field(fail_fast=True)
Ids = Annotated[list[int], fail_fast]
Texts = Annotated[list[str], fail_fast]
Objects = Annotated[list[Json], fail_fast]


def to_json(content: Json) -> bytes:
    # ASCII only: in a stream, some clients would take a raw U+2028 for the end of the line.
    return json.dumps(content, separators=(",", ":"), default=list).encode()


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        """Stops at the first fault of a huge object. A field that is not supported asks for nothing if it is null."""
        if not isinstance(data, dict):
            return data
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in data.items():
            if value is not None and name not in known:
                raise InvalidRequestError(f"{name[:60]}: this field is not supported")
            if name in _COUNTED and isinstance(value, dict | list) and len(value) > MAX_ITEMS:
                raise InvalidRequestError(f"{name} has {len(value)} entries; the limit is {MAX_ITEMS}")
        return {name: data[name] for name in known & data.keys()}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if (count := data.count(b"[") + data.count(b"{")) > MAX_BRACKETS:
            raise InvalidRequestError(f"the body has {count} opening brackets; the limit is {MAX_BRACKETS}")
        try:
            content = from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            # The rest of a location names the members of a union, such as list[int].
            names = [str(part)[:60] for part in first["loc"] if "[" not in str(part) and part not in ("str", "int")]
            raise InvalidRequestError(f"{'.'.join(names) or 'the body'}: {first['msg']}") from None

    @classmethod
    def error_json(cls, error: SteepleError) -> Json:
        """OpenAI's shape. A dialect that has its own overrides this."""
        status = status_of(error)
        kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
        return error_body(
            str(error), kind, None if error.reason in ("invalid_value", "internal_error") else error.reason
        )

    @classmethod
    def error_response(cls, error: SteepleError) -> Response:
        return Response(to_json(cls.error_json(error)), status_of(error), headers_of(error), "application/json")
