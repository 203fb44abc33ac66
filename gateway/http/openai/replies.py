"""Writes GenerateResponses as OpenAI's objects, whole or chunk by chunk. Each route adds its own content."""

import time
from abc import abstractmethod

from msgspec import Raw

from gateway.http.common.body import Json, to_json
from gateway.http.common.generate import MAX_WHOLE_BYTES, Reply
from gateway.http.common.generation_body import GenerationBody
from gateway.http.common.whole_calls import with_whole_calls
from gateway.http.openai.bodies import CompletionBody, OpenAIBody
from gateway.limits.threads import Threads
from gateway.link.generation import Generation
from gateway.prompt.choice_request import ChoiceRequest
from steeple.errors import InvalidRequestError, SteepleError
from steeple.results import fields_of
from steeple.v1 import inference_pb2 as pb

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_DONE = b"data: [DONE]\n\n"
# An unstreamed reply is held until it is complete. Its values are its logprobs and its echoed tokens.
MAX_WHOLE_VALUES = 1 << 20
MAX_ECHOED_BYTES = 16 << 20
_TOO_MANY_VALUES = (
    f"an unstreamed reply may have {MAX_WHOLE_VALUES} logprobs and echoed tokens, counting every choice and "
    "alternative: stream it, or lower n, max_tokens or the number of logprobs"
)


class OpenAIReply(Reply):
    ID_PREFIX: str
    WHOLE_OBJECT: str
    CHUNK_OBJECT: str
    _body: OpenAIBody

    def __init__(self, body: OpenAIBody, requests: list[pb.GenerateRequest], generation: Generation) -> None:
        super().__init__(body, requests, generation)
        self._per_prompt = len(generation.choices) // len(requests)
        self._head = {
            "id": f"{self.ID_PREFIX}-{generation.request_id}",
            "object": self.CHUNK_OBJECT if body.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": self._generation.model_name,
            "system_fingerprint": self._generation.fingerprint,
        }
        self._prompt_tokens = sum(choice.request.prompt_len for choice in generation.choices) // self._per_prompt
        self._completion_tokens = self._cached_tokens = self._reasoning_tokens = 0
        self._begun: set[int] = set()

    @staticmethod
    def check_whole_size(body: GenerationBody, params: pb.SamplingParams, choices: list[ChoiceRequest]) -> None:
        """Without max_tokens, most answers end long before the context does, so those are counted as they come."""
        num_values = 0
        if isinstance(body, CompletionBody) and body.echo:
            num_values += sum(choice.prompt_len for choice in choices)
        if params.HasField("logprobs"):
            num_values += len(choices) * params.max_tokens * (1 + params.logprobs)
        if num_values > MAX_WHOLE_VALUES:
            raise InvalidRequestError(_TOO_MANY_VALUES)

    async def whole(self, threads: Threads) -> bytes:
        firsts = [
            index for index in range(0, len(self._generation.choices), self._per_prompt) if self._echoed_tokens(index)
        ]
        echoed = sum(
            self._vocabulary.text_bytes(self._generation.choices[index].request.prompt.ids) for index in firsts
        )
        if echoed * self._per_prompt > MAX_ECHOED_BYTES:
            raise InvalidRequestError(
                f"an unstreamed reply may echo {MAX_ECHOED_BYTES} bytes in all: stream it, or lower n"
            )
        # One buffer for each choice. Parsing concatenated protobufs joins their lists but not their strings.
        messages = [bytearray() for _ in self._generation.choices]
        texts = [bytearray() for _ in messages]
        thoughts = [bytearray() for _ in messages]
        num_values = num_bytes = 0
        async for response in with_whole_calls(self._generation):
            text = response.text.encode()
            thought = response.reasoning.encode()
            response.text = response.reasoning = response.request_id = ""
            data = response.SerializeToString()
            messages[response.index] += data
            texts[response.index] += text
            thoughts[response.index] += thought
            num_values += sum(1 + len(entry.top) for entry in response.logprobs)
            num_bytes += len(data) + len(text) + len(thought)
            self._generation.memory.add(len(data) + len(text) + len(thought))
            if num_values > MAX_WHOLE_VALUES:
                raise InvalidRequestError(_TOO_MANY_VALUES)
            if num_bytes > MAX_WHOLE_BYTES:
                raise InvalidRequestError(f"an unstreamed reply may have {MAX_WHOLE_BYTES} bytes: stream it")
        size = num_bytes + sum(self._echoed_tokens(index) for index in range(len(messages)))
        return await threads.run(size, self._encode, messages, texts, thoughts)

    def _encode(self, messages: list[bytearray], texts: list[bytearray], thoughts: list[bytearray]) -> bytes:
        choices = []
        for index, message in enumerate(messages):
            response = pb.GenerateResponse.FromString(bytes(message))
            response.text = texts[index].decode()
            response.reasoning = thoughts[index].decode()
            if index == 0:
                timings = fields_of(response.timings)
            choices.append(Raw(to_json(self._choice(response))))
        return to_json(self._head | {"choices": choices, "usage": self._usage(), "timings": timings})

    def echo_size(self, response: pb.GenerateResponse) -> int:
        if response.index in self._begun or not (num_tokens := self._echoed_tokens(response.index)):
            return 0
        return num_tokens + response.ByteSize()

    def _echoed_tokens(self, index: int) -> int:
        return 0

    def events(self, response: pb.GenerateResponse) -> bytes:
        chunk: Json = self._head | {"choices": [self._choice(response)]}
        if (options := self._body.stream_options) and options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        if response.finish_reason:
            chunk["timings"] = fields_of(response.timings)
        return _event(chunk)

    def last_events(self) -> bytes:
        if self._body.stream_options and self._body.stream_options.include_usage:
            return _event(self._head | {"choices": [], "usage": self._usage()}) + _DONE
        return _DONE

    def error_events(self, error: SteepleError) -> bytes:
        return _event(self._body.error_json(error)) + _DONE

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _choice(self, response: pb.GenerateResponse) -> Json:
        index = response.index
        self._completion_tokens += len(response.token_ids)
        if response.finish_reason:
            self._reasoning_tokens += response.usage.reasoning_tokens
            if index % self._per_prompt == 0:  # A prompt counts once.
                self._cached_tokens += response.usage.cached_tokens
            if self._body.include_stop_str_in_output:
                if response.usage.reasoning_tokens == response.usage.completion_tokens:
                    response.reasoning += response.stop_string
                else:
                    response.text += response.stop_string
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
        """The part of a choice that differs between the routes. A long list in it may be a generator."""


def token_text(token: pb.TokenLogprob) -> str:
    return token.piece.decode(errors="replace") or f"token_id:{token.token_id}"


def _event(content: Json) -> bytes:
    return b"data: %s\n\n" % to_json(content)
