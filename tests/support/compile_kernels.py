"""Compiles the kernels for a GPU that need not be there, with the arguments that CudaOps gives them.

Its argument is a JSON list of cases: a capability, a type, and a key of USES with its arguments.
For each it prints the kernels and what they need.
It is a process of its own because Triton chooses between compiling and interpreting when it is imported.
"""

import json
import re
import subprocess
import sys
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from steeple.v1.scheduler_pb2 import WorkerLimits
from steeple.v1.worker_pb2 import Admission
from tests.support.checkpoints import attention_spec
from tests.support.engine import GREEDY
from tests.support.gpu import HostGpu, hybrid_spec
from tests.support.quantized import random_quantized
from worker_svc.adapters.targets import Placement, Target
from worker_svc.devices.cuda.attention import allocate_layer
from worker_svc.devices.cuda.kernel_choice.candidates import CANDIDATES
from worker_svc.devices.cuda.kernel_choice.scaled_mm import round_activations
from worker_svc.devices.cuda.lora import LoraSlots, SlotShape
from worker_svc.devices.cuda.ops import CudaOps
from worker_svc.models.decoder.ops import AttentionWeights, ExpertWeights, Projection, RecurrentWeights, Site
from worker_svc.models.kv_cache import allocate_states
from worker_svc.models.spec import SILU, Activation, Experts, Mlp, Recurrent
from worker_svc.sampling.fused import fused_sample
from worker_svc.step.slot import Slot
from worker_svc.step.states import StateSizes
from worker_svc.weights.matrix import FP8


def use_attention(make_ops, dtype, heads, kv_heads, dim, window=None, cache_dtype=None):
    """With a window, it also has sinks."""
    spec = attention_spec(heads, kv_heads, dim, window=window)
    ops = make_ops(spec)
    rotation = ops.rotation(spec.attention.rope.table(64))
    cache = allocate_layer(spec.attention, 2, cache_dtype or dtype, HostGpu.device)
    gain = torch.ones(dim)
    for layout in ops.inputs.layouts:
        qkv = torch.zeros(len(layout.token_ids), (heads + 2 * kv_heads) * dim, dtype=dtype)
        for head_norms in ((), (gain, gain)):
            weights = AttentionWeights(rotation, *head_norms, sinks=torch.ones(heads) if window else None)
            ops.attention(qkv, spec.attention, weights, cache, layout)


def use_dense(make_ops, dtype, width):
    ops = make_ops(attention_spec())
    gain = torch.ones(width)
    for layout in ops.inputs.layouts:
        x = torch.zeros(len(layout.token_ids), width, dtype=dtype)
        ops.add_norm(ops.add_norm(None, x, 1.0, gain)[0], x, 0.5, gain)
        ops.add_norm(None, x, 1.0, None)
        ops.norm(x, gain)
        ops.gate(x, SILU)
        ops.sigmoid_gate(x, x)
        ops.sigmoid_gate(x, x[:, :1])
        ops.soft_cap(x.float(), 30.0)
    for name, tokens in (("q4_k", 1), ("q8_0", 64)):
        matrix = ops.matrix([random_quantized(name, 64, 1024)], None)
        for count in (tokens, 300):
            ops.linear(torch.zeros(count, 1024, dtype=dtype), matrix)
    for rows in (1, 2, 16):
        fused_sample(torch.zeros(rows, 49159), [Slot.admit(Admission(sampling=GREEDY))] * rows)


def use_matmul(make_ops, dtype, name, candidate, token_counts):
    """One of the candidates for `--cuda-kernels timed`, on a matrix of that format."""
    (matrix,) = make_ops(attention_spec()).matrix([random_quantized(name, 256, 1024)], None).segments
    matmul = CANDIDATES[candidate].bind(matrix)
    for tokens in token_counts:
        matmul(torch.zeros(tokens, 1024, dtype=dtype))


def use_fp8_activations(make_ops, dtype, width):
    for tokens in (1, 2, 16):
        round_activations(torch.zeros(tokens, width, dtype=dtype), width)


def use_experts(make_ops, dtype, name, token_counts, count=32, top_k=4, width=768):
    """With gpt-oss's biases and activation. `name` is that of a quantized format, or "floats"."""
    ops = make_ops(attention_spec())
    weight = torch.zeros(width, width) if name == "floats" else random_quantized(name, width, width)
    stack = ops.stack([weight] * count, torch.zeros(count, width))
    spec = Experts(count, top_k, Mlp(width, True, Activation(1.702, limit=7.0, up_offset=1.0)))
    for tokens in token_counts:
        x, scores = (torch.zeros(tokens, size, dtype=dtype) for size in (width, count))
        ops.experts(x, scores, spec, ExpertWeights(stack, stack, stack))


