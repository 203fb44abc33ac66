"""Prints a hash of what each model in a folder computes on the tuned path, for comparing processes."""

import hashlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from steeple.v1.worker_pb2 import EncoderInput, ExecuteRequest
from tests.support.adapters import read_adapter
from tests.support.checkpoints import ids
from tests.support.engine import load, load_vision
from tests.support.towers import features_of
from worker_svc.devices.timing import lone_row
from worker_svc.encoders.device import open_encoder
from worker_svc.settings import WorkerSettings

# More keys than attention takes at a time.
PROMPT = 300


def decoder_bytes(model, **options):
    """With the adapter in the model's folder `lora`, if it has one."""
    lora = model / "lora" if (model / "lora").exists() else None
    device = load(model, cpu_kernels="tuned", max_model_len=512, lora_dir=lora, **options)
    adapters = lora and (device.pack_adapter(read_adapter(lora, model)),)
    prefill = device.forward(replace(lone_row(ids(PROMPT)), wants_logits=np.ones(PROMPT, bool), adapters=adapters))
    decode = device.forward(replace(lone_row([5], PROMPT, PROMPT), adapters=adapters))
    assert prefill.isfinite().all() and prefill.std() > 0
    return prefill.numpy().tobytes() + decode.numpy().tobytes()


def encoder_bytes(model, **options):
    encoder = open_encoder(WorkerSettings(model=str(model), device="cpu", cpu_kernels="tuned", **options))
    request = ExecuteRequest(inputs=[EncoderInput(token_ids=ids(length)) for length in (150, 9)])
    return b"".join(encoder.run(request).outputs)


def tower_bytes(model, **options):
    vision = load_vision(model, cpu_kernels="tuned", **options)
    return features_of(vision, (model / "picture.png").read_bytes()).numpy().tobytes()


def hashes(folder):
    found = {}
    for model in sorted(Path(folder).iterdir()):
        compute = {"encoder": encoder_bytes, "tower": tower_bytes}.get(model.name.partition("-")[0], decoder_bytes)
        for quantization in (None, "int8"):
            found[f"{model.name} {quantization}"] = hashlib.sha256(
                compute(model, quantization=quantization)
            ).hexdigest()
    return found


if __name__ == "__main__":
    print(json.dumps(hashes(sys.argv[1])))
