"""The least time that a model's steps can take, from the copy bandwidth and matrix rate measured just now."""

import platform
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from time import perf_counter
from typing import NamedTuple

import torch
import torch.nn.functional as F

from steeple.common.settings import StartupError
from steeple_cli.bench.workloads import Group
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.models.checkpoint.shapes import expert_shapes
from worker_svc.models.kv_cache import head_bytes, state_bytes
from worker_svc.models.sharding import check_divides
from worker_svc.models.spec import Experts, Mlp, Shard
from worker_svc.settings import WorkerSettings
from worker_svc.step.states import StateSizes
from worker_svc.weights import fp8, mxfp4
from worker_svc.weights.matrix import FP8
from worker_svc.weights.rounding import GROUP
from worker_svc.weights.stored import Stored

DTYPE = torch.bfloat16
# The bytes copied, far more than any cache holds, and the rows of the matmul.
TRIAL_SIZES = {"cuda": (1 << 30, 4096), "cpu": (1 << 27, 256)}


class Parameters(NamedTuple):
    number: int
    bytes_each: float


@dataclass(frozen=True)
class Floors:
    hardware: str
    # Read and written.
    bytes_per_second: float
    flops_per_second: float
    layer_parameters: int  # Those that every token passes through.
    head_parameters: int
    kv_bytes_per_token: int  # What the layers without a window read.
    bytes_per_parameter: float = DTYPE.itemsize
    # Of all the experts, and the share of them that a token chooses.
    expert_parameters: int = 0
    chosen_share: float = 0.0
    bytes_per_expert_parameter: float = DTYPE.itemsize
    # What the layers with each window read, for each token within it.
    window_bytes_per_token: dict[int, int] = field(default_factory=dict)
    state_bytes_per_request: int = 0  # What the recurrent layers keep, which each step reads and writes.
    bytes_per_head_parameter: float = DTYPE.itemsize

    def decode_seconds(self, batch_size: int, context: float) -> float:
        """It counts the experts that the batch would choose if each token chose evenly, and by itself."""
        experts = self.expert_parameters * (1 - (1 - self.chosen_share) ** batch_size)
        weights = self.layer_parameters * self.bytes_per_parameter
        weights += self.head_parameters * self.bytes_per_head_parameter
        weights += experts * self.bytes_per_expert_parameter
        windows = sum(min(context, window) * size for window, size in self.window_bytes_per_token.items())
        each = context * self.kv_bytes_per_token + windows + 2 * self.state_bytes_per_request
        return (weights + batch_size * each) / self.bytes_per_second

    def run_seconds(self, group: Group, concurrency: int) -> float:
        """The prompts' matrix products, plus the decode steps of each wave of requests."""
        active_parameters = self.layer_parameters + self.expert_parameters * self.chosen_share
        prefill = 2 * active_parameters * group.count * group.input_len / self.flops_per_second
        waves = [min(concurrency, left) for left in range(group.count, 0, -concurrency)]
        context = group.input_len + group.output_len / 2
        return prefill + (group.output_len - 1) * sum(self.decode_seconds(size, context) for size in waves)


