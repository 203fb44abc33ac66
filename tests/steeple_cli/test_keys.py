"""`steeple keys`, and the file as a gateway reads it."""

import hashlib
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.access.keyring import Keyring
from gateway.settings import GatewaySettings
from steeple import AuthenticationError, PermissionDeniedError
from steeple.common.settings import StartupError
from steeple_cli.commands import cli
from steeple_cli.keys.editing import editing

HASH = "sha256:" + hashlib.sha256(b"key").hexdigest()
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "keys_1.toml"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.toml"


def keys(path, *arguments, fails=False):
    result = CliRunner().invoke(cli, ["keys", *arguments, "--keys", str(path)], catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result


def caller(path, key):
    return Keyring(GatewaySettings(keys=path)).authenticate(key.strip().encode())


def test_a_new_key_is_all_that_is_printed_and_only_its_hash_is_stored(path):
    flags = "--models=a, b", "--weight=3", "--max-concurrent=2", "--tokens-per-minute=99", "--best-priority=-1"
    (key,) = keys(path, "add", "search team", *flags, "--cache-group=g").stdout.splitlines()
    assert tomllib.loads(path.read_text()) == {
        "version": 1,
        "tenants": {
            "search team": {
                "keys": ["sha256:" + hashlib.sha256(key.encode()).hexdigest()],
                "models": ["a", "b"],
                "weight": 3,
                "max_concurrent": 2,
                "tokens_per_minute": 99,
                "best_priority": -1,
                "cache_group": "g",
            }
        },
    }
    assert path.stat().st_mode & 0o777 == 0o600
    assert key not in keys(path, "list").output and not caller(path, key).is_admin


def test_keys_are_rotated_and_tenants_removed_in_place_and_comments_stay(path):
    old = keys(path, "add", "a", "--weight=2")
    other = keys(path, "add", "b.c", "--admin").stdout
    path.write_text("# Ask the platform team first.\n" + path.read_text())
    path.chmod(0o640)
    before = path.stat()
    new = keys(path, "add", "a").stdout
    assert caller(path, old.stdout).tenant == caller(path, new).tenant and caller(path, new).tenant.weight == 2
    old_id = old.stderr.split()[3]
    assert old_id in keys(path, "list").stdout
    keys(path, "remove", "a", "--id", old_id)
    assert caller(path, other).is_admin and caller(path, new)
    keys(path, "remove", "b.c")
    for key in (old.stdout, other):
        with pytest.raises(AuthenticationError):
            caller(path, key)
    assert path.read_text().startswith("# Ask the platform")
    assert (path.stat().st_ino, path.stat().st_mode) == (before.st_ino, before.st_mode)


def test_edits_at_the_same_time_lose_nothing(path):
    def add(name):
        with editing(path, adding=name) as tenants:
            tenants[name]["weight"] = 2

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, "abcdefgh"))
    assert set(tomllib.loads(path.read_text())["tenants"]) == set("abcdefgh")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", ""], "a tenant's name"),
        (["add", "two\nlines"], "a tenant's name"),
        (["add", "a", "--weight=0"], "weight of tenant 'a' must be a number from"),
        (["add", "a", "--weight=nan"], "weight of tenant 'a'"),
        (["add", "a", "--max-concurrent=0"], "above 0"),
        (["add", "a", "--models="], "a list of names"),
        (["remove", "b"], "has no tenant 'b'"),
        (["remove", "a", "--id=1234"], "no key with that id"),
    ],
)
def test_a_bad_command_changes_nothing_and_prints_no_key(path, arguments, cause):
    keys(path, "add", "a")
    before = path.read_bytes()
    result = keys(path, *arguments, fails=True)
    assert cause in result.stderr and not result.stdout and path.read_bytes() == before


