"""The blocking client."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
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


class Stream(BaseStream):
    """A generation's chunks. The request is sent on first use, and leaving the stream cancels it."""

    def __iter__(self) -> Iterator[Chunk]:
        with self:
            while (chunk := next(self, None)) is not None:
                yield chunk

    def __next__(self) -> Chunk:
        while not self._closed:
            if self._attempt is None:
                self._attempt = next(self._attempts)
                self._call = self._attempt.stub.Generate(**self._attempt.arguments)
                continue  # Another thread may have closed the stream meanwhile.
            with self._attempt:
                try:
                    response = next(self._call)
                except grpc.RpcError:
                    if self._closed:
                        break
                    raise
                self._attempt.last = True  # Another gateway would start the text again.
                return Chunk.from_proto(response)
            self._attempt = None
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Cancels the request and ends the iteration. Any thread may call this."""
        self._closed = True
        if self._call is not None:
            self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client(BaseClient[grpc.Channel]):
    """A connection to one or more gateways. Threads may share it."""

    _api = grpc

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        """Continues a text or a list of token ids."""
        return Completion.from_chunks(self.stream(prompt, timeout=timeout, **options))

    def chat(self, messages: Messages, *, timeout: float | None = None, **options: Unpack[ChatOptions]) -> Completion:
        """Answers a conversation, given as OpenAI-style messages. `image_part` makes a part for an image."""
        return Completion.from_chunks(self.stream_chat(messages, timeout=timeout, **options))

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Stream:
        return Stream(self._attempts(requests.prompt_request(prompt, options), timeout))

    def stream_chat(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Stream:
        return Stream(self._attempts(requests.chat_request(messages, options), timeout))

    @overload
    def generate_many(
        self, prompts: Prompts, *, return_exceptions: Literal[False] = False, **options: Unpack[ManyOptions]
    ) -> list[Completion]: ...
    @overload
    def generate_many(
        self, prompts: Prompts, *, return_exceptions: bool, **options: Unpack[ManyOptions]
    ) -> list[Completion | SteepleError]: ...
    def generate_many(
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

        def finish(stream: Stream) -> Completion | SteepleError:
            try:
                return Completion.from_chunks(stream)
            except SteepleError as error:
                if return_exceptions:
                    return error
                raise

        streams = [Stream(self._attempts_at(prompt, options, timeout)) for prompt in prompts]
        with ThreadPoolExecutor(concurrency) as pool:
            try:
                futures = [pool.submit(finish, stream) for stream in streams]
                for future in as_completed(futures):
                    future.result()
            finally:
                for stream in streams:
                    stream.close()
        return [future.result() for future in futures]

    def embed(
        self, inputs: str | Sequence[Prompt], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> Embeddings:
        """Turns each text, or each list of token ids, into a vector."""
        return Embeddings.from_proto(self._call("Embed", requests.embed_request(inputs, options), timeout))

    def rerank(
        self, query: str, documents: Sequence[str], *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Orders documents by how well they answer a query."""
        return Ranking.from_proto(self._call("Rerank", requests.rerank_request(query, documents, options), timeout))

    def score(
        self, queries: Texts, documents: Texts, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Scores:
        """Scores each document against the query in the same place, or all of them against one query."""
        return Scores.from_proto(self._call("Score", requests.score_request(queries, documents, options), timeout))

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """The token ids that `generate` or `chat` would use."""
        request = requests.tokenize_request(prompt, add_special_tokens, model)
        return list(self._call("Tokenize", request, timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str | None = None, timeout: float | None = None) -> str:
        return str(self._call("Detokenize", requests.detokenize_request(token_ids, model), timeout).text)

    def status(self, *, model: str | None = None, timeout: float | None = None) -> Status:
        """Describes every model and worker, or those of one model."""
        return Status.from_proto(self._call("GetStatus", pb.GetStatusRequest(model=model), timeout))

    def top(self, *, timeout: float | None = None) -> Activity:
        """Lists this key's tenant's unfinished requests, or for an admin everyone's. `status` has the workers."""
        return Activity.from_proto(self._call("GetActivity", pb.GetActivityRequest(), timeout))

    def cancel(self, request_id: str, *, tenant: str | None = None, timeout: float | None = None) -> int:
        """Ends a request of this key's tenant, or for an admin anyone's. Returns how many choices it had left."""
        return int(self._call("Cancel", requests.cancel_request(request_id, tenant), timeout).num_cancelled)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1][0].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, request: Message, timeout: float | None) -> Any:
        for attempt in self._attempts(request, timeout):
            with attempt:
                return getattr(attempt.stub, method)(**attempt.arguments)
