"""Who may join under a name, and which revision new requests get, in every order of arrival."""

from itertools import permutations
from unittest.mock import Mock

import pytest

from scheduler_svc.core.config import Config
from scheduler_svc.revisions import Revisions, revision_of
from steeple.v1.scheduler_pb2 import AnnounceRequest, Model
from tests.support.core import limits


def worker(weights, name="m", aliases=(), **options):
    model = Model(name=name, fingerprint=weights, aliases=aliases)
    model.revision = revision_of(model)
    return AnnounceRequest(model=model, **options)


def new_scheduler():
    return Revisions(Config(), Mock())


def join(revisions, hello):
    """Returns why it was refused. A worker that joins remembers its precedence."""
    precedence = revisions.precedence_of(hello)
    if reason := revisions.refusal(hello, precedence):
        return reason
    hello.precedence = precedence
    revisions.describe(hello.model, precedence).dispatcher.core.add_worker("w", limits())
    return None


def served(revisions):
    return {name: revision.model.fingerprint for name, revision in revisions.current().items()}


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_replacements_outlive_a_scheduler_whoever_returns_first(order):
    # The last is a further copy of the newest weights, started without the flag.
    workers = [worker("a"), worker("b", replaces=True), worker("c", replaces=True), worker("c")]
    for arrivals in (workers, [workers[index] for index in order]):
        revisions = new_scheduler()
        assert [join(revisions, each) for each in arrivals] == [None] * 4
        assert served(revisions) == {"m": "c"}


def test_a_new_replacement_outranks_a_worker_that_returns_after_it():
    old = worker("a", replaces=True)
    join(new_scheduler(), old)
    revisions = new_scheduler()
    assert (join(revisions, worker("b", replaces=True)), join(revisions, old)) == (None, None)
    assert served(revisions) == {"m": "b"}


def test_old_weights_may_rejoin_while_they_live_and_take_the_name_back_only_when_told_to():
    revisions = new_scheduler()
    join(revisions, worker("a"))
    join(revisions, worker("b", replaces=True))
    assert "other weights" in join(revisions, worker("c"))
    assert join(revisions, worker("a")) is None and served(revisions) == {"m": "b"}
    assert join(revisions, worker("a", replaces=True)) is None and served(revisions) == {"m": "a"}


def test_a_name_is_free_again_once_its_model_is_forgotten():
    revisions = new_scheduler()
    join(revisions, worker("a", aliases=["gpt"]))
    assert "other aliases" in join(revisions, worker("a"))
    for rival in (worker("b", "gpt", replaces=True), worker("b", "n", ["gpt"]), worker("b", "n", ["m"])):
        assert "answers to the name" in join(revisions, rival)
    assert not revisions.forget_unused()
    revisions.current()["m"].dispatcher.core.replicas.clear()
    assert revisions.forget_unused() and join(revisions, worker("b", "gpt")) is None
    assert served(revisions) == {"gpt": "b"}
