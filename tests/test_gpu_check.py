"""`python -m benchmarks.gpu_check`, with made-up figures in place of its processes."""

import json
import re
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import runs
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.parts import PARTS
from steeple_cli.bench.gpu import bench_gpu
from tests.support.stack import ROOT

RUNS = [run for part in PARTS.values() for run in part.runs]


class Machine:
    """Its floors are 1 s. Every speed is exactly at its limit, times what `slowdowns` has for that run and size."""

    def __init__(self):
        self.num_gpus = 1
        self.slowdowns = {}
        self.broken = None
        self.commands = []

    def run_module(self, *arguments, variables=None):
        self.commands.append(arguments)
        if self.broken in arguments:
            return {"passed": False, "output": "the cause"}
        if "bench-gpu" in arguments:
            flags = bench_gpu.make_context("bench-gpu", list(arguments[2:])).params
            flags["output"].write_text(json.dumps(self.figures(**flags)))
        return {"passed": True, "output": ""}

    def figures(self, shape, quantization, batch_sizes, prefill_lens, **_):
        kind = "experts" if shape else quantization or "bfloat16"

        def seconds(size):
            limits = {"bfloat16": 1.2, "fp8": 1.35, "experts": 1.6, "int4": 1.2 * (0.5 if size == 1 else 1.1)}
            return limits[kind] * self.slowdowns.get((kind, size), 1)

        def step(size):
            sampled = {"cheap": seconds(size), "costly": seconds(size) * self.slowdowns.get(("sampling", size), 1)}
            return {"batch_size": size, "seconds": seconds(size), "floor_seconds": 1, "sampled_seconds": sampled}

        return {
            "decode": list(map(step, batch_sizes)),
            "prefill": [{"length": length, "seconds": seconds(length)} for length in prefill_lens],
            "long_prompt": {"alone_seconds": 2, "beside_seconds": 3 * self.slowdowns.get("long prompt", 1)},
        }


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs, "run_module", machine.run_module)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: machine.num_gpus)
    return machine


def saved():
    return json.loads(Path("gpu_check.json").read_text())


def failures(*arguments):
    status = main(arguments)
    failed = [name for name, passed in saved()["checks"].items() if not passed]
    assert status == bool(failed)
    return failed


@pytest.mark.parametrize(("num_gpus", "skipped"), [(1, ["tensor-parallel"]), (2, [])])
def test_speeds_at_their_limits_pass_and_nothing_runs_twice(machine, num_gpus, skipped):
    machine.num_gpus = num_gpus
    assert failures() == []
    assert list(saved()["skipped"]) == skipped
    assert len(machine.commands) == len({id(run) for run in RUNS}) - 2 * len(skipped)


@pytest.mark.parametrize(
    ("part", "slow", "check"),
    [
        *(("bfloat16-speed", ("bfloat16", size), f"batch {size} over its floor") for size in (1, 32)),
        *(("fp8-speed", ("fp8", size), f"batch {size} over its floor") for size in (1, 32)),
        *(("experts-speed", ("experts", size), f"batch {size} over its floor") for size in (1, 32)),
        *(("int4-speed", ("int4", size), f"batch {size} over bfloat16") for size in (1, 32, 128, 256)),
        ("int4-timed-speed", ("int4", 2048), "a prefill of 2048 over bfloat16"),
        ("bfloat16-speed", "long prompt", "a long prompt beside streams over alone"),
    ],
)
def test_a_speed_just_past_its_limit_fails_that_check_alone(machine, part, slow, check):
    machine.slowdowns[slow] = 1.001
    assert failures("--part", part) == [f"{part}: {check}"]


def test_the_costliest_sampling_is_judged(machine):
    machine.slowdowns["sampling", 32] = 1.11
    assert failures("--part=bfloat16-speed") == ["bfloat16-speed: batch 32 sampled over greedy"]


def test_a_flag_replaces_a_runs_own_and_what_was_not_measured_fails(machine, capsys):
    assert failures("--part=experts-speed", "--batch-size=1") == ["experts-speed: batch 32 over its floor"]
    assert "FAILED experts-speed: batch 32 over its floor (not measured, at most 1.6)" in capsys.readouterr().out


def test_a_flags_value_is_not_taken_for_the_results_path(machine):
    assert failures("--part", "experts-speed", "--batch-size", "1", "--speculate", "--batch-size", "32") == []
    assert sorted(saved()["options"]["bench_flags"]) == ["--batch-size=1", "--batch-size=32", "--speculate"]


def test_a_run_that_fails_is_not_judged_and_the_next_part_still_runs(machine):
    machine.broken = "--quantization=int4"
    assert failures("--part=int4-speed", "--part=matmuls") == ["int4-speed: int4"]
    assert saved()["runs"]["int4"]["output"] == "the cause"
    assert machine.commands[-1] == ("benchmarks.gpu_matmuls",)


@pytest.mark.parametrize(("num_gpus", "device"), [(0, "cuda"), (1, "cpu")])
def test_nothing_passes_without_a_gpu(machine, num_gpus, device):
    machine.num_gpus = num_gpus
    assert failures("gpu_check.json", "--part=kernels", "--device", device) == ["has a GPU"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [("--part=all", "invalid choice"), ("--input-length=9", "No such option"), ("no/folder.json", "No such file")],
)
def test_a_bad_argument_stops_it_before_any_run(machine, capsys, argument, message):
    with pytest.raises(SystemExit):
        main([argument])
    assert message in capsys.readouterr().err and not machine.commands


def test_every_test_for_a_gpu_is_in_a_part():
    marked = {
        path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"pytest\.mark\.triton", path.read_text())
    }
    assert marked <= {ROOT / run.path for run in RUNS if isinstance(run, runs.KernelTests)}
    words = {run.word for run in RUNS if isinstance(run, runs.ServerTests)}
    names = re.findall(r"^def (test_\w+)", (ROOT / runs.SERVER_TESTS).read_text(), re.MULTILINE)
    assert {next((word for word in words if word in name), name) for name in names} == words
