"""The POST routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from starlette.responses import Response

from gateway.http_front.body import Body
from gateway.http_front.exchange import Exchange
from gateway.http_front.generating import generate
from gateway.openai_api.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from gateway.openai_api.chat_reply import ChatReply
from gateway.openai_api.completion_reply import CompletionReply
from gateway.openai_api.tokenizing import detokenize, tokenize


class Route(NamedTuple):
    path: str
    body: type[Body]
    handle: Callable[[Exchange[Any]], Awaitable[Response]]
    summary: str


ROUTES = [
    Route("/v1/completions", CompletionBody, partial(generate, CompletionReply), "Continues text or token ids"),
    Route("/v1/chat/completions", ChatBody, partial(generate, ChatReply), "Answers a conversation"),
    Route("/tokenize", TokenizeBody, tokenize, "Turns a text or a conversation into token ids"),
    Route("/detokenize", DetokenizeBody, detokenize, "Turns token ids into text"),
]
