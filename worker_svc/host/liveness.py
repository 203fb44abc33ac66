"""Tells a process that has hung from one that is slow or idle."""

import time
from collections.abc import Callable

import psutil

TICK_SECONDS = 0.5
# Ticks are counted, and not time, so that a whole container may be paused, or a laptop sleep.
HUNG_TICKS = 10
STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP


def wait_for_hang(pid: int, has_work: Callable[[], bool] = lambda: False) -> bool:
    """Returns True once it has been stopped for long, or has had work and not run. Returns False if it ends."""
    num_ticks = 0
    last_seconds = None
    try:
        process = psutil.Process(pid)
        while (status := process.status()) != psutil.STATUS_ZOMBIE:
            seconds = _main_thread_seconds(process)
            is_stuck = seconds == last_seconds and (status in STOPPED or has_work())
            num_ticks = num_ticks + 1 if is_stuck else 0
            if num_ticks >= HUNG_TICKS:
                return True
            last_seconds = seconds
            time.sleep(TICK_SECONDS)
    except psutil.NoSuchProcess:
        pass
    return False


def _main_thread_seconds(process: psutil.Process) -> float:
    """Of processor time. Libraries' threads poll on while the main one is stuck. Only Linux tells them apart."""
    threads = process.threads() if psutil.LINUX else []
    main = (thread.user_time + thread.system_time for thread in threads if thread.id == process.pid)
    return float(next(main, sum(process.cpu_times()[:2])))
