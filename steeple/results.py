"""Plain objects for what the server returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Self, TypeVar

from google.protobuf.message import Message

from steeple.v1 import inference_pb2 as pb

ResultT = TypeVar("ResultT")


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


class ModelKind(StrEnum):
    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


class RequestPhase(StrEnum):
    QUEUED = "queued"
    PREPARING = "preparing"
    PREFILL = "prefill"
    DECODE = "decode"


def fields_of(message: Message) -> dict[str, Any]:
    """A message's fields by name, with None for the unset optional ones."""
    return {
        item.name: None if item.has_presence and not message.HasField(item.name) else getattr(message, item.name)
        for item in message.DESCRIPTOR.fields
    }


def _plain(kind: type[ResultT], message: Message, /, **converted: Any) -> ResultT:
    """A dataclass with the message's fields of the same names, or with those in `converted`."""
    values = fields_of(message) | converted
    return kind(**{item.name: values[item.name] for item in fields(kind)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0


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
    model: str | None = None
    revision: str | None = None
    num_images: int = 0
    image_encode_seconds: float | None = None
    num_restored_tokens: int = 0
    restore_seconds: float | None = None
    num_recomputed_tokens: int = 0
    tenant: str | None = None
    adapter: str | None = None
    worker_time_seconds: float = 0.0
    num_prefilled_tokens: int | None = None
    choice: int = 0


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
class ToolCallDelta:
    """A piece of a choice's call number `index`. The first has the id and the name, and any may add to `arguments`."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class _Generated:
    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs]
    tool_calls: list[ToolCall]


@dataclass(frozen=True)
class Chunk(_Generated):
    """What is new in choice `index`: reasoning, then text, then pieces of calls.

    A call also appears whole in `tool_calls`, once complete. The last chunk has a finish reason, usage and timings.
    """

    finish_reason: FinishReason | None
    usage: Usage | None
    timings: Timings | None
    reasoning: str = ""
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)
    stop_string: str | None = None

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
            [_plain(ToolCall, call) for call in message.tool_calls],
            FinishReason[pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_")] if reason else None,
            _plain(Usage, message.usage) if reason else None,
            _plain(Timings, message.timings) if reason else None,
            message.reasoning,
            [_plain(ToolCallDelta, piece) for piece in message.tool_call_deltas],
            message.stop_string or None,
        )


@dataclass(frozen=True)
class Completion(_Generated):
    """A finished choice. The one that a call returns is the first, and lists all n of them in `choices`."""

    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    choices: "list[Completion]" = field(default_factory=list, repr=False)
    reasoning: str = ""
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list, repr=False)
    stop_string: str | None = None

    @property
    def revision(self) -> str | None:
        """The revision of the model that answered."""
        return self.timings.revision

    @property
    def message(self) -> dict[str, Any]:
        """This reply as the assistant's turn, to add to the messages of the next `chat`."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {name: value for name, value in (("reasoning", self.reasoning), ("tool_calls", calls)) if value}
        return {"role": "assistant", "content": self.text, **extras}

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
            for name in ("token_ids", "logprobs", "prompt_logprobs", "tool_calls", "tool_call_deltas")
        }
        joined["text"] = "".join(chunk.text for chunk in chunks)
        joined["reasoning"] = "".join(chunk.reasoning for chunk in chunks)
        return cls(**vars(chunks[-1]) | joined)


@dataclass(frozen=True)
class _Encoded:
    """What every reply of an encoder has."""

    usage: Usage
    timings: Timings

    @property
    def revision(self) -> str | None:
        """The revision of the model that answered."""
        return self.timings.revision

    @classmethod
    def _with(cls, message: Any, **own: Any) -> Self:
        return cls(_plain(Usage, message.usage), _plain(Timings, message.timings), **own)


@dataclass(frozen=True)
class Embeddings(_Encoded):
    """A vector for each input, in order."""

    vectors: list[list[float]]

    @classmethod
    def from_proto(cls, message: pb.EmbedResponse) -> Self:
        return cls._with(message, vectors=[list(vector.values) for vector in message.vectors])


@dataclass(frozen=True)
class RankedDocument:
    index: int
    score: float


@dataclass(frozen=True)
class Ranking(_Encoded):
    """The documents by their index in the request, best first."""

    results: list[RankedDocument]

    @classmethod
    def from_proto(cls, message: pb.RerankResponse) -> Self:
        return cls._with(message, results=[_plain(RankedDocument, result) for result in message.results])


@dataclass(frozen=True)
class Scores(_Encoded):
    """A score for each pair, in order. Higher is better."""

    scores: list[float]

    @classmethod
    def from_proto(cls, message: pb.ScoreResponse) -> Self:
        return cls._with(message, scores=list(message.scores))


@dataclass(frozen=True)
class ModelStatus:
    name: str
    kind: ModelKind
    revision: str
    ready: bool
    max_model_len: int
    vocab_size: int
    num_waiting: int
    aliases: list[str]
    max_images: int = 0
    is_adapter: bool = False
    parent: str = ""

    @classmethod
    def from_proto(cls, message: pb.ModelStatus) -> Self:
        kind = pb.ModelKind.Name(message.kind or pb.MODEL_KIND_GENERATE).removeprefix("MODEL_KIND_")
        return _plain(cls, message, kind=ModelKind[kind], aliases=list(message.aliases))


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
    model: str = ""
    revision: str = ""
    used_window_blocks: int = 0
    total_window_blocks: int = 0
    used_snapshots: int = 0
    total_snapshots: int = 0
    role: str = "both"
    restored_tokens: int = 0
    num_handoffs: int = 0
    store_writes: int = 0
    dropped_store_writes: int = 0
    store_errors: int = 0


@dataclass(frozen=True)
class Status:
    """`model` is the one asked for, or else the one that generates by default. The next two fields describe it."""

    ready: bool
    model: str
    max_model_len: int
    vocab_size: int
    num_waiting: int
    workers: list[WorkerStatus]
    has_scheduler: bool
    models: list[ModelStatus] = field(default_factory=list)

    @classmethod
    def from_proto(cls, message: pb.GetStatusResponse) -> Self:
        workers = [_plain(WorkerStatus, worker) for worker in message.workers]
        return _plain(cls, message, workers=workers, models=[ModelStatus.from_proto(model) for model in message.models])


@dataclass(frozen=True)
class TenantStatus:
    """Its name is empty for the callers that are not in a keys file."""

    name: str
    weight: float
    num_running: int
    num_waiting: int
    tokens_per_second: float


@dataclass(frozen=True)
class RequestStatus:
    request_id: str
    tenant: str
    model: str
    phase: RequestPhase
    worker: str
    num_prompt_tokens: int
    num_prefilled_tokens: int
    num_generation_tokens: int
    age_seconds: float
    tokens_per_second: float

    @classmethod
    def from_proto(cls, message: pb.RequestStatus) -> Self:
        phase = pb.RequestPhase.Name(message.phase).removeprefix("REQUEST_PHASE_")
        return _plain(cls, message, phase=RequestPhase[phase])


@dataclass(frozen=True)
class Activity:
    """The unfinished requests, running ones first and 1,000 at most, and their tenants."""

    tenants: list[TenantStatus]
    requests: list[RequestStatus]

    @classmethod
    def from_proto(cls, message: pb.GetActivityResponse) -> Self:
        tenants = [_plain(TenantStatus, tenant) for tenant in message.tenants]
        return cls(tenants, [RequestStatus.from_proto(request) for request in message.requests])
