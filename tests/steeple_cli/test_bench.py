import json
import subprocess
from random import Random

import pytest

from steeple_cli.bench.load import Trace, figures
from steeple_cli.bench.workloads import STANDARD, Group, Workload, draw_calls
from tests.support.stack import STEEPLE, free_port


def bench(*arguments):
    return subprocess.run([*STEEPLE, "bench", *map(str, arguments)], capture_output=True, text=True, timeout=200)


def test_pauses_are_the_streams_and_first_tokens_the_newcomers():
    traces = [Trace(0, 0, [1, 1.5, 2, 5], 4), Trace(1, 1.5, [4.5], 1, 100), Trace(1, 2, [8], 1)]
    assert figures(traces) == {
        "seconds": 8,
        "output_tokens_per_second": 0.75,
        "prompt_tokens_per_second": 12.5,
        "decode_tokens_per_second": 0.75,
        "ttft_seconds": 4.5,
        "itl_seconds": 0.5,
        "longest_pause_seconds": 3,
    }


def test_the_calls_of_a_workload():
    prefix, calls = draw_calls(STANDARD["prefix"], 1000, Random(0))
    assert len(prefix) == 2048 and {(call.prompt[:2048] == prefix, len(call.prompt)) for call in calls} == {
        (True, 2080)
    }
    assert [call.arrival for call in draw_calls(STANDARD["stall"], 1000, Random(0))[1]] == [0, 0, 0, 0, 1.5, 2]
    _, calls = draw_calls(Workload("", (Group(2000, 1, 1),), (), rate=50), 1000, Random(0))
    assert calls[-1].arrival == pytest.approx(40, rel=0.1)


def test_two_servers_take_turns_and_the_runs_are_saved(fake_server, tmp_path):
    servers = f"web={fake_server.gateway.url}/v1", f"rpc=grpc://{fake_server.gateway.address}"
    shape = "--num-requests=3", "--input-len=300", "--output-len=7", "--rate=100", "--concurrency=2"
    result = bench(*servers, *shape, "--runs=2", "--output", tmp_path / "out.json")
    assert result.returncode == 0 and "web / rpc" in result.stdout and "longest pause" in result.stdout
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["schema_version"] == 1 and [run["server"] for run in saved["runs"]] == ["web", "rpc", "rpc", "web"]
    assert {(r["num_tokens"], len(r["chunks"])) for run in saved["runs"] for r in run["requests"]} == {(7, 7)}


def test_a_failure_names_the_server_and_the_cause(fake_server):
    dead = f"http://127.0.0.1:{free_port()}"
    for arguments, cause in [
        ([dead], dead),
        (["localhost:1"], "http://"),
        ([fake_server.gateway.url, "-w", "solo"], "HTTP 400"),
    ]:
        result = bench(*arguments)
        assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
