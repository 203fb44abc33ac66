"""One timing record, Steeple's or vllm-spyre's, checked and reduced to what the report uses."""

from datetime import UTC, datetime
from math import nan
from typing import Annotated, Any, NamedTuple

import msgspec

from steeple_cli.text import name

NEWEST_SCHEMA = 1
EVENT = "request_finished"
# In the order of vllm-spyre's integers.
REASONS = ("stop", "length", "abort", "error", "repetition")
_REASON_OF: dict[str | float, str] = {key: reason for code, reason in enumerate(REASONS) for key in (code, reason)}
# Far beyond any real count, duration or Unix time, and low enough that no sum overflows.
LIMIT = 1e10

Amount = Annotated[float, msgspec.Meta(ge=0, lt=LIMIT)]


class BadRecordError(Exception):
    pass


class NewerSchemaError(BadRecordError):
    pass


class Numbers(NamedTuple):
    """Times are in seconds. What was never reached or is not known is NaN."""

    finished: float
    e2e: float
    first_token: float
    gateway: float
    queue: float
    prefill: float
    decode: float
    interrupt: float
    stall: float
    per_token: float
    decode_only_per_token: float
    prompt_tokens: float
    cached_tokens: float
    generated_tokens: float
    chunks: float
    preemptions: float
    migrations: float
    # 1 or 0: whether vllm-spyre wrote it, and which of its flaws it has.
    upstream: float
    zoneless: float
    overcounted: float
    draft_tokens: float = nan
    accepted_tokens: float = nan
    encoder: float = 0  # 1 for a call to embed, rerank or score.
    images: float = 0
    image_encode: float = nan
    restored_tokens: float = 0
    restore: float = nan  # NaN without a KV store.
    recomputed_tokens: float = nan
    worker_seconds: float = nan
    prefilled_tokens: float = nan
    choice: float = 0


class Record(NamedTuple):
    request_id: str
    worker: str | None
    finish_reason: str
    numbers: Numbers
    # Which choice it is about, which scheduler wrote it, and for which model. Older records do not say.
    key: str | None = None
    attempt: int = 0
    model: str | None = None
    revision: str | None = None
    tenant: str | None = None
    adapter: str | None = None


class _Kind(msgspec.Struct):
    """What a line says it is."""

    event: Any = EVENT
    schema_version: Annotated[float, msgspec.Meta(ge=1, multiple_of=1)] | None = None


class _Fields(_Kind, kw_only=True):
    """msgspec checks these as it parses, several times faster than Python could."""

    timestamp: str
    request_id: str
    worker: str | None = None
    finish_reason: str | float
    e2e_latency_seconds: Amount
    gateway_time_seconds: Amount | None = None
    queued_time_seconds: Amount
    prefill_time_seconds: Amount | None = None
    decode_time_seconds: Amount | None = None
    prefill_interrupt_seconds: Amount | None = None
    stalled_time_seconds: Amount | None = None
    mean_time_per_output_token_seconds: Amount | None = None
    decode_only_itl_seconds: Annotated[float, msgspec.Meta(gt=-LIMIT, lt=LIMIT)] | None = None
    num_prompt_tokens: Amount
    num_cached_tokens: Amount | None = None
    num_generation_tokens: Amount
    num_prefill_chunks: Amount | None = None
    num_preemptions: Amount | None = None
    num_migrations: Amount | None = None
    num_draft_tokens: Amount | None = None
    num_accepted_tokens: Amount | None = None
    key: str | None = None
    attempt: Annotated[int, msgspec.Meta(ge=0)] = 0
    model: str | None = None
    revision: str | None = None
    max_tokens_param: Any = None
    num_images: Amount = 0
    image_encode_seconds: Amount | None = None
    num_restored_tokens: Amount = 0
    restore_seconds: Amount | None = None
    num_recomputed_tokens: Amount | None = None
    tenant: str | None = None
    adapter: str | None = None
    worker_time_seconds: Amount | None = None
    num_prefilled_tokens: Amount | None = None
    choice: Amount = 0


