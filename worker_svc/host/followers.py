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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum, auto
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import psutil
import structlog

from steeple.common.logs import configure_logging, exit_at_once, log_stream
from steeple.common.settings import StartupError
from worker_svc.host.liveness import wait_for_hang

log = structlog.get_logger()

LOOPBACK = "127.0.0.1"
CANNOT_START = 2  # The exit status, as in every service.
PR_SET_PDEATHSIG = 1


class Rendezvous(NamedTuple):
    """Where the ranks find each other."""

    host: str
    port: int
    listener: int  # The socket's file descriptor in rank 0.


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
        self.rendezvous = Rendezvous(LOOPBACK, listener.getsockname()[1], listener.detach())
        self._children: list[subprocess.Popen[bytes]] = []
        self._channels: dict[int, list[Connection]] = {}
        self._locks = {(rank, each): threading.Lock() for rank in range(1, len(environments) + 1) for each in Channel}
        self._is_stepping = False
        self._is_closing = False
        atexit.register(self._close)
        for rank, environment in enumerate(environments, 1):
            self._start(rank, environment)
        self.send(log_level, relays_stderr)
        self.send(open_rank, self.rendezvous)

    @property
    def ranks(self) -> list[int]:
        return list(self._channels)

    def send(self, *message: Any) -> None:
        """Has all call a method, given by its name and its arguments, and does not wait for them."""
        pickled = pickle.dumps(message)
        for channels in self._channels.values():
            channels[Channel.STEPS].send_bytes(pickled)

    def ask(self, rank: int, channel: Channel, *message: Any) -> Any:
        """For any thread. Returns what the method does, or raises what it does."""
        connection = self._channels[rank][channel]
        with self._locks[rank, channel]:
            connection.send_bytes(pickle.dumps(message))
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

    def _start(self, rank: int, environment: Mapping[str, str]) -> None:
        ours, theirs = zip(*(Pipe() for _ in Channel), strict=True)
        files = [end.fileno() for end in theirs]
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import follow; follow({rank}, {files})"],
            stdin=subprocess.DEVNULL,
            stderr=log_stream(),
            pass_fds=files,
            env={**os.environ, **environment},
            start_new_session=True,  # So that it outlasts a Ctrl-C for as long as rank 0 drains.
        )
        for end in theirs:
            end.close()
        self._children.append(child)
        self._channels[rank] = list(ours)
        for watch in self._watch_for_exit, self._watch_for_hang:
            threading.Thread(target=watch, args=(child, rank), daemon=True).start()

    def _close(self) -> None:
        """Before rank 0's sockets go, of which every follower would complain."""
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


def follow(rank: int, files: list[int]) -> NoReturn:
    """A follower's main function."""
    if sys.platform == "linux":  # Even if it is frozen when rank 0 ends.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_end_with_leader, args=(os.getppid(),), daemon=True).start()
    steps: Connection = Connection(files[Channel.STEPS])
    log_level, relays_stderr = _next_message(steps)
    configure_logging("worker", log_level, capture_stderr=relays_stderr, rank=rank)
    try:
        open_rank, rendezvous = _next_message(steps)
        target = open_rank(rank, rendezvous)
        for channel in Channel.BLOCKS, Channel.ADAPTERS:
            threading.Thread(target=_answer, args=(Connection(files[channel]), target), daemon=True).start()
        while True:
            method, *arguments = _next_message(steps)
            getattr(target, method)(*arguments)
    except StartupError as error:
        log.error("cannot_start", reason=str(error))
        exit_at_once(CANNOT_START)
    except Exception:
        log.exception("rank_failed")
        exit_at_once(1)  # An orderly exit could wait for the other ranks.


def _answer(connection: Connection, target: object) -> NoReturn:
    reply: tuple[Any, Exception | None]
    while True:
        method, *arguments = _next_message(connection)
        try:
            reply = getattr(target, method)(*arguments), None
        except Exception as error:  # Rank 0 decides what it means.
            reply = None, error
        connection.send_bytes(pickle.dumps(reply))


def _end_with_leader(leader: int) -> NoReturn:
    if wait_for_hang(leader):
        log.error("rank_hung", rank=0)
        with suppress(psutil.NoSuchProcess):
            psutil.Process(leader).kill()
    exit_at_once(0)


def _next_message(connection: Connection) -> Any:
    try:
        return _receive(connection)
    except (EOFError, ConnectionError):  # Rank 0 has ended.
        exit_at_once(0)


def _receive(connection: Connection) -> Any:
    """With plain pickle, since torch teaches a connection's own to move tensors into /dev/shm."""
    return pickle.loads(connection.recv_bytes())
