"""Several teams on one fleet: two gateways with a keys file, and model-free workers."""

import asyncio
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import jsonschema
import openai
import pytest
from google.protobuf.message_factory import GetMessageClass

from gateway.access.keyring import Keyring
from gateway.http.app import build_app
from gateway.settings import GatewaySettings
from steeple import (
    AsyncClient,
    CancelledError,
    Client,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    PermissionDeniedError,
    RequestNotFoundError,
)
from steeple.v1 import inference_pb2
from tests.e2e.test_observability import SCHEMA
from tests.support.dialects import HI
from tests.support.model_free import expected_output
from tests.support.stack import Stack, eventually, http_get
from tests.support.tenants import add_key, call, steeple

ROOT_KEY = "the-flags-key"
TENANTS = {
    "alice": {},
    "bob": {"models": "gpt,bobs-tuning"},
    "carol": {"models": "bobs-tuning"},
    "ops": {"admin": True},
    "few": {"max_concurrent": 1},
    "thrifty": {"tokens_per_minute": 60},
    "humble": {"best_priority": 2},
    "left": {"cache_group": "g"},
    "right": {"cache_group": "g"},
    "=sum(1)": {},
}
LONG = {"max_tokens": 3000, "model": "chat"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("tenants")) as stack:
        stack.file = stack.folder / "keys.toml"
        stack.keys = {name: add_key(stack.file, name, **options) for name, options in TENANTS.items()}
        stack.add_scheduler()
        for _ in range(2):
            stack.add_gateway(keys=stack.file, api_key=ROOT_KEY, log_level="debug")
        stack.add_fake_worker(
            model={"name": "chat", "aliases": ["gpt"]},
            limits={"max_model_len": 4096, "num_blocks": 300},
            adapters={"bobs-tuning": "f1", "secret-tuning": "f2"},
            step_seconds=0.01,
        )
        stack.add_fake_worker(
            model={"name": "secret-embedder", "kind": "MODEL_KIND_EMBED", "encoder": {"dimensions": 4}}
        )
        stack.add_fake_worker(
            model={"name": "secret-ranker", "kind": "MODEL_KIND_RERANK", "encoder": {"dimensions": 1}}
        )
        for service in stack.services:
            service.wait_ready()
        eventually(lambda: all(len(call(g, ROOT_KEY, "/v1/models").json()["data"]) == 6 for g in stack.gateways))
        yield stack


@pytest.fixture
def client(fleet):
    with ExitStack() as clients:
        yield lambda name, gateway=0: clients.enter_context(
            Client(fleet.gateways[gateway].address, api_key=fleet.keys[name], timeout=60)
        )
    with fleet.client(api_key=ROOT_KEY) as root:
        eventually(lambda: not root.top().requests)


def begun(stream):
    next(stream)
    return stream


OPEN, TENANT, ADMIN = "anyone", "a tenant", "an admin"
PAIR = {"query": "q", "documents": ["d"]}
# Who may use each route, a body for it, and its status for them.
ROUTES = {
    "/health": (OPEN, None, 200),
    "/ready": (OPEN, None, 200),
    "/version": (OPEN, None, 200),
    "/openapi.json": (OPEN, None, 200),
    "/docs": (OPEN, None, 200),
    "/docs/static": (OPEN, None, 307),
    "/docs/oauth2-redirect": (OPEN, None, 200),
    "/metrics": (ADMIN, None, 200),
    "/v1/models": (TENANT, None, 200),
    "/v1/models/{name:path}": (TENANT, None, 200),
    "/v1/completions": (TENANT, {"prompt": "x", "max_tokens": 1}, 200),
    "/v1/chat/completions": (TENANT, {"messages": HI, "max_tokens": 1}, 200),
    "/v1/responses": (TENANT, {"input": "x", "max_output_tokens": 1}, 200),
    "/v1/responses/input_tokens": (TENANT, {"input": "x", "model": "chat"}, 200),
    "/v1/messages": (TENANT, {"messages": HI, "max_tokens": 1}, 200),
    "/v1/messages/count_tokens": (TENANT, {"messages": HI, "model": "chat"}, 200),
    "/v1/embeddings": (TENANT, {"input": "x"}, 200),
    "/v1/rerank": (TENANT, PAIR, 200),
    "/v2/rerank": (TENANT, PAIR, 200),
    "/rerank": (TENANT, PAIR, 200),
    "/v1/score": (TENANT, {"text_1": "q", "text_2": "d"}, 200),
    "/score": (TENANT, {"text_1": "q", "text_2": "d"}, 200),
    "/embed": (TENANT, {"inputs": "x"}, 200),
    "/tokenize": (TENANT, {"prompt": "x"}, 200),
    "/detokenize": (TENANT, {"tokens": [65]}, 200),
    "/v1/load_lora_adapter": (ADMIN, {"lora_name": "x", "lora_path": "x"}, 400),
    "/v1/unload_lora_adapter": (ADMIN, {"lora_name": "x"}, 404),
}
# Every RPC takes any key. Each has a request, and its status.
RPCS = {
    "Generate": ({"text": "x", "params": {"max_tokens": 1}}, "OK"),
    "Tokenize": ({"text": "x"}, "OK"),
    "Detokenize": ({"token_ids": [65]}, "OK"),
    "Embed": ({"inputs": [{"text": "x"}]}, "OK"),
    "Rerank": (PAIR, "OK"),
    "Score": ({"queries": ["q"], "documents": ["d"]}, "OK"),
    "GetStatus": ({}, "OK"),
    "GetActivity": ({}, "OK"),
    "Cancel": ({"request_id": "x"}, "NOT_FOUND"),
}
METHODS = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].methods_by_name