_read_kind = msgspec.json.Decoder(_Kind).decode
_read_fields = msgspec.json.Decoder(_Fields).decode


def parse_line(line: str) -> Record | None:
    """None for a blank line, or one of a service's other log events."""
    if line.isspace():
        return None
    try:
        try:
            fields = _read_fields(line)
        except msgspec.ValidationError:
            if _is_record(_read_kind(line)):
                raise
            return None
    except msgspec.ValidationError as error:
        raise BadRecordError(name(str(error))) from None
    except (msgspec.DecodeError, RecursionError):
        raise BadRecordError("not valid JSON" if line.endswith("\n") else "the last line is torn or not JSON") from None
    return _record(fields) if _is_record(fields) else None


def _is_record(kind: _Kind) -> bool:
    if (version := kind.schema_version or 0) > NEWEST_SCHEMA:
        raise NewerSchemaError(
            f"schema_version {version:g} is newer than this release reads ({NEWEST_SCHEMA}); upgrade Steeple"
        )
    return bool(kind.event == EVENT)


def _record(fields: _Fields) -> Record:
    upstream = fields.schema_version is None
    if (reason := _REASON_OF.get(fields.finish_reason)) is None:
        raise BadRecordError(f"finish_reason must be one of {', '.join(REASONS)}")
    gateway = fields.gateway_time_seconds
    queue = fields.queued_time_seconds
    prefill = fields.prefill_time_seconds
    decode = fields.decode_time_seconds
    interrupt = fields.prefill_interrupt_seconds
    per_token = fields.mean_time_per_output_token_seconds
    decode_only = fields.decode_only_itl_seconds
    negative = (decode_only or 0) < 0
    if not upstream and (negative or gateway is None):
        raise BadRecordError("decode_only_itl_seconds is negative" if negative else "gateway_time_seconds is missing")
    # vllm-spyre sometimes counts a request's own prefill as an interruption. How much was real is then unknown.
    overcounted = upstream and (negative or (decode is not None and (interrupt or 0) > decode))
    if overcounted:
        interrupt = decode_only = None
    if (generated := fields.num_generation_tokens) < 2:  # vllm-spyre writes 0 for a mean over no tokens.
        per_token = decode_only = None
    before_prefill = (gateway or 0) + queue + (fields.restore_seconds or 0) + (fields.image_encode_seconds or 0)
    first_token = before_prefill + prefill if generated and prefill is not None and decode is not None else None
    finished, zoneless = _time(fields.timestamp)
    numbers = (
        *(finished, fields.e2e_latency_seconds, first_token),
        *(gateway, queue, prefill, decode, interrupt, fields.stalled_time_seconds, per_token, decode_only),
        *(fields.num_prompt_tokens, fields.num_cached_tokens, generated),
        *(fields.num_prefill_chunks, fields.num_preemptions, fields.num_migrations),
        *(upstream, zoneless, overcounted),
        *(fields.num_draft_tokens, fields.num_accepted_tokens),
        fields.model is not None and fields.max_tokens_param == 0,
        *(fields.num_images, fields.image_encode_seconds),
        *(fields.num_restored_tokens, fields.restore_seconds, fields.num_recomputed_tokens),
        *(fields.worker_time_seconds, fields.num_prefilled_tokens, fields.choice),
    )
    known = Numbers._make([nan if number is None else number for number in numbers])
    labels = (fields.model, fields.revision, fields.tenant, fields.adapter)
    return Record(fields.request_id, fields.worker, reason, known, fields.key, fields.attempt, *labels)


def _time(timestamp: str) -> tuple[float, bool]:
    try:
        time = datetime.fromisoformat(timestamp)
    except ValueError:
        raise BadRecordError("timestamp must be an ISO 8601 time") from None
    # A time without a zone is kept as written, so that the result does not depend on where the report runs.
    seconds = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    if not 0 <= seconds < LIMIT:
        raise BadRecordError("timestamp must be between 1970 and 2286")
    return seconds, time.tzinfo is None
