"""The report's figures. `--json` prints these classes as they are."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import ceil

import numpy as np

from steeple_cli.report.causes import Column, shares
from steeple_cli.report.kv_store import StoreUse, store_use
from steeple_cli.report.log import Log
from steeple_cli.text import counted

PHASES = {
    "e2e": "end to end",
    "first_token": "TTFT",
    "gateway": "gateway",
    "queue": "queue",
    "restore": "restoring",
    "image_encode": "image encoding",
    "prefill": "prefill",
    "decode": "decode in all",
    "interrupt": "  interrupted",
    "stall": "  stalled",
    "per_token": "mean ITL",
    "decode_only_per_token": "  decode only",
}
# Phases that most logs lack, each with the column that must be above 0 somewhere for it to get a row.
OPTIONAL_PHASES = {"restore": "restore", "image_encode": "images"}


@dataclass(frozen=True)
class Spread:
    count: int
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class Request:
    request_id: str
    worker: str | None
    finished: str
    finish_reason: str
    prompt_tokens: int
    generated_tokens: int
    e2e: float
    cause: str
    seconds: dict[str, float]
    model: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Worker:
    worker: str
    e2e: Spread
    decode_only_per_token: Spread
    model: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Model:
    model: str | None
    prompt_tokens: int
    generated_tokens: int
    e2e: Spread
    shares: dict[str, float]
    # How many requests each got, where the records say.
    revisions: dict[str, int]


@dataclass(frozen=True)
class Summary:
    files: list[str]
    requests: int
    upstream_requests: int
    skipped_lines: int
    first_finish: str
    last_finish: str
    span_seconds: float
    finish_reasons: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    prefill_chunks: int
    preempted_requests: int
    migrated_requests: int
    phases: dict[str, Spread]
    shares: dict[str, float]
    tail_shares: dict[str, float]
    workers: list[Worker]
    slowest: list[Request]
    notes: list[str]
    kv_store: StoreUse
    draft_tokens: int = 0
    accepted_tokens: int = 0
    acceptance_rate: float | None = None
    encoder_requests: int = 0
    models: list[Model] = field(default_factory=list)
    cache_hit_rate: float | None = None
    images: int = 0
    image_requests: int = 0
    restored_share: float | None = None


def summarise(log: Log, top: int) -> Summary:
    finished = log.column("finished")
    slowest = np.argsort(-log.column("e2e"), stable=True)
    drafted = log.total("draft_tokens")
    accepted = log.total("accepted_tokens")
    # An encoder has no prefix cache.
    cacheable = int(log.column("prompt_tokens")[log.column("encoder") == 0].sum())
    models = _models(log)
    absent = [phase for phase, column in OPTIONAL_PHASES.items() if not (log.column(column) > 0).any()]
    return Summary(
        files=log.files,
        requests=len(log),
        upstream_requests=log.total("upstream"),
        skipped_lines=log.num_skipped,
        first_finish=timestamp(log, finished.min()),
        last_finish=timestamp(log, finished.max()),
        span_seconds=float(finished.max() - log.arrivals.min()),
        finish_reasons=dict(Counter(log.finish_reasons).most_common()),
        prompt_tokens=log.total("prompt_tokens"),
        cached_tokens=log.total("cached_tokens"),
        generated_tokens=log.total("generated_tokens"),
        prefill_chunks=log.total("chunks"),
        preempted_requests=int(np.count_nonzero(log.column("preemptions") > 0)),
        migrated_requests=int(np.count_nonzero(log.column("migrations") > 0)),
        phases={phase: spread(log.column(phase)) for phase in PHASES if phase not in absent},
        shares=shares(log.seconds_by_cause()),
        tail_shares=shares(log.seconds_by_cause(slowest[: ceil(len(log) / 100)])),
        workers=_workers(log),
        slowest=[describe(log, index) for index in slowest[:top]],
        notes=_notes(log, models),
        kv_store=store_use(log),
        draft_tokens=drafted,
        accepted_tokens=accepted,
        acceptance_rate=accepted / drafted if drafted else None,
        encoder_requests=log.total("encoder"),
        models=models,
        cache_hit_rate=log.total("cached_tokens") / cacheable if cacheable else None,
        images=log.total("images"),
        image_requests=int(np.count_nonzero(log.column("images"))),
        restored_share=log.total("restored_tokens") / cacheable if cacheable else None,
    )


def describe(log: Log, index: int) -> Request:
    row = log.row(index)
    seconds = log.seconds_by_cause([index])
    return Request(
        request_id=log.request_ids[index],
        worker=log.workers[index],
        finished=timestamp(log, row.finished),
        finish_reason=log.finish_reasons[index],
        prompt_tokens=int(row.prompt_tokens),
        generated_tokens=int(row.generated_tokens),
        e2e=row.e2e,
        cause=max(seconds, key=seconds.__getitem__),
        seconds=seconds,
        model=log.models[index],
        revision=log.revisions[index],
    )


def timestamp(log: Log, seconds: float) -> str:
    zone = "" if log.zoneless else "Z"
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None).isoformat(timespec="milliseconds") + zone


def spread(values: Column) -> Spread:
    """Percentiles by nearest rank, so that each is a value that some request saw."""
    ranked = np.sort(values[~np.isnan(values)])
    if not (count := len(ranked)):
        return Spread(0)
    percentiles = (float(ranked[ceil(count * rank / 100) - 1]) for rank in (50, 90, 99, 100))
    return Spread(count, float(ranked.mean()), *percentiles)


def _workers(log: Log) -> list[Worker]:
    e2e = log.column("e2e")
    per_token = log.column("decode_only_per_token")
    return [
        Worker(worker, spread(e2e[rows]), spread(per_token[rows]), log.models[rows[0]], log.revisions[rows[0]])
        for worker, rows in log.rows_by(log.workers).items()
        if worker is not None
    ]


def _models(log: Log) -> list[Model]:
    e2e, prompt, generated = map(log.column, ("e2e", "prompt_tokens", "generated_tokens"))
    return [
        Model(
            model,
            int(prompt[rows].sum()),
            int(generated[rows].sum()),
            spread(e2e[rows]),
            shares(log.seconds_by_cause(rows)),
            dict(Counter(filter(None, map(log.revisions.__getitem__, rows)))),
        )
        for model, rows in log.rows_by(log.models).items()
    ]


def _notes(log: Log, models: list[Model]) -> list[str]:
    upstream, zoneless, overcounted = (log.total(flag) for flag in ("upstream", "zoneless", "overcounted"))
    notes = []
    if log.num_skipped:
        notes.append(f"Skipped {counted(log.num_skipped, 'line')} that could not be read.")
    if log.num_repeated:
        notes.append(f"Left out {counted(log.num_repeated, 'repeated record')}.")
    if encoded := log.total("encoder"):
        notes.append(f"{counted(encoded, 'request')} went to an encoder, whose work all counts as prefill.")
    if mixed := sum(len(model.revisions) > 1 for model in models):
        notes.append(f"The figures of {counted(mixed, 'model')} mix several revisions; --json lists them.")
    if upstream:
        notes.append(
            f"{counted(upstream, 'record')} came from vllm-spyre, which counts only the last chunk of an "
            "interrupting prompt, counts pauses as decoding, and leaves out client aborts."
        )
    if overcounted:
        notes.append(
            f"In {counted(overcounted, 'record')} the interruption exceeds the decode time, so it and the "
            "decode-only figure are taken as unknown."
        )
    if 0 < zoneless < len(log):
        notes.append(f"The time of {counted(zoneless, 'record')} has no zone and is taken as UTC.")
    return notes
