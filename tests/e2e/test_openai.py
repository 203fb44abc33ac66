"""The official openai package, and raw HTTP where it cannot say what we need, against the real stack."""

import json
import re
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import jsonschema
import openai
import pytest

from tests.support.checkpoints import ids, reference_logits
from tests.support.stack import eventually, http_get
from tests.support.tokenizers import CALL, END_CALL, END_OF_TURN, EOS, spell

HI = [{"role": "user", "content": "hi"}]
NO_EOS = {"ignore_eos": True}
NUMBERS = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/digit"}, "b": {"$ref": "#/$defs/digit"}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": NUMBERS}} for name in ("add", "sub")]


def connect(stack):
    return openai.OpenAI(base_url=f"{stack.gateway.url}/v1", api_key="unused", max_retries=0, timeout=300)


@pytest.fixture
def api(tiny_server):
    with connect(tiny_server) as api:
        yield api


@pytest.fixture
def sdk(tiny_server):
    with tiny_server.client() as client:
        yield client


def post(stack, route, body):
    connection = HTTPConnection("127.0.0.1", stack.gateway.port, timeout=60)
    connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body))
    response = connection.getresponse()
    return response.status, response.read().decode()


def complete(api, prompt=(1, 2, 3), max_tokens=12, extra=None, **options):
    options = {"seed": 0, "prompt": prompt, "max_tokens": max_tokens} | options
    return api.completions.create(model="tiny", extra_body=extra, **options)


def tokens_of(api, extra=None, **options):
    return complete(api, extra={"return_token_ids": True} | (extra or {}), **options).choices[0].token_ids


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"seed": 0}, {"seed": 5, "top_p": 0.9, "stop": ["e", "k"]}], ids=str
)
def test_http_and_grpc_give_the_same_text_streamed_or_not(api, sdk, options):
    options = options | {"max_tokens": 60}
    text = sdk.generate("Once", **options).text
    assert text == "".join(chunk.text for chunk in sdk.stream("Once", **options)) != ""
    assert text == complete(api, "Once", **options).choices[0].text
    assert text == "".join(chunk.choices[0].text for chunk in complete(api, "Once", stream=True, **options))
    reply, chat = sdk.chat(HI, **options).text, api.chat.completions.create
    assert reply == chat(model="tiny", messages=HI, **options).choices[0].message.content
    assert reply == "".join(c.choices[0].delta.content for c in chat(model="tiny", messages=HI, stream=True, **options))


def test_the_message_forms_that_clients_send(api, sdk):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    ]
    reply = api.chat.completions.create(
        model="tiny", messages=messages, max_completion_tokens=5, temperature=0, user="u", store=False
    )
    assert (
        reply.choices[0].message.content
        == sdk.chat([{"role": "system", "content": "Be brief."}, *HI], max_tokens=5, temperature=0).text
    )
    assert (reply.object, reply.model, reply.choices[0].message.role) == ("chat.completion", "tiny", "assistant")
    assert (
        reply.id.endswith(reply.timings["request_id"])
        and reply.timings["num_prompt_tokens"] == reply.usage.prompt_tokens
    )


@pytest.mark.parametrize("prompts", [["a", "bc"], [[1, 2], [3, 4, 5]]])
def test_lists_of_prompts_with_several_choices_each(api, prompts):
    reply = complete(api, prompts, n=3, seed=1, extra=NO_EOS)
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert len({choice.text for choice in reply.choices}) == len({c.timings["request_id"] for c in reply.choices}) == 6
    assert reply.choices[3].text == complete(api, prompts[1], seed=1, extra=NO_EOS).choices[0].text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 72, 77)


@pytest.mark.parametrize("stream_options", [openai.omit, {}, {"include_usage": True}])
def test_usage_comes_in_its_own_last_chunk_only_when_asked(api, stream_options):
    chunks = list(complete(api, n=2, stream=True, stream_options=stream_options, extra=NO_EOS))
    with_usage = [chunk for chunk in chunks if chunk.usage or not chunk.choices]
    assert with_usage == (chunks[-1:] if stream_options else [])
    assert all((c.choices, c.usage.prompt_tokens, c.usage.completion_tokens) == ([], 3, 24) for c in with_usage)


def test_cached_tokens_are_reported_and_salts_keep_tenants_apart(api):
    replies = [complete(api, ids(100, 9), 1, {"cache_salt": salt}) for salt in ("a", "b", None, "a")]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 0, 64]


