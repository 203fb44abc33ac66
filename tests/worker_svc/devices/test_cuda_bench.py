"""`steeple bench-gpu`, with a tiny shape on the CPU."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner

from benchmarks.gpu_check.shapes import GPT_OSS_20B, GRANITE_4_H_MICRO, QWEN3_5_9B
from steeple_cli.bench.floors import Floors, measure_floors
from steeple_cli.bench.gpu import GRANITE_8B
from steeple_cli.bench.gpu_runs import SAMPLINGS, full_batch_gaps
from steeple_cli.bench.load import Trace
from steeple_cli.bench.workloads import Group
from steeple_cli.commands import cli
from tests.support.stack import as_flags
from worker_svc.settings import WorkerSettings


def bench(*arguments, **options):
    return CliRunner().invoke(cli, ["bench-gpu", *arguments, *as_flags(options)], catch_exceptions=False)


def test_it_starts_a_server_and_prints_each_figure_beside_its_floor(tmp_path):
    small = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 500}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((GRANITE_8B / "config.json").read_text()) | small))
    options = {"input_len": 100, "output_len": 60, "num_requests": 3, "concurrency": 2, "output": tmp_path / "out"}
    done = bench("--batch-size=1", "--batch-size=3", device="cpu", shape=tmp_path, long_prompt_len=600, **options)
    assert done.exit_code == 0, done.stderr
    saved, lines = json.loads(options["output"].read_text()), done.stdout.splitlines()
    assert saved["schema_version"] == 1
    assert [entry["batch_size"] for entry in saved["decode"]] == [1, 3]
    for entry, line in zip(saved["decode"], lines[1:3], strict=True):
        assert entry["seconds"] > entry["floor_seconds"] > 0 and 70 < entry["context"] < 130
        assert f"{entry['seconds'] / entry['floor_seconds']:.2f} x the floor" in line
        assert entry["sampled_seconds"].keys() == SAMPLINGS.keys()
    assert f"{saved['throughput']['tokens_per_second']:.0f} tokens/s" in lines[3]
    assert f"600 tokens: TTFT {saved['long_prompt']['alone_seconds']:.2f} s alone" in lines[4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--device cuda cannot be used"),
        ({"input_len": 100}, "--input-len must exceed"),
        ({"device": "cpu", "shape": "/no/such/folder"}, "is not a folder"),
    ],
)
def test_what_stops_it_is_named(options, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = bench(**options)
    assert done.exit_code and message in done.stderr


def test_the_floors_of_granite_8b(tmp_path, monkeypatch):
    shutil.copy(GRANITE_8B / "config.json", tmp_path)
    monkeypatch.setattr("steeple_cli.bench.floors._rates", lambda *_: (4.25e12, 600e12))
    floors = measure_floors(WorkerSettings(model=str(tmp_path), load_format="dummy", device="cpu"))
    assert [round(floors.decode_seconds(size, 1024) * 1e3, 1) for size in (1, 32, 128)] == [3.9, 5.1, 8.9]


def test_the_floors_of_gpt_oss_count_only_chosen_experts_and_what_windows_see(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B))
    monkeypatch.setattr("steeple_cli.bench.floors._rates", lambda *_: (1, 1))
    floors = measure_floors(WorkerSettings(model=str(tmp_path), load_format="dummy", device="cpu"))
    # The experts have 19.11 billion parameters, and a token chooses an eighth. Attention has 0.64, and the head 0.58.
    assert floors.decode_seconds(1, 0) == pytest.approx(19.11e9 / 8 * 17 / 32 + 1.22e9 * 2, rel=0.002)
    assert floors.decode_seconds(500, 0) == pytest.approx(19.11e9 * 17 / 32 + 1.22e9 * 2, rel=0.002)
    assert floors.run_seconds(Group(1, 1, 1), 1) / 2 == pytest.approx(19.11e9 / 8 + 0.64e9, rel=0.002)
    assert floors.decode_seconds(1, 1000) - floors.decode_seconds(1, 0) == 12 * (1000 + 128) * 2 * 8 * 64 * 2


@pytest.mark.parametrize(
    ("config", "parameters", "kv_elements", "state_elements"),
    [
        # Its 8.95 billion include an embedding of 1.02, which a step does not read.
        (QWEN3_5_9B, 7.93e9, 8 * 2 * 4 * 256, 24 * (32 * 128 * 128 + 3 * 8256)),
        (GRANITE_4_H_MICRO, 3.19e9, 4 * 2 * 8 * 64, 36 * (64 * 64 * 128 + 3 * 4416)),
    ],
    ids=["qwen3.5", "granite-4-h"],
)
def test_the_floors_of_a_hybrid_read_and_write_each_state(
    config, parameters, kv_elements, state_elements, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("steeple_cli.bench.floors._rates", lambda *_: (1, 1))
    floors = measure_floors(WorkerSettings(model=str(tmp_path), load_format="dummy", device="cpu"))
    weights = floors.decode_seconds(0, 0)
    assert weights == pytest.approx(parameters * 2, rel=0.002)
    assert floors.decode_seconds(3, 1000) - weights == 3 * (1000 * kv_elements * 2 + 2 * state_elements * 4)


def test_a_runs_floor_counts_its_products_and_its_last_smaller_wave():
    floors = Floors("card", 10, 100, layer_parameters=40, head_parameters=10, kv_bytes_per_token=2)
    # 5 x 8 prompt tokens at 80 operations each, and 3 decode steps for each of 2, 2 and 1 requests.
    assert floors.run_seconds(Group(5, 8, 4), 2) == pytest.approx(32 + 3 * (14 + 14 + 12))


def test_only_steps_of_the_full_batch_are_timed():
    traces = [Trace(0, 0, [1, 5, 7, 10], 4), Trace(0, 0, [5, 7, 10, 11], 4)]
    assert full_batch_gaps(traces) == [(2, 2), (3, 3), (1, 2), (2, 3)]
