"""Which adapter a name leads to, and what a worker is told to hold."""

import asyncio
from itertools import permutations

import pytest

from gateway.access.caller import ANYONE
from gateway.link.catalogue import Catalogue
from gateway.settings import GatewaySettings
from scheduler_svc.core.adapters import Adapter, AdapterRegistry
from scheduler_svc.core.config import Config
from scheduler_svc.dispatch.adapters import RELEASE_SECONDS, RETRY_SECONDS, WorkerAdapters
from scheduler_svc.revisions import Revisions
from scheduler_svc.settings import SchedulerSettings
from scheduler_svc.telemetry.recorder import Recorder
from steeple.v1 import worker_pb2 as pb
from steeple.v1.scheduler_pb2 import AnnounceRequest
from tests.support.fake_worker import LIMITS
from tests.support.tokenizers import tiny_model


def served(registry, revision="r"):
    return {adapter.name: adapter.fingerprint for adapter in registry.routes(revision)}


def test_the_last_worker_to_start_decides_a_declared_name_until_it_leaves():
    registry = AdapterRegistry()
    registry.join("new", [Adapter("sql", "v2", 20, "r"), Adapter("extra", "x", 20, "r")])
    registry.join("old", [Adapter("sql", "v1", 10, "r")])
    assert served(registry) == {"extra": "x", "sql": "v2"} and not served(registry, "another")
    registry.leave("new", now=5)
    assert not registry.expire(left_before=4) and served(registry) == {"extra": "x", "sql": "v1"}
    assert registry.expire(left_before=5) and served(registry) == {"sql": "v1"}


def test_a_load_outranks_later_workers_and_an_unload_only_earlier_ones():
    registry = AdapterRegistry()
    registry.join("first", [Adapter("sql", "v1", 10, "r")])
    registry.change(Adapter("sql", "v2", revision="r", path="sql"), wall_clock_ns=5)
    registry.join("second", [Adapter("sql", "v1", 20, "r")])
    assert served(registry) == {"sql": "v2"}
    registry.change(Adapter("sql"), wall_clock_ns=5)
    assert served(registry) == {}
    registry.join("third", [Adapter("sql", "v3", 30, "r")])
    assert served(registry) == {"sql": "v3"}


def test_a_new_scheduler_ends_with_the_last_change_whatever_it_hears_first():
    registry, copies = AdapterRegistry(), []
    for name, fingerprint in ("a", "1"), ("b", "2"), ("a", "3"), ("b", ""):
        registry.change(Adapter(name, fingerprint, revision="r"), wall_clock_ns=0)
        copies.append(list(registry.changes.values()))
    for order in permutations(copies):
        successor = AdapterRegistry()
        for copy in order:
            successor.recall(copy)
        assert served(successor) == {"a": "3"}


def test_gateways_know_of_weights_that_have_lost_their_name_for_as_long_as_a_worker_takes_requests_for_them():
    revisions = Revisions(Config(), Recorder(SchedulerSettings()))
    model = tiny_model()
    model.revision = "r"
    catalogue = Catalogue(GatewaySettings())
    asyncio.run(catalogue.describe(model))

    def join(started, fingerprint):
        worker = AnnounceRequest(worker_id=fingerprint, model=model, limits=LIMITS)
        declared = pb.Adapter(name="sql", fingerprint=fingerprint, changed_at=started)
        return revisions.join(worker, pb.CacheListing(adapters=[declared]))

    revision, old = join(1, "v1")
    join(2, "v2")
    catalogue.update(revisions.capacity())
    assert [each.public_name for each in catalogue.open_to(ANYONE)] == ["tiny", "sql"]
    assert catalogue.is_ready("r", "v1") and catalogue.is_ready("r", "v2")
    assert revision.count_holders("v1") == 1
    revisions.drain(revision, old)
    assert revision.count_holders("v1") == 0
    catalogue.update(revisions.capacity())
    assert not catalogue.is_ready("r", "v1") and catalogue.is_ready("r", "v2")


def test_a_worker_is_asked_once_for_what_it_lacks_and_again_after_a_failure():
    sent, wanted = [], [Adapter("a", "1", path="a"), Adapter("twin", "1", path="b"), Adapter("declared", "2")]
    worker = WorkerAdapters("w", [], sent.append)
    for now in (0, 1):
        worker.load_missing(wanted, now)
    worker.receive(pb.AdapterNews(id=1, error="no such folder"), 2)
    worker.load_missing(wanted, 2)
    worker.receive(pb.AdapterNews(id=2, error="no such folder"), 2)
    worker.load_missing(wanted, 3)
    assert len(sent) == 2 and worker.errors == {"1": "no such folder"}
    worker.load_missing(wanted, 2 + RETRY_SECONDS)
    worker.receive(pb.AdapterNews(id=3, fingerprint="1"), 20)
    assert [plan.adapter_loads[0].path for plan in sent] == ["a", "b", "a"]
    assert worker.held == {"1"} and not worker.errors
    with pytest.raises(ValueError, match="nobody asked"):
        worker.receive(pb.AdapterNews(id=2, fingerprint="1"), 20)


def test_a_retry_that_fails_after_the_weights_came_from_another_path_is_no_error():
    worker = WorkerAdapters("w", [], [].append)
    worker.load("moved")
    worker.load_missing([Adapter("a", "1", path="gone")], 0)
    worker.receive(pb.AdapterNews(id=1, fingerprint="1"), 1)
    worker.receive(pb.AdapterNews(id=2, error="no such folder"), 1)
    assert worker.held == {"1"} and not worker.errors


def test_an_adapter_is_released_a_while_after_its_last_use_and_never_across_a_load():
    sent = []
    worker = WorkerAdapters(
        "w", [pb.Adapter(name="declared", fingerprint="0"), pb.Adapter(fingerprint="1")], sent.append
    )
    assert not worker.release_unused({"1"}, 0) and not worker.release_unused((), 100)
    worker.load("again")
    assert not worker.release_unused((), 100 + RELEASE_SECONDS)
    worker.receive(pb.AdapterNews(id=1, error="broken"), 200)
    assert worker.release_unused((), 200) and worker.held == {"0"} and sent[-1].adapter_releases == ["1"]