def test_sampling_options_reach_the_worker(api):
    assert tokens_of(api, logit_bias={str(END_OF_TURN): 100}) == [END_OF_TURN]
    assert tokens_of(api, {"min_tokens": 4}, logit_bias={str(END_OF_TURN): 100})[4:] == [END_OF_TURN]
    assert tokens_of(api, NO_EOS, logit_bias={str(END_OF_TURN): 100}) == [END_OF_TURN] * 12
    assert tokens_of(api, NO_EOS, logit_bias={str(END_OF_TURN): 100}, stop="<end>") == [END_OF_TURN]
    assert tokens_of(api, {"stop_token_ids": [7]}, logit_bias={"7": 100}) == [7]
    greedy = tokens_of(api, NO_EOS, temperature=0, max_tokens=80)
    for narrow in ({"min_p": 1}, {"top_k": 1}, {"top_p": 1e-9}):
        assert tokens_of(api, NO_EOS | narrow, max_tokens=80) == greedy
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}):
        assert len(set(tokens_of(api, NO_EOS | penalty, temperature=0, max_tokens=80))) > len(set(greedy))


def test_a_seeded_request_is_the_same_alone_beside_others_and_after_preemption(sdk):
    options = {"seed": 7, "temperature": 0.9, "max_tokens": 300, "frequency_penalty": 0.3, "regex": "[a-z ]{400}"}
    prompts = [ids(100, seed) for seed in range(5)]
    alone = [sdk.generate(prompt, cache_salt="alone", **options).token_ids for prompt in prompts]
    with sdk.stream([1], max_tokens=200, ignore_eos=True) as unseeded:
        next(unseeded)
        together = sdk.generate_many(prompts, **options)
    assert any(done.timings.num_preemptions for done in together)
    assert [done.token_ids for done in together] == alone


def test_echo_with_logprobs_agrees_with_transformers_even_when_cached(api, tiny):
    prompt = [token % 95 + 32 for token in ids(200)]
    for stream in (False, True, False):
        reply = complete(api, prompt, 3, {"return_token_ids": True, "top_k": 1}, echo=True, logprobs=5, stream=stream)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        tokens = prompt + [token for choice in choices for token in choice.token_ids]
        expected = reference_logits(tiny, tokens).log_softmax(1)
        first, *logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
        assert first is None and logprobs == pytest.approx(expected[range(202), tokens[1:]].tolist(), abs=1e-3)
        best = [max(top.values()) for choice in choices for top in choice.logprobs.top_logprobs if top]
        assert best == pytest.approx(expected.amax(1)[:-1].tolist(), abs=1e-3)
        assert choices[0].text.startswith(bytes(prompt).decode()) and choices[0].logprobs.text_offset[:200] == list(
            range(200)
        )


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_no_tokens_scores_the_prompt(api, stream):
    def choice(max_tokens, **options):
        reply = complete(api, "abc", max_tokens, echo=True, stream=stream, **options)
        return (next(reply) if stream else reply).choices[0]

    scored, plain = choice(0, logprobs=1), choice(0)
    assert scored.logprobs.token_logprobs == choice(1, logprobs=1).logprobs.token_logprobs[:4]
    assert (scored.text, scored.finish_reason) == (plain.text, plain.finish_reason) == ("abc", "length")
    assert plain.logprobs is None


def test_every_choice_gets_its_own_prompts_logprobs(api):
    prompts = [ids(150, 1), [5], ids(70, 2)]
    alone = [complete(api, prompt, 1, echo=True, logprobs=2).choices[0].logprobs for prompt in prompts]
    for choice in complete(api, prompts, 1, echo=True, logprobs=2, n=3).choices:
        expected = alone[choice.index // 3]
        assert choice.logprobs.tokens[:-1] == expected.tokens[:-1]
        assert choice.logprobs.token_logprobs[1:-1] == pytest.approx(expected.token_logprobs[1:-1], abs=1e-4)


SCHEMAS = [
    NUMBERS,
    {"type": "integer", "maximum": 10**12, "minimum": -5},
    {"enum": ["é", 3, None, {"k": []}]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[a-f]{3}-[0-9]{2}$"},
    {"type": "string", "maxLength": 6},
    {"anyOf": [{"type": "number", "minimum": 0, "maximum": 1}, {"type": "null"}]},
    {"type": "array", "prefixItems": [{"const": "x"}, NUMBERS["$defs"]["digit"]], "items": False},
    {
        "type": "object",
        "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
        "required": ["next"],
        "additionalProperties": False,
    },
    {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}, "additionalProperties": False},
]


def test_100_sampled_replies_fit_their_schemas(api):
    finished = 0
    for schema in SCHEMAS:
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        reply = api.chat.completions.create(
            model="tiny", messages=HI, n=10, seed=3, max_tokens=150, response_format=wanted, logit_bias={"32": 100}
        )
        for choice in reply.choices:
            if choice.finish_reason != "length":
                jsonschema.validate(json.loads(choice.message.content), schema)
                finished += 1
    assert finished >= 80


OPTIONAL_PROPERTIES = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(800)}}