def rpc(gateway, key, name, **more):
    """Its status and its message."""
    request = GetMessageClass(METHODS[name].input_type)(**RPCS[name][0] | more).SerializeToString()
    with grpc.insecure_channel(gateway.address) as channel:
        method = channel.unary_stream(f"/steeple.v1.InferenceService/{name}")
        try:
            list(method(request, metadata=[("authorization", f"Bearer {key}")] if key else []))
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return "OK", ""


def test_every_route_and_rpc_is_known_and_takes_just_the_keys_that_it_should(fleet):
    settings = GatewaySettings()
    assert {route.path for route in build_app(None, Keyring(settings), settings).routes} == ROUTES.keys()
    assert set(METHODS) == RPCS.keys()
    revoked = add_key(fleet.file, "leaver", admin=True)
    eventually(lambda: all(call(each, revoked, "/metrics").status == 200 for each in fleet.gateways))
    steeple("keys", "remove", "leaver", "--keys", fleet.file)
    eventually(lambda: all(call(each, revoked, "/metrics").status == 401 for each in fleet.gateways))
    stored_hash = re.search(r"sha256:\w+", fleet.file.read_text())[0]
    roles = {
        None: OPEN,
        revoked: OPEN,
        stored_hash: OPEN,
        fleet.keys["alice"]: TENANT,
        fleet.keys["ops"]: ADMIN,
        ROOT_KEY: ADMIN,
    }
    for key, role in roles.items():
        for route, (needs, body, status) in ROUTES.items():
            if needs != OPEN and role not in (needs, ADMIN):
                status = 401 if role == OPEN else 403
            response = call(fleet.gateway, key, route.replace("{name:path}", "chat"), body)
            assert response.status == status, (route, role, response.text)
        for name, (_, status) in RPCS.items():
            assert rpc(fleet.gateway, key, name)[0] == ("UNAUTHENTICATED" if role == OPEN else status), (name, role)
    logs = "".join(service.log() for service in fleet.services) + json.dumps(fleet.records())
    assert '"tenant": "alice"' in logs and not any(key in logs for key in roles if key)


def test_a_broken_file_keeps_the_last_good_one_and_its_line_is_logged(fleet, client):
    good = fleet.file.read_text()
    fleet.file.write_text(good + f'\n[tenants.oops]\nkeys = ["{fleet.keys["alice"]}"]\n')
    try:
        (event,) = eventually(lambda: fleet.gateway.events("keys_file_ignored"))
        assert event["cause"].startswith(f"line {good.count(chr(10)) + 3}: keys of tenant 'oops'")
        assert client("alice").status().ready and fleet.keys["alice"] not in fleet.gateway.log()
    finally:
        fleet.file.write_text(good)


def test_to_a_tenant_the_models_of_others_do_not_exist(fleet, client):
    bob, key = client("bob"), fleet.keys["bob"]
    listed = call(fleet.gateway, key, "/v1/models").json()["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [
        ("chat", None),
        ("gpt", None),
        ("bobs-tuning", "chat"),
    ]
    status = bob.status()
    assert [model.name for model in status.models] == ["chat", "bobs-tuning"] and status.model == "chat"
    assert [worker.model for worker in status.workers] == ["chat"]
    answers = []
    for name in ("secret-embedder", "secret-tuning", "never-served"):
        own = [call(fleet.gateway, key, f"/v1/models/{name}")]
        for route, (needs, body, _) in ROUTES.items():
            if needs == TENANT and body and route != "/embed":  # TEI's body names no model.
                own.append(call(fleet.gateway, key, route, body | {"model": name}))
        assert {response.status for response in own} == {404}
        refusals = [rpc(fleet.gateway, key, each, model=name) for each in RPCS.keys() - {"GetActivity", "Cancel"}]
        assert {code for code, _ in refusals} == {"NOT_FOUND"}
        answers.append(str([*(response.text for response in own), *refusals]).replace(name, "NAME"))
    assert len(set(answers)) == 1 and "secret" not in answers[0]
    with pytest.raises(InvalidRequestError, match=r"no model for embeddings, only 'chat', 'bobs-tuning'$"):
        bob.embed("x")


