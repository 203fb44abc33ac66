"""A warm start opens no checkpoint, and gives the bits that a cold one does from the files as they are now."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import AnnounceRequest, TimedStep
from tests.support.checkpoints import ids, write_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.hub import publish
from tests.support.stack import ROOT
from tests.worker_svc.weights.test_quantized_experts import write_mxfp4
from worker_svc.devices import choice, warm_start
from worker_svc.devices.cpu import CpuDevice, use_tuned_kernels
from worker_svc.devices.timing import lone_row
from worker_svc.main import _load_generator
from worker_svc.models import cached_checkpoint
from worker_svc.models.decoder import Decoder
from worker_svc.models.spec import Shard
from worker_svc.settings import WorkerSettings
from worker_svc.settings.speculative_config import speculative_config

pytestmark = pytest.mark.skipif(not use_tuned_kernels("auto"), reason="only the tuned kernels have a start cache")


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a worker as far as its announcement, with a start cache of its own."""
    monkeypatch.setattr(cached_checkpoint, "start_cache_folder", lambda: tmp_path / "cache/steeple/models")
    opened = []
    devices = []
    open_checkpoint = cached_checkpoint.open_checkpoint
    open_device = choice.open_device
    monkeypatch.setattr(cached_checkpoint, "open_checkpoint", lambda s: opened.append(s) or open_checkpoint(s))
    monkeypatch.setattr(choice, "open_device", lambda *given: devices.append(open_device(*given)) or devices[-1])

    def start(model, **options):
        opened.clear()
        devices.clear()
        settings = WorkerSettings(model=str(model), device="cpu", **{"num_kv_blocks": 3} | options)
        hello = AnnounceRequest()
        _load_generator(settings, speculative_config(settings), hello)
        logits = devices[0].forward(lone_row(ids(20))).numpy().tobytes()
        return SimpleNamespace(is_warm=not opened, result=(hello.model, hello.limits, logits), hello=hello)

    return start


def change_a_weight(folder, rows=7):
    """It keeps the file's size and its mtime."""
    path = folder / "model.safetensors"
    status = path.stat()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"][rows] = 0
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


@pytest.mark.parametrize("kind", ["floats", "rounded", "gguf", "hub", "draft", "mxfp4", "gemma-4-moe"])
def test_a_warm_start_is_a_cold_one_to_the_bit(start, folder, tmp_path, monkeypatch, kind):
    model = {"gguf": tmp_path / "a.gguf", "hub": "owner/name"}.get(kind, folder)
    options = {"rounded": {"quantization": "int8"}, "draft": {"draft_model": str(folder)}}.get(kind, {})
    if kind == "gguf":
        write_gguf(write_checkpoint(tmp_path / "wide", intermediate_size=128), model, "Q8_0")
    if kind == "mxfp4":
        model = tmp_path / kind
        write_mxfp4(write_checkpoint(tmp_path / "floats", "gpt-oss"), model)
    if kind == "gemma-4-moe":
        model = write_checkpoint(tmp_path / kind, kind)
    if kind == "hub":
        publish(folder, monkeypatch)
    cold = start(model, **options)
    warm = start(model, **options)
    assert warm.is_warm and not cold.is_warm
    assert warm.result == cold.result == start(model, start_cache_size=0, **options).result


def test_a_warm_start_imports_no_transformers(start, folder, tmp_path):
    start(folder)
    script = f"""
import pathlib, sys
from worker_svc import main
from worker_svc.models import cached_checkpoint
cached_checkpoint.start_cache_folder = lambda: pathlib.Path({str(tmp_path / "cache/steeple/models")!r})
main._load_generator(main.WorkerSettings(model={str(folder)!r}, device="cpu"), None, main.AnnounceRequest())
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_ranks_pack_their_shards_side_by_side(start, folder):
    checkpoint = warm_start.open_model(WorkerSettings(model=str(folder), device="cpu"))
    shards = [checkpoint.sharded(Shard(rank, 2)) for rank in range(2)]
    both_are_packing = threading.Barrier(2, timeout=20)

    def pack(opened):
        both_are_packing.wait()
        return opened.shard

    with ThreadPoolExecutor(2) as pool:
        packed = list(pool.map(lambda shard: shard.derive("weights", (), pack), shards))
    assert packed == [Shard(0, 2), Shard(1, 2)]


def edit(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


@pytest.mark.parametrize(
    "change",
    [
        change_a_weight,
        edit("config.json", '"rms_norm_eps": ', '"rms_norm_eps": 9'),
        lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    ],
)
def test_a_changed_file_is_never_served_as_it_was(start, folder, change):
    before = start(folder)
    change(folder)
    assert before.result != start(folder).result == start(folder, start_cache_size=0).result


def test_weights_that_change_while_they_are_packed_are_not_kept(start, folder, tmp_path, monkeypatch):
    pack = Decoder.__init__
    monkeypatch.setattr(Decoder, "__init__", lambda *arguments: change_a_weight(folder) or pack(*arguments))
    with pytest.raises(StartupError, match="changed while it was being loaded"):
        start(folder)
    assert not list(tmp_path.glob("cache/**/weights-*"))


@pytest.mark.parametrize(
    ("options", "is_warm"),
    [
        ({"dtype": "float32"}, False),
        ({"quantization": "int8"}, False),
        ({"max_model_len": 100}, False),
        ({"kv_cache_dtype": "float16", "served_model_name": "other", "num_kv_blocks": 4}, True),
    ],
)
def test_only_the_settings_that_shape_the_weights_are_in_their_key(start, folder, options, is_warm):
    start(folder)
    second = start(folder, **options)
    assert second.is_warm == is_warm
    assert second.result == start(folder, start_cache_size=0, **options).result


@pytest.mark.parametrize(("module", "name"), [(cached_checkpoint, "code_version"), (warm_start, "_processor")])
def test_other_code_and_another_processor_start_cold(start, folder, monkeypatch, module, name):
    start(folder)
    monkeypatch.setattr(module, name, lambda: "another")
    assert not start(folder).is_warm


def test_a_warm_start_runs_the_probe(start, folder):
    change_a_weight(folder, rows=slice(None))
    for _ in range(2):
        with pytest.raises(StartupError, match="failed its probe"):
            start(folder)


def test_step_costs_are_kept_unless_a_busy_host_measured_them(start, folder, monkeypatch):
    def cost_after_a_start(seconds_now):
        steps = [TimedStep(num_tokens=size, seconds=size * seconds_now) for size in (1, 32)]
        monkeypatch.setattr(CpuDevice, "warm_up", lambda self: steps)
        monkeypatch.setattr(warm_start, "time_steps", lambda device, sizes: steps[:1])
        return start(folder).hello.timed_steps[0].seconds

    assert [cost_after_a_start(seconds) for seconds in (4, 1, 2, 0.875)] == [4, 1, 1, 1]


@pytest.mark.parametrize("options", [{"start_cache_size": 0}, {"cpu_kernels": "portable"}, {"load_format": "dummy"}])
def test_some_starts_store_nothing(start, folder, tmp_path, options):
    start(folder, **options)
    assert not (tmp_path / "cache").exists()
