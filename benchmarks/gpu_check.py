"""Every check of the CUDA worker, into one file: `gpu_check RESULT.json [flags for steeple bench-gpu]`."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

MAX_TIMES_THE_FLOOR, MAX_SAMPLING_COST, MAX_LONG_PROMPT_SLOWDOWN = 1.4, 1.1, 1.5
LORA_TESTS = "tests/worker_svc/adapters/test_lora_cuda.py"
RUNS = {"plain": ["--long-prompt-len=128000"], "int4": ["--quantization=int4"], "drafts": ["--speculate"]}
# Experts in MXFP4, windows and sinks. The rest of its shape is transformers' default.
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}
# Gated delta nets. transformers' default shape is the 9B model's.
QWEN3_5_9B = {"model_type": "qwen3_5_text"}
# Mamba-2.
GRANITE_4_H_MICRO = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "num_key_value_heads": 8,
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "shared_intermediate_size": 8192,
    "mamba_n_heads": 64,
    "mamba_d_state": 128,
    "tie_word_embeddings": True,
}
# Each has a config and its own flags.
SHAPES = {
    "experts": (GPT_OSS_20B, []),
    "gated delta net": (QWEN3_5_9B, []),
    "gated delta net with drafts": (QWEN3_5_9B, ["--quantization=int4", "--speculate"]),
    "Mamba-2": (GRANITE_4_H_MICRO, []),
}


def run(*arguments: str) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-m", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout, flush=True)
    return {"passed": done.returncode == 0, "output": done.stdout}


def bench(flags: list[str]) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        result = run("steeple_cli", "bench-gpu", *flags, f"--output={path}")
        return result | {"figures": json.loads(path.read_text())} if result["passed"] else result


def targets(figures: dict[str, Any]) -> dict[str, bool]:
    met, long = {}, figures["long_prompt"]
    for step in figures["decode"]:
        batch, seconds = f"batch {step['batch_size']}", step["seconds"]
        met[f"{batch} near the floor"] = seconds <= MAX_TIMES_THE_FLOOR * step["floor_seconds"]
        met[f"{batch} samples cheaply"] = max(step["sampled_seconds"].values()) < MAX_SAMPLING_COST * seconds
    met["long prompt beside streams"] = long["beside_seconds"] <= MAX_LONG_PROMPT_SLOWDOWN * long["alone_seconds"]
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    arguments, flags = parser.parse_known_args()
    arguments.result.touch()  # Fails now rather than after the runs.
    runs = {
        "tests": run("pytest", "-q", "-m", "triton", f"--ignore={LORA_TESTS}"),
        "LoRA adapters": run("pytest", "-q", LORA_TESTS),
    }
    runs |= {name: bench([*own, *flags]) for name, own in RUNS.items()}
    for name, (config, own) in SHAPES.items():
        with TemporaryDirectory() as shape:
            Path(shape, "config.json").write_text(json.dumps(config))
            runs[name] = bench([f"--shape={shape}", *own, *flags])
    checks = {"has a GPU": torch.cuda.is_available()} | {name: result["passed"] for name, result in runs.items()}
    if checks["plain"]:
        checks |= targets(runs["plain"]["figures"])
    arguments.result.write_text(json.dumps({"torch": torch.__version__, "checks": checks, "runs": runs}, indent=1))
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
