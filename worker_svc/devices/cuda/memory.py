"""How much of the GPU a worker may use, and how many KV blocks that leaves."""

from collections import Counter
from typing import NamedTuple

import torch

from steeple.common.settings import StartupError
from worker_svc.devices.cuda.quantized.packing import packed_format
from worker_svc.devices.pool import CacheDemand, Pools, Room, choose_pool_sizes
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.spec import Attention
from worker_svc.settings import GPU_MEMORY_UTILIZATION, WorkerSettings
from worker_svc.weights import fp8
from worker_svc.weights.matrix import Quantized
from worker_svc.weights.reader import SLAB_ROW_MULTIPLE
from worker_svc.weights.stored import Stored

# Allowances for what torch does not count. The driver's own figure would include other workers on the GPU.
CONTEXT_BYTES = 768 << 20
GRAPHS_BYTES = 512 << 20
NCCL_BYTES = 1 << 30  # It takes some only once narrow passes are captured, after the pool is sized.


class Memory(NamedTuple):
    total: int
    free: int
    # What torch holds in this process.
    held: int

    def after_taking(self, size: int) -> "Memory":
        return Memory(self.total, self.free - size, self.held + size)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"


def room(settings: WorkerSettings, memory: Memory) -> int:
    """The bytes that this worker may still take."""
    budget = int(memory.total * _utilization(settings) * settings.host_share)
    return max(0, min(budget - CONTEXT_BYTES - memory.held, memory.free) - GRAPHS_BYTES)


def does_not_fit(what: str, settings: WorkerSettings, memory: Memory) -> StartupError:
    share = f" x --host-share {settings.host_share:.3g}" if settings.host_share < 1 else ""
    return StartupError(
        f"{what}, but this worker has room for {gibibytes(room(settings, memory))}: it may use "
        f"--gpu-memory-utilization {_utilization(settings):g}{share} of the GPU's {gibibytes(memory.total)}, "
        f"it holds {gibibytes(memory.held)}, and {gibibytes(memory.free)} are free"
    )


def weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """Of the matrices, as the GPU holds them."""
    tensors = checkpoint.with_packed_fp8().reader(dtype).tensors
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) == 2]
    for index, layer in enumerate(checkpoint.spec.layers):
        mixer = layer.mixer
        if isinstance(mixer, Attention) and mixer.k_as_v and mixer.kv_source is None:  # K's matrix is held twice.
            matrices.append(tensors[f"{checkpoint.names.of_layer(index).qkv[1]}.weight"])
    # One of each kind is looked into, since a model with experts has tens of thousands.
    kinds = [(matrix.format, matrix.bits, matrix.shape) for matrix in matrices]
    samples = dict(zip(kinds, matrices, strict=True))
    return sum(count * _matrix_bytes(samples[kind], dtype) for kind, count in Counter(kinds).items())


def _matrix_bytes(matrix: Stored, dtype: torch.dtype) -> int:
    outputs, inputs = matrix.shape
    # A few rows show how a quantized matrix is grouped.
    sample = matrix.read(slice(0, SLAB_ROW_MULTIPLE)) if matrix.bits or matrix.format == fp8.FORMAT else None
    if isinstance(sample, Quantized):
        return outputs * packed_format(sample).row_bytes(inputs)
    return outputs * inputs * dtype.itemsize


def pool_sizes(settings: WorkerSettings, demand: CacheDemand, memory: Memory) -> Pools:
    def too_large(what: str, size: int) -> StartupError:
        return does_not_fit(f"{what} needs {gibibytes(size)} of KV cache", settings, memory)

    most = room(settings, memory)
    return choose_pool_sizes(settings, demand, Room(most, most, most), too_large)


def _utilization(settings: WorkerSettings) -> float:
    return settings.gpu_memory_utilization or GPU_MEMORY_UTILIZATION