def test_a_tenant_with_only_an_adapter_gets_it_by_default_and_not_its_base(fleet, client):
    carol = client("carol")
    assert carol.generate([1], max_tokens=4).token_ids == expected_output([1], 4, adapter="f1")
    with pytest.raises(ModelNotFoundError):
        carol.generate([1], model="chat")
    assert carol.status().model == "bobs-tuning"
    seen = repr(carol.status()) + call(fleet.gateway, fleet.keys["carol"], "/v1/models").text
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = {"messages": [{"role": "user", "content": [image]}]}
    seen += call(fleet.gateway, fleet.keys["carol"], "/v1/chat/completions", body).text
    assert "takes no images" in seen
    assert "chat" not in seen + steeple("top", "--address", fleet.gateway.address, "--api-key", fleet.keys["carol"])


def test_a_tenant_hits_only_the_prefixes_of_its_cache_group(client):
    order = ["alice", "bob", "left", "right", "alice"]
    hits = [client(name).generate([9] * 130, max_tokens=1, model="chat").usage.cached_tokens for name in order]
    assert hits == [0, 0, 0, 128, 128]


def test_a_priority_beyond_the_tenants_best_is_refused(fleet, client):
    with pytest.raises(PermissionDeniedError, match="priority 1 is better than this key may ask for"):
        client("humble").generate([1], priority=1)
    assert call(fleet.gateway, fleet.keys["humble"], "/v1/embeddings", {"input": "x", "priority": -1}).status == 403
    assert client("humble").generate([1], max_tokens=1).token_ids


def test_the_limit_on_concurrent_requests_holds_across_gateways_and_models(fleet, client):
    with begun(client("few").stream([1], n=2, **LONG)):
        with pytest.raises(OverloadedError, match="limit of 1 concurrent") as refused:
            client("few", gateway=1).embed("x")
        assert refused.value.rate_limits["x-ratelimit-remaining-requests"] == "0"
        response = call(fleet.gateways[1], fleet.keys["few"], "/v1/messages", ROUTES["/v1/messages"][1])
        headers = response.getheader("retry-after"), response.getheader("x-ratelimit-limit-requests")
        assert (response.status, *headers) == (429, "1", "1")
    eventually(lambda: not client("few").top().requests)
    for gateway in (0, 1) * 3:
        client("few", gateway).generate([1], max_tokens=1, stop="x")


def test_the_requests_of_a_lost_gateway_stop_counting_at_once(fleet, client):
    few = client("few")
    with begun(client("few", gateway=1).stream([1], request_id="orphan", **LONG)):
        fleet.gateways[1].kill()
    fleet.gateways[1].start()
    try:
        eventually(lambda: not few.top().requests)
        assert few.generate([1], max_tokens=1).token_ids
    finally:
        fleet.gateways[1].wait_ready()


def test_the_limit_on_tokens_counts_prompts_once_and_all_output(fleet, client, tmp_path):
    client("thrifty").generate([1] * 50, max_tokens=20, n=3)
    url = f"{fleet.gateways[1].url}/v1"
    with openai.OpenAI(base_url=url, api_key=fleet.keys["thrifty"], max_retries=0) as api:
        with pytest.raises(openai.RateLimitError) as refused:
            api.completions.create(model="chat", prompt=[1] * 10, stream=True)
        headers = refused.value.response.headers
        assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-remaining-tokens"]) == ("60", "0")
        assert 30 < int(headers["retry-after"]) <= 60 and refused.value.code == "rate_limit_exceeded"
    line = {"custom_id": "big", "method": "POST", "url": "/v1/completions", "body": {"prompt": [1] * 61}}
    (tmp_path / "in").write_text(json.dumps(line))
    with pytest.raises(AssertionError, match="1 failed"):  # It ends, instead of trying for ever.
        steeple(
            "batch", tmp_path / "in", tmp_path / "out", "--url", fleet.gateway.url, "--api-key", fleet.keys["thrifty"]
        )
    assert "can never fit" in (tmp_path / "out").read_text()


def test_a_flood_gives_way_to_another_tenant_and_loses_no_token(fleet, client):
    with ThreadPoolExecutor(1) as pool:
        flood = pool.submit(client("alice").generate, [2], n=4, max_tokens=150, model="chat")
        eventually(lambda: [tenant.num_running for tenant in client("alice").top().tenants] == [4])
        client("bob", gateway=1).generate([3], max_tokens=2)
        assert not flood.done()
        choices = flood.result().choices
    assert sum(choice.timings.num_preemptions for choice in choices) == 1
    assert all(choice.token_ids == expected_output([2], 150) for choice in choices)