@pytest.mark.parametrize(
    "text",
    [
        f'version = 1\n[tenants.a]\nkeys = ["{HASH}"]',
        f'\ufeffversion = 1\r\n\r\n[tenants.a]  # Ours.\r\nkeys = [\r\n  "{HASH}",\r\n]\r\n\r\n',
        f'version = 1\ntenants.a.keys = ["sha256:{HASH[7:].upper()}"]\n',
        f'version = 1\n[tenants]\na = {{ keys = ["{HASH}"] }}\n',
        f'version = 1\ntenants = {{ a = {{ keys = ["{HASH}"] }} }}\n',
    ],
)
def test_a_file_reads_and_grows_however_it_was_saved(path, text):
    path.write_bytes(text.encode())
    assert caller(path, "key").tenant.name == "a"
    added = {name: keys(path, "add", name, "--weight=2").stdout for name in "ab"}
    assert all(caller(path, key).tenant.name == name for name, key in [*added.items(), ("a", "key")])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "line 1: it must begin with version = 1"),
        (b"# Ours.\nversion = 2\n", "line 2: this release reads only version = 1"),
        (b"version = 1\n\n[tenants.a\n", "line 3"),
        (b"version = 1\n[tenants.a]\nsk-secret\n", "line 3"),
        (
            b'version = 1\n[tenants.a]\n\nkeys = [\n "sk-secret",\n]\n',
            "line 4: keys of tenant 'a' must be a list of hashes",
        ),
        (b"version = 1\n[tenants.a]\nweight = 1\n[tenants.b]\nweight = -1\n", "line 5: weight of tenant 'b'"),
        (b'version = 1\n[tenants.a]\nadmin = "false"\n', "line 3: admin of tenant 'a' must be true or false"),
        (b'version = 1\n[tenants.a]\nmodel = ["x"]\n', "line 3: tenant 'a' has a setting that is none of keys, models"),
        (b"version = 1\n\n[tenant.a]\nweight = 1\n", "line 4: only version and"),
        (b"version = 1\n[[tenants]]\nname = 1\n", "each tenant must be a table"),
        (b"version = 1\n[[tenants.a]]\n[tenants]\n[tenants.a.limits]\n", "each tenant must be a table"),
        (b"version = 1\n[tenants]\na = 1\n", "line 3: each tenant must be a table"),
        (
            f'version = 1\ntenants.a.keys = ["{HASH}"]\ntenants.b.keys = ["{HASH}"]'.encode(),
            "line 3: the tenants 'a' and",
        ),
        ("version = 1\n".encode("utf-16"), "line 1: it is not UTF-8"),
        (b"version = " + b"[" * 100_000, "not valid TOML"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_broken_file_stops_a_start_and_an_edit_and_names_its_line(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(StartupError, match=r"keys\.toml") as error:
        caller(path, "key")
    assert cause in str(error.value) and "sk-secret" not in str(error.value)
    if content:
        assert cause in keys(path, "add", "z", fails=True).stderr and path.read_bytes() == content


def test_a_missing_file_stops_a_start_and_one_without_tenants_lets_nobody_in(path):
    with pytest.raises(StartupError, match="No such file"):
        caller(path, "key")
    assert "No such file" in keys(path, "remove", "a", fails=True).stderr and not path.exists()
    path.write_text("version = 1")
    with pytest.raises(AuthenticationError):
        caller(path, "")


def test_a_file_of_version_1_opens_whole():
    search, ops = caller(VERSION_1, "search key"), caller(VERSION_1, "ops key")
    tenant = search.tenant
    assert (tenant.name, tenant.weight, tenant.max_concurrent, tenant.tokens_per_minute) == ("search", 3, 8, 100_000)
    assert (tenant.cache_group, search.models, search.is_admin, ops.is_admin) == (
        "product",
        {"chat", "sql"},
        False,
        True,
    )
    assert [search.priority_for(asked) for asked in (0, 5, 6)] == [5, 5, 6] and ops.priority_for(-9) == -9
    with pytest.raises(PermissionDeniedError, match="which is 5"):
        search.priority_for(4)
