import json

import psutil
import pytest

from steeple import InvalidRequestError, SteepleError, image_part
from tests.support import image_models
from tests.support.checkpoints import GRANITE, SMOL, assert_greedy, ids, write_checkpoint
from tests.support.spyre import STAND_INS, write_fp8
from tests.support.stack import ROOT, STEEPLE, as_flags, eventually

GREEDY = {"temperature": 0, "ignore_eos": True}
EAGER = {"device": "spyre-eager", "max_model_len": 258, "max_num_batched_tokens": 128, "max_batch_tkv": 320}
TEXT = "A ferry crosses the strait twice a day, and in winter the harbour master decides at dawn whether it sails. " * 9


def check_padding_hits_and_pauses(stack, model, long):
    with stack.client() as client:
        first = client.generate(long[:148], max_tokens=3, **GREEDY)
        prompts = [long[:148], long[5:47], long[:70]]
        results = stack.generate_together(prompts, max_tokens=8, **GREEDY)
        with pytest.raises(InvalidRequestError, match=r"prompt_logprobs .* Spyre"):
            client.generate([1, 2], prompt_logprobs=1)
    assert [done.usage.cached_tokens for done in results] == [64, 0, 0]
    assert any(done.timings.stalled_time_seconds for done in results)
    assert any(done.timings.prefill_interrupt_seconds for done in results)
    assert first.token_ids == results[0].token_ids[:3]
    for prompt, done in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, done.token_ids)


@pytest.mark.real_model
@pytest.mark.parametrize(("model", "ranks"), [(SMOL, 1), (GRANITE, 2)])
def test_eager_gives_transformers_tokens(stack, model, ranks):
    stack.start(model, tensor_parallel_size=ranks, **EAGER)
    with stack.client() as client:
        check_padding_hits_and_pauses(stack, model, client.tokenize(TEXT))


@pytest.mark.parametrize(("family", "victim"), [("qwen3", 1), ("llama-tied-biased", 0)])
def test_two_ranks_compute_together_and_end_together(stack, family, victim):
    folder = write_checkpoint(stack.folder / "model", family, num_key_value_heads=victim + 1)
    stack.start(folder, tensor_parallel_size=2, **EAGER)
    check_padding_hits_and_pauses(stack, folder, ids(148))
    ranks = stack.workers[0].ranks()
    assert len(ranks) == 2
    ranks[victim].kill()
    assert stack.workers[0].process.wait(20) != 0
    eventually(lambda: not ranks[1].is_running() or ranks[1].status() == psutil.STATUS_ZOMBIE, 20)


def test_two_ranks_read_several_images_and_share_their_blocks(stack):
    """With biases, which Granite Vision's widened heads must keep in their places."""
    folder = image_models.write_image_checkpoint(
        stack.folder / "model", "granite-vision", text={"attention_bias": True}
    )
    stack.start(folder, tensor_parallel_size=2, **EAGER | {"max_model_len": 512, "max_batch_tkv": 512})
    files = image_models.picture(40, 50), image_models.picture(60, 30, seed=1)
    with stack.client() as client:
        for question in "Compare them.", "Which is wider?":
            content = [*map(image_part, files), {"type": "text", "text": question}]
            done = client.chat([{"role": "user", "content": content}], max_tokens=4, logprobs=0, **GREEDY)
            logits = image_models.reference_logits(folder, image_models.chat(*files, question), done.token_ids[:-1])
            expected = logits[-4:].log_softmax(1).amax(1).tolist()
            assert [entry.chosen.logprob for entry in done.logprobs] == pytest.approx(expected, abs=2e-4)
    assert done.usage.cached_tokens and done.timings.image_encode_seconds == 0


def test_a_card_without_its_runtime_says_what_is_missing(stack, tiny):
    worker = stack.add_worker(tiny, device="spyre")
    assert worker.process.wait(60) == 2
    assert "torch_sendnn" in worker.events("cannot_start")[0]["reason"]


def test_two_ranks_compile_in_turns_then_serve_from_that_cache_and_lose_no_native_words(stack):
    floats = write_checkpoint(stack.folder / "float", "granite-3", num_hidden_layers=1)
    model, faults = write_fp8(floats, stack.folder / "fp8"), stack.folder / "faults"
    options = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 4, "tensor_parallel_size": 2}
    options["compile_cache"] = stack.folder / "cache"
    faults.touch()

    def env(journal):
        own = {"STAND_IN_JOURNAL": str(stack.folder / journal), "STAND_IN_FAULTS": str(faults)}
        return own | {"PYTHONPATH": f"{STAND_INS}:{ROOT}", "PYTHONUNBUFFERED": ""}

    def programs(journal):
        return sorted(map(json.loads, (stack.folder / journal).read_text().splitlines()), key=lambda p: p["rank"])

    command = [*STEEPLE, "compile", str(model), "--max-load-processes=1", *as_flags(options)]
    compiler = stack.run("compile", command, env=env("compiled"))
    assert compiler.process.wait(300) == 0
    compiled = programs("compiled")
    assert [(p["rank"], p["backend"]) for p in compiled] == [(rank, "sendnn_compile_only") for rank in (0, 0, 1, 1)]
    assert compiled[1]["ended"] <= compiled[2]["started"]
    loads = [(event.get("rank", 0), event["event"]) for event in compiler.events() if "_weights" in event["event"]]
    assert loads == [(rank, event) for rank in (0, 1) for event in ("loading_weights", "loaded_weights")]

    stack.services.remove(compiler)
    stack.start(model, env=env("served"), device="spyre", require_precompiled=True, **options)
    (worker,) = stack.workers
    for before, after in zip(compiled, programs("served"), strict=True):
        assert after["was_cached"] and after["program"] == before["program"] and after["had_group"]
        changed = {name for name, _ in before["environment"].items() ^ after["environment"].items()}
        assert changed == {"FLEX_DEVICE", "DISABLE_COMPILATION"}

    def said(text):
        return [event.get("rank", 0) for event in worker.events() if event["event"].startswith(text)]

    with stack.client() as client:
        tokens = client.generate(ids(100), max_tokens=3, **GREEDY).token_ids
        faults.write_text("0:flood 1:flood")
        assert client.generate(ids(100), max_tokens=1, **GREEDY).token_ids == tokens[:1]
        eventually(lambda: sorted(said("flood")) == [0] * 5000 + [1] * 5000)
        faults.write_text("1:crash")
        with pytest.raises(SteepleError):
            client.generate([1, 2], max_tokens=1, timeout=1)
    assert worker.process.wait(30) != 0
    eventually(lambda: said("rank 1 printed this") == said("DtException on rank 1") == [1])
