"""The keys that a gateway takes: those of --api-key, and those of a --keys file, which it keeps reading."""

import asyncio
from pathlib import Path
from typing import Any

import structlog

from gateway.access.caller import ANYONE, Caller
from gateway.access.keys_file import KeysFileError, hash_of, parse
from gateway.settings import GatewaySettings
from steeple.common.settings import StartupError
from steeple.errors import AuthenticationError
from steeple.v1.scheduler_pb2 import Tenant

log = structlog.get_logger()

POLL_SECONDS = 0.5


class Keyring:
    def __init__(self, settings: GatewaySettings) -> None:
        self._path = settings.keys
        self._admins = {hash_of(key.encode()): Caller() for key in settings.api_key if key}
        self._tenants: dict[str, Caller] = {}
        self._content: bytes | str = b""
        if self._path:
            try:
                self._load(_read(self._path))
            except KeysFileError as error:
                raise StartupError(f"cannot use the keys file {self._path}: {error}") from None

    @property
    def has_keys(self) -> bool:
        return bool(self._path or self._admins)

    def authenticate(self, *keys: bytes) -> Caller:
        """Takes the first that is known. They are looked up by their hashes, so the time taken tells nothing."""
        if not self.has_keys:
            return ANYONE
        for key_hash in map(hash_of, filter(None, keys)):
            if caller := self._admins.get(key_hash) or self._tenants.get(key_hash):
                return caller
        raise AuthenticationError("the API key is missing or wrong")

    async def follow_file(self) -> None:
        """Goes by the content, since a mounted secret changes through links. A half-saved file must not count."""
        if self._path is None:
            return await asyncio.Future()
        before = self._content
        while True:
            await asyncio.sleep(POLL_SECONDS)
            content = await asyncio.to_thread(_read, self._path)
            if content == before != self._content:
                try:
                    await asyncio.to_thread(self._load, content)
                except KeysFileError as error:
                    log.error("keys_file_ignored", file=str(self._path), cause=str(error))
            before = content

    def _load(self, content: bytes | str) -> None:
        self._content = content
        if isinstance(content, str):
            raise KeysFileError(content)
        tenants = parse(content)
        self._tenants = {
            key_hash.lower(): _caller(name, settings)
            for name, settings in tenants.items()
            for key_hash in settings.get("keys", ())
        }
        log.info("keys_loaded", file=str(self._path), num_tenants=len(tenants), num_keys=len(self._tenants))


def _read(path: Path) -> bytes | str:
    """The file, or why it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        return error.strerror or str(error)


def _caller(name: str, settings: dict[str, Any]) -> Caller:
    for_scheduler = {key: value for key, value in settings.items() if key in Tenant.DESCRIPTOR.fields_by_name}
    for_scheduler.setdefault("weight", 1)
    return Caller(
        Tenant(name=name, **for_scheduler),
        frozenset(settings["models"]) if "models" in settings else None,
        settings.get("best_priority"),
        settings.get("admin", False),
    )
