"""The SHA-256 of a file of weights. A large file is read for it once, and one from the hub never."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from steeple.common.settings import StartupError
from worker_svc.host.cache_folder import cache_root
from worker_svc.host.resources import usable_cores

log = structlog.get_logger()

# A smaller file is hashed in a few hundredths of a second.
MIN_CACHED_BYTES = 16 << 20
# A write within one tick of a file system's clock leaves the file's times as they were. The coarsest tick is 2 s.
SETTLED_NS = 3 * 10**9
# Reproducible images give all their files one early time, which tells no two versions apart. This one is in 2001.
EARLIEST_REAL_TIME_NS = 10**18


@dataclass(frozen=True)
class WeightFile:
    """A file as it was when the worker first looked at it."""

    path: Path
    status: os.stat_result
    digest: str | None = None  # Once it is known.

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        try:
            return cls(path, path.stat())
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None

    @property
    def version(self) -> tuple[int, int]:
        """Without the ctime, which a harmless chmod or chown changes too."""
        return self.status.st_size, self.status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Otherwise the hash would name other weights than those that were loaded."""
        if WeightFile.at(self.path).version != self.version:
            raise self._changed()

    def check_same_content(self) -> None:
        """For a file with a digest. It also notices a write whose mtime was set back."""
        self.check_unchanged()
        now = WeightFile.at(self.path)
        if now.status.st_ctime_ns != self.status.st_ctime_ns and _hash_file(now) != self.digest:
            raise self._changed()

    def _changed(self) -> StartupError:
        return StartupError(f"{self.path} changed while it was being loaded; start again once it is complete")


def hash_files(files: Sequence[WeightFile]) -> list[str]:
    """Side by side, since hashlib releases the GIL."""
    with ThreadPoolExecutor(max(1, int(usable_cores()))) as threads:
        return list(threads.map(_hash_file, files))


def with_digests(files: Sequence[WeightFile]) -> list[WeightFile]:
    return [replace(file, digest=digest) for file, digest in zip(files, hash_files(files), strict=True)]


def _hash_file(file: WeightFile) -> str:
    try:
        return file.digest or _hub_hash(file) or _recall(file) or _compute(file)
    except OSError as error:
        raise StartupError(f"cannot read {file.path}: {error.strerror}") from None


def _hub_hash(file: WeightFile) -> str | None:
    """In the hub's cache, a large file is a link to a blob that is named after its SHA-256."""
    if not file.path.is_symlink():
        return None
    # One link only: the blob may itself link to a shared store, whose names are hashes of another kind.
    blob = re.fullmatch(r"(?:\.\./)+blobs/([0-9a-f]{64})", os.readlink(file.path))
    # The link is made after the download, so a blob that is newer than its link has been edited.
    is_edited = file.status.st_mtime_ns > file.path.lstat().st_mtime_ns
    return blob[1] if blob and not is_edited else None


def _compute(file: WeightFile) -> str:
    started = time.time_ns()
    with file.path.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
        status = os.fstat(content.fileno())
    file.check_unchanged()
    if status.st_size >= MIN_CACHED_BYTES:
        log.info("hashed_weights", file=str(file.path), seconds=round((time.time_ns() - started) / 1e9, 1))
        last_change = max(status.st_mtime_ns, status.st_ctime_ns)
        if EARLIEST_REAL_TIME_NS < last_change < started - SETTLED_NS:
            _remember(file.path, _entry(status, digest))
    return digest


def _entry_path(path: Path) -> Path:
    """One entry for each path, so that a file that is often rewritten does not fill the cache."""
    return cache_root() / "file-hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _entry(status: os.stat_result, digest: str) -> str:
    """The digest, and a checksum of it and of the file's identity. A stale or damaged entry fails the checksum."""
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    checksum = hashlib.sha256(f"{digest} {identity}".encode()).hexdigest()
    return f"{digest} {checksum}\n"


def _recall(file: WeightFile) -> str | None:
    try:
        entry = _entry_path(file.path).read_text("ascii")
    except (OSError, UnicodeError):
        return None
    digest = entry.partition(" ")[0]
    return digest if entry == _entry(file.status, digest) else None


def _remember(path: Path, entry: str) -> None:
    """By a rename, so that a worker that starts at the same time sees all of an entry or none."""
    target = _entry_path(path)
    partial = target.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(entry, "ascii")
        partial.replace(target)
    except OSError as error:
        remedy = "set XDG_CACHE_HOME to a writable folder, or every start hashes the weights"
        log.warning("hash_not_cached", folder=str(target.parent), cause=error.strerror, remedy=remedy)
        with suppress(OSError):
            partial.unlink()