def chain(links):
    definitions = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(links)} | {str(links): {}}
    return {"$ref": "#/$defs/0", "$defs": definitions}


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": chain(5000)}, "nested too deeply"),
        ({"guided_json": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, "grammar"),
        ({"guided_json": OPTIONAL_PROPERTIES}, "json_schema cannot be enforced"),
        ({"guided_regex": "("}, "regex"),
        ({"guided_regex": "a?" * 100_000}, "to compile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_grammar_that_cannot_work_is_a_400_and_harms_nobody(api, extra, named):
    with pytest.raises(openai.BadRequestError, match=named):
        complete(api, extra=extra, max_tokens=30)
    assert complete(api, extra={"guided_choice": [f"c{i}" for i in range(3000)]}).choices[0].text.startswith("c")


def test_harmless_annotations_and_null_fields_are_accepted(api):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}
    properties = {"propertyNames": {"type": "string", "format": "binary", "maxLength": 0}, "format": record}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    reply = complete(api, max_tokens=60, extra={"guided_json": schema, "reasoning_effort": None}, stop="")
    assert json.loads(reply.choices[0].text) == {"propertyNames": "", "format": {}}


def test_text_offsets_count_characters(api):
    logprobs = complete(api, "a 🧭 b", 1, echo=True, logprobs=0).choices[0].logprobs
    assert (logprobs.tokens[0], logprobs.text_offset) == ("<s>", [0, 0, 1, 2, 2, 2, 2, 3, 4, 5])


def test_json_object_regex_and_choice(api):
    reply = complete(
        api, ids(300), 100, {"response_format": {"type": "json_object"}}, logit_bias={"34": 6, "125": 6}, seed=1, n=4
    )
    assert {type(json.loads(choice.text)) for choice in reply.choices if choice.finish_reason == "stop"} == {dict}
    for extra, pattern in [
        ({"structured_outputs": {"regex": r"\d{0,1}[a-c]/é\n"}}, r"[0-9]?[a-c]/é\n"),
        ({"guided_regex": r"\d[\d_]\d"}, "[0-9][0-9_][0-9]"),
        ({"guided_json": {"type": "string", "pattern": r"^\d{3}$"}}, '"[0-9]{3}"'),
        ({"guided_choice": ["a</s>"]}, "a</s>"),
        ({"guided_regex": "<s>[ab]<end>"}, "<s>[ab]<end>"),
        ({"guided_regex": "ok|no"}, "ok|no"),
        ({"guided_regex": r"a\\"}, r"a\\"),
        ({"structured_outputs": {"choice": ['a"b', "c\\d", "🧭"]}}, r'a"b|c\\d|🧭'),
    ]:
        texts = [choice.text for choice in complete(api, extra=extra, n=8).choices]
        assert [text for text in texts if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize(
    ("choice", "names"), [("required", {"add", "sub"}), ({"type": "function", "function": {"name": "sub"}}, {"sub"})]
)
def test_a_grammar_makes_even_a_random_model_call_a_tool(api, choice, names):
    tools = [{"type": "function", "function": {"name": "add"}}, TOOLS[1]]
    reply = api.chat.completions.create(
        model="tiny", messages=HI, tools=tools, tool_choice=choice, parallel_tool_calls=False, n=12, seed=0
    )
    assert {choice.finish_reason for choice in reply.choices} == {"tool_calls"}
    calls = [call.function for choice in reply.choices for call in choice.message.tool_calls]
    assert len(calls) == 12 and {call.name for call in calls} <= names
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), NUMBERS if call.name == "sub" else {"const": {}})


@pytest.mark.parametrize(
    ("max_tokens", "count", "reason"), [(200, 2, "tool_calls"), (70, 1, "length"), (30, 0, "length")]
)
def test_tool_calls_streamed_or_not_and_cut_short(fake_server, max_tokens, count, reason):
    call = [CALL, *spell('\n{"name": "add", "arguments": {"a": 1}}\n'), END_CALL]
    history = [
        *HI,
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "type": "function", "function": {"name": "add", "arguments": "null"}}],
        },
    ]
    tools = [{"type": "function", "function": {"name": "add"}}]
    name = fake_server.script([*b"Hm.", *call, *b"\n", *call, EOS])
    request = {
        "model": "tiny",
        "messages": history,
        "tools": tools,
        "max_tokens": max_tokens,
        "extra_headers": {"X-Request-Id": name},
    }
    with connect(fake_server) as api:
        whole = api.chat.completions.create(**request).choices[0]
        chunks = [chunk.choices[0] for chunk in api.chat.completions.create(stream=True, **request)]
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert whole.finish_reason == chunks[-1].finish_reason == reason
    assert whole.message.content == "".join(chunk.delta.content or "" for chunk in chunks)
    assert [call.index for call in streamed if call.id] == list(range(count))
    joined = ["".join(call.function.arguments for call in streamed if call.index == index) for index in range(count)]
    assert joined + [call.function.arguments for call in whole.message.tool_calls or ()] == ['{"a": 1}'] * 2 * count


