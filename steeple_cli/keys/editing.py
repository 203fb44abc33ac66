"""Changes a keys file, and keeps what people wrote in it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from gateway.access.keys_file import VERSION, KeysFileError, parse

NEW_FILE = f"# Steeple's tenants, and the hashes of their keys.\nversion = {VERSION}\n".encode()


@contextmanager
def explained(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (KeysFileError, TOMLKitError) as error:
        raise click.ClickException(f"{prefix}{error}") from None
    except OSError as error:
        raise click.ClickException(f"{prefix}{error.strerror}") from None


def read_tenants(path: Path) -> dict[str, dict[str, Any]]:
    with explained(f"{path}: "):
        return parse(path.read_bytes())


@contextmanager
def editing(path: Path, adding: str | None = None) -> Iterator[dict[str, Any]]:
    """Gives the tenants to change. The one that it is `adding` is among them, and the file is made if it must be.

    It writes in place, so that the file keeps its owner and mode, and a container that mounts it sees the change.
    """
    flags = os.O_RDWR | (os.O_CREAT if adding else 0)
    with explained(f"{path}: "), open(os.open(path, flags, 0o600), "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        before = file.readall()
        content = before if before.strip() else NEW_FILE
        known = parse(content)
        document = tomlkit.parse(content.decode("utf-8-sig"))
        if adding and adding not in known:
            document = _with_tenant(document, adding)
        yield document.get("tenants", {})
        after = document.as_string().encode()
        if parse(after) != document.unwrap().get("tenants", {}):
            raise KeysFileError("its layout cannot be changed safely; write each tenant as [tenants.NAME]")
        if len(after) > len(before):
            _reserve(file.fileno(), len(before), len(after))
        os.pwrite(file.fileno(), after, 0)
        file.truncate(len(after))
        os.fsync(file.fileno())


def _with_tenant(document: tomlkit.TOMLDocument, name: str) -> tomlkit.TOMLDocument:
    """At the end. tomlkit would put its table among any dotted keys, where it takes in those that follow."""
    if isinstance(tenants := document.get("tenants"), InlineTable):
        tenants[name] = tomlkit.inline_table()
        return document
    return tomlkit.parse(f"{document.as_string().rstrip()}\n\n[tenants.{tomlkit.key(name).as_string()}]\n")


def _reserve(descriptor: int, old_size: int, new_size: int) -> None:
    """Grows the file by blank lines first, so that a full disk leaves what was in it."""
    padding = b"\n" * (new_size - old_size)
    if os.pwrite(descriptor, padding, old_size) < len(padding):
        raise KeysFileError("the disk is full")
