"""`steeple status`."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from steeple import Client, DeadlineExceededError, Status, SteepleError, UnavailableError
from steeple_cli.client.connecting import ClientSettings, connected, harmless
from steeple_cli.flags import parameters

# A frozen gateway must not pass for an idle one.
WATCH_TIMEOUT_SECONDS = 5


@click.command(params=parameters(ClientSettings))
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line a second.")
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
def status(as_json: bool, watch: bool, **values: Any) -> None:
    """Show the model, the queue and the workers."""
    console = Console()
    with connected(values) as client, suppress(KeyboardInterrupt):
        readings = _watch(client, values["timeout"] or WATCH_TIMEOUT_SECONDS) if watch else [client.status()]
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for reading in readings:
                    live.update(_view(reading), refresh=True)
        else:
            for reading in readings:
                if as_json:
                    click.echo(json.dumps(asdict(reading) if isinstance(reading, Status) else {"error": str(reading)}))
                else:
                    console.print(_view(reading))


def _watch(client: Client, timeout: float) -> Iterator[Status | SteepleError]:
    """Carries on through an outage, which is when people watch."""
    while True:
        try:
            yield client.status(timeout=timeout)
        except UnavailableError as error:
            yield error
        except DeadlineExceededError:
            yield UnavailableError(f"the gateway or its scheduler did not answer in {timeout:g} s")
        time.sleep(1)


def _view(status: Status | SteepleError) -> Group:
    if isinstance(status, SteepleError):
        return Group(Text(harmless(str(status))))
    if not status.has_scheduler:
        return Group(Text("not ready: the gateway cannot reach its scheduler"))
    state = "ready" if status.ready else "not ready"
    title = f"{status.model or 'no model yet'}: {state}, context {status.max_model_len}, {status.num_waiting} waiting"
    headers = "device", "running", "paused", "KV blocks", "cached", "tokens", "accepted"
    table = Table(Column("worker", overflow="fold"), *headers, box=None, pad_edge=False)
    for worker in status.workers:
        cells = (
            worker.id + " (draining)" * worker.draining,
            worker.device,
            worker.num_running,
            worker.num_paused,
            f"{worker.used_blocks}/{worker.total_blocks}",
            f"{worker.cached_tokens / max(worker.prompt_tokens, 1):.0%}",
            worker.generated_tokens,
            f"{worker.accepted_tokens / worker.draft_tokens:.0%}" if worker.draft_tokens else "-",
        )
        table.add_row(*(Text(harmless(str(cell))) for cell in cells))
    return Group(Text(harmless(title)), table)