def test_models_tokenize_and_probes(api, tiny_server):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]
    tokens = json.loads(post(tiny_server, "/tokenize", b'\xef\xbb\xbf{"prompt": "ok"}\r\n')[1])
    assert (tokens["count"], tokens["max_model_len"]) == (2, 512)
    assert json.loads(post(tiny_server, "/detokenize", {"tokens": tokens["tokens"]})[1]) == {"prompt": "<s>ok"}
    assert [http_get(tiny_server.gateway.port, route)[0] for route in ("/health", "/ready", "/docs")] == [200] * 3
    assert "ChatBody" in json.loads(http_get(tiny_server.gateway.port, "/openapi.json")[1])["components"]["schemas"]


@pytest.mark.parametrize(
    ("options", "status", "named"),
    [
        ({"prompt": ids(600)}, 400, "600 tokens"),
        ({"extra": {"model": "other"}}, 404, "other"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"seed": 2**70}, 400, "seed"),
        ({"logit_bias": {"x": 1}}, 400, "logit_bias"),
        ({"max_tokens": 0, "logprobs": 1}, 400, "max_tokens"),
        ({"suffix": "x"}, 400, "suffix"),
        ({"best_of": 3}, 400, "best_of"),
        ({"extra": {"use_beam_search": True}}, 400, "use_beam_search"),
        ({"extra": {"guided_json": {"type": "nonsense"}}}, 400, "nonsense"),
        ({"prompt": [[1]] * 100, "n": 100}, 400, "2048 choices"),
        ({"prompt": ["a"] * 512, "stop": "x" * 2_000_000}, 400, "once for each prompt"),
        ({"prompt": ids(500), "n": 100, "echo": True, "logprobs": 20}, 400, "prompt_logprobs"),
        ({"logit_bias": dict.fromkeys(map(str, range(20_000)), "x")}, 400, "20000 entries"),
        ({"prompt": "x" * (9 << 20)}, 413, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_streamed_request_gets_a_status_and_openais_error_body(api, tiny_server, options, status, named):
    name = uuid.uuid4().hex
    with pytest.raises(openai.APIStatusError) as caught:
        complete(api, stream=True, extra_headers={"X-Request-Id": name}, **options)
    eventually(lambda: name in [event["request_id"] for event in tiny_server.gateway.events("request_refused")])
    assert caught.value.status_code == status
    assert named in caught.value.body["message"] and caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"\xff", b"[]", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=len,
)
def test_a_malformed_body_is_a_400(tiny_server, body):
    status, text = post(tiny_server, "/v1/completions", body)
    assert status == 400 and json.loads(text)["error"]["message"]


def test_priority_orders_the_queue(stack):
    stack.start(step_seconds=0.1)
    with connect(stack) as api, stack.client() as client, ThreadPoolExecutor(2) as pool:
        blockers = [client.stream([1], max_tokens=400) for _ in range(4)]
        for blocker in blockers:
            next(blocker)
        futures = []
        for priority in (1, -1):
            futures.append(pool.submit(complete, api, [2], 1, {"priority": priority}))
            eventually(lambda: client.status().num_waiting == len(futures))
        blockers[0].close()
        low, high = (future.result().timings["timestamp"] for future in futures)
    assert high < low


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_blocks_within_two_steps(stack, stream):
    stack.start(step_seconds=0.4)
    body = json.dumps({"prompt": [1] * 400, "max_tokens": 100, "stream": stream, "request_id": "gone"})
    with stack.client() as client:
        with socket.create_connection(("127.0.0.1", stack.gateway.port)) as connection:
            connection.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            before = eventually(lambda: (worker := client.status().workers[0]).used_blocks and worker)
        after = eventually(lambda: not (worker := client.status().workers[0]).used_blocks and worker)
    assert after.num_steps - before.num_steps <= 2
    assert stack.record("gone")["finish_reason"] == "abort"


def test_no_chunk_comes_before_the_first_token(stack):
    stack.start(step_seconds=0.1)
    with connect(stack) as api:
        started = time.monotonic()
        chunks = api.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "x" * 400}], max_tokens=1, stream=True
        )
        first = next(chunks)
    assert time.monotonic() - started >= 0.4 and first.timings["prefill_time_seconds"] >= 0.4
    assert first.choices[0].delta.role == "assistant" and first.choices[0].delta.content
