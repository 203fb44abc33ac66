"""The POST routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from starlette.responses import Response

from gateway.http.anthropic.body import CountTokensBody, MessagesBody
from gateway.http.anthropic.reply import MessagesReply
from gateway.http.common.body import Body
from gateway.http.common.exchange import Exchange
from gateway.http.common.generate import count_tokens, generate
from gateway.http.openai.adapters import LoadAdapterBody, UnloadAdapterBody, load, unload
from gateway.http.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from gateway.http.openai.chat_reply import ChatReply
from gateway.http.openai.completion_reply import CompletionReply
from gateway.http.openai.tokenizing import detokenize, tokenize
from gateway.http.responses.body import InputTokensBody, ResponsesBody
from gateway.http.responses.reply import ResponsesReply
from gateway.http.retrieval.api import EmbeddingsBody, RerankBody, ScoreBody, rerank_v1, retrieve
from gateway.http.retrieval.tei import TeiEmbedBody, TeiRerankBody


class Route(NamedTuple):
    path: str
    body: type[Body]
    # It returns None once it has streamed its reply.
    handle: Callable[[Exchange[Any]], Awaitable[Response | None]]
    summary: str


_count_input_tokens = partial(count_tokens, {"object": "response.input_tokens"})
ROUTES = [
    Route("/v1/completions", CompletionBody, partial(generate, CompletionReply), "Continues text or token ids"),
    Route("/v1/chat/completions", ChatBody, partial(generate, ChatReply), "Answers a conversation"),
    Route("/v1/responses", ResponsesBody, partial(generate, ResponsesReply), "Answers as OpenAI's Responses API"),
    Route("/v1/responses/input_tokens", InputTokensBody, _count_input_tokens, "Counts such a request's tokens"),
    Route("/v1/messages", MessagesBody, partial(generate, MessagesReply), "Answers as Anthropic's Messages API"),
    Route("/v1/messages/count_tokens", CountTokensBody, partial(count_tokens, {}), "Counts such a request's tokens"),
    Route("/v1/embeddings", EmbeddingsBody, retrieve, "Turns texts into vectors"),
    Route("/v1/rerank", RerankBody, rerank_v1, "Orders documents by how well they answer a query"),
    Route("/v2/rerank", RerankBody, partial(retrieve, truncates=True), "The same, as Cohere's newer API"),
    Route("/v1/score", ScoreBody, retrieve, "Says how well the texts of each pair match"),
    Route("/embed", TeiEmbedBody, retrieve, "Turns texts into vectors, as Text Embeddings Inference (TEI)"),
    Route("/rerank", TeiRerankBody, retrieve, "Orders texts as TEI, or documents as /v1/rerank"),
    Route("/score", ScoreBody, retrieve, "The same as /v1/score"),
    Route("/tokenize", TokenizeBody, tokenize, "Turns a text or a conversation into token ids"),
    Route("/detokenize", DetokenizeBody, detokenize, "Turns token ids into text"),
    Route("/v1/load_lora_adapter", LoadAdapterBody, load, "Gives the whole fleet a LoRA adapter, for an admin"),
    Route("/v1/unload_lora_adapter", UnloadAdapterBody, unload, "Takes one away, for an admin"),
]
