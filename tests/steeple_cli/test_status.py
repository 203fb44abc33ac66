from dataclasses import MISSING, fields
from io import StringIO

from rich.console import Console

from steeple import ModelKind, ModelStatus, Status, WorkerStatus
from steeple_cli.client.status import status_view


def filled(cls, **given):
    return cls(**{field.name: 0 for field in fields(cls) if field.default is MISSING} | given)


def worker(id, **given):
    return filled(WorkerStatus, id=id, device="cpu", model="m", revision="r", **given)


def shown(*workers):
    model = filled(ModelStatus, name="m", kind=ModelKind.GENERATE, revision="r", aliases=())
    console = Console(file=StringIO(), width=100)
    console.print(status_view(filled(Status, has_scheduler=True, models=[model], workers=workers)))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_ordinary_workers_show_no_role_and_no_store():
    assert shown(worker("a"), worker("older", role=""))[2:] == ["a cpu 0 0 0/0 0% 0 -", "older cpu 0 0 0/0 0% 0 -"]


def test_roles_and_the_stores_counts_show_for_the_workers_that_have_them():
    lines = shown(
        worker("[b]p", role="prefill", num_handoffs=2, store_writes=30, dropped_store_writes=4),
        worker("d", role="decode", draining=True, restored_tokens=480, store_errors=1),
        worker("plain"),
    )
    assert [line.partition(" cpu")[0] for line in lines[2:5]] == ["[b]p (prefill)", "d (decode) (draining)", "plain"]
    assert lines[5:] == [
        "KV store of restored tokens handoffs writes dropped writes errors",
        "[b]p 0 2 30 4 0",
        "d 480 0 0 0 1",
    ]
