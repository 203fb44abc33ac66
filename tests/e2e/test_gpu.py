"""Real workers on a GPU, with graphs and NCCL. `python -m benchmarks.gpu_check` picks each by a word in its name."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.runs import DEVICE_VARIABLE
from steeple import image_part
from tests.support import encoders, image_models
from tests.support.adapters import save_with_peft
from tests.support.checkpoints import ids, reference_logits, write_checkpoint
from tests.support.engine import load
from tests.support.gguf_files import write_gguf
from tests.support.quantized_checkpoints import change_tensors, write_awq, write_compressed, write_gptq
from tests.support.stack import ROOT, eventually, metric
from tests.support.tokenizers import BOS, EOS
from worker_svc.devices.timing import lone_row

DEVICE = os.environ.get(DEVICE_VARIABLE)
pytestmark = pytest.mark.skipif(not DEVICE, reason="gpu_check runs these")

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 30}
# The last passes the windows, and takes several steps and blocks.
PROMPTS = [ids(1), ids(20), ids(63), ids(200)]
# How far an output's logits may lie below the reference's best, on average. A wrong token's lies 2 to 10 below.
MARGIN = 0.01
QUANTIZED_MARGIN = 0.1
FP8_MARGIN = 0.75
# Wide enough for every format's groups.
WIDE = {"hidden_size": 256, "intermediate_size": 512}
# Every token takes every expert, so that no near tie in the routing can fall another way.
ALL_EXPERTS = {"num_experts_per_tok": 5}
GGUF_TYPES = {"token_embd": "Q6_K", "attn_q": "Q5_K", "attn_k": "Q5_0", "attn_v": "Q8_0", "ffn_up": "Q4_K"}


def write_mixed_gguf(source, path):
    write_gguf(source, path, lambda name: GGUF_TYPES.get(name.split(".")[-2], "Q4_0"))


WRITERS = {
    "model.gguf": write_mixed_gguf,
    "gptq": partial(write_gptq, desc_act=True, sym=False),
    "awq": write_awq,
    **{name: partial(write_compressed, groups={name: ["Linear"]}) for name in ("W4A16", "W8A8", "FP8", "FP8_BLOCK")},
}


@contextmanager
def serving(stack, model, scheduler=None, **options):
    """A client. The worker has few buckets, so that it starts quickly."""
    small = {"dtype": "float16", "max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    stack.start(
        model, scheduler=scheduler, device=DEVICE, **small | {"num_kv_blocks": 33, "speculate": False} | options
    )
    with stack.client() as client:
        yield client


def assert_best(logits, output, margin=MARGIN):
    """The last of the logits are those that the output was chosen from."""
    logits = logits[-len(output) :]
    assert (logits.amax(1) - logits[range(len(output)), output]).mean() <= margin


def assert_greedy(model, prompt, output, margin=MARGIN):
    assert_best(reference_logits(model, prompt + output[:-1]), output, margin)


def generate_as_transformers(client, model, margin=MARGIN):
    for prompt, answer in zip(PROMPTS, client.generate_many(PROMPTS, **GREEDY), strict=True):
        assert_greedy(model, prompt, answer.token_ids, margin)


def generate_as_the_cpu(client, model, **options):
    """For quantized weights. The CPU's readers are held to each format's own library in other tests."""
    reference = load(model, cpu_kernels="portable", **options)
    for prompt, answer in zip(PROMPTS, client.generate_many(PROMPTS, **GREEDY), strict=True):
        batch = lone_row(prompt + answer.token_ids[:-1])
        batch.wants_logits[:] = True
        assert_best(reference.forward(batch), answer.token_ids, QUANTIZED_MARGIN)


def restore_after_a_restart(stack, client, model, margin=MARGIN):
    """The long prompt has three whole blocks."""
    prompt = PROMPTS[-1]
    client.generate(prompt, **GREEDY)
    eventually(lambda: metric(stack.scheduler, "steeple_store_writes_total") >= 3)
    (worker,) = stack.workers
    worker.process.terminate()
    worker.process.wait()
    worker.start().wait_ready()
    restored = client.generate(prompt, **GREEDY)
    assert restored.timings.num_restored_tokens == 192
    assert_greedy(model, prompt, restored.token_ids, margin)


def with_store(stack):
    return {"kv_store": stack.folder / "store", "kv_store_timeout": 60}


@pytest.mark.parametrize("max_burst_ms", [0, 1000])
def test_bursts_and_single_steps(stack, tiny, max_burst_ms):
    trace = stack.folder / "steps.json"
    with serving(stack, tiny, {"max_burst_ms": max_burst_ms, "step_trace": trace}) as client:
        generate_as_transformers(client, tiny)
    stack.scheduler.process.terminate()
    stack.scheduler.process.wait()
    num_plans = sum(event["name"] == "decode" for event in json.loads(trace.read_text()))
    assert (num_plans < GREEDY["max_tokens"] - 1) == (max_burst_ms > 0)


def test_drafts_from_a_small_model(stack, tmp_path):
    """The large model is the small one with more layers, which add nothing. So drafts are cheap, and right."""
    small = write_checkpoint(tmp_path / "small", num_hidden_layers=1)
    large = with_idle_layers(small, tmp_path / "large", 128)
    with serving(stack, large, speculate=True, draft_model=small) as client:
        generate_as_transformers(client, small)
        alone = client.generate(PROMPTS[1], **GREEDY)
    assert_greedy(small, PROMPTS[1], alone.token_ids)
    assert alone.timings.num_accepted_tokens > 0


def with_idle_layers(model, folder, num_layers):
    def add_layers(tensors):
        first = {name: tensor for name, tensor in tensors.items() if ".layers.0." in name}
        for index in range(1, num_layers):
            tensors |= {name.replace(".0.", f".{index}."): torch.zeros_like(each) for name, each in first.items()}

    change_tensors(shutil.copytree(model, folder), add_layers)
    encoders.edit_json(folder / "config.json", num_hidden_layers=num_layers)
    return folder


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3", "embeddinggemma"])
def test_encoders_embed(stack, tmp_path, family):
    model = encoders.write_encoder(tmp_path / "model", family)
    inputs = [[BOS, *ids(length), EOS] for length in (1, 24, 33, 150)]
    with stack.start(model, device=DEVICE, dtype="float16").client() as client:
        found = client.embed(inputs).vectors
    means = np.stack([encoders.reference_states(model, tokens).mean(0) for tokens in inputs])
    np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=0.01)


def test_encoders_rerank(stack, tmp_path):
    model = encoders.write_encoder(tmp_path / "model", reranks=True)
    with stack.start(model, device=DEVICE, dtype="float16").client() as client:
        (found,) = client.rerank("ab", ["cde"]).results
    logit = encoders.reference_logit(model, [BOS, *b"ab", EOS, *b"cde", EOS], second_start=4)
    assert found.score == pytest.approx(torch.tensor(logit).sigmoid().item(), abs=0.01)


@pytest.mark.parametrize("name", WRITERS)
def test_readers(stack, tmp_path, name):
    WRITERS[name](write_checkpoint(tmp_path / "floats", **WIDE), tmp_path / name)
    with serving(stack, tmp_path / name) as client:
        generate_as_the_cpu(client, tmp_path / name)


@pytest.mark.parametrize(("family", "shape"), [("gemma-3", {}), ("gpt-oss", ALL_EXPERTS)])
def test_windows(stack, tmp_path, family, shape):
    model = write_checkpoint(tmp_path / "model", family, **shape)
    with serving(stack, model) as client:
        generate_as_transformers(client, model)


@pytest.mark.parametrize("family", ["idefics3", "qwen3-vl"])
def test_images(stack, tiny_image_model, family):
    model = tiny_image_model(family)
    picture = image_models.picture(64, 48)
    messages = [{"role": "user", "content": [image_part(picture), {"type": "text", "text": "What?"}]}]
    with serving(stack, model, max_model_len=512) as client:
        answer = client.chat(messages, **GREEDY)
    logits = image_models.reference_logits(model, image_models.chat(picture, "What?"), answer.token_ids[:-1])
    assert_best(logits, answer.token_ids)


def test_adapters(stack, tiny, tmp_path):
    reference = save_with_peft(tmp_path / "sql", tiny, target_modules="all-linear")
    with serving(stack, tiny, served_model_name="tiny", lora_modules=f"sql={tmp_path / 'sql'}") as client:
        base, adapted = (client.generate(PROMPTS[-1], model=name, **GREEDY).token_ids for name in ("tiny", "sql"))
    assert_greedy(tiny, PROMPTS[-1], base)
    assert_best(reference(torch.tensor([PROMPTS[-1] + adapted[:-1]])).logits[0], adapted)
    assert adapted != base


@pytest.mark.parametrize("family", ["gemma-3", "granite-4-h"])
def test_kv_store(stack, tmp_path, family):
    model = write_checkpoint(tmp_path / "model", family)
    with serving(stack, model, **with_store(stack)) as client:
        restore_after_a_restart(stack, client, model)


def test_fp8_weights_from_floats(stack, tiny):
    with serving(stack, tiny, quantization="fp8") as client:
        generate_as_transformers(client, tiny, FP8_MARGIN)


def test_fp8_cache_with_sinks_a_draft_model_and_a_store(stack, tmp_path):
    model = write_checkpoint(tmp_path / "model", "gpt-oss", **ALL_EXPERTS)
    with serving(stack, model, kv_cache_dtype="fp8", speculate=True, draft_model=model, **with_store(stack)) as client:
        generate_as_transformers(client, model, FP8_MARGIN)
        restore_after_a_restart(stack, client, model, FP8_MARGIN)


@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_timed_kernels(stack, tmp_path, quantization):
    model = write_checkpoint(tmp_path / "model", **WIDE)
    with serving(stack, model, quantization=quantization, cuda_kernels="timed") as client:
        generate_as_the_cpu(client, model, quantization=quantization)


def test_nccl_in_graphs_with_one_rank():
    command = [sys.executable, "-m", "tests.support.one_rank", DEVICE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["replayed"]), done.stderr


@pytest.mark.parametrize(("family", "shape"), [("gpt-oss", ALL_EXPERTS), ("granite-4-h", {})])
def test_two_ranks(stack, tmp_path, family, shape):
    model = write_checkpoint(tmp_path / "model", family, **shape)
    with serving(stack, model, tensor_parallel_size=2, **with_store(stack)) as client:
        generate_as_transformers(client, model)
        restore_after_a_restart(stack, client, model)


def test_two_ranks_end_together(stack, tiny):
    with serving(stack, tiny, tensor_parallel_size=2) as client:
        (worker,) = stack.workers
        _, follower = worker.ranks()
        with client.stream([1], **GREEDY | {"max_tokens": 250}) as stream:
            next(stream)
            follower.kill()
            assert worker.process.wait(20) == 1
