"""Checks the CUDA worker on this machine's GPUs, and saves the results. Further flags go to `steeple bench-gpu`."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from math import isnan
from pathlib import Path
from time import monotonic

import click
import torch

from benchmarks.gpu_check.parts import PARTS, Part
from benchmarks.gpu_check.runs import Bench, Options, Result
from steeple_cli.bench.gpu import bench_gpu


@dataclass
class Report:
    torch: str
    options: Options
    checks: dict[str, bool]
    # For each check of a speed, the ratio that was measured and its limit.
    ratios: dict[str, str] = field(default_factory=dict)
    # How long each part took.
    seconds: dict[str, int] = field(default_factory=dict)
    # Why a part was left out.
    skipped: dict[str, str] = field(default_factory=dict)
    runs: dict[str, Result] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    def show(self) -> None:
        for name, passed in self.checks.items():
            print("ok    " if passed else "FAILED", name, self.ratios.get(name, ""))
        for name, reason in self.skipped.items():
            print(f"skipped {name}: {reason}")


def check_part(name: str, part: Part, report: Report, path: Path) -> None:
    started = monotonic()
    for run in part.runs:
        if run.name not in report.runs:  # Parts may share a baseline.
            print(f"=== {name}: {run.name}", flush=True)
            report.runs[run.name] = run.run(report.options)
        report.checks[f"{name}: {run.name}"] = report.runs[run.name]["passed"]
        report.save(path)  # A later run may hang, or be cut off.
    benches = [report.runs[run.name] for run in part.runs if isinstance(run, Bench)]
    if part.judge and all(result["passed"] for result in benches):
        for verdict in part.judge(*(result["figures"] for result in benches)):
            found = "not measured" if isnan(verdict.ratio) else f"{verdict.ratio:.3f}"
            report.checks[f"{name}: {verdict.name}"] = verdict.is_met
            report.ratios[f"{name}: {verdict.name}"] = f"({found}, at most {verdict.limit})"
    report.seconds[name] = round(monotonic() - started)


def parse(arguments: Sequence[str] | None) -> tuple[Path, list[str] | None, Options]:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("result", type=Path, nargs="?", default="gpu_check.json", help="default: %(default)s")
    parser.add_argument(
        "--part", action="append", choices=PARTS, metavar="NAME", help="may be repeated; by default all of %(choices)s"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for trying the script")
    for flag in _valued_bench_flags():  # Otherwise the word after one could be taken for the result's path.
        parser.add_argument(flag, action="append", dest="valued", type=f"{flag}={{}}".format, help=argparse.SUPPRESS)
    own, others = parser.parse_known_args(arguments)
    bench_flags = [*(own.valued or ()), *others]
    try:  # These fail now rather than after the first runs.
        bench_gpu.make_context("bench-gpu", list(bench_flags))
        own.result.touch()
    except (click.UsageError, OSError) as error:
        parser.error(error.format_message() if isinstance(error, click.UsageError) else str(error))
    return own.result, own.part, Options(own.device, bench_flags)


def _valued_bench_flags() -> list[str]:
    options = [each for each in bench_gpu.params if isinstance(each, click.Option)]
    return [option.opts[0] for option in options if not option.is_flag and option.name != "device"]


def main(arguments: Sequence[str] | None = None) -> int:
    path, chosen, options = parse(arguments)
    num_gpus = torch.cuda.device_count()
    report = Report(torch.__version__, options, {"has a GPU": options.device == "cuda" and num_gpus > 0})
    for name in chosen or PARTS:
        part = PARTS[name]
        # A part that is asked for by name runs anyway, and fails with the cause.
        if not chosen and part.num_gpus > max(num_gpus, 1):
            report.skipped[name] = f"it needs {part.num_gpus} GPUs"
        else:
            check_part(name, part, report, path)
        report.save(path)
    report.show()
    return 0 if all(report.checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
