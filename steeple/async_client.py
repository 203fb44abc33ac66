"""The asyncio client. It has the blocking client's methods."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, Self, Unpack, overload

import grpc
from google.protobuf.message import Message

from steeple import options as requests
from steeple.connection import BaseClient, BaseStream
from steeple.errors import SteepleError
from steeple.options import (
    ChatOptions,
    EmbedOptions,
    ManyOptions,
    Messages,
    Options,
    Prompt,
    Prompts,
    RerankOptions,
    ScoreOptions,
    Texts,
)
from steeple.results import Activity, Chunk, Completion, Embeddings, Ranking, Scores, Status
from steeple.v1 import inference_pb2 as pb


class AsyncStream(BaseStream):
    """A generation's chunks. The request is sent on first use, and leaving the stream cancels it."""

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        async with self:
            while (chunk := await anext(self, None)) is not None:
                yield chunk

    async def __anext__(self) -> Chunk:
        while not self._closed:
            if self._attempt is None:
                self._attempt = next(self._attempts)
                self._call = self._attempt.stub.Generate(**self._attempt.arguments)
            with self._attempt:
                try:
                    response = await self._call.read()
                except asyncio.CancelledError:
                    if self._closed:
                        break
                    raise
                if response is grpc.aio.EOF:
                    break
                self._attempt.last = True  # Another gateway would start the text again.
                return Chunk.from_proto(response)
            self._attempt = None
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancels the request and ends the iteration."""
        self._closed = True
        if self._call is not None:
            self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncClient(BaseClient[grpc.aio.Channel]):
    """A connection to one or more gateways. Build it anywhere; use it from one event loop until it is closed."""

    _api = grpc.aio

    async def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        """Continues a text or a list of token ids."""
        return Completion.from_chunks([chunk async for chunk in self.stream(prompt, timeout=timeout, **options)])

    async def chat(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Completion:
        """Answers a conversation, given as OpenAI-style messages."""
        return Completion.from_chunks([chunk async for chunk in self.stream_chat(messages, timeout=timeout, **options)])

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._attempts(requests.prompt_request(prompt, options), timeout))

    def stream_chat(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncStream:
        return AsyncStream(self._attempts(requests.chat_request(messages, options), timeout))

    @overload
    async def generate_many(
        self, prompts: Prompts, *, return_exceptions: Literal[False] = False, **options: Unpack[ManyOptions]
    ) -> list[Completion]: ...
    @overload
    async def generate_many(
        self, prompts: Prompts, *, return_exceptions: bool, **options: Unpack[ManyOptions]
    ) -> list[Completion | SteepleError]: ...
    async def generate_many(
        self,
        prompts: Prompts,
        *,
        concurrency: int = 64,
        timeout: float | None = None,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """Runs many prompts or chats at once, and keeps their order.

        The first failure cancels the rest. With `return_exceptions`, it takes its result's place instead.
        """
        gate = asyncio.Semaphore(concurrency)

        async def finish(stream: AsyncStream) -> Completion:
            async with gate:
                return Completion.from_chunks([chunk async for chunk in stream])

        streams = [AsyncStream(self._attempts_at(prompt, options, timeout)) for prompt in prompts]
        tasks = [asyncio.create_task(finish(stream)) for stream in streams]
        try:
            return await asyncio.gather(*tasks, return_exceptions=return_exceptions)
        finally:
            for task in tasks:
                task.cancel()

    async def embed(
        self, inputs: str | Sequence[Prompt], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> Embeddings:
        """Turns each text, or each list of token ids, into a vector."""
        return Embeddings.from_proto(await self._call("Embed", requests.embed_request(inputs, options), timeout))

    async def rerank(
        self, query: str, documents: Sequence[str], *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Orders documents by how well they answer a query."""
        return Ranking.from_proto(
            await self._call("Rerank", requests.rerank_request(query, documents, options), timeout)
        )

    async def score(
        self, queries: Texts, documents: Texts, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Scores:
        """Scores each document against the query in the same place, or all of them against one query."""
        return Scores.from_proto(
            await self._call("Score", requests.score_request(queries, documents, options), timeout)
        )

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """The token ids that `generate` or `chat` would use."""
        request = requests.tokenize_request(prompt, add_special_tokens, model)
        return list((await self._call("Tokenize", request, timeout)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        return str((await self._call("Detokenize", requests.detokenize_request(token_ids, model), timeout)).text)

    async def status(self, *, model: str | None = None, timeout: float | None = None) -> Status:
        """Describes every model and worker, or those of one model."""
        return Status.from_proto(await self._call("GetStatus", pb.GetStatusRequest(model=model), timeout))

    async def top(self, *, timeout: float | None = None) -> Activity:
        """Lists this key's tenant's unfinished requests, or for an admin everyone's. `status` has the workers."""
        return Activity.from_proto(await self._call("GetActivity", pb.GetActivityRequest(), timeout))

    async def cancel(self, request_id: str, *, tenant: str | None = None, timeout: float | None = None) -> int:
        """Ends a request of this key's tenant, or for an admin anyone's. Returns how many choices it had left."""
        return int((await self._call("Cancel", requests.cancel_request(request_id, tenant), timeout)).num_cancelled)

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1][0].close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: str, request: Message, timeout: float | None) -> Any:
        for attempt in self._attempts(request, timeout):
            with attempt:
                return await getattr(attempt.stub, method)(**attempt.arguments)
