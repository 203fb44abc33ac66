"""Writes GenerateResponses as OpenAI's objects, whole or chunk by chunk. Each route adds its own content."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from typing import Any

from gateway.generation import Generation
from gateway.openai_api.bodies import GenerationBody
from gateway.vocabulary import Vocabulary
from steeple.results import fields_of
from steeple.v1 import inference_pb2 as pb

Json = dict[str, Any]
FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


def to_json(content: Json) -> bytes:
    # ASCII only: in a stream, some clients would take a raw U+2028 for the end of the line.
    return json.dumps(content, separators=(",", ":")).encode()


class Reply(ABC):
    ID_PREFIX: str
    WHOLE_OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self, body: GenerationBody, requests: list[pb.GenerateRequest], generation: Generation, vocabulary: Vocabulary
    ) -> None:
        self._body, self._requests, self._generation, self._vocabulary = body, requests, generation, vocabulary
        self._per_prompt = len(generation.choices) // len(requests)
        self._head = {
            "id": f"{self.ID_PREFIX}-{generation.request_id}",
            "object": self.CHUNK_OBJECT if body.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": vocabulary.model.name,
        }
        self._prompt_tokens = sum(choice.order.prompt_len for choice in generation.choices) // self._per_prompt
        self._completion_tokens = self._cached_tokens = 0
        self._begun: set[int] = set()

    async def whole(self) -> bytes:
        merged = [pb.GenerateResponse() for _ in self._generation.choices]
        texts: list[list[str]] = [[] for _ in merged]
        async for response in self._generation:
            merged[response.index].MergeFrom(response)
            texts[response.index].append(response.text)
        for response, pieces in zip(merged, texts, strict=True):
            response.text = "".join(pieces)
        # Logprobs can make this long, and a thread takes turns with the other streams.
        return await asyncio.to_thread(self._encode, merged)

    def _encode(self, merged: list[pb.GenerateResponse]) -> bytes:
        choices = b",".join(to_json(self._choice(response)) for response in merged)
        rest = to_json(self._head | {"usage": self._usage(), "timings": fields_of(merged[0].timings)})
        return b'%s,"choices":[%s]}' % (rest[:-1], choices)

    def chunk(self, response: pb.GenerateResponse) -> Json:
        chunk: Json = self._head | {"choices": [self._choice(response)]}
        if (options := self._body.stream_options) and options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        if response.finish_reason:
            chunk["timings"] = fields_of(response.timings)
        return chunk

    def usage_chunk(self) -> Json | None:
        wanted = self._body.stream_options and self._body.stream_options.include_usage
        return self._head | {"choices": [], "usage": self._usage()} if wanted else None

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _choice(self, response: pb.GenerateResponse) -> Json:
        index = response.index
        self._completion_tokens += len(response.token_ids)
        if index % self._per_prompt == 0:  # A prompt counts once.
            self._cached_tokens += response.usage.cached_tokens
        content = self._content(response, first=index not in self._begun)
        self._begun.add(index)
        choice = {"index": index, **content, "finish_reason": FINISH_REASONS.get(response.finish_reason)}
        if self._body.return_token_ids:
            choice["token_ids"] = list(response.token_ids)
        if len(self._generation.choices) > 1 and not self._body.stream:
            choice["timings"] = fields_of(response.timings)
        return choice

    @abstractmethod
    def _content(self, response: pb.GenerateResponse, first: bool) -> Json:
        """The part of a choice that differs between the routes."""


def token_text(token: pb.TokenLogprob) -> str:
    return token.piece.decode(errors="replace") or f"token_id:{token.token_id}"
