"""Holding adapters from one scheduler to the next, the flags, and the start."""

import shutil
import threading
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import AnnounceRequest
from steeple.v1.worker_pb2 import AdapterLoad, ExecuteRequest
from tests.support.adapters import read_adapter, write_adapter
from tests.support.checkpoints import opened
from worker_svc.adapters.registry import AdapterRegistry
from worker_svc.adapters.startup import StartupAdapters
from worker_svc.encoders.recognition import refuse_generation_flags
from worker_svc.main import _load_generator
from worker_svc.models import cached_checkpoint
from worker_svc.settings import WorkerSettings
from worker_svc.settings.lora import check_lora_flags, lora_modules


def read_name(folder):
    if folder.name == "huge":
        raise MemoryError
    return SimpleNamespace(fingerprint=folder.name)


class Stream:
    def __init__(self, registry):
        self.registry, self.news = registry, SimpleQueue()
        self.listing = [(each.name, each.fingerprint) for each in registry.attach(self.news.put)]

    def send(self, path, fingerprint=""):
        self.registry.apply(ExecuteRequest(adapter_loads=[AdapterLoad(id=7, path=str(path), fingerprint=fingerprint)]))

    def load(self, path, fingerprint=""):
        self.send(path, fingerprint)
        news = self.news.get(timeout=60)
        assert news.id == 7 and not (news.fingerprint and news.error)
        return news.fingerprint or news.error


@pytest.fixture
def root(tmp_path):
    for name in ("root/a", "root/b", "root/huge", "root-beside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "root/out").symlink_to(tmp_path / "root-beside")
    (tmp_path / "root/loop").symlink_to("loop")
    return tmp_path / "root"


def test_adapters_outlive_a_stream_until_they_are_released(root):
    registry = AdapterRegistry(read_name, root)
    registry.add("named", read_name(root / "a"))
    stream = Stream(registry)
    assert [stream.load(path) for path in ("a", root / "b", "a/../b")] == ["a", "b", "b"]
    assert Stream(registry).listing == [("named", "a"), ("", "b")]
    registry.apply(ExecuteRequest(adapter_releases=["a", "b", "unknown"]))
    assert Stream(registry).listing == [("named", "a")] and registry.get("a") and not registry.get("b")


def test_a_load_that_fails_says_why_and_harms_nothing(root):
    stream = Stream(AdapterRegistry(read_name, root))
    for path in ("../root-beside", "../missing", "out", root.parent):
        assert "leads outside --lora-dir" in stream.load(path)
    for path in ("missing", "org/name-on-the-hub", "loop", "a\0", "a" * 5000):
        assert "is not a folder under --lora-dir" in stream.load(path)
    assert "out of memory" in stream.load("huge")
    assert "other weights" in stream.load("a", fingerprint="b")
    assert stream.load("b", fingerprint="b") == "b"
    assert Stream(stream.registry).listing == [("", "b")]
    assert "has no --lora-dir" in Stream(AdapterRegistry()).load("a")


def test_a_load_that_outlasts_its_stream_comes_to_nothing(root):
    began, may_end = threading.Event(), threading.Event()
    registry = AdapterRegistry(lambda folder: began.set() or (may_end.wait(60) and read_name(folder)), root)
    Stream(registry).send("a")
    assert began.wait(60)
    stream = Stream(registry)
    may_end.set()
    assert stream.load("b") == "b"
    assert Stream(registry).listing == [("", "b")]


def test_lora_modules_takes_both_forms_and_a_variables_lines():
    values = ("a=/x=y", '{"name": "b=c", "path": "org/b", "base_model_name": "m"}', "", '{"name": "d",', '"path": "."}')
    assert lora_modules(WorkerSettings(lora_modules=values)) == {"a": "/x=y", "b=c": "org/b", "d": "."}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_modules": ("a=x", "a=x")}, "given twice"),
        ({"lora_modules": ("=x",)}, "is empty"),
        ({"lora_modules": ("a=",)}, "no path"),
        ({"lora_modules": ("x",)}, "takes NAME=PATH"),
        ({"lora_modules": ('{"name": "a"}',)}, "path"),
        ({"lora_modules": ("a\x1bb=x",)}, "control characters"),
        ({"lora_modules": ("a" * 201 + "=x",)}, "more than 200"),
        ({"lora_modules": ("m=x",), "model": "m"}, "the model's own"),
        ({"lora_modules": ("b=x",), "served_model_aliases": "a, b"}, "the model's own"),
        ({"max_loras": 2, "device": "spyre-eager"}, "--max-loras is for --device cpu and cuda"),
    ],
)
def test_a_bad_flag_stops_the_start(options, words):
    with pytest.raises(StartupError, match=words):
        check_lora_flags(WorkerSettings(**options))


def test_a_missing_folder_and_an_encoder_stop_it_too(tiny, tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        check_lora_flags(WorkerSettings(lora_dir=tmp_path / "missing"))
    with pytest.raises(StartupError, match="--lora-dir is for a model that generates"):
        refuse_generation_flags(WorkerSettings(lora_dir=tmp_path))
    with pytest.raises(StartupError, match=r"--lora-modules a=.*no adapter_config\.json"):
        StartupAdapters(WorkerSettings(lora_modules=(f"a={tmp_path}",)), opened(tiny))


def test_a_gpu_sets_aside_what_its_adapters_need(tiny, tmp_path):
    def limits(**options):
        settings = StartupAdapters(WorkerSettings(device="cuda", **options), opened(tiny)).settings
        return settings.max_loras, settings.max_lora_rank

    modules = (f"a={write_adapter(tmp_path, tiny, rank=70)}",)
    assert limits(lora_modules=modules) == (1, 70)
    assert limits(lora_dir=tmp_path) == (4, 64)
    assert limits(lora_modules=modules, lora_dir=tmp_path, max_loras=9) == (9, 70)


def test_a_worker_lists_its_modules_and_they_are_no_part_of_its_model(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(cached_checkpoint, "start_cache_folder", lambda: tmp_path / "cache")
    fingerprint = read_adapter(write_adapter(tmp_path / "a", tiny), tiny).fingerprint
    shutil.copytree(tmp_path / "a", tmp_path / "copy")

    def start(**options):
        hello, settings = AnnounceRequest(), WorkerSettings(model=str(tiny), device="cpu", num_kv_blocks=3, **options)
        return Stream(_load_generator(settings, None, hello)._cache.adapters), hello.model

    _, plain = start()
    for _ in ("cold", "warm"):
        stream, model = start(lora_modules=(f"a={tmp_path / 'a'}",), lora_dir=tmp_path)
        assert (stream.listing, stream.load("copy"), model) == ([("a", fingerprint)], fingerprint, plain)
