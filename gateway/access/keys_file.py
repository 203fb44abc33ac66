"""The keys file, which `steeple keys` writes and people may edit. docs/tenants.md describes it."""

import hashlib
import tomllib
import uuid
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

VERSION = 1
_NAME = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]{1,200}\Z")]
_INT32 = 2**31
NAME_RULE = "1 to 200 characters on one line"
# Each setting of a tenant: its type, and that in words. A message never quotes a value, which could be a key.
_SETTINGS: dict[str, tuple[Any, str]] = {
    "keys": (
        list[Annotated[str, Meta(pattern=r"\Asha256:[0-9a-fA-F]{64}\Z")]],
        'a list of hashes, each "sha256:" and 64 hex digits, and not the keys themselves',
    ),
    "models": (list[Annotated[str, Meta(min_length=1)]], "a list of names"),
    "weight": (Annotated[float, Meta(ge=0.001, le=1e6)], "a number from 0.001 to 1000000"),
    "max_concurrent": (Annotated[int, Meta(ge=1, lt=_INT32)], "a whole number above 0"),
    "tokens_per_minute": (Annotated[int, Meta(ge=1, lt=2**53)], "a whole number above 0"),
    "best_priority": (Annotated[int, Meta(ge=-_INT32, lt=_INT32)], "a whole number of 32 bits"),
    "cache_group": (_NAME, f"a name of {NAME_RULE}"),
    "admin": (bool, "true or false"),
}

# Where something is in the file: the keys that lead to it.
Place = tuple[str, ...]


class KeysFileError(Exception):
    pass


def hash_of(key: bytes) -> str:
    """A key is random and long, so a slow hash would add nothing."""
    return f"sha256:{hashlib.sha256(key).hexdigest()}"


def parse(data: bytes) -> dict[str, dict[str, Any]]:
    """Each tenant's settings, by its name."""
    try:
        text = data.decode("utf-8-sig")
        content = tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise KeysFileError(f"line {line}: it is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise KeysFileError(f"it is not valid TOML: {error}") from None
    if "version" not in content:
        raise KeysFileError(f"line 1: it must begin with version = {VERSION}")
    for place, problem in _problems(content):
        raise _error_at(text, place, problem)
    tenants: dict[str, dict[str, Any]] = content.get("tenants", {})
    return tenants


def check_tenant(name: str, settings: dict[str, Any]) -> None:
    for _, problem in _tenant_problems(name, settings):
        raise KeysFileError(problem)


def _problems(content: dict[str, Any]) -> Iterator[tuple[Place, str]]:
    if type(content["version"]) is not int or content["version"] != VERSION:
        yield ("version",), f"this release reads only version = {VERSION}"
    for key in content.keys() - {"version", "tenants"}:
        yield (key,), "only version and [tenants.NAME] belong at the top"
    tenants = content.get("tenants", {})
    if not isinstance(tenants, dict):
        yield ("tenants",), "each tenant must be a table, as [tenants.NAME]"
        return
    owners: dict[str, str] = {}
    for name, settings in tenants.items():
        yield from _tenant_problems(name, settings)
        for key_hash in settings.get("keys", ()):
            if (owner := owners.setdefault(key_hash.lower(), name)) != name:
                yield ("tenants", name, "keys"), f"the tenants {owner!r} and {name!r} have the same key"


def _tenant_problems(name: str, settings: object) -> Iterator[tuple[Place, str]]:
    if not _fits(name, _NAME):
        yield ("tenants", name), f"a tenant's name must have {NAME_RULE}"
    if not isinstance(settings, dict):
        yield ("tenants", name), "each tenant must be a table, as [tenants.NAME]"
        return
    for key, value in settings.items():
        if key not in _SETTINGS:
            yield ("tenants", name, key), f"tenant {name!r} has a setting that is none of {', '.join(_SETTINGS)}"
        elif not _fits(value, _SETTINGS[key][0]):
            yield ("tenants", name, key), f"{key} of tenant {name!r} must be {_SETTINGS[key][1]}"


def _fits(value: object, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def _error_at(text: str, place: Place, problem: str) -> KeysFileError:
    try:
        return KeysFileError(f"line {_line_of(text, place)}: {problem}")
    except Exception:  # tomlkit fails on some valid layouts, which must not end a gateway that is reloading.
        return KeysFileError(problem)


def _line_of(text: str, place: Place) -> int:
    """No TOML parser keeps positions, but tomlkit keeps the layout, so a mark put in that place shows its line."""
    import tomlkit

    document = tomlkit.parse(text)
    mark = uuid.uuid4().hex
    parent: Any = document
    *path, last = place
    for key in path:
        parent = parent[key]
    # A value in a table's place would move, so the mark goes on the first value in it.
    while isinstance(parent[last], dict) and parent[last]:
        parent = parent[last]
        last = next(iter(parent))
    if isinstance(parent[last], dict):
        parent[last][mark] = 0
    else:
        parent[last] = mark
    return document.as_string().partition(mark)[0].count("\n") + 1
