"""Keeps a CPU rank on the cores of its own NUMA node. Linux then takes the memory that it fills from that node too."""

import os
from contextlib import suppress
from pathlib import Path

import structlog

log = structlog.get_logger()

NODES = Path("/sys/devices/system/node")


def pin_rank(rank: int, num_ranks: int) -> None:
    """For before the weights are loaded."""
    if NODES.is_dir() and (cores := cores_of_rank(rank, num_ranks, os.sched_getaffinity(0))):
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
        log.info("rank_pinned", rank=rank, cores=sorted(cores))


def cores_of_rank(rank: int, num_ranks: int, allowed: set[int], folder: Path = NODES) -> set[int] | None:
    """Those of its nodes. None unless there are several nodes of one size, which the ranks can share evenly."""
    in_order = sorted(folder.glob("node[0-9]*"), key=lambda node: int(node.name.removeprefix("node")))
    nodes = [cores for node in in_order if (cores := _cores(node) & allowed)]
    if len(nodes) < 2 or len(set(map(len, nodes))) > 1 or (len(nodes) % num_ranks and num_ranks % len(nodes)):
        return None
    first = rank * len(nodes) // num_ranks
    return set().union(*nodes[first : first + max(1, len(nodes) // num_ranks)])


def _cores(node: Path) -> set[int]:
    return {int(link.name.removeprefix("cpu")) for link in node.glob("cpu[0-9]*")}
