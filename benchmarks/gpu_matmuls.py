"""The milliseconds of all the matmuls in Granite 3.3 8B's layers on a GPU, by format, kernel and batch size."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from steeple_cli.bench.gpu import GRANITE_8B
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.weights.dummy import random_fp8, random_tensor
from worker_svc.weights.matrix import Quantized
from worker_svc.weights.stored import ALL

BATCH_SIZES = (1, 16, 32, 64, 128, 256, 2048)
DTYPE = torch.bfloat16
# What makes each one's weights, and the inputs that share a scale. None is a whole row.
FORMATS = {
    "fp8": (random_fp8, None),
    "fp8-blocks": (random_fp8, 128),
    "int8": (partial(random_tensor, bits=8), 32),
    "int8-rows": (partial(random_tensor, bits=8), None),
    "int4": (partial(random_tensor, bits=4), 32),
    "int4-128": (partial(random_tensor, bits=4), 128),
}
# Every candidate suits one of these. Each format takes a minute or so to compile.
DEFAULT_FORMATS = ("bfloat16", "fp8", "int8", "int8-rows", "int4")
FASTEST = "the fastest for each matrix"

# By kernel and batch size, the seconds of each matrix that the kernel could multiply.
Times = dict[str, dict[int, list[float]]]


def layer_shapes(config: dict[str, Any]) -> list[tuple[int, int]]:
    """The outputs and inputs of QKV, the attention's output, the gate with the up, and the down."""
    hidden = config["hidden_size"]
    width = config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return [(hidden + 2 * kv_width, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width)]


def random_weight(format: str, outputs: int, inputs: int) -> Quantized:
    make, group_size = FORMATS[format]
    weight = make("weight", (outputs, inputs)).read(ALL)
    return replace(weight, scales=weight.scales[:, :1].repeat(1, inputs // (group_size or inputs)))


def time_floats(gpu: Gpu, shapes: list[tuple[int, int]], sizes: Sequence[int]) -> Times:
    seconds: dict[int, list[float]] = {size: [] for size in sizes}
    for outputs, inputs in shapes:
        weight = torch.randn(outputs, inputs, dtype=DTYPE, device=gpu.device)
        for size in sizes:
            x = torch.randn(size, inputs, dtype=DTYPE, device=gpu.device)
            seconds[size].append(gpu.time(partial(torch.nn.functional.linear, x, weight)))
    return {"cublas": seconds}


def time_packed(gpu: Gpu, format: str, shapes: list[tuple[int, int]], sizes: Sequence[int]) -> Times:
    # These need Triton.
    from worker_svc.devices.cuda.kernel_choice.candidates import CANDIDATES, SCALED_MM
    from worker_svc.devices.cuda.kernel_choice.trial import sizes_to_try, time_candidates
    from worker_svc.devices.cuda.matrices import PackedMatrix

    names = [name for name in CANDIDATES if name != SCALED_MM or gpu.has_fp8_matmul]
    times: Times = defaultdict(lambda: defaultdict(list))
    for shape in shapes:
        matrix = PackedMatrix([random_weight(format, *shape)], gpu)
        for name, own_sizes in sizes_to_try(matrix.kind, names, sizes, DTYPE).items():
            for size in own_sizes:
                times[name].setdefault(size, [])  # So that a failure shows as a time that is missing.
        for size, found in time_candidates(matrix, names, sizes, DTYPE, gpu).items():
            for name, seconds in found.items():
                times[name][size].append(seconds)
            times[FASTEST][size].append(min(found.values()))
    return dict(sorted(times.items(), key=lambda item: item[0] == FASTEST))


def table(gpu: Gpu, config: dict[str, Any], formats: Sequence[str], sizes: Sequence[int]) -> Iterator[str]:
    """In Markdown. A cell is empty where the kernel is not for that batch, or failed, which ends in an error."""
    shapes = layer_shapes(config)
    num_layers = config["num_hidden_layers"]
    yield f"| ms on the {gpu.name} | Kernel | {' | '.join(map(str, sizes))} |"
    yield "|---" * (2 + len(sizes)) + "|"
    failed = []
    for format in formats:
        times = time_packed(gpu, format, shapes, sizes) if format in FORMATS else time_floats(gpu, shapes, sizes)
        for kernel, by_size in times.items():
            totals = {size: num_layers * sum(each) for size, each in by_size.items() if len(each) == len(shapes)}
            cells = [f"{1e3 * totals[size]:.3g}" if size in totals else "" for size in sizes]
            yield f"| {format} | {kernel} | {' | '.join(cells)} |"
            if len(totals) < len(by_size):
                failed.append(f"{kernel} for {format}")
    if failed:
        raise SystemExit(f"These kernels failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=["bfloat16", *FORMATS], default=DEFAULT_FORMATS)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=BATCH_SIZES)
    arguments = parser.parse_args()
    config = json.loads((GRANITE_8B / "config.json").read_text())
    for line in table(Gpu(1.0), config, arguments.formats, arguments.batch_sizes):
        print(line, flush=True)


if __name__ == "__main__":
    main()