def test_a_request_is_seen_and_cancelled_by_its_tenant_or_an_admin_only(fleet, client):
    alice, bob, ops = client("alice"), client("bob", gateway=1), client("ops", gateway=1)
    hers = begun(alice.stream([1] * 9, request_id="job", n=6, **LONG))
    his = begun(bob.stream([1], request_id="job", **LONG | {"model": "bobs-tuning"}))
    private = begun(alice.stream([1], request_id="private", **LONG))
    (seen,) = bob.top().requests
    assert (seen.request_id, seen.tenant, seen.model, seen.phase) == ("job", "bob", "bobs-tuning", "decode")
    assert [(t.name, t.num_running, t.num_waiting) for t in ops.top().tenants] == [("alice", 3, 4), ("bob", 1, 0)]
    eventually(lambda: bob.top().requests[0].tokens_per_second > 0)
    connection = "--address", fleet.gateway.address, "--api-key", fleet.keys["ops"]
    assert re.search(r"private +alice +chat +decode +1 +\d+", steeple("top", *connection))
    assert len(json.loads(steeple("top", "--json", *connection))["requests"]) == 8

    with pytest.raises(RequestNotFoundError):
        bob.cancel("private")
    with pytest.raises(PermissionDeniedError):
        bob.cancel("private", tenant="alice")
    with pytest.raises(InvalidRequestError, match="the tenant must be given"):
        ops.cancel("job")
    assert bob.cancel("job") == 1 and ops.cancel("job-4") == 6
    assert steeple("cancel", "private", *connection) == "Cancelled private: 1 choice\n"
    for stream in (hers, his, private):
        with pytest.raises(CancelledError, match="by its tenant or an admin"):
            list(stream)
    record = fleet.record("private")
    jsonschema.validate(record, SCHEMA)
    assert (record["finish_reason"], record["tenant"], record["num_prefilled_tokens"]) == ("abort", "alice", 1)
    assert record["num_generation_tokens"] > 0 and record["worker_time_seconds"] > 0


def test_a_cancel_reaches_http_callers_and_the_async_client(fleet):
    async def run():
        async with AsyncClient(fleet.gateway.address, api_key=fleet.keys["alice"]) as alice:
            body = {"prompt": "x", "request_id": "both", **LONG}
            http = asyncio.create_task(
                asyncio.to_thread(call, fleet.gateway, fleet.keys["alice"], "/v1/completions", body)
            )
            own = asyncio.create_task(alice.generate("x", request_id="both", **LONG))
            while len((await alice.top()).requests) < 2:
                await asyncio.sleep(0.02)
            assert await alice.cancel("both") == 2
            with pytest.raises(CancelledError):
                await own
            return await http

    response = asyncio.run(run())
    assert (response.status, response.json()["error"]["code"]) == (499, "cancelled")


def test_usage_by_tenant_is_what_its_clients_were_told_across_failovers(fleet, client):
    name = "=sum(1)"
    told = Counter()

    def ask(route, **body):
        usage = call(fleet.gateway, fleet.keys[name], route, body).json()["usage"]
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        told.update(prompt_tokens=usage["prompt_tokens"], cached_tokens=cached)
        told.update(generated_tokens=usage.get("completion_tokens", 0))

    def ask_through(failure):
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(ask, "/v1/completions", prompt=[4] * 70, n=2, max_tokens=100, model="chat")
            eventually(lambda: any(each.num_generation_tokens for each in client(name).top().requests))
            failure.kill()
            failure.start()
            answer.result()

    ask_through(fleet.scheduler)
    ask_through(fleet.workers[0])
    ask("/v1/completions", prompt=[[4] * 70, [5] * 9], n=3, max_tokens=5, model="chat")
    ask("/v1/completions", prompt=[4] * 70, stop=chr(expected_output([4] * 70, 3)[2]), model="chat")
    ask("/v1/completions", prompt=[4] * 70, max_tokens=0, echo=True, model="chat")
    ask("/v1/embeddings", input=["some", "texts"])
    eventually(lambda: sum(record["tenant"] == name for record in fleet.records()) >= 12)
    assert (
        told["cached_tokens"] and Counter(r["num_migrations"] for r in fleet.records() if r["tenant"] == name)[1] == 4
    )

    report = json.loads(steeple("report", fleet.folder / "request_metrics.jsonl", "--by", "tenant", "--json"))
    (row,) = (row for row in report["groups"] if row["tenant"] == name)
    assert {key: row[key] for key in told} == told
    metrics = http_get(fleet.scheduler.metrics_port, "/metrics")[1]
    for key, count in told.items():
        assert f'steeple_tenant_{key}_total{{tenant="{name}"}} {count:.1f}' in metrics
