"""`steeple bench-gpu`, with a tiny shape on the CPU."""

import json

import pytest
import torch
from click.testing import CliRunner

from benchmarks.gpu_check.shapes import GPT_OSS_20B, GRANITE_4_H_MICRO, QWEN3_5_9B, QWEN3_30B_A3B
from steeple_cli.bench.floors import Floors, measure_floors
from steeple_cli.bench.gpu import GRANITE_8B
from steeple_cli.bench.gpu_runs import SAMPLINGS, full_batch_gaps
from steeple_cli.bench.load import Trace
from steeple_cli.bench.workloads import Group
from steeple_cli.commands import cli
from tests.support.stack import as_flags
from worker_svc.settings import WorkerSettings

# What the first release saved.
FIRST_KEYS = {"hardware", "bytes_per_second", "flops_per_second", "layer_parameters", "head_parameters"}
FIRST_KEYS |= {"kv_bytes_per_token", "bytes_per_parameter", "decode", "throughput", "long_prompt"}


def bench(**options):
    return CliRunner().invoke(cli, ["bench-gpu", *as_flags(options)], catch_exceptions=False)


def test_it_starts_a_server_and_prints_each_figure_beside_its_floor(tmp_path):
    small = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 500}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((GRANITE_8B / "config.json").read_text()) | small))
    options = {"input_len": 100, "output_len": 60, "num_requests": 3, "concurrency": 2, "output": tmp_path / "out"}
    options |= {"batch_size": [1, 3], "long_prompt_len": 600, "prefill_len": 70}
    done = bench(device="cpu", shape=tmp_path, **options)
    assert done.exit_code == 0, done.stderr
    saved, lines = json.loads(options["output"].read_text()), done.stdout.splitlines()
    assert saved["schema_version"] == 1 and saved.keys() >= FIRST_KEYS
    assert [entry["batch_size"] for entry in saved["decode"]] == [1, 3]
    for entry, line in zip(saved["decode"], lines[1:3], strict=True):
        assert entry["seconds"] > entry["floor_seconds"] > 0 and 70 < entry["context"] < 130
        assert f"{entry['seconds'] / entry['floor_seconds']:.2f} x the floor" in line
        assert entry["sampled_seconds"].keys() == SAMPLINGS.keys()
    assert f"{saved['throughput']['tokens_per_second']:.0f} tokens/s" in lines[3]
    assert f"600 tokens: TTFT {saved['long_prompt']['alone_seconds']:.2f} s alone" in lines[4]
    assert f"70 tokens: TTFT {saved['prefill'][0]['seconds'] * 1e3:.1f} ms" in lines[5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--device cuda cannot be used"),
        ({"input_len": 100}, "--input-len must exceed"),
        ({"device": "cpu", "shape": "/no/such/folder"}, "is not a folder"),
        ({"device": "cpu", "tensor_parallel_size": 3}, "the sizes that do are 1, 2, 4"),
    ],
)
def test_what_stops_it_is_named(options, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = bench(**options)
    assert done.exit_code and message in done.stderr


@pytest.fixture
def floors_of(tmp_path, monkeypatch):
    """At one byte and one operation a second."""
    monkeypatch.setattr("steeple_cli.bench.floors._rates", lambda *_: (1, 1))

    def floors(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return measure_floors(WorkerSettings(model=str(tmp_path), load_format="dummy", device="cpu", **options))

    return floors


@pytest.mark.parametrize(
    ("options", "weight_bytes", "kv_bytes"),
    [
        # Its layers have 7.97 billion parameters, and its head 0.2. A token has 640 keys and values of 128 elements.
        ({}, 8.17e9 * 2, 640 * 256),
        ({"quantization": "int4"}, 7.97e9 * 4.5 / 8 + 0.2e9 * 6.5 / 8, 640 * 256),
        ({"quantization": "fp8"}, 7.97e9 + 0.2e9 * 2, 640 * 256),
        ({"kv_cache_dtype": "fp8"}, 8.17e9 * 2, 640 * 132),
        ({"tensor_parallel_size": 2}, 8.17e9, 320 * 256),
    ],
    ids=str,
)
def test_the_floors_of_granite_8b(floors_of, options, weight_bytes, kv_bytes):
    floors = floors_of(json.loads((GRANITE_8B / "config.json").read_text()), **options)
    assert floors.decode_seconds(1, 0) == pytest.approx(weight_bytes, rel=0.002)
    assert floors.decode_seconds(32, 1024) - floors.decode_seconds(1, 0) == pytest.approx(32 * 1024 * kv_bytes)


def test_the_shape_of_qwen3_30b_a3b_has_the_parameters_that_its_name_says(floors_of):
    floors = floors_of(QWEN3_30B_A3B)
    embedding = floors.head_parameters
    assert floors.decode_seconds(1, 0) / 2 + embedding == pytest.approx(3.35e9, rel=0.01)
    assert floors.decode_seconds(500, 0) / 2 + embedding == pytest.approx(30.5e9, rel=0.01)


def test_the_floors_of_gpt_oss_count_only_chosen_experts_and_what_windows_see(floors_of):
    floors = floors_of(GPT_OSS_20B)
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
def test_the_floors_of_a_hybrid_read_and_write_each_state(floors_of, config, parameters, kv_elements, state_elements):
    floors = floors_of(config)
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


def test_a_burst_counts_only_with_the_wait_for_it():
    assert full_batch_gaps([Trace(0, 0, [1, 1, 1, 7, 7, 7, 9], 7)]) == [(3, 2), (4, 2), (5, 2), (6, 2)]
    assert full_batch_gaps([Trace(0, 0, [1, 7, 7, 7], 4), Trace(0, 0, [7, 7, 7, 9], 4)]) == []
