"""The timing record: one for every request, in the log and in request_metrics.jsonl."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from scheduler_svc.core.encoder_job import EncoderJob
from scheduler_svc.core.request import End, Request
from scheduler_svc.core.timeline import Phase
from steeple.common.line_writer import LineWriter
from steeple.common.settings import StartupError

log = structlog.get_logger()

SCHEMA_VERSION = 1
FILE_NAME = "request_metrics.jsonl"
# Any other end is an "error".
REASONS = {End.STOP: "stop", End.LENGTH: "length", End.ABORT: "abort", End.DEADLINE: "abort", End.CANCELLED: "abort"}


class Labels(NamedTuple):
    """What the record says of a request that the core does not know."""

    trace_id: str | None
    key: int
    attempt: int
    model: str
    revision: str
    adapter: str = ""
    choice: int = 0


def timing_record(request: Request | EncoderJob, end: End, num_generated: int, labels: Labels) -> dict[str, Any]:
    timeline = request.timeline
    return {
        "schema_version": SCHEMA_VERSION,
        "timestamp": datetime.now(UTC).isoformat(timespec="microseconds"),
        "request_id": request.id,
        "trace_id": labels.trace_id,
        "worker": timeline.worker,
        "finish_reason": REASONS.get(end, "error"),
        "num_prompt_tokens": request.prompt_len,
        "num_generation_tokens": num_generated,
        "max_tokens_param": request.max_tokens,
        "num_cached_tokens": timeline.num_cached_tokens,
        **timeline.durations(num_generated),
        "num_prefill_chunks": timeline.num_prefill_chunks,
        "num_preemptions": timeline.num_preemptions,
        "num_migrations": timeline.num_migrations,
        "key": f"{labels.key:016x}",
        "attempt": labels.attempt,
        "num_draft_tokens": timeline.num_draft_tokens,
        "num_accepted_tokens": timeline.num_accepted_tokens,
        "model": labels.model or None,
        "revision": labels.revision or None,
        "num_images": len(request.images),
        "image_encode_seconds": timeline.seconds_in(Phase.IMAGE_ENCODE) if request.images else None,
        "num_restored_tokens": timeline.num_restored_tokens,
        "restore_seconds": timeline.seconds_in(Phase.RESTORE) if timeline.has_store else None,
        "num_recomputed_tokens": timeline.num_recomputed_tokens,
        "tenant": request.call.tenant.name or None,
        "adapter": labels.adapter or None,
        "worker_time_seconds": timeline.worker_seconds,
        "num_prefilled_tokens": timeline.num_prefilled_tokens,
        "choice": labels.choice,
    }


class TimingLog:
    def __init__(self, directory: Path | None) -> None:
        self._writer = None
        self._problem: str | None = None
        if directory is not None:
            self._path = directory / FILE_NAME
            try:
                directory.mkdir(parents=True, exist_ok=True)
                self._path.touch()
            except OSError as error:
                raise StartupError(f"cannot write the timing log {self._path}: {error.strerror}") from None
            self._writer = LineWriter(self._append)

    @property
    def dropped(self) -> int:
        return self._writer.dropped if self._writer else 0

    def write(self, record: dict[str, Any]) -> None:
        log.info("request_finished", **record)
        if self._writer:
            self._writer.put(json.dumps(record))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _append(self, text: str) -> None:
        try:
            # Opened anew each time, so that a rotated or deleted file is simply created again.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                # A crash or a full disk may have torn the last line; it must not spoil the next one.
                if file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    text = "\n" + text
                file.write(text.encode())
        except OSError as error:
            if (problem := error.strerror or str(error)) != self._problem:
                log.error("dropping_records", file=str(self._path), cause=problem)
            self._problem = problem
            raise
        self._problem = None
