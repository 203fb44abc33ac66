"""`steeple status`."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from steeple import (
    DeadlineExceededError,
    ModelKind,
    ModelNotFoundError,
    ModelStatus,
    Status,
    SteepleError,
    UnavailableError,
    WorkerStatus,
)
from steeple_cli.client.connecting import ClientSettings, connected, harmless, model_option
from steeple_cli.flags import parameters

T = TypeVar("T")

# A frozen gateway must not pass for an idle one.
WATCH_TIMEOUT_SECONDS = 5
# Each column's header, and its field of WorkerStatus.
STORE_COLUMNS = {
    "restored tokens": "restored_tokens",
    "handoffs": "num_handoffs",
    "writes": "store_writes",
    "dropped writes": "dropped_store_writes",
    "errors": "store_errors",
}


@click.command(params=parameters(ClientSettings))
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line a second.")
@click.option("--watch", "watches", is_flag=True, help="Refresh every second until Ctrl-C.")
@model_option
def status(as_json: bool, watches: bool, model: str | None, **values: Any) -> None:
    """Show the models, their queues and the workers."""
    console = Console()
    with connected(values) as client, suppress(KeyboardInterrupt):
        timeout = values["timeout"] or WATCH_TIMEOUT_SECONDS
        read = partial(client.status, model=model)
        readings = watch(partial(read, timeout=timeout), timeout) if watches else [read()]
        if watches and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for reading in readings:
                    live.update(status_view(reading), refresh=True)
        else:
            for reading in readings:
                if as_json:
                    click.echo(json.dumps(asdict(reading) if isinstance(reading, Status) else {"error": str(reading)}))
                else:
                    console.print(status_view(reading))


def watch(read: Callable[[], T], timeout: float) -> Iterator[T | SteepleError]:
    """A reading each second. It carries on through an outage, which is when people watch."""
    while True:
        try:
            yield read()
        except (UnavailableError, ModelNotFoundError) as error:
            yield error
        except DeadlineExceededError:
            yield UnavailableError(f"the gateway or its scheduler did not answer in {timeout:g} s")
        time.sleep(1)


def status_view(status: Status | SteepleError) -> Group:
    if isinstance(status, SteepleError):
        return Group(Text(harmless(str(status))))
    if not status.has_scheduler:
        return Group(Text("not ready: the gateway cannot reach its scheduler"))
    if not status.models:
        return Group(Text(f"no model yet: not ready, {status.num_waiting} waiting"))
    parts: list[Text | Table] = []
    bases = {model.name for model in status.models if not model.is_adapter}
    for model in status.models:
        if model.parent in bases:
            continue
        also = f" (also {', '.join(model.aliases)})" if model.aliases else ""
        state = "ready" if model.ready else "not ready"
        title = (
            f"{model.name}: {state} to {model.kind}, context {model.max_model_len}, {model.num_waiting} waiting{also}"
        )
        workers = [worker for worker in status.workers if worker.model == model.name]
        parts += [Text(), Text(harmless(title))]
        adapters = [
            each.name + " (not ready)" * (not each.ready) for each in status.models if each.parent == model.name
        ]
        if adapters:
            parts.append(Text(harmless(f"adapters: {', '.join(adapters)}")))
        if not model.is_adapter:
            parts.append(_workers(model, workers))
        if (store := _store(workers)).row_count:
            parts.append(store)
    return Group(*parts[1:])


def _workers(model: ModelStatus, workers: list[WorkerStatus]) -> Table:
    generates = model.kind == ModelKind.GENERATE
    headers = ("paused", "KV blocks", "hit rate", "generated", "accepted") if generates else ("input tokens",)
    table = Table(Column("worker", overflow="fold"), "device", "running", *headers, box=None, pad_edge=False)
    for worker in workers:
        label = worker.id + f" ({worker.role})" * (worker.role in ("prefill", "decode"))
        label += " (draining)" * worker.draining + " (replaced)" * (worker.revision != model.revision)
        figures = _generation_figures(worker) if generates else [worker.prompt_tokens]
        table.add_row(*(Text(harmless(str(cell))) for cell in (label, worker.device, worker.num_running, *figures)))
    return table


def _store(workers: list[WorkerStatus]) -> Table:
    """A table of its own, since the workers' already fills 80 columns."""
    table = Table(Column("KV store of", overflow="fold"), *STORE_COLUMNS, box=None, pad_edge=False)
    for worker in workers:
        counts = [getattr(worker, field) for field in STORE_COLUMNS.values()]
        if any(counts):
            table.add_row(Text(harmless(worker.id)), *map(str, counts))
    return table


def _generation_figures(worker: WorkerStatus) -> list[object]:
    blocks = f"{worker.used_blocks}/{worker.total_blocks}"
    if worker.total_window_blocks:
        blocks += f", window {worker.used_window_blocks}/{worker.total_window_blocks}"
    if worker.total_snapshots:
        blocks += f", snapshots {worker.used_snapshots}/{worker.total_snapshots}"
    return [
        worker.num_paused,
        blocks,
        f"{worker.cached_tokens / max(worker.prompt_tokens, 1):.0%}",
        worker.generated_tokens,
        f"{worker.accepted_tokens / worker.draft_tokens:.0%}" if worker.draft_tokens else "-",
    ]
