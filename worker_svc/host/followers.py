"""The processes of tensor parallelism, on every device. Ranks 1 and up are children that do as rank 0 tells them.

Calls travel over socket pairs, so an idle worker meets no timeout. If any rank dies or hangs, all of them end.
"""

import atexit
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum, auto
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import psutil
import structlog

from steeple.common.logs import configure_logging, exit_at_once, log_stream
from steeple.common.settings import CANNOT_START, StartupError
from worker_svc.host.liveness import wait_for_hang

log = structlog.get_logger()

LOOPBACK = "127.0.0.1"
PR_SET_PDEATHSIG = 1
# For a killed rank to end. One that is stuck in a driver or on a disk may never do so.
KILL_SECONDS = 1.0


class Rendezvous(NamedTuple):
    """How the ranks find each other, and agree while they start."""

    port: int  # For torch's store, on the loopback interface.
    listener: int | None  # In rank 0, the file descriptor of that port's socket.
    # Gives each rank's value, once all have called it. It avoids the store, which any local user can write to.
    gather_objects: Callable[[Any], list[Any]]


class Channel(IntEnum):
    """A follower serves each on a thread of its own, so that no step waits for the others."""

    STEPS = 0
    BLOCKS = auto()
    ADAPTERS = auto()


class Followers:
    def __init__(
        self,
        open_rank: Callable[[int, Rendezvous], object],
        environments: Sequence[Mapping[str, str]],
        log_level: str,
        relays_stderr: bool = True,
    ) -> None:
        """For the main thread. Each follower gets its further variables, and calls `open_rank` with its number.

        That makes the object whose methods `send` and `ask` call.
        """
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        self.rendezvous = Rendezvous(port, listener.detach(), self._gather_objects)
        self._children: list[subprocess.Popen[bytes]] = []
        self._channels: dict[int, list[Connection]] = {}
        self._exit_watchers: dict[int, threading.Thread] = {}
        self._locks = {(rank, each): threading.Lock() for rank in range(1, len(environments) + 1) for each in Channel}
        self._is_stepping = False
        self._is_closing = False
        atexit.register(self._close)
        for rank, environment in enumerate(environments, 1):
            self._start(rank, environment)
        # Two messages, since unpickling `open_rank` imports its modules, and the log must be set up before that.
        self._broadcast((log_level, relays_stderr))
        self._broadcast((open_rank, port))

    @property
    def ranks(self) -> list[int]:
        return list(self._channels)

    def send(self, method: str, *arguments: Any) -> None:
        """Calls the method on every follower, and does not wait for them."""
        self._broadcast((method, *arguments))

    def ask(self, rank: int, channel: Channel, method: str, *arguments: Any) -> Any:
        """Calls the method on one follower, and returns its result or raises its error. For any thread."""
        with self._locks[rank, channel], self._connection(rank, channel) as connection:
            connection.send_bytes(pickle.dumps((method, *arguments)))
            result, error = _receive(connection)
        if error:
            raise error
        return result

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Meanwhile every follower has work for its processor, so one that uses none has hung."""
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def _broadcast(self, message: object) -> None:
        pickled = pickle.dumps(message)
        for rank in self._channels:
            with self._connection(rank, Channel.STEPS) as connection:
                connection.send_bytes(pickled)

    def _gather_objects(self, own: Any) -> list[Any]:
        values = [own]
        for rank in self._channels:
            with self._connection(rank, Channel.STEPS) as connection:
                values.append(_receive(connection))
        self._broadcast(values)
        return values

    @contextmanager
    def _connection(self, rank: int, channel: Channel) -> Iterator[Connection]:
        try:
            yield self._channels[rank][channel]
        except (EOFError, ConnectionError):
            self._exit_watchers[rank].join()  # It reports the loss, and ends this process with the right status.
            raise

    def _start(self, rank: int, environment: Mapping[str, str]) -> None:
        ours, theirs = zip(*(Pipe() for _ in Channel), strict=True)
        files = [end.fileno() for end in theirs]
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import follow; follow({rank}, {os.getpid()}, {files})"],
            stdin=subprocess.DEVNULL,
            stderr=log_stream(),
            pass_fds=files,
            env={**os.environ, **environment},
            start_new_session=True,  # The terminal's signals are for rank 0 alone.
        )
        for end in theirs:
            end.close()
        self._children.append(child)
        self._channels[rank] = list(ours)
        self._exit_watchers[rank] = _start_thread(self._watch_for_exit, child, rank)
        _start_thread(self._watch_for_hang, child, rank)

    def _close(self) -> None:
        """Kills the followers while rank 0's sockets are still open, or each would log a connection error."""
        self._is_closing = True
        for child in self._children:
            child.kill()

    def _watch_for_exit(self, child: "subprocess.Popen[bytes]", rank: int) -> None:
        status = child.wait()
        if self._is_closing:
            return
        log.error("rank_lost", rank=rank, exit_code=status)
        self._close()
        # The main thread may be waiting for that rank in a collective.
        exit_at_once(CANNOT_START if status == CANNOT_START else 1)

    def _watch_for_hang(self, child: "subprocess.Popen[bytes]", rank: int) -> None:
        if wait_for_hang(child.pid, lambda: self._is_stepping):
            log.error("rank_hung", rank=rank)
            child.kill()
            time.sleep(KILL_SECONDS)
            self._close()
            exit_at_once(1)


