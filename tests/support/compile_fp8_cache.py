"""As compile_kernels.py, for attention over an FP8 cache. A case is a capability, a type and a geometry."""

import json
import sys
from unittest.mock import patch

from tests.support import compile_kernels
from tests.support.compile_kernels import compile_all, describe
from worker_svc.devices.cuda.attention import allocate_layer
from worker_svc.weights.matrix import FP8


def allocate_fp8(spec, num_blocks, _, device):
    return allocate_layer(spec, num_blocks, FP8, device)


if __name__ == "__main__":
    with patch.object(compile_kernels, "allocate_layer", allocate_fp8):
        for capability, dtype, *geometry in json.loads(sys.argv[1]):
            kernels = compile_all(capability, dtype, "attention", *geometry)
            print(json.dumps([describe(kernel) | {"converts": "e4m3x2" in kernel.asm["ptx"]} for kernel in kernels]))