def use_recurrence(make_ops, dtype, kind, heads, key_heads, key_dim, value_dim):
    mixer = Recurrent(kind, heads, key_heads, key_dim, value_dim, conv_width=4)
    spec = hybrid_spec(mixer)
    ops = make_ops(spec)
    (cache,) = allocate_states(spec, torch.zeros, StateSizes())
    vector = torch.zeros(1)  # Nothing runs, so only its type matters.
    weights = RecurrentWeights(*[vector] * 5, None if mixer.is_delta else vector)
    for layout in ops.inputs.layouts:
        ops.recurrence(
            torch.zeros(len(layout.token_ids), mixer.input_width, dtype=dtype), mixer, weights, cache, layout
        )


def use_images(make_ops, dtype, heads, kv_heads, dim):
    """With M-RoPE. Its other kernels of attention are compiled once for all cases that have the same heads."""
    spec = attention_spec(heads, kv_heads, dim)
    ops = make_ops(spec)
    layout = ops.inputs.layouts[-1]
    x = torch.zeros(len(layout.token_ids), spec.hidden_size)
    ops.add_images(x.to(dtype), 0, layout)
    ops.add_images(x, 1, layout)
    gain = torch.ones(dim)
    weights = AttentionWeights(ops.rotation(spec.attention.rope.table(64)), gain, gain, axes=torch.zeros(dim // 2))
    qkv = torch.zeros(len(x), (heads + 2 * kv_heads) * dim, dtype=dtype)
    ops.attention(qkv, spec.attention, weights, allocate_layer(spec.attention, 2, dtype, HostGpu.device), layout)


def use_lora(make_ops, dtype, inputs, outputs, max_rank):
    sites = [Site(0, Projection.INPUTS), Site(1, Projection.OUTPUT, only_wanted=True)]
    targets = [Target(outputs, inputs, (Placement(site.number, 0, range(outputs)),)) for site in sites]
    ops = make_ops(attention_spec(), loras=LoraSlots(SlotShape(targets, max_rank), 2, dtype, HostGpu()))
    for layout in ops.inputs.layouts:
        out, x = (torch.zeros(len(layout.token_ids), width, dtype=dtype) for width in (outputs, inputs))
        for site in sites:
            ops.add_lora(out, x, site, layout)


USES = {
    "attention": use_attention,
    "dense": use_dense,
    "experts": use_experts,
    "fp8_activations": use_fp8_activations,
    "fp8_attention": partial(use_attention, cache_dtype=FP8),
    "images": use_images,
    "lora": use_lora,
    "matmul": use_matmul,
    "recurrence": use_recurrence,
}


def compile_all(capability, dtype, use, *arguments):
    target, kernels, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    dtype = getattr(torch, dtype)
    gpu = HostGpu()
    gpu.has_large_shared_memory = capability == 90
    gpu.num_processors = 132
    limits = WorkerLimits(max_model_len=64, max_num_seqs=7)
    USES[use](lambda spec, **more: CudaOps(spec, dtype, gpu, limits, 50, image_depth=2, **more), dtype, *arguments)
    triton.JITFunction.run = run
    return list(kernels.values())


def spilled_bytes(kernel):
    """What each thread keeps in memory for lack of registers."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def carried_values(ir):
    """How many values each loop carries."""
    return [len(re.findall(r"%\S+ = ", loop.partition("iter_args")[2])) for loop in re.findall(r"scf\.for .*", ir)]


def describe(kernel):
    # Shared memory for several tiles of keys or weights at once is what lets the next load overlap this product.
    buffers = re.findall(r"local_alloc.*memdesc<(\d+)x\d+x\d+x", kernel.asm["ttgir"])
    loops = zip(*(carried_values(kernel.asm[stage]) for stage in ("ttir", "ttgir")), strict=True)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": spilled_bytes(kernel),
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "converts_fp8": "e4m3x2" in kernel.asm["ptx"],
        "buffers": min(map(int, buffers), default=0),
        # Triton 3.7.1 has wrongly dropped one that only bounds an inner loop. Its interpreter cannot show that.
        "drops_carried_value": any(after < before for before, after in loops),
    }


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        print(json.dumps([describe(kernel) for kernel in compile_all(*case)]))
