"""Whatever happens to the start cache, a start gets the value that it would have made."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from structlog.testing import capture_logs

from tests.support.stack import ROOT
from worker_svc.host import mapped_pickle, resources, start_cache
from worker_svc.host.start_cache import StartCache

MIB = 1 << 20
WEIGHTS = np.arange(3 * MIB // 4, dtype=np.int32)


class Maker:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return {"odd": np.ones(3, np.uint8), "weights": WEIGHTS.copy(), "empty": np.ones(0), "name": "x"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(start_cache, "_file_system", lambda path: "ext4")
    return tmp_path / "steeple/models"


@pytest.fixture
def cache(folder):
    return StartCache(folder, 10 * MIB)


def was_made(cache, name="model/a"):
    """Also checks the value."""
    make = Maker()
    assert np.array_equal(cache.get(name, make)["weights"], WEIGHTS)
    return make.calls > 0


def files(folder):
    return sorted(path.name for path in folder.glob("*/*") if path.suffix != start_cache.LOCK)


def test_an_entry_is_made_once_and_its_arrays_are_aligned_and_read_only(cache):
    make = Maker()
    for value in cache.get("model/a", make), cache.get("model/a", make):
        weights = value["weights"]
        assert np.array_equal(weights, WEIGHTS) and value["name"] == "x"
        assert weights.ctypes.data % 64 == 0 and not weights.flags.writeable
    assert make.calls == 1


def test_what_was_made_is_freed_before_its_file_is_mapped(cache, monkeypatch):
    made = []
    load = mapped_pickle.load

    def make():
        weights = WEIGHTS.copy()
        made.append(weakref.ref(weights))
        return weights

    monkeypatch.setattr(mapped_pickle, "load", lambda *arguments: (made[0](), load(*arguments)))
    assert cache.get("model/a", make)[0] is None


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:5],
        lambda content: content[: len(content) // 2],
        lambda content: content + b"\0",
        lambda content: bytes(len(content)),
        lambda content: flipped(content, MIB),
        lambda content: flipped(content, -40),
        lambda content: flipped(content, -1),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, folder, damage):
    was_made(cache)
    path = folder / "model/a"
    path.write_bytes(damage(path.read_bytes()))
    with capture_logs() as logs:
        assert was_made(cache)
    assert logs[0]["event"] == "start_cache_entry_ignored"
    assert not was_made(cache)


def test_an_entry_under_another_name_is_a_miss(cache, folder):
    was_made(cache)
    (folder / "model/a").rename(folder / "model/b")
    assert was_made(cache, "model/b")


def test_an_entry_that_no_longer_holds_is_replaced(cache):
    assert [cache.get("model/a", lambda n=n: n, lambda old: old < 5) for n in (9, 3, 4)] == [9, 3, 3]


def test_the_least_recently_used_entry_goes_first(cache, folder):
    for age, name in enumerate(["one/a", "one/b", "two/c"]):
        was_made(cache, name)
        os.utime(folder / name, (age, age))
    assert not was_made(cache, "one/a")
    was_made(cache, "two/d")
    assert files(folder) == ["a", "c", "d"]


def test_a_start_evicts_nothing_that_it_has_used(folder):
    cache = StartCache(folder, 5 * MIB)
    assert [was_made(cache, name) for name in ["model/a", "draft/b"] * 2] == [True, True, False, True]


def test_an_entry_that_the_disk_cannot_take_evicts_nothing(folder, monkeypatch):
    cache = StartCache(folder, 5 * MIB)
    was_made(cache, "old/a")
    os.utime(folder / "old/a", (0, 0))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * MIB))
    assert was_made(cache, "new/b") and files(folder) == ["a"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4 * MIB))
    assert was_made(cache, "new/b") and files(folder) == ["b"]


def test_an_entry_beyond_the_bound_evicts_nothing(folder):
    cache = StartCache(folder, MIB)
    cache.get("model/small", lambda: 1)
    assert was_made(cache) and files(folder) == ["small"]


def test_an_entry_leaves_half_of_the_disks_free_space(cache, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5 * MIB))
    assert was_made(cache) and files(folder) == []


def test_a_disk_that_fills_up_keeps_nothing(cache, folder, monkeypatch):
    def write(self, file, key):
        file.write(bytes(MIB))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(mapped_pickle.Pickled, "write", write)
    with capture_logs() as logs:
        assert was_made(cache) and files(folder) == []
    assert (logs[0]["event"], logs[0]["cause"]) == ("not_cached", "No space left on device")


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.parent.write_text("")
    assert was_made(StartCache(folder, 10 * MIB))


def test_a_read_only_cache_is_still_read(cache, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    was_made(cache)
    for name in "utime", "mkdir", "unlink":
        monkeypatch.setattr(os, name, refuse)
    assert not was_made(cache) and was_made(cache, "model/b")


def test_a_kill_during_a_write_leaves_no_entry_no_lock_and_in_the_end_no_file(cache, folder):
    script = f"""
