"""Workers whose ranks are real processes."""

import signal
from dataclasses import replace

import psutil
import pytest

from tests.e2e.test_failover import Streams
from tests.support.adapters import read_adapter, write_adapter
from tests.support.checkpoints import assert_greedy, ids, write_checkpoint
from tests.support.engine import load
from tests.support.stack import Stack, eventually, has_ended
from tests.support.tenants import call
from worker_svc.devices.timing import lone_row
from worker_svc.host.cache_folder import cache_root

KEY = "admin-key"
GREEDY = {"temperature": 0, "ignore_eos": True}
CALLS = [(ids(200 + index), {"seed": index, "max_tokens": 200, "ignore_eos": True}) for index in range(4)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two workers of two ranks each, with windows, experts, drafts, adapters, a KV store and the start cache."""
    folder = tmp_path_factory.mktemp("fleet")
    model = write_checkpoint(folder / "model", "gpt-oss")
    options = {
        "tensor_parallel_size": 2,
        "threads": 1,
        "served_model_name": "tiny",
        "max_model_len": 512,
        "num_kv_blocks": 40,
        "draft_model": model,
        "lora_dir": folder,
        "kv_store": folder / "store",
        "kv_store_timeout": 60,
        "start_cache_size": "1G",
    }
    env = {"XDG_CACHE_HOME": str(folder / "cache"), "NUMBA_CACHE_DIR": str(cache_root())}
    with Stack(folder, env) as stack:
        stack.start(model, workers=2, gateway={"api_key": KEY}, **options)
        stack.model = model
        with stack.client(api_key=KEY) as stack.sdk:
            yield stack


def test_ranks_give_transformers_tokens_and_listen_only_on_loopback(fleet):
    prompt = ids(150)
    assert_greedy(fleet.model, prompt, fleet.sdk.generate(prompt, max_tokens=20, **GREEDY).token_ids)
    sockets = [each for rank in fleet.workers[0].ranks() for each in rank.net_connections()]
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}


def test_an_adapter_reaches_every_rank_and_is_replaced_on_them_all(fleet):
    for seed in 1, 2:
        adapter = write_adapter(fleet.folder / f"sql-{seed}", fleet.model, seed=seed)
        body = {"lora_name": "sql", "lora_path": adapter.name}
        assert call(fleet.gateway, KEY, "/v1/load_lora_adapter", body).status == 200
        done = fleet.sdk.generate(ids(30), model="sql", max_tokens=1, logprobs=0, **GREEDY)
        assert done.logprobs[0].chosen.logprob == pytest.approx(logprob_on_one_rank(fleet.model, adapter), abs=1e-4)
        assert call(fleet.gateway, KEY, "/v1/unload_lora_adapter", {"lora_name": "sql"}).status == 200


def logprob_on_one_rank(model, adapter):
    device = load(model, lora_dir=adapter)
    batch = replace(lone_row(ids(30)), adapters=(device.pack_adapter(read_adapter(adapter, model)),))
    return device.forward(batch).log_softmax(1).max().item()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_takes_its_worker_down_and_no_token_is_lost(fleet, number):
    """The streams resume from the KV store, so every rank's part of a block must have come back to its place."""
    for worker in fleet.workers:
        if worker.process.poll() is not None:
            worker.start().wait_ready()
    eventually(lambda: len(fleet.sdk.status().workers) == 2)
    salted = [(prompt, options | {"cache_salt": number.name}) for prompt, options in CALLS]
    expected = Streams(fleet.sdk, salted).results()
    victim = fleet.workers[0]
    ranks = victim.ranks()
    assert len(ranks) == 2

    streams = Streams(fleet.sdk, salted)
    ranks[1].send_signal(number)
    found = streams.results()

    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    moved = {each.timings.request_id for each in found if each.timings.num_migrations}
    admissions = fleet.workers[1].events("request_admitted")
    assert any(each["shared_blocks"] for each in admissions if each["request_id"] in moved)
    assert victim.process.wait(20) == 1
    assert victim.events("rank_lost")[-1]["rank"] == 1
    assert bool(victim.events("rank_hung")) == (number == signal.SIGSTOP)
    eventually(lambda: all(has_ended(rank.pid) for rank in ranks), 20)


def test_sigterm_to_every_rank_drains_the_worker(fleet):
    """There is no other worker by now, so the streams could not move."""
    ranks = fleet.workers[1].ranks()
    streams = Streams(fleet.sdk, CALLS)
    for rank in reversed(ranks):
        rank.terminate()
    assert [len(each.token_ids) for each in streams.results()] == [200] * len(CALLS)
    assert fleet.workers[1].process.wait(20) == 0
    eventually(lambda: all(has_ended(rank.pid) for rank in ranks), 20)


def test_portable_ranks_use_gloo_and_end_when_rank_0_freezes(stack, tiny):
    options = {"tensor_parallel_size": 2, "cpu_kernels": "portable", "max_num_batched_tokens": 64, "threads": 1}
    (worker,) = stack.start(tiny, num_kv_blocks=9, max_model_len=256, **options).workers
    prompt = ids(150)
    with stack.client() as client:
        assert_greedy(tiny, prompt, client.generate(prompt, max_tokens=8, **GREEDY).token_ids)
    ranks = worker.ranks()
    ranks[0].suspend()
    eventually(lambda: all(has_ended(rank.pid) for rank in ranks), 30)
