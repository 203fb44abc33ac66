"""Adapters that are loaded and unloaded while a fleet of model-free workers serves."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from steeple import ModelNotFoundError, UnavailableError
from tests.support.dialects import HI
from tests.support.model_free import expected_output
from tests.support.stack import Stack, eventually
from tests.support.tenants import call, steeple

KEY = "admin-key"
PROMPT = [5] * 70


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("adapter-fleet")) as stack:
        stack.lora_dir = stack.folder / "adapters"
        stack.lora_dir.mkdir()
        options = {"settings": {"lora_dir": stack.lora_dir}, "step_seconds": 0.01, "adapters": {"declared": "d"}}
        yield stack.start(workers=2, gateway={"api_key": KEY}, **options)


@pytest.fixture
def client(fleet):
    with fleet.client(api_key=KEY) as client:
        eventually(lambda: len(client.status().workers) == 2)
        yield client


def load(fleet, name, weights=None, **more):
    if weights:
        (fleet.lora_dir / name).mkdir(exist_ok=True)
        (fleet.lora_dir / name / "weights").write_text(weights)
    return call(fleet.gateway, KEY, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": name} | more)


def unload(fleet, name):
    return call(fleet.gateway, KEY, "/v1/unload_lora_adapter", {"lora_name": name})


def check(client, name, weights):
    reply = client.generate(PROMPT, model=name, max_tokens=4)
    assert reply.token_ids == expected_output(PROMPT, 4, adapter=weights)
    assert (reply.timings.model, reply.timings.adapter) == ("tiny", name)
    return reply


def test_an_adapter_is_a_model_on_every_front_from_its_load_to_its_unload(fleet, client):
    assert load(fleet, "sql", "s").status == 200
    check(client, "sql", "s")
    with openai.OpenAI(base_url=f"{fleet.gateway.url}/v1", api_key=KEY) as api:
        assert [model.id for model in api.models.list()] == ["tiny", "declared", "sql"]
        base, tuned = (api.chat.completions.create(model=name, messages=HI, max_tokens=1) for name in ("tiny", "sql"))
        assert tuned.model == api.responses.create(model="sql", input="x", max_output_tokens=1).model == "sql"
        assert base.system_fingerprint != tuned.system_fingerprint
    assert "adapters: declared, sql" in steeple("status", "--address", fleet.gateway.address, "--api-key", KEY)
    assert client.generate(PROMPT, max_tokens=4).token_ids == expected_output(PROMPT, 4)

    with client.stream(PROMPT, model="sql", max_tokens=50) as stream:
        first = next(stream).token_ids
        assert unload(fleet, "sql").status == 200
        assert first + [token for chunk in stream for token in chunk.token_ids] == expected_output(
            PROMPT, 50, adapter="s"
        )
    assert unload(fleet, "sql").status == 404 and not any(model.name == "sql" for model in client.status().models)
    with pytest.raises(ModelNotFoundError):
        check(client, "sql", "s")


def test_a_name_with_other_weights_never_hits_the_old_cache(fleet, client):
    load(fleet, "again", "one")
    assert [check(client, "again", "one").usage.cached_tokens for _ in range(2)] == [0, 64]
    assert "load_inplace" in load(fleet, "again", "two").text
    check(client, "again", "one")
    assert load(fleet, "again", load_inplace=True).status == 200
    assert check(client, "again", "two").usage.cached_tokens == 0
    unload(fleet, "again")


def test_of_several_loads_of_one_name_at_once_only_one_succeeds(fleet, client):
    paths = [f"rival{index}" for index in range(4)]
    for path in paths:
        (fleet.lora_dir / path).mkdir()
        (fleet.lora_dir / path / "weights").write_text(path)
    with ThreadPoolExecutor(len(paths)) as pool:
        replies = dict(zip(paths, pool.map(lambda path: load(fleet, "rival", lora_path=path), paths), strict=True))
    (winner,) = [path for path in paths if replies[path].status == 200]
    assert {replies[path].json()["error"]["param"] for path in paths if path != winner} == {"lora_name"}
    check(client, "rival", winner)
    unload(fleet, "rival")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"lora_path": "missing"}, "not a folder under --lora-dir"),
        ({"lora_path": ".."}, "outside --lora-dir"),
        ({"lora_name": "tiny"}, "belongs to the model"),
        ({"lora_name": "two\nlines"}, "lora_name"),
        ({"lora_name": ""}, "lora_name"),
        ({"lora_name": " "}, "lora_name"),
        ({"model": "declared"}, "is an adapter"),
    ],
)
def test_a_bad_load_names_its_cause_and_changes_nothing(fleet, client, body, cause):
    before = client.status().models
    response = load(fleet, "bad", "b", **body)
    assert response.status == 400 and cause in response.json()["error"]["message"]
    assert client.status().models == before


def test_a_queued_request_moves_to_its_names_new_weights_if_no_worker_has_the_old(fleet, client):
    only_holder = fleet.add_fake_worker(adapters={"rolled": "old"})
    fleet.workers.remove(only_holder)
    eventually(lambda: any(model.name == "rolled" for model in client.status().models))
    only_holder.kill()
    eventually(lambda: len(client.status().workers) == 2)
    with ThreadPoolExecutor(1) as pool:
        queued = pool.submit(check, client, "rolled", "new")
        eventually(lambda: client.status().num_waiting)
        assert load(fleet, "rolled", "new", load_inplace=True).status == 200
        queued.result()
    unload(fleet, "rolled")


def test_without_any_key_nobody_may_load(fake_server):
    response = call(fake_server.gateway, None, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "a"})
    assert response.status == 403 and "--api-key or --keys" in response.text


def test_loads_and_unloads_outlive_the_scheduler_and_reach_later_workers(fleet, client):
    for name in ("kept", "dropped", "overwritten"):
        load(fleet, name, name)
    unload(fleet, "dropped")
    (fleet.lora_dir / "overwritten" / "weights").write_text("other weights")
    with client.stream(PROMPT, model="kept", max_tokens=100) as stream:
        first = next(stream).token_ids
        for service in (fleet.scheduler, *fleet.workers):  # Only the gateway remembers.
            service.kill()
            service.start()
        rest = [token for chunk in stream for token in chunk.token_ids]
    assert first + rest == expected_output(PROMPT, 100, adapter="kept")
    eventually(lambda: len(fleet.scheduler.events("adapter_missing")) == 2)
    with pytest.raises(UnavailableError, match="now holds other weights"):
        check(client, "overwritten", "overwritten")

    for service in (fleet.scheduler, fleet.gateway):  # Only the workers do.
        service.kill()
        service.start()
    fleet.gateway.wait_ready()
    with fleet.client(api_key=KEY) as fresh:
        check(fresh, "kept", "kept")
        check(fresh, "declared", "d")
        assert [model.name for model in fresh.status().models] == ["tiny", "declared", "kept", "overwritten"]
