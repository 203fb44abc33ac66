"""The kinds of process that a part consists of. Each gives a result with `passed` and `output`."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

SERVER_TESTS = "tests/e2e/test_gpu.py"
# Names the device for those tests, which are skipped without it.
DEVICE_VARIABLE = "GPU_CHECK_DEVICE"

Result = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """From the command line."""

    device: str
    bench_flags: Sequence[str]


@dataclass(frozen=True)
class Script:
    module: str

    @property
    def name(self) -> str:
        return self.module

    def run(self, options: Options) -> Result:
        return run_module(self.module)


@dataclass(frozen=True)
class KernelTests:
    """The tests of one file in tests/worker_svc/ that run in Triton's interpreter where there is no GPU."""

    file: str

    @property
    def name(self) -> str:
        return self.file

    @property
    def path(self) -> str:
        return f"tests/worker_svc/{self.file}"

    def run(self, options: Options) -> Result:
        return run_module("pytest", "-q", "-m", "triton", self.path)


@dataclass(frozen=True)
class ServerTests:
    """The tests of real workers whose names have this word."""

    word: str

    @property
    def name(self) -> str:
        return f"servers with {self.word}"

    def run(self, options: Options) -> Result:
        return run_module("pytest", "-q", "-k", self.word, SERVER_TESTS, variables={DEVICE_VARIABLE: options.device})


@dataclass(frozen=True)
class Bench:
    """`steeple bench-gpu`, whose result also has its `figures`. Without a `config`, the shape is Granite 3.3 8B's."""

    name: str
    flags: Sequence[str] = ()
    config: Mapping[str, Any] | None = None

    def run(self, options: Options) -> Result:
        with TemporaryDirectory() as folder:
            own = list(self.flags)
            if self.config:
                Path(folder, "config.json").write_text(json.dumps(self.config))
                own.append(f"--shape={folder}")
            path = Path(folder, "figures.json")
            flags = override(own, options.bench_flags)
            result = run_module("steeple_cli", "bench-gpu", *flags, f"--device={options.device}", f"--output={path}")
            return result | {"figures": json.loads(path.read_text())} if result["passed"] else result


Run = Script | KernelTests | ServerTests | Bench


def override(own: Sequence[str], given: Sequence[str]) -> list[str]:
    """A flag that is given replaces a run's own, even one that may be repeated."""
    names = {flag.partition("=")[0] for flag in given}
    return [*(flag for flag in own if flag.partition("=")[0] not in names), *given]


def run_module(*arguments: str, variables: Mapping[str, str] | None = None) -> Result:
    """Its output is shown as it comes, so that a run that hangs shows where."""
    command = [sys.executable, "-u", "-m", *arguments]
    environment = {**os.environ, **(variables or {})}
    lines = []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    return {"passed": process.returncode == 0, "output": "".join(lines)}
