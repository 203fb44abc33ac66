"""Keeps a load's reads under --lora-dir, whatever its path and the links on the way say."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from worker_svc.adapters import AdapterError


def folder_under(root: Path, path: str) -> Path:
    """The real path. What lies outside gets one answer whether it exists or not."""
    try:
        folder = _resolve_under(root, root / path, repr(path))
        if folder.is_dir():
            return folder
    except (OSError, ValueError):  # A name that is too long, or has a null byte.
        pass
    raise AdapterError(f"{path!r:.300} is not a folder under --lora-dir")


def open_regular(path: Path, root: Path | None) -> BinaryIO:
    """Opens a file that is no FIFO or device, and that lies under `root` if there is one."""
    flags = os.O_RDONLY | os.O_NONBLOCK  # Opening a FIFO would otherwise wait for a writer.
    try:
        descriptor = _open_under(root, path, flags) if root else os.open(path, flags)
    except OSError as error:
        raise AdapterError(f"cannot read {path.name}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise AdapterError(f"{path.name} is not a regular file")
    return os.fdopen(descriptor, "rb")


def _resolve_under(root: Path, path: Path, name: str) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(os.path.realpath(root)):
        raise AdapterError(f"{name:.300} leads outside --lora-dir")
    return real


def _open_under(root: Path, path: Path, flags: int) -> int:
    """Walks the resolved path without following links, so that one which appears after the check leads nowhere."""
    real_root = os.path.realpath(root)
    names = _resolve_under(root, path, path.name).relative_to(real_root).parts
    descriptor = os.open(real_root, flags)
    for name in names:
        parent = descriptor
        try:
            descriptor = os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor
