"""The start cache: a bounded folder of values that one start derived and the next can map.

An entry appears by a rename and is never changed in place, so a worker that has it mapped is safe from all others. Its
checksum makes anything else that goes wrong a miss. The locks only save work and keep the bound.
"""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import TypeVar

import psutil
import structlog

from worker_svc.host import mapped_pickle
from worker_svc.host.mapped_pickle import DamagedError, Pickled

log = structlog.get_logger()

T = TypeVar("T")

# After this a start goes ahead anyway, so that one which is frozen while it holds a lock stops no other.
MAX_WAIT_SECONDS = 300
POLL_SECONDS = 0.02
LOCK = ".lock"
PARTIAL = ".partial"
LOCAL_FILE_SYSTEMS = ("bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")


class _NoRoomError(Exception):
    pass


class StartCache:
    def __init__(self, folder: Path, max_bytes: int, rank: int = 0) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        # A worker's ranks make different entries, so each waits only for the same rank of another worker.
        self._lock_name = f"{rank}{LOCK}"
        self._started = psutil.Process().create_time()
        # On a network's file system, another host's deletion would take a mapping away, and crash its worker.
        self._is_local = _file_system(folder) in LOCAL_FILE_SYSTEMS

    def get(self, name: str, make: Callable[[], T], holds: Callable[[T], bool] = lambda _: True) -> T:
        """The entry MODEL/KEY, or else what `make` gives, which is stored. Of several starts at once, one makes it."""
        if (value := self._read(name, holds)) is not None:
            return value
        with _locked((self._folder / name).with_name(self._lock_name)) as has_waited:
            if not has_waited:
                return self._make(name, make)
        # Outside the lock: if the other start could not store it, all that waited now make it side by side.
        value = self._read(name, holds)
        return self._make(name, make) if value is None else value

    def _read(self, name: str, holds: Callable[[T], bool]) -> T | None:
        path = self._folder / name
        try:
            with path.open("rb") as file:
                value: T = mapped_pickle.load(file, name, self._is_local)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, DamagedError) as error:
            log.warning("start_cache_entry_ignored", file=str(path), cause=_cause(error))
            return None
        with suppress(OSError):
            os.utime(path)  # Its last use.
        return value if holds(value) else None

    def _make(self, name: str, make: Callable[[], T]) -> T:
        value = make()
        try:
            file = self._write(name, Pickled(value))
        except (OSError, _NoRoomError) as error:
            log.warning("not_cached", file=str(self._folder / name), cause=_cause(error))
            return value
        # Use the file's memory, which later workers will share. Ours goes first, or the peak would double.
        del value
        with file, suppress(OSError, DamagedError):
            return mapped_pickle.load(file, name, self._is_local)  # type: ignore[no-any-return]
        return make()

    def _write(self, name: str, pickled: Pickled) -> BufferedIOBase:
        """The entry, still open, since it may be deleted at once."""
        if pickled.size > self._max_bytes:
            raise _NoRoomError(f"its {pickled.size >> 20} MiB are more than --start-cache-size")
        path = self._folder / name
        with _locked(self._folder / LOCK), ExitStack() as undo:
            path.unlink(missing_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._make_room(pickled.size)
            partial = path.with_suffix(f".{secrets.token_hex(8)}{PARTIAL}")
            undo.callback(partial.unlink, missing_ok=True)
            partial.touch(0o600)  # The model's own files may be private.
            file = undo.enter_context(partial.open("r+b"))
            # Without fsync, which would cost seconds. After a power cut the checksum fails.
            pickled.write(file, name)
            partial.replace(path)
            undo.pop_all()
            return file

    def _make_room(self, size: int) -> None:
        """Evicts the least recently used entries, but only if that helps."""
        entries = self._entries()
        total = size
        evicted = {}
        for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns, reverse=True):
            total += entries[path].st_size
            if total > self._max_bytes:
                evicted[path] = entries[path]
        # Otherwise a model and its draft model could evict each other at every start.
        if any(status.st_mtime >= self._started for status in evicted.values()):
            raise _NoRoomError(f"its {size >> 20} MiB do not fit in --start-cache-size beside this start's others")
        free = shutil.disk_usage(self._folder).free + sum(status.st_size for status in evicted.values())
        if size > free / 2:
            raise _NoRoomError(f"its {size >> 20} MiB are more than half of the disk's free space")
        for path in evicted:
            path.unlink(missing_ok=True)

    def _entries(self) -> dict[Path, os.stat_result]:
        """One start writes at a time, so a partial file is one that a kill left, and is deleted."""
        statuses = {}
        for path in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):
                if path.suffix == PARTIAL:
                    path.unlink()
                elif not path.name.endswith(LOCK):
                    statuses[path] = path.stat()
        return statuses


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Yields whether it had to wait. It goes ahead without a lock that cannot be had. A kill releases it."""
    has_waited = False
    with ExitStack() as held:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(path.open("ab"))
            deadline = time.monotonic() + MAX_WAIT_SECONDS
            while not _try_lock(file) and time.monotonic() < deadline:
                has_waited = True
                time.sleep(POLL_SECONDS)
        yield has_waited


def _try_lock(file: BufferedIOBase) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _file_system(path: Path) -> str:
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((types[folder] for folder in (path, *path.parents) if folder in types), "")


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
