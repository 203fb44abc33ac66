"""How `steeple top` fits a terminal."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from rich.text import Text

from steeple import Activity, RequestPhase, RequestStatus, TenantStatus
from steeple_cli.client import top

MODEL = "ibm-granite/granite-3.3-8b-instruct"


def view(monkeypatch, request_id, **env):
    request = RequestStatus(
        request_id, "search-platform", MODEL, RequestPhase.PREFILL, "w", 12000, 4096, 0, 12.3, 987.6
    )
    activity = Activity([TenantStatus("search-platform", 1, 1, 0, 987.6)], [request])
    client = SimpleNamespace(status=lambda timeout: SimpleNamespace(has_scheduler=True), top=lambda timeout: activity)
    monkeypatch.setattr(top, "connected", lambda values: nullcontext(client))
    monkeypatch.setattr(top, "status_view", lambda status: Text())
    return CliRunner(env=env).invoke(top.top, ["--once"], catch_exceptions=False).stdout


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("length", [35, 128])
def test_a_terminal_cuts_no_id_phase_or_figure(monkeypatch, columns, length):
    text = view(monkeypatch, "Z" * length, COLUMNS=str(columns), TTY_COMPATIBLE="1", TERM="xterm")
    (row,) = (line for line in text.splitlines() if "prefill" in line)
    assert text.count("Z") == length and len(row) <= columns
    assert {"987.6", "12.3"} <= set(row.split()) and "search-" in row
    assert ("4096/12000" in row) == (columns == 120)


def test_a_pipe_gets_everything(monkeypatch):
    row = view(monkeypatch, "Z" * 128).splitlines()[-1]
    assert row.split() == ["Z" * 128, "search-platform", MODEL, "prefill", "4096/12000", "0", "987.6", "12.3", "s"]
