"""Earlier names. /v1/responses is in `gateway.responses_api`."""

from typing import Any

from gateway.http_front import generating
from gateway.http_front.body import Body
from gateway.http_front.errors import BodyTooLargeError as BodyTooLargeError
from gateway.http_front.errors import error_body as error_body
from gateway.openai_api.bodies import ChatBody, GenerationBody
from gateway.openai_api.chat_reply import ChatReply
from gateway.openai_api.completion_reply import CompletionReply
from gateway.request_path import RequestPath
from steeple.errors import ModelNotFoundError as ModelNotFoundError

error_response = Body.error_response


class GenerationResponse(generating.GenerationResponse):
    def __init__(self, path: RequestPath, body: GenerationBody, *rest: Any, **named: Any) -> None:
        super().__init__(ChatReply if isinstance(body, ChatBody) else CompletionReply, path, body, *rest, **named)