import os, pathlib
from worker_svc.host import mapped_pickle, start_cache
mapped_pickle.Pickled.write = lambda self, file, key: (file.write(bytes({MIB})), os.kill(os.getpid(), 9))
start_cache.StartCache(pathlib.Path({str(folder)!r}), {MIB}).get("model/a", lambda: 1)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -9
    assert [name.endswith(".partial") for name in files(folder)] == [True]
    assert was_made(cache) and files(folder) == ["a"]


def test_of_two_starts_at_once_one_makes_the_entry(cache, monkeypatch):
    is_making = threading.Event()
    is_waiting = threading.Event()
    monkeypatch.setattr(start_cache.time, "sleep", lambda seconds: is_waiting.set())

    def make_slowly():
        is_making.set()
        assert is_waiting.wait(60)
        return Maker()()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cache.get, "model/a", make_slowly)
        assert is_making.wait(60)
        assert not was_made(cache)
        assert np.array_equal(first.result()["weights"], WEIGHTS)


def test_a_start_that_is_frozen_stops_no_other(cache, folder, monkeypatch):
    monkeypatch.setattr(start_cache, "MAX_WAIT_SECONDS", 0.05)
    with start_cache._locked(folder / "model/0.lock"), start_cache._locked(folder / ".lock"):
        assert was_made(cache)
    assert not was_made(cache)


def test_mapped_arrays_outlive_the_deletion_and_the_replacement_of_their_entry(cache, folder):
    weights = cache.get("model/a", Maker())["weights"]
    cache.get("model/a", lambda: "other", holds=lambda value: False)
    shutil.rmtree(folder)
    assert np.array_equal(weights, WEIGHTS)


def test_a_deletion_during_a_write_only_costs_time(cache, folder, monkeypatch):
    monkeypatch.setattr(mapped_pickle.Pickled, "write", lambda *arguments: shutil.rmtree(folder))
    assert was_made(cache)


def test_an_entry_on_a_networks_file_system_is_copied(folder, monkeypatch):
    monkeypatch.setattr(start_cache, "_file_system", lambda path: "nfs4")
    cache = StartCache(folder, 10 * MIB)
    was_made(cache)
    weights = cache.get("model/a", pytest.fail)["weights"]
    os.truncate(folder / "model/a", 0)  # As fatal to a mapping as another host's deletion.
    assert np.array_equal(weights, WEIGHTS) and not weights.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_weights_count_once_as_memory_in_use(cache, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100 * MIB))
    mapped = [cache.get("model/a", Maker()) for _ in range(2)]
    assert round(resources.available_memory() / MIB) == 97
    mapped.clear()
    assert resources.available_memory() == 100 * MIB


@pytest.mark.parametrize(("group", "expected"), [("ours/child", 37), ("theirs", 40)])
def test_mapped_weights_count_only_against_their_own_cgroups_limit(folder, tmp_path, monkeypatch, group, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100 * MIB))
    contents = {
        "proc/self/cgroup": "0::/ours\n",
        "proc/77/maps": f"100000-400000 r--s 00000000 08:01 5   {folder.resolve()}/model/a\n",
        "sys/fs/cgroup/ours/memory.max": str(40 * MIB),
        f"sys/fs/cgroup/{group}/cgroup.procs": "77\n",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.available_memory(tmp_path) == expected * MIB