@contextmanager
def skipping_teardown() -> Iterator[None]:
    """For all that rank 0 does. The process then ends after its exit handlers, and runs no destructor.

    NCCL's destructor waits until every CUDA graph with a collective is destroyed, and CUDA's for any queued collective,
    whose other ranks are gone by then.
    """
    status = 1
    atexit.register(lambda: exit_at_once(status))  # Handlers that are registered later run earlier.
    try:
        yield
    except StartupError:
        status = CANNOT_START
        raise
    status = 0


def follow(rank: int, leader: int, files: list[int]) -> NoReturn:
    """A follower's main function. It is told rank 0's process id, since its parent may have changed already."""
    for number in signal.SIGTERM, signal.SIGINT:  # systemd and Slurm signal every process, and rank 0 then drains.
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # Even if it is frozen when rank 0 ends.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    steps: Connection = Connection(files[Channel.STEPS])
    log_level, relays_stderr = _next_message(steps)
    configure_logging("worker", log_level, capture_stderr=relays_stderr, rank=rank)
    _start_thread(_end_with_leader, leader)
    try:
        open_rank, port = _next_message(steps)
        target = open_rank(rank, Rendezvous(port, None, partial(_gather_through_leader, steps)))
        for channel in Channel.BLOCKS, Channel.ADAPTERS:
            _start_thread(_answer, Connection(files[channel]), target)
        while True:
            method, *arguments = _next_message(steps)
            getattr(target, method)(*arguments)
    except StartupError as error:
        log.error("cannot_start", reason=str(error))
        exit_at_once(CANNOT_START)
    except Exception:
        log.exception("rank_failed")
        exit_at_once(1)  # An orderly exit could wait for the other ranks.


def _gather_through_leader(connection: Connection, own: Any) -> list[Any]:
    _reply(connection, own)
    return list(_next_message(connection))


def _answer(connection: Connection, target: object) -> NoReturn:
    reply: tuple[Any, Exception | None]
    while True:
        method, *arguments = _next_message(connection)
        try:
            reply = getattr(target, method)(*arguments), None
        except Exception as error:  # Rank 0 decides what it means.
            reply = None, error
        _reply(connection, reply)


def _end_with_leader(leader: int) -> NoReturn:
    if wait_for_hang(leader):
        log.error("rank_hung", rank=0)
        with suppress(psutil.NoSuchProcess):
            psutil.Process(leader).kill()
    exit_at_once(0)


def _start_thread(function: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _reply(connection: Connection, message: Any) -> None:
    with suppress(ConnectionError):  # Rank 0 has ended, which the next read finds too.
        connection.send_bytes(pickle.dumps(message))


def _next_message(connection: Connection) -> Any:
    try:
        return _receive(connection)
    except (EOFError, ConnectionError):  # Rank 0 has ended.
        exit_at_once(0)


def _receive(connection: Connection) -> Any:
    """With plain pickle, since torch teaches a connection's own to move tensors into /dev/shm."""
    return pickle.loads(connection.recv_bytes())
