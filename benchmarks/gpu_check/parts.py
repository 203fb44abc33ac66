"""What is checked. A part needs no other and no network, and is meant to take under ten minutes on an H100."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.gpu_check import shapes, targets
from benchmarks.gpu_check.runs import Bench, KernelTests, Run, Script, ServerTests


class Part(NamedTuple):
    runs: Sequence[Run]
    # It gets the figures of each Bench among the runs.
    judge: Callable[..., Iterable[targets.Verdict]] | None = None
    num_gpus: int = 1


# The throughput is not judged, so a part with much else to do keeps that run short and its KV cache small.
SHORT_THROUGHPUT = ["--num-requests=64", "--concurrency=32"]
FLOOR_BATCHES = [*(f"--batch-size={size}" for size in targets.FLOOR_BATCH_SIZES), *SHORT_THROUGHPUT]
ANY_BATCH = [
    *(f"--batch-size={size}" for size in targets.ALL_BATCH_SIZES),
    *(f"--prefill-len={length}" for length in targets.PREFILL_LENS),
    *SHORT_THROUGHPUT,
]
BASELINE = Bench("bfloat16 at any batch", ANY_BATCH)
INT4 = "--quantization=int4"
FP8 = "--quantization=fp8"
TIMED = "--cuda-kernels=timed"

PARTS = {
    # Results, against torch and transformers.
    "kernels": Part([KernelTests("devices/test_cuda_kernels.py"), KernelTests("engine/test_fused_sampling.py")]),
    "models": Part([KernelTests("devices/test_cuda_device.py"), KernelTests("models/test_broken_models.py")]),
    "bursts": Part([KernelTests("engine/test_cuda_overlap.py"), ServerTests("bursts")]),
    "drafts": Part(
        [KernelTests("engine/test_speculation.py"), ServerTests("drafts"), Bench("drafts", ["--speculate"])]
    ),
    "encoders": Part([ServerTests("encoders")]),
    "readers": Part([KernelTests("weights/test_quantization.py"), ServerTests("readers")]),
    "experts": Part([KernelTests("devices/test_cuda_experts.py"), KernelTests("ranks/test_shards.py")]),
    "windows": Part([ServerTests("windows"), Bench("gpt-oss", config=shapes.GPT_OSS_20B)]),
    "recurrent": Part(
        [
            KernelTests("devices/test_cuda_recurrence.py"),
            KernelTests("engine/test_recurrent_state.py"),
            Bench("Mamba-2", config=shapes.GRANITE_4_H_MICRO),
        ]
    ),
    "delta-net": Part(
        [
            Bench("gated delta net", config=shapes.QWEN3_5_9B),
            Bench("gated delta net with drafts", [INT4, "--speculate"], shapes.QWEN3_5_9B),
        ]
    ),
    "images": Part([KernelTests("vision/test_towers.py"), ServerTests("images")]),
    "lora": Part([KernelTests("adapters/test_lora_cuda.py"), ServerTests("adapters")]),
    "kv-store": Part([KernelTests("kv/test_transfers.py"), ServerTests("kv_store")]),
    "fp8-weights": Part([KernelTests("devices/test_cuda_fp8.py"), ServerTests("fp8_weights")]),
    "fp8-cache": Part(
        [
            KernelTests("devices/test_cuda_fp8_cache.py"),
            ServerTests("fp8_cache"),
            Bench("FP8 cache", ["--kv-cache-dtype=fp8"]),
        ]
    ),
    "timed-kernels": Part([KernelTests("devices/test_cuda_kernel_choice.py"), ServerTests("timed_kernels")]),
    "matmuls": Part([Script("benchmarks.gpu_matmuls")]),
    "nccl": Part([ServerTests("nccl")]),
    "tensor-parallel": Part([ServerTests("two_ranks"), Bench("two ranks", ["--tensor-parallel-size=2"])], num_gpus=2),
    # Speeds, against their targets.
    "bfloat16-speed": Part([Bench("plain", ["--long-prompt-len=128000"])], targets.bfloat16_speed),
    "fp8-speed": Part([Bench("FP8", [FP8])], targets.fp8_speed),
    "fp8-timed-speed": Part([Bench("FP8 with timed kernels", [FP8, TIMED])], targets.fp8_speed),
    "int4-speed": Part([BASELINE, Bench("int4", [INT4, *ANY_BATCH])], targets.int4_speed),
    "int4-timed-speed": Part(
        [BASELINE, Bench("int4 with timed kernels", [INT4, TIMED, *ANY_BATCH])], targets.int4_speed
    ),
    "experts-speed": Part([Bench("Qwen3-30B-A3B", FLOOR_BATCHES, shapes.QWEN3_30B_A3B)], targets.experts_speed),
}
