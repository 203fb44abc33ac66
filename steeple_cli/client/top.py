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
REQUEST_COLUMNS = ("request", "tenant", "model", "phase", "prompt", "output", "tokens/s", "age")
# A narrow terminal loses these, in this order. A figure that was cut would read as another.
OPTIONAL_COLUMNS = ("model", "prompt", "output", "age")
# The most of the terminal's width that a column may take.
MAX_FRACTIONS = {"request": 0.45, "tenant": 0.15, "model": 0.2}
COLUMN_GAP = 2
# Wide enough to cut nothing.
PIPE_WIDTH = 2000


class Reading(NamedTuple):
    status: Status
    activity: Activity


@click.command(params=parameters(ClientSettings))
@click.option("--once", is_flag=True, help="Print one view and end, as it does when its output is no terminal.")
@click.option("--json", "as_json", is_flag=True, help="Print one view as JSON.")
def top(once: bool, as_json: bool, **values: Any) -> None:
    """Show the models, workers, tenants and requests, refreshed every second until Ctrl-C."""
    console = Console()
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    timeout = values["timeout"] or WATCH_TIMEOUT_SECONDS
    with connected(values) as client, suppress(KeyboardInterrupt):
        if as_json:
            reading = _read(client, timeout)
            click.echo(json.dumps(asdict(reading.status) | asdict(reading.activity)))
        elif once or not console.is_terminal:
            console.print(_view(_read(client, timeout), console.width))
        else:
            with Live(console=console, auto_refresh=False, screen=True) as live:
                for each in watch(lambda: _read(client, timeout), timeout):
                    live.update(_view(each, console.width, height=console.height), refresh=True)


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


def _view(reading: Reading | SteepleError, width: int, height: int | None = None) -> Group:
    if isinstance(reading, SteepleError):
        return status_view(reading)
    if not reading.activity.requests:
        return Group(status_view(reading.status), Text(), Text("No unfinished requests."))
    figure_columns = [Column(title, no_wrap=True) for title in ("weight", "running", "waiting", "tokens/s")]
    tenants = _table(Column("tenant"), *figure_columns)
    # On a screen, the busiest leave most of it to the requests.
    busiest = sorted(reading.activity.tenants, key=lambda each: (-each.num_running, -each.num_waiting))
    for tenant in busiest[: height and height // 4]:
        figures = f"{tenant.weight:g}", tenant.num_running, tenant.num_waiting, f"{tenant.tokens_per_second:.0f}"
        tenants.add_row(*_texts(tenant.name or NO_TENANT, *figures))
    requests = _requests_table(reading.activity.requests[:height], width)
    return Group(status_view(reading.status), Text(), tenants, Text(), requests)


def _requests_table(requests: list[RequestStatus], width: int) -> Table:
    rows = [dict(zip(REQUEST_COLUMNS, _cells(request), strict=True)) for request in requests]
    widths = {}
    for title in REQUEST_COLUMNS:
        widest = max(row[title].cell_len for row in rows)
        widths[title] = max(len(title), min(widest, int(MAX_FRACTIONS.get(title, 1) * width)))
    for title in OPTIONAL_COLUMNS:
        if sum(widths.values()) + COLUMN_GAP * (len(widths) - 1) > width:
            del widths[title]
    table = _table(*(Column(title, width=size, no_wrap=title != "request") for title, size in widths.items()))
    # People copy the id for `steeple cancel`, so it is never cut.
    table.columns[0].overflow = "fold"
    for row in rows:
        table.add_row(*(row[title] for title in widths))
    return table


def _cells(request: RequestStatus) -> list[Text]:
    prompt = str(request.num_prompt_tokens)
    if request.phase == RequestPhase.PREFILL:
        prompt = f"{request.num_prefilled_tokens}/{prompt}"
    speed = f"{request.tokens_per_second:.1f}" if request.tokens_per_second else "-"
    names = request.request_id, request.tenant or NO_TENANT, request.model
    return _texts(*names, request.phase, prompt, request.num_generation_tokens, speed, duration(request.age_seconds))


def _table(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False)


def _texts(*cells: object) -> list[Text]:
    return [Text(printable(str(cell))) for cell in cells]
