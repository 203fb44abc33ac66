"""Which cores or which GPU a rank gets, and when it counts as hung."""

import signal
import subprocess
import sys

import pytest
import torch

from steeple.common.settings import StartupError
from worker_svc.devices.cuda.gpu import share_gpus
from worker_svc.host import liveness
from worker_svc.host.numa import cores_of_rank

ALL_CORES = set(range(8))


@pytest.mark.parametrize(
    ("num_ranks", "allowed", "expected"),
    [
        (4, ALL_CORES, [{0, 4}, {1, 5}, {2, 6}, {3, 7}]),
        (2, ALL_CORES, [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        (4, {0, 1}, [{0}, {0}, {1}, {1}]),
        (3, ALL_CORES, [None] * 3),
        (2, {0, 4}, [None] * 2),
        (2, {0, 4, 1}, [None] * 2),
    ],
)
def test_ranks_share_numa_nodes_evenly_or_are_not_pinned(tmp_path, num_ranks, allowed, expected):
    for core in ALL_CORES:
        (tmp_path / f"node{core % 4}/cpu{core}").mkdir(parents=True)
    (tmp_path / "node0/cpulist").write_text("0,4\n")
    (tmp_path / "node4").mkdir()  # Memory without cores.
    assert [cores_of_rank(rank, num_ranks, allowed, tmp_path) for rank in range(num_ranks)] == expected


def test_each_rank_has_another_of_the_visible_gpus_first(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in share_gpus(2)] == ["0,1,2", "1,2,0"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in share_gpus(3)] == ["5,2,7", "2,7,5", "7,5,2"]
    with pytest.raises(StartupError, match="4 needs as many GPUs, and only 3 can be seen"):
        share_gpus(4)


@pytest.mark.parametrize(
    ("code", "is_stopped", "has_work", "hangs"),
    [
        ("time.sleep(60)", True, False, True),
        ("time.sleep(60)", False, True, True),
        ("time.sleep(1)", False, False, False),
        ("while time.process_time() < 1: pass", False, True, False),
    ],
)
def test_a_process_has_hung_if_it_is_stopped_or_sleeps_on_its_work(monkeypatch, code, is_stopped, has_work, hangs):
    monkeypatch.setattr(liveness, "TICK_SECONDS", 0.05)
    with subprocess.Popen([sys.executable, "-c", f"import time\n{code}"]) as process:
        if is_stopped:
            process.send_signal(signal.SIGSTOP)
        try:
            assert liveness.wait_for_hang(process.pid, lambda: has_work) == hangs
        finally:
            process.kill()
