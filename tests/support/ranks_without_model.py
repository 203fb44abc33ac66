"""A worker of two ranks that load nothing. As a program, it plays the scenario that its argument names."""

import sys
import time
from functools import partial
from importlib import import_module

import structlog

from steeple.common.logs import configure_logging, exit_at_once
from steeple.common.settings import StartupError
from worker_svc.host import followers, liveness

log = structlog.get_logger()

FOREVER = 60


class HangsInItsDestructor:
    """As NCCL's process group does while a CUDA graph has one of its collectives."""

    def __del__(self, sleep=time.sleep):
        sleep(FOREVER)


def open_rank(scenario, rank, rendezvous):
    if scenario == "follower_cannot_start":
        raise StartupError("there is no room")
    if scenario in ("follower_never_loads", "follower_cannot_be_killed", "dies_at_once"):
        log.info("loading")
        time.sleep(FOREVER)
    rendezvous.gather_objects(rank)


def lead(scenario):
    own_module = import_module(__spec__.name)  # A follower could not find a function of __main__.
    own_module.process_group = HangsInItsDestructor()
    ranks = followers.Followers(partial(own_module.open_rank, scenario), [{}], "info", relays_stderr=False)
    (child,) = ranks._children
    if scenario == "follower_cannot_be_killed":
        child.kill = lambda: None
    log.info("started", follower=child.pid)
    if scenario == "dies_at_once":
        exit_at_once(1)
    assert ranks.rendezvous.gather_objects(0) == [0, 1]
    if scenario == "crashes":
        raise RuntimeError("a step failed")
    if scenario == "cannot_start":
        raise StartupError("the probe failed")


if __name__ == "__main__":
    configure_logging("worker", "info", capture_stderr=False)
    liveness.TICK_SECONDS = 0.05
    followers.KILL_SECONDS = 0.01
    with followers.skipping_teardown():
        lead(sys.argv[1])
