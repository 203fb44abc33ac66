"""On the tuned path, nothing about how a request is served changes a bit of its logits, in any family."""

from dataclasses import replace
from functools import partial
from itertools import count
from random import Random

import numpy as np
import pytest
import torch

pytest.importorskip("numba")

from tests.support.adapters import read_adapter, write_adapter
from tests.support.checkpoints import ALL_FAMILIES, ids, write_checkpoint
from tests.support.engine import Engine, load, load_vision
from tests.support.image_models import chat, picture
from tests.support.image_prompts import ImagePrompt
from worker_svc.kv.stores.folder import FolderStore

# The first two pass the families' window three times, and fork beyond it. All three enter a new block as they decode.
PROMPTS = [ids(256) + ids(59), ids(256) + ids(60), ids(123)]
NUM_TOKENS = 10


class SpoiledDrafts:
    """Knows each request's tokens, and gets some wrong."""

    def __init__(self, requests):
        self.outputs = {request.prompt_len: request.tokens for request in requests}
        self.rng = Random(0)

    def propose(self, slots):
        right = [self.outputs[slot.prompt_len][len(slot.tokens) :][: min(4, slot.room - 1)] for slot in slots]
        return [[(token + (self.rng.random() < 0.3)) % 256 for token in draft] for draft in right]

    def follow(self, rows, read_inputs):
        pass


def wipe(device):
    """Or a block or a state that is wrongly read could still hold the right values, from an earlier run."""
    for array in (*device.cache.keys, *device.cache.values):
        array.fill(np.nan)
    for cache in device.cache.states:  # All but the empty state.
        cache.matrices[1:] = np.nan
        cache.inputs[device.decoder._spec.recurrents[0].conv_width - 1 :] = np.nan


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_request_has_the_same_logits_however_it_is_served(tmp_path, family):
    check_every_way(tmp_path, write_checkpoint(tmp_path, family), PROMPTS)


@pytest.mark.parametrize("family", ["idefics3", "qwen3-vl", "qwen3.5"])
def test_a_request_with_images_has_them_too(tmp_path, tiny_image_model, family):
    """The prompts are as long as the others. The first two fork inside their second image, and the third has none."""
    folder = tiny_image_model(family)

    def prompt(length, *parts):
        """Dots fill it up, before its last image."""
        missing = length - len(ImagePrompt(folder, chat(*parts)))
        return ImagePrompt(folder, chat(parts[0], "." * missing, *parts[1:]))

    files = picture(90, 30), picture(30, 70, 1)
    prompts = [prompt(315, *files, "a" * 20), prompt(316, *files, "b" * 21), ids(123)]
    assert prompts[0].images[1].start < 256 < prompts[0].images[1].end
    check_every_way(tmp_path, folder, prompts, load_vision(folder))


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_request_with_an_adapter_has_them_too(tmp_path, family):
    """The first two share their adapter, as they must to share a prefix."""
    folder = write_checkpoint(tmp_path, family)
    shared = write_adapter(tmp_path / "a", folder, rank=5, dtype=torch.float32)
    other = write_adapter(tmp_path / "b", folder, rank=20)
    check_every_way(tmp_path, folder, PROMPTS, adapter_folders=[shared, shared, other])


def check_every_way(tmp_path, folder, prompts, vision=None, adapter_folders=()):
    sizes = {"max_model_len": 512, "max_microbatch_tokens": 512}
    new_device = partial(
        load, folder, vision, cpu_kernels="tuned", lora_dir=tmp_path if adapter_folders else None, **sizes
    )
    device = new_device()
    adapters = [device.pack_adapter(read_adapter(each, folder)) for each in adapter_folders] or [None] * len(prompts)
    assert bool(device.limits.window) == bool(device.decoder._spec.windows)
    new_engine = partial(Engine, device, vision=vision, adapters=adapters)
    alone = new_engine(prefix_caching=False)
    expected = [
        alone.generate([prompt], NUM_TOKENS, adapters=[own])[0] for prompt, own in zip(prompts, adapters, strict=True)
    ]

    def serve(engine, keeps_cache=False, **options):
        if not keeps_cache:
            wipe(device)
        requests = engine.generate(prompts, NUM_TOKENS, adapters=adapters, **options)
        for request, reference in zip(requests, expected, strict=True):
            assert request.tokens == reference.tokens
            assert torch.equal(engine.logits(request), alone.logits(reference))
        return [request.timeline for request in requests]

    def with_window_pool(num_blocks):
        """So small that the blocks behind a window are soon used again."""
        return {"num_window_blocks": num_blocks} if device.limits.window else {}

    batched = serve(new_engine({"max_num_batched_tokens": 1024}, prefix_caching=False))
    assert [timeline.num_prefill_chunks for timeline in batched] == [1, 1, 1]

    device.max_microbatch_tokens = 29
    chunked = serve(new_engine({"max_num_batched_tokens": 50} | with_window_pool(5), prefix_caching=False))
    assert chunked[0].num_prefill_chunks > 6
    device.max_microbatch_tokens = 512

    cached = serve(new_engine(with_window_pool(9)))
    assert cached[1].num_cached_tokens == 256

    preempted = serve(new_engine({"num_blocks": 9}))
    assert any(timeline.num_preemptions for timeline in preempted)

    drafted = serve(new_engine(with_window_pool(12), SpoiledDrafts(expected), burst_seconds=100))
    assert 0 < sum(each.num_accepted_tokens for each in drafted) < sum(each.num_draft_tokens for each in drafted)

    engine, steps = new_engine(with_window_pool(9)), count()

    def die_once():
        if next(steps) == 7:
            engine.replace_worker()
            wipe(device)

    moved = serve(engine, after_step=die_once)
    assert moved[0].num_migrations == 1

    engine = new_engine(store=FolderStore(tmp_path / "store", 1 << 30))
    serve(engine)
    engine.restart_scheduler()
    kept = serve(engine, keeps_cache=True)
    assert [(each.num_cached_tokens, each.num_restored_tokens) for each in kept] == [(256, 0), (256, 0), (64, 0)]
    assert not any(timeline.waits for timeline in kept), "an image was encoded again"

    engine.flush()
    restored = serve(new_engine(store=engine.store))
    assert [(each.num_cached_tokens, each.num_restored_tokens) for each in restored] == [(256, 256), (256, 0), (64, 64)]

    engine = new_engine({"role": "decode"}, store=FolderStore(tmp_path / "handoffs", 1 << 30))
    prefiller = engine.add_worker("prefiller", new_device(), replace(engine.limits, role="prefill"))
    serve(engine)
    assert (prefiller.totals.num_handoffs, engine.replica.totals.generated_tokens) == (2, 3 * NUM_TOKENS - 2)
    num_shared = 0 if device.limits.is_recurrent else 256  # The decode worker has no snapshot where they fork.
    assert engine.replica.totals.restored_tokens == len(prompts[0]) + len(prompts[1]) - num_shared
