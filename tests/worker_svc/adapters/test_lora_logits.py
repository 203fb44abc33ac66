"""Adapters give PEFT's logits, and on the tuned path the same bits beside any others."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from steeple.v1.worker_pb2 import Admission, ExecuteRequest
from tests.support import image_models
from tests.support.adapters import read_adapter, save_with_peft, write_adapter
from tests.support.checkpoints import ids, write_checkpoint
from tests.support.engine import GREEDY, Engine, load, load_vision
from tests.support.gguf_files import write_gguf
from tests.support.image_prompts import ImagePrompt
from worker_svc.adapters import AdapterError
from worker_svc.devices import PlanError
from worker_svc.devices.cpu import use_tuned_kernels
from worker_svc.devices.timing import lone_row

TOKENS = ids(21)
KERNELS = ["tuned", "portable"] if use_tuned_kernels("auto") else ["portable"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
CASES = {
    "llama-tied-biased": {
        "target_modules": ATTENTION + MLP,
        "use_rslora": True,
        # The first key that matches counts, and one must match whole parts of a name.
        "rank_pattern": {"proj": 2, "layers.1.self_attn.q_proj": 19, "[qk]_proj": 3, "^model.layers.0.mlp.up_proj": 1},
        "alpha_pattern": {"mlp.*": 2.5, "v_proj": 20},
    },
    "smollm3": {"target_modules": ["k_proj", "q_proj", "up_proj"], "layers_to_transform": [0, 3]},
    "phi-4-mini": {"target_modules": "all-linear"},
    "granite-4": {"target_modules": r".*\.(q_proj|input_linear|output_linear)"},
    "granite-4-h-moe": {"target_modules": [*ATTENTION, "in_proj", "shared_mlp.input_linear"]},
    "gemma-4-small": {"target_modules": ATTENTION + MLP},
    "gemma-4-moe": {"target_modules": r".*(self_attn|mlp)\.\w+_proj"},
    "qwen3.5": {"target_modules": "all-linear"},
    "qwen3-next": {"target_modules": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]},
}


def all_logits(device, adapter):
    return device.forward(replace(lone_row(TOKENS), wants_logits=np.ones(len(TOKENS), bool), adapters=(adapter,)))


@pytest.mark.filterwarnings("ignore:The following rank_pattern keys")
@pytest.mark.parametrize("family", CASES)
def test_the_logits_are_pefts_from_safetensors_and_from_gguf(tmp_path, family):
    folder = write_checkpoint(tmp_path / "base", family)
    expected = save_with_peft(tmp_path / "lora", folder, **CASES[family])(torch.tensor([TOKENS])).logits[0]
    gguf = write_gguf(folder, tmp_path / "base.gguf")
    if family == "qwen3.5":
        with pytest.raises(AdapterError, match="recurrent layers is not supported"):
            read_adapter(tmp_path / "lora", gguf)
    fingerprints = set()
    for model, kernels in [(folder, KERNELS[0]), (folder if family == "qwen3.5" else gguf, "portable")]:
        device = load(model, cpu_kernels=kernels, lora_dir=tmp_path, max_model_len=64)
        adapter = device.pack_adapter(read_adapter(tmp_path / "lora", model))
        torch.testing.assert_close(all_logits(device, adapter), expected, atol=2e-4, rtol=0)
        assert (all_logits(device, None) - expected).abs().max() > 0.05
        fingerprints.add(adapter.fingerprint)
    assert len(fingerprints) == 1


def test_the_text_model_of_an_image_model_takes_one_and_its_tower_does_not(tmp_path, tiny_image_model):
    folder = tiny_image_model("idefics3")
    adapted = save_with_peft(tmp_path, folder, AutoModelForImageTextToText, target_modules=["q_proj", "v_proj"])
    with pytest.raises(AdapterError, match="tower is not supported"):
        read_adapter(tmp_path, folder)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: each * ("vision" not in name) for name, each in load_file(path).items()}, path)
    for name, weight in adapted.named_parameters():
        weight *= not ("vision" in name and "lora" in name)
    vision = load_vision(folder)
    device = load(folder, vision, lora_dir=tmp_path)
    adapters = [device.pack_adapter(read_adapter(tmp_path, folder))]
    engine = Engine(device, vision=vision, adapters=adapters)
    chat = image_models.chat(image_models.picture(30, 30), "What?")

    (request,) = engine.generate([ImagePrompt(folder, chat)], 1, adapters=adapters)

    expected = adapted(**image_models.reference_inputs(folder, chat)).logits[0, -1:]
    torch.testing.assert_close(engine.logits(request), expected, atol=2e-4, rtol=0)


def test_a_quantized_base_takes_one(tmp_path):
    folder = write_checkpoint(tmp_path / "base", intermediate_size=96)
    expected = save_with_peft(tmp_path, folder, target_modules="all-linear")(torch.tensor([TOKENS])).logits[0]
    for kernels in KERNELS:
        device = load(folder, cpu_kernels=kernels, quantization="int8", lora_dir=tmp_path)
        adapters = device.pack_adapter(read_adapter(tmp_path, folder)), None
        adapted, plain = ((all_logits(device, each) - expected).norm() / expected.norm() for each in adapters)
        assert adapted < 0.1 < 0.2 < plain


@pytest.mark.skipif("tuned" not in KERNELS, reason="only the tuned path promises the same bits")
def test_four_adapters_and_the_base_in_one_batch_get_the_bits_that_they_get_alone(tmp_path):
    folder = write_checkpoint(tmp_path / "base", intermediate_size=99)  # An odd depth, and a part of a strip.
    device = load(folder, lora_dir=tmp_path)
    kinds = [(16, torch.bfloat16, None), (7, torch.float16, None), (40, torch.float32, None), (1, torch.bfloat16, MLP)]
    weights = [
        read_adapter(
            write_adapter(tmp_path / "lora", folder, rank, dtype, **({"target_modules": own} if own else {})), folder
        )
        for rank, dtype, own in kinds
    ]
    adapters = [*map(device.pack_adapter, weights), None] * 3
    prompts = [ids(70)] * 5 + [ids(1 + index) for index in range(10)]
    mixed = Engine(device, adapters=adapters)

    requests = mixed.generate(prompts, 4, adapters=adapters)

    assert not any(request.timeline.num_cached_tokens for request in requests)
    alone, plain = Engine(device, adapters=adapters, prefix_caching=False), Engine(load(folder))
    for prompt, adapter, request in zip(prompts, adapters, requests, strict=True):
        engine = alone if adapter else plain
        assert torch.equal(engine.logits(*engine.generate([prompt], 4, adapters=[adapter])), mixed.logits(request))
    portable = load(folder, cpu_kernels="portable")
    for unpacked, packed in zip(weights, adapters, strict=False):
        torch.testing.assert_close(all_logits(device, packed), all_logits(portable, unpacked), atol=2e-4, rtol=0)


def test_an_admission_with_an_adapter_that_is_not_held_is_refused(tiny):
    admission = Admission(token_ids=[1], prompt_len=1, sampling=GREEDY, adapter="abc")
    with pytest.raises(PlanError, match="adapter abc"):
        Engine(load(tiny, cpu_kernels="portable")).runner.run(ExecuteRequest(step=1, admissions=[admission]))
