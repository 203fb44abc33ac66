"""The command group, and the commands that run services."""

import json
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from pkgutil import resolve_name
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO

import click
import structlog

from gateway.settings import GatewaySettings
from scheduler_svc.settings import SchedulerSettings
from steeple.common.logs import configure_logging
from steeple.common.settings import CANNOT_START, StartupError
from steeple.common.waiting import run_service
from steeple_cli.flags import build, parameters
from steeple_cli.serve.command import ServeCommand
from steeple_cli.vllm_flags import DROPPED, VllmCommand
from worker_svc.settings import CompileSettings, WorkerSettings

MAX_SCENARIO_BYTES = 64 << 20
# Those of a worker's flags that shape its compiled programs, or say where they go.
COMPILE_FLAGS = (
    *("model", "revision", "load_format", "tensor_parallel_size", "max_model_len", "max_num_seqs"),
    *("max_num_batched_tokens", "max_batch_tkv", "num_kv_blocks", "warmup_prompt_lens", "warmup_batch_sizes"),
    *("compile_cache", "max_load_processes", "threads", "log_level", "disable_sliding_window"),
    *("limit_mm_per_prompt", "language_model_only"),
)
# Imported on demand, since `serve` and then each of its children would wait for them.
OTHER_COMMANDS = {
    "batch": "steeple_cli.batch.command:batch",
    "bench": "steeple_cli.bench.command:bench",
    "bench-gpu": "steeple_cli.bench.gpu:bench_gpu",
    "cache": "steeple_cli.cache.command:cache",
    "cancel": "steeple_cli.client.top:cancel",
    "chat": "steeple_cli.client.talking:chat",
    "generate": "steeple_cli.client.talking:generate",
    "keys": "steeple_cli.keys.command:keys",
    "report": "steeple_cli.report.command:report",
    "status": "steeple_cli.client.status:status",
    "top": "steeple_cli.client.top:top",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *OTHER_COMMANDS])

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.commands:
            # For a misspelt name all of them, so that click can suggest one.
            for other in [name] if name in OTHER_COMMANDS else OTHER_COMMANDS:
                self.add_command(resolve_name(OTHER_COMMANDS[other]), other)
        return self.commands.get(name)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="steeple")
@click.option("--supervised", is_flag=True, hidden=True, envvar="STEEPLE_SUPERVISED")
def cli(supervised: bool) -> None:
    """Steeple, an LLM inference server. Each flag of a service is also STEEPLE_<NAME> in the environment."""
    if supervised:
        threading.Thread(target=_follow_launcher, daemon=True).start()


def _follow_launcher() -> None:
    """Standard input is a pipe from `serve`, and ends when that dies, however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def _service(name: str, values: dict[str, Any]) -> Iterator[None]:
    from steeple.common.probes import start_metrics

    # The children of `serve` write to its stderr directly.
    start_metrics(configure_logging(name, values["log_level"], capture_stderr=name != "serve"))
    if dropped := click.get_current_context().meta.get(DROPPED):
        structlog.get_logger().info("flags_without_effect", flags=dropped)
    with suppress(ValueError, OSError):  # Each HTTP stream is a file, and the usual soft limit is 1,024.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    except StartupError as error:
        structlog.get_logger().error("cannot_start", reason=str(error))
        sys.exit(CANNOT_START)


@cli.command(cls=ServeCommand, epilog=f"The default MODEL is {WorkerSettings.model}.")
def serve(more_models: tuple[str, ...], own_flags: dict[str, dict[str, Any]], **values: Any) -> None:
    """Run a gateway, a scheduler and workers for each MODEL: a hub name, a folder, a .gguf file or NAME:Q4_K_M."""
    from steeple_cli.serve.display import Display
    from steeple_cli.serve.launcher import launch

    display = Display(values["log_level"])
    with _service("serve", values), NamedTemporaryFile(prefix="steeple-") if more_models else nullcontext() as lock:
        values["turn_file"] = lock and Path(lock.name)
        sys.exit(launch([values["model"], *more_models], values, own_flags, display))


@cli.command(cls=VllmCommand, params=parameters(SchedulerSettings))
def scheduler(**values: Any) -> None:
    """Run the scheduler alone."""
    from scheduler_svc.service import serve

    with _service("scheduler", values):
        run_service(serve(build(SchedulerSettings, values)))


@cli.command(cls=VllmCommand, params=parameters(GatewaySettings))
def gateway(**values: Any) -> None:
    """Run one gateway."""
    from gateway.main import serve

    with _service("gateway", values):
        run_service(serve(build(GatewaySettings, values)))


@cli.command(cls=VllmCommand, params=parameters(WorkerSettings))
def worker(**values: Any) -> None:
    """Run one worker for MODEL, a hub name, a folder, a .gguf file or NAME:Q4_K_M."""
    from worker_svc.main import serve

    with _service("worker", values):
        serve(build(WorkerSettings, values))


@cli.command("compile", cls=VllmCommand, params=[p for p in parameters(CompileSettings) if p.name in COMPILE_FLAGS])
def compile_programs(**values: Any) -> None:
    """Compile MODEL's Spyre programs into --compile-cache, without a card. Give the sizes that its worker will get."""
    from worker_svc.main import serve

    with _service("compile", values):
        serve(build(CompileSettings, values))


@cli.command()
@click.argument("file", type=click.File("rb"))
def simulate(file: BinaryIO) -> None:
    """Run the scheduler on the scenario in FILE, with no model, and print each step as JSON."""
    from scheduler_svc.simulate.scenario import ScenarioError, parse_scenario
    from scheduler_svc.simulate.simulation import simulate as run_scenario

    try:
        if len(data := file.read(MAX_SCENARIO_BYTES + 1)) > MAX_SCENARIO_BYTES:
            raise ScenarioError(f"larger than {MAX_SCENARIO_BYTES >> 20} MiB")
        for step in run_scenario(parse_scenario(data)):
            click.echo(json.dumps(step))
    except ScenarioError as error:
        raise click.ClickException(f"bad scenario: {error}") from None
