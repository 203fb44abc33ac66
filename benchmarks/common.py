"""What the measuring scripts share. Run them from the repository's root, as `python -m benchmarks.NAME`."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from steeple_cli.bench.workloads import Group, Workload
from tests.support.stack import Stack, eventually, free_port, http_get
from worker_svc.host.resources import usable_cores

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
# The standard batch would take a model of billions of weights many minutes.
SMALL_BATCH = Workload("batch", (Group(8, 64, 32),), ("output_tokens_per_second",))


@contextmanager
def new_stack(**common: Any) -> Iterator[Stack]:
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder), **common)
        try:
            yield stack
        finally:
            with redirect_stdout(io.StringIO()):
                stack.__exit__()


def start_llama_cpp(stack: Stack, program: str, file: str | Path, *options: object) -> str:
    """Its URL. It ends with the stack."""
    port = free_port()
    stack.run("llama", [program, *map(str, ["-m", file, "-t", usable_cores(), "--port", port, *options])])
    eventually(lambda: http_get(port, "/health")[0] == 200, timeout=300)
    return f"http://127.0.0.1:{port}"


def random_prompt(rng: Random, length: int) -> list[int]:
    return rng.choices(range(1000, 20_000), k=length)


def spread(values: list[float]) -> str:
    return f"{median(values):.4g} ({min(values):.4g}-{max(values):.4g})"
