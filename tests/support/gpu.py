"""The GPU where there is one. Otherwise a stand-in on the CPU, with the kernels under Triton's interpreter."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch

from steeple.v1.scheduler_pb2 import WorkerLimits
from tests.support.checkpoints import attention_spec
from tests.support.engine import HeldCopy, image_demand
from tests.support.stack import ROOT
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.memory import Memory
from worker_svc.devices.torch_ops import TorchOps
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.settings import WorkerSettings
from worker_svc.vision.opening import open_vision
from worker_svc.vision.ops.plain import GpuOps

TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


class HostGpu:
    """A replay runs the pass again, which like a graph knows only its bucket and the buffers."""

    device, name, num_processors = torch.device("cpu"), "host", 2
    has_large_shared_memory = True
    has_fp8_matmul = True

    def __init__(self, total=8 << 30):
        self.total = total

    def memory(self):
        return Memory(self.total, self.total, 0)

    def release_unused(self):
        pass

    def staging(self, size):
        return torch.full((size,), 0x7EADBEEF, dtype=torch.int32)  # Pinned memory comes back used.

    def read_back(self, tensors):
        return HeldCopy(tensors)

    def wait_for_steps(self):
        pass

    def copying(self, size):
        return nullcontext(torch.full((size,), 0xFF, dtype=torch.uint8))

    def capture(self, passes):
        return list(passes)


def any_gpu():
    return Gpu(1.0) if torch.cuda.is_available() else HostGpu()


def cuda(folder, gpu=None, vision=None, **options):
    """A small device whose cache starts as NaN."""
    from worker_svc.devices.cuda.device import CudaDevice

    defaults = {"num_kv_blocks": 9, "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 256}
    settings = WorkerSettings(model=str(folder), **defaults | options)
    device = CudaDevice(settings, open_checkpoint(settings), gpu or any_gpu(), None, image_demand(vision))
    for cache in (*device.cache.keys, *device.cache.values):
        cache.fill_(torch.nan if cache.is_floating_point() else 0xFF)  # In FP8, those are NaN's codes and scales.
    return device


def cuda_vision(folder, **options):
    """The tower as a cuda worker opens it. Without a GPU, its operations run on the CPU."""
    settings = WorkerSettings(model=str(folder), device="cuda", **options)
    if torch.cuda.is_available():
        return open_vision(settings, open_checkpoint(settings))
    with (
        patch("worker_svc.vision.opening.require_gpu"),
        patch("worker_svc.vision.model.GpuOps", lambda device, dtype: GpuOps(HostGpu.device, dtype)),
    ):
        return open_vision(settings, open_checkpoint(settings))


def hybrid_spec(recurrent):
    """A layer of attention, and that one."""
    spec = attention_spec()
    return replace(spec, layers=(*spec.layers, replace(spec.layers[0], mixer=recurrent)))


def both_ops(dtype, heads=4, kv_heads=2, dim=16, window=None):
    """The GPU's operations, and the reference."""
    from worker_svc.devices.cuda.ops import CudaOps

    spec = attention_spec(heads, kv_heads, dim, norm_eps=1e-2, window=window)
    limits = WorkerLimits(max_model_len=512, max_num_seqs=6)
    return CudaOps(spec, dtype, any_gpu(), limits, 64), TorchOps(spec)


def there(ops, tensor):
    return tensor.to(ops.fed_tokens.device)


def assert_close(found, expected, dtype):
    torch.testing.assert_close(
        found.float().cpu(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True
    )


def compile_kernels(targets):
    """For each target, what compile_kernels.py says of its kernels. It needs a process without the interpreter."""
    command = [sys.executable, "-m", "tests.support.compile_kernels", json.dumps(targets)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def teach_interpreter_bfloat16(monkeypatch):
    """It holds bfloat16 as integers, which its dot and its fma multiply as they are, and its casts truncate."""
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, x, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widened(x), to)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def rounding_once(self, *operands):
        x, y, z = (widened(each).data.astype(np.float64) for each in operands)
        return rounding_cast(self, TensorHandle((x * y + z).astype(np.float32), tl.float32), operands[0].dtype)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda s, a, b, *rest: dot(s, widened(a), widened(b), *rest))
    monkeypatch.setattr(InterpreterBuilder, "create_fma", rounding_once)
