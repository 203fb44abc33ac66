"""Plain objects for what the server returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from google.protobuf.message import Message

from steeple.v1 import inference_pb2 as pb


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


def fields_of(message: Message) -> dict[str, Any]:
    """A message's fields by name, with None for the unset optional ones."""
    return {
        item.name: None if item.has_presence and not message.HasField(item.name) else getattr(message, item.name)
        for item in message.DESCRIPTOR.fields
    }


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Timings:
    """Where a request's time went. docs/observability.md explains each field."""

    schema_version: int
    timestamp: str
    request_id: str
    worker: str | None
    finish_reason: str
    num_prompt_tokens: int
    num_generation_tokens: int
    max_tokens_param: int
    num_cached_tokens: int
    e2e_latency_seconds: float
    gateway_time_seconds: float
    queued_time_seconds: float
    prefill_time_seconds: float | None
    decode_time_seconds: float | None
    inference_time_seconds: float | None
    mean_time_per_output_token_seconds: float | None
    prefill_interrupt_seconds: float | None
    stalled_time_seconds: float | None
    decode_only_itl_seconds: float | None
    num_prefill_chunks: int
    num_preemptions: int
    num_migrations: int
    trace_id: str | None
    key: str | None = None
    attempt: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    logprob: float
    piece: bytes

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True)
class Logprobs:
    """The token at one position, and the likeliest tokens there."""

    chosen: TokenLogprob
    top: list[TokenLogprob]

    @classmethod
    def from_proto(cls, message: pb.Logprobs) -> Self:
        chosen, *top = (TokenLogprob(t.token_id, t.logprob, t.piece) for t in (message.chosen, *message.top))
        return cls(chosen, top)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Chunk:
    """What is new in choice `index`. Its last chunk has a finish reason, usage and timings."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs]
    tool_calls: list[ToolCall]
    finish_reason: FinishReason | None
    usage: Usage | None
    timings: Timings | None

    @classmethod
    def from_proto(cls, message: pb.GenerateResponse) -> Self:
        reason = message.finish_reason
        return cls(
            message.request_id,
            message.index,
            message.text,
            list(message.token_ids),
            [Logprobs.from_proto(entry) for entry in message.logprobs],
            [Logprobs.from_proto(entry) for entry in message.prompt_logprobs],
            [ToolCall(**fields_of(call)) for call in message.tool_calls],
            FinishReason[pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_")] if reason else None,
            Usage(**fields_of(message.usage)) if reason else None,
            Timings(**fields_of(message.timings)) if reason else None,
        )


@dataclass(frozen=True)
class Completion:
    """A finished choice. The one that a call returns is the first, and lists all n of them in `choices`."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs]
    tool_calls: list[ToolCall]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    choices: "list[Completion]" = field(default_factory=list, repr=False)

    @classmethod
    def from_chunks(cls, chunks: Iterable[Chunk]) -> "Completion":
        by_index: dict[int, list[Chunk]] = {}
        for chunk in chunks:
            by_index.setdefault(chunk.index, []).append(chunk)
        choices = [cls._join(by_index[index]) for index in sorted(by_index)]
        return replace(choices[0], choices=choices)

    @classmethod
    def _join(cls, chunks: list[Chunk]) -> Self:
        joined: dict[str, Any] = {
            name: [item for chunk in chunks for item in getattr(chunk, name)]
            for name in ("token_ids", "logprobs", "prompt_logprobs", "tool_calls")
        }
        joined["text"] = "".join(chunk.text for chunk in chunks)
        return cls(**vars(chunks[-1]) | joined)


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    device: str
    draining: bool
    num_running: int
    num_paused: int
    used_blocks: int
    total_blocks: int
    num_steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    num_preemptions: int
    num_migrations: int
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Status:
    ready: bool
    model: str
    max_model_len: int
    vocab_size: int
    num_waiting: int
    workers: list[WorkerStatus]
    has_scheduler: bool

    @classmethod
    def from_proto(cls, message: pb.GetStatusResponse) -> Self:
        values = fields_of(message)
        values["workers"] = [WorkerStatus(**fields_of(worker)) for worker in message.workers]
        return cls(**values)
