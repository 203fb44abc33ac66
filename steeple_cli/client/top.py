"""`steeple top` and `steeple cancel`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from steeple import Activity, Client, RequestPhase, RequestStatus, Status, SteepleError
from steeple_cli.client.connecting import ClientSettings, connected
from steeple_cli.client.status import WATCH_TIMEOUT_SECONDS, status_view, watch
from steeple_cli.flags import parameters
from steeple_cli.text import counted, duration, printable

NO_TENANT = "-"


class Reading(NamedTuple):
    status: Status
    activity: Activity


@click.command(params=parameters(ClientSettings))
@click.option("--once", is_flag=True, help="Print one view and end, as it does when its output is no terminal.")
@click.option("--json", "as_json", is_flag=True, help="Print one view as JSON.")
def top(once: bool, as_json: bool, **values: Any) -> None:
    """Show the models, workers, tenants and requests, refreshed every second until Ctrl-C."""
    console = Console()
    timeout = values["timeout"] or WATCH_TIMEOUT_SECONDS
    with connected(values) as client, suppress(KeyboardInterrupt):
        if as_json:
            reading = _read(client, timeout)
            click.echo(json.dumps(asdict(reading.status) | asdict(reading.activity)))
        elif once or not console.is_terminal:
            console.print(_view(_read(client, timeout)))
        else:
            with Live(console=console, auto_refresh=False, screen=True) as live:
                for each in watch(lambda: _read(client, timeout), timeout):
                    live.update(_view(each, max_requests=console.height), refresh=True)


@click.command(params=parameters(ClientSettings))
@click.argument("request_id")
@click.option("--tenant", metavar="NAME", help="Whose it is, if several tenants use that id.")
def cancel(request_id: str, tenant: str | None, **values: Any) -> None:
    """End the request REQUEST_ID, with all its choices. That takes a key of its tenant, or an admin's."""
    with connected(values) as client:
        num_choices = client.cancel(request_id, tenant=tenant)
    click.echo(f"Cancelled {printable(request_id)}: {counted(num_choices, 'choice')}")


def _read(client: Client, timeout: float) -> Reading:
    status = client.status(timeout=timeout)
    return Reading(status, client.top(timeout=timeout) if status.has_scheduler else Activity([], []))


def _view(reading: Reading | SteepleError, max_requests: int | None = None) -> Group:
    if isinstance(reading, SteepleError):
        return status_view(reading)
    tenants = _table("tenant", "weight", "running", "waiting", "tokens/s")
    for tenant in reading.activity.tenants:
        figures = f"{tenant.weight:g}", tenant.num_running, tenant.num_waiting, f"{tenant.tokens_per_second:.0f}"
        _add_row(tenants, tenant.name or NO_TENANT, *figures)
    requests = _table("request", "tenant", "model", "phase", "prompt", "output", "tokens/s", "age")
    # It is what people copy for `steeple cancel`, so the names beside it are cut instead.
    requests.columns[0].no_wrap = True
    for request in reading.activity.requests[:max_requests]:
        _add_row(requests, request.request_id, request.tenant or NO_TENANT, request.model, *_figures(request))
    if not requests.row_count:
        return Group(status_view(reading.status), Text(), Text("No unfinished requests."))
    return Group(status_view(reading.status), Text(), tenants, Text(), requests)


def _figures(request: RequestStatus) -> list[object]:
    prompt = str(request.num_prompt_tokens)
    if request.phase == RequestPhase.PREFILL:
        prompt = f"{request.num_prefilled_tokens}/{prompt}"
    speed = f"{request.tokens_per_second:.1f}" if request.tokens_per_second else "-"
    return [request.phase, prompt, request.num_generation_tokens, speed, duration(request.age_seconds)]


def _table(*titles: str) -> Table:
    return Table(*map(Column, titles), box=None, pad_edge=False)


def _add_row(table: Table, *cells: object) -> None:
    table.add_row(*(Text(printable(str(cell))) for cell in cells))
