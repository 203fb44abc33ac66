"""What quantized weights lose: the mean KL divergence from the float32 model, on Python's language reference.

`quality MODEL VARIANT...`, where a variant is int8, int4, or a quantized file or folder of the same model. A variant
may also be a type of KV cache, as in kv-int8. Whatever does not depend on the integer kernels is kept in the temporary
folder, so a second run measures only those.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from zlib import crc32

import gguf
import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from steeple.common.logs import configure_logging
from worker_svc.devices.choice import open_device
from worker_svc.devices.timing import lone_row
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.checkpoint.description import describe
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.settings import WorkerSettings
from worker_svc.weights.matrix import as_floats
from worker_svc.weights.rounding import BITS, GROUP
from worker_svc.weights.stored import Stored

NUM_WINDOWS, WINDOW = 16, 512
CACHE = Path(tempfile.gettempdir()) / "steeple-quality"
# The served path may lose this much more than the same weights as floats.
FACTOR, MARGIN = 1.1, 0.005


def settings_for(model: str, **options: Any) -> WorkerSettings:
    return WorkerSettings(model=model, device="cpu", max_model_len=WINDOW, num_kv_blocks=WINDOW // 64 + 1, **options)


def windows_of(checkpoint: Checkpoint) -> list[list[int]]:
    """Spread evenly over the text, which comes with Python."""
    tokenizer = Tokenizer.from_str(describe(checkpoint, "").tokenizer_json)
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    stride, start = len(tokens) // NUM_WINDOWS, tokenizer.encode("").ids
    return [(start + tokens[index * stride :])[:WINDOW] for index in range(NUM_WINDOWS)]


def logprobs(settings: WorkerSettings, checkpoint: Checkpoint, windows: list[list[int]]) -> Iterator[Tensor]:
    device = open_device(settings, checkpoint)
    for window in windows:
        batch = replace(lone_row(window), wants_logits=np.ones(WINDOW, bool))
        yield torch.cat([device.forward(part) for part in batch.micro_batches(WINDOW // 2)]).log_softmax(1)


def divergence(reference: list[Path], measured: Iterator[Tensor]) -> float:
    sums = [
        torch.nn.functional.kl_div(ours, torch.load(path), reduction="sum", log_target=True).item()
        for path, ours in zip(reference, measured, strict=True)
    ]
    return sum(sums) / (NUM_WINDOWS * WINDOW)


def decoded(checkpoint: Checkpoint) -> Checkpoint:
    """The same weights as floats, so that nothing else is rounded."""

    def floats(tensor: Stored) -> Stored:
        return replace(tensor, read=lambda rows: as_floats(tensor.read(rows)), bits=None)

    tensors = {name: floats(tensor) for name, tensor in checkpoint.reader(None).tensors.items()}
    return replace(checkpoint, tensors=tensors, quantization=None, rounding=None)


def matrix_megabytes(checkpoint: Checkpoint) -> float:
    """A GGUF file's matrices, or as many bytes as such a file would need for those that --quantization makes."""
    total = 0.0
    for tensor in checkpoint.reader(None).tensors.values():
        if len(tensor.shape) == 2 and checkpoint.gguf:
            values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.format]]
            total += prod(tensor.shape) / values * size
        elif len(tensor.shape) == 2:
            total += prod(tensor.shape) * (tensor.bits / 8 + 2 / GROUP if tensor.bits else 2)
    return total / 1e6


def reference_for(model: str) -> tuple[list[list[int]], list[Path]]:
    """The windows of text, and for each a file of the float32 model's logprobs."""
    original = open_checkpoint(settings_for(model))
    windows = windows_of(original)
    folder = CACHE / f"{original.fingerprint[:16]}-{crc32(json.dumps(windows).encode())}"
    reference = [folder / f"{index}.pt" for index in range(NUM_WINDOWS)]
    if not (folder / "complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        # The CPU widens the weights as it goes, and computes in float32.
        for path, expected in zip(reference, logprobs(settings_for(model), original, windows), strict=True):
            torch.save(expected, path)
        (folder / "complete").touch()
    return windows, reference


def main(model: str, *variants: str) -> None:
    configure_logging("quality", "error", capture_stderr=False)
    torch.set_grad_enabled(False)
    windows, reference = reference_for(model)
    print(f"{NUM_WINDOWS * WINDOW} tokens\n{'':32}{'MB':>8}{'served':>10}{'as floats':>11}{'allowed':>10}")
    for variant in variants:
        if variant.startswith("kv-"):
            settings = settings_for(model, kv_cache_dtype=variant.removeprefix("kv-"))
        else:
            settings = settings_for(model, quantization=variant) if variant in BITS else settings_for(variant)
        checkpoint = open_checkpoint(settings)
        served = divergence(reference, logprobs(settings, checkpoint, windows))
        size = f"{matrix_megabytes(checkpoint):.1f}" if checkpoint.gguf or checkpoint.rounding else ""
        line = f"{Path(variant).name:32}{size:>8}{served:10.4f}"
        if checkpoint.quantization and not checkpoint.rounding:
            if not (known := reference[0].with_name(f"{checkpoint.fingerprint[:16]}.txt")).exists():
                as_float32 = logprobs(replace(settings, dtype="float32"), decoded(checkpoint), windows)
                known.write_text(str(divergence(reference, as_float32)))
            floor = float(known.read_text())
            line += f"{floor:11.4f}{FACTOR * floor + MARGIN:10.4f}"
        print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
