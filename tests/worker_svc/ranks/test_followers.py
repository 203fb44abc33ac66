"""How a worker's processes start and end. Its ranks have no model here, so that each starts in a moment."""

import signal
import sys

import psutil
import pytest

from tests.support.stack import ROOT, eventually, has_ended


def start(stack, scenario):
    command = [sys.executable, "-m", "tests.support.ranks_without_model", scenario]
    return stack.run("leader", command, env={"PYTHONPATH": str(ROOT)})


def follower_of(leader):
    (started,) = eventually(lambda: leader.events("started"), 20)
    return started["follower"]


@pytest.mark.parametrize(("scenario", "status"), [("ends", 0), ("crashes", 1), ("cannot_start", 2)])
def test_rank_0_exits_with_its_status_though_a_destructor_would_hang(stack, scenario, status):
    leader = start(stack, scenario)
    assert leader.process.wait(20) == status
    assert not leader.events("rank_lost")
    eventually(lambda: has_ended(follower_of(leader)), 20)


def test_a_follower_that_cannot_start_says_why_and_the_worker_exits_with_2(stack):
    leader = start(stack, "follower_cannot_start")
    assert leader.process.wait(20) == 2
    assert [event["event"] for event in leader.events()] == ["started", "cannot_start", "rank_lost"]


def test_a_follower_ends_if_rank_0_did_before_it_was_up(stack):
    leader = start(stack, "dies_at_once")
    eventually(lambda: has_ended(follower_of(leader)), 20)


def test_a_frozen_follower_ends_with_rank_0(stack):
    leader = start(stack, "follower_never_loads")
    eventually(lambda: leader.events("loading"), 20)
    psutil.Process(follower_of(leader)).suspend()
    leader.kill()
    eventually(lambda: has_ended(follower_of(leader)), 20)


def test_rank_0_heeds_a_signal_while_it_waits_for_a_follower_to_load(stack):
    leader = start(stack, "follower_never_loads")
    eventually(lambda: leader.events("loading"), 20)
    leader.process.send_signal(signal.SIGINT)
    assert leader.process.wait(20) == 1
    eventually(lambda: has_ended(follower_of(leader)), 20)


def test_the_worker_does_not_wait_for_a_hung_rank_that_cannot_be_killed(stack):
    leader = start(stack, "follower_cannot_be_killed")
    eventually(lambda: leader.events("loading"), 20)
    psutil.Process(follower_of(leader)).suspend()
    assert leader.process.wait(20) == 1
    assert leader.events("rank_hung")
    eventually(lambda: has_ended(follower_of(leader)), 20)