def measure_floors(worker: WorkerSettings) -> Floors:
    """With tensor parallelism they are one rank's, on one GPU, and allow nothing for the ranks' exchanges."""
    gpu = Gpu(1.0) if worker.device == "cuda" else None
    whole = open_checkpoint(worker)
    check_divides(whole.spec, worker.tensor_parallel_size, bool(whole.quantization))
    checkpoint = whole.sharded(Shard(0, worker.tensor_parallel_size))
    spec = checkpoint.spec
    layers, head, experts = map(_parameters, _matrices(checkpoint))
    mixtures = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, Experts)]
    cache_dtype = FP8 if worker.kv_cache_dtype == "fp8" else DTYPE
    kv_bytes = Counter[int | None]()
    for mixer in spec.attentions:  # One that shares another's cache reads it again.
        kv_bytes[mixer.window] += 2 * mixer.num_kv_heads * head_bytes(mixer.head_dim, cache_dtype)
    in_fp8 = worker.quantization == "fp8" and gpu is not None and gpu.has_fp8_matmul
    try:
        rates = _rates(worker.device, spec.hidden_size, 2 * _active_width(spec.layers[0].mlp), in_fp8)
    except torch.OutOfMemoryError:
        raise StartupError("the GPU has too little free memory to measure its bandwidth") from None
    if gpu:
        gpu.release_unused()
    return Floors(
        gpu.name if gpu else f"{platform.machine()} CPU",
        *rates,
        layers.number,
        head.number,
        kv_bytes[None],
        layers.bytes_each,
        experts.number,
        mixtures[0].top_k / mixtures[0].count if mixtures else 0.0,
        experts.bytes_each,
        {window: size for window, size in kv_bytes.items() if window},
        state_bytes(spec, StateSizes(num_live=1)) - state_bytes(spec, StateSizes()),
        head.bytes_each,
    )


def _matrices(checkpoint: Checkpoint) -> tuple[list[Stored], list[Stored], list[Stored]]:
    """As the worker loads them: the layers' that every token passes through, the head, and the experts'."""
    names = checkpoint.names
    tensors = checkpoint.reader(DTYPE).tensors
    head = tensors[f"{names.embedding if checkpoint.is_tied else names.head}.weight"]
    experts = [tensors.pop(name) for name, _ in expert_shapes(checkpoint.spec, names)]
    layers = [each for name, each in tensors.items() if names.layers_prefix in name and len(each.shape) == 2]
    return layers, [head], experts


def _parameters(matrices: list[Stored]) -> Parameters:
    number = sum(prod(matrix.shape) for matrix in matrices)
    num_bytes = sum(prod(matrix.shape) * _bytes_each(matrix) for matrix in matrices)
    return Parameters(number, num_bytes / number if number else DTYPE.itemsize)


def _bytes_each(matrix: Stored) -> float:
    """The format's own size. What a device pads or widens must not raise its floor."""
    if matrix.format == fp8.FORMAT:  # A row shares a float32 scale.
        return 1 + 4 / matrix.shape[1]
    if matrix.bits is None:
        return DTYPE.itemsize
    if matrix.format == mxfp4.FORMAT:  # A group shares a scale of one byte.
        return mxfp4.BITS / 8 + 1 / mxfp4.GROUP
    return matrix.bits / 8 + 2 / GROUP  # A group shares a float16 scale.


def _active_width(mlp: Mlp | Experts) -> int:
    return mlp.top_k * mlp.each.width if isinstance(mlp, Experts) else mlp.width


def _rates(device: str, inputs: int, outputs: int, in_fp8: bool) -> tuple[float, float]:
    num_bytes, rows = TRIAL_SIZES[device]
    source, target = torch.ones(2, num_bytes, dtype=torch.uint8, device=device)
    # Random, since a GPU that multiplies zeros draws less power and runs at a higher clock.
    x, weight = (torch.randn(size, inputs, dtype=DTYPE, device=device) for size in (rows, outputs))
    copy = _best_seconds(lambda: target.copy_(source))
    matmul = _best_seconds(_fp8_matmul(x, weight) if in_fp8 else partial(F.linear, x, weight))
    return 2 * num_bytes / copy, 2 * rows * inputs * outputs / matmul


def _fp8_matmul(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], torch.Tensor]:
    """In its fastest form, with one scale for each side. torch wants the second one in column-major order."""
    one = torch.ones((), device=x.device)
    return partial(torch._scaled_mm, x.to(FP8), weight.to(FP8).T, one, one, out_dtype=DTYPE, use_fast_accum=True)


def _best_seconds(operation: Callable[[], torch.Tensor], repeats: int = 20) -> float:
    times = []
    for _ in range(3):
        started = perf_counter()
        for _ in range(repeats):
            result = operation()
        result.view(-1)[0].item()  # Waits for the device.
        times.append((perf_counter() - started) / repeats)
    return min(times)
