"""Real models through the whole stack, against transformers' float32 greedy choices."""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import anthropic
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import GRANITE, SMOL, assert_greedy, reference_logits
from tests.support.dialects import HI, tool
from tests.support.stack import ROOT, Stack

pytestmark = pytest.mark.real_model

GREEDY = {"temperature": 0, "ignore_eos": True}
TEXTS = [
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a book. " * 9,
    "def mean(values):\n    total = sum(values)\n    return total / len(values)\n\n\n" * 9,
    "Le train de nuit quitte la gare à dix heures, traverse trois frontières et arrive au lever du soleil. " * 9,
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Gives a model's server, which is started once."""
    with ExitStack() as stacks:

        @cache
        def start(model):
            return stacks.enter_context(Stack(tmp_path_factory.mktemp("real"))).start(model, max_model_len=1024)

        yield start


def prompts_of(client, lengths):
    return [client.tokenize(text)[:length] for text, length in zip(TEXTS, lengths, strict=True)]


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_alone_in_a_batch_and_after_a_prefix_hit(served, model):
    stack = served(model)
    with stack.client() as client:
        messages = [{"role": "user", "content": "Name three rivers 🧭."}]
        tokenizer = AutoTokenizer.from_pretrained(model)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = client.chat(messages, max_tokens=24, temperature=0, request_id="rivers")
        assert client.tokenize(messages) == prompt
        assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        assert_greedy(model, prompt, reply.token_ids)

        prompts = prompts_of(client, [140, 7, 64])
        for cached in ([0, 0, 0], [128, 0, 0]):
            results = client.generate_many(prompts, max_tokens=12, **GREEDY)
            assert [done.usage.cached_tokens for done in results] == cached
            for prompt, done in zip(prompts, results, strict=True):
                assert_greedy(model, prompt, done.token_ids)
    assert all("rivers" in [event["request_id"] for event in service.events()] for service in stack.services)


def test_granite_completes_a_tool_call_round_trip_and_its_logprobs_are_transformers(served):
    class Weather(pydantic.BaseModel):
        """Gives the present weather in a city."""

        city: str

    stack = served(GRANITE)
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    strict = openai.pydantic_function_tool(Weather, name="get_weather")
    plain = {"type": "function", "function": dict(strict["function"]) | {"strict": False}}
    request = {"model": GRANITE, "messages": messages, "temperature": 0, "max_tokens": 60}
    api = openai.OpenAI(base_url=f"{stack.gateway.url}/v1", api_key="unused", max_retries=0, timeout=300)
    with api, stack.client() as client:
        with api.chat.completions.stream(tools=[strict], **request) as stream:
            assert stream.get_final_completion().choices[0].message.tool_calls[0].function.parsed_arguments == Weather(
                city="Boston"
            )
        asked = api.chat.completions.create(tools=[plain], **request).choices[0]
        (call,) = asked.message.tool_calls
        assert (asked.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Boston"})
        messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
        assert "23" in api.chat.completions.create(tools=[plain], **request).choices[0].message.content

        example = subprocess.run(
            [sys.executable, ROOT / "examples/agent.py", f"{stack.gateway.url}/v1"], capture_output=True, text=True
        )
        *calls, answer = example.stdout.splitlines()
        assert len(calls) == 2 and "12" in answer and "7" in answer, example

        tools = [{"name": "get_weather", "description": Weather.__doc__, "input_schema": Weather.model_json_schema()}]
        turns = messages[:1]
        asking = {
            "model": GRANITE,
            "messages": turns,
            "tools": tools,
            "max_tokens": 60,
            "extra_body": {"temperature": 0},
        }
        with anthropic.Anthropic(base_url=stack.gateway.url, api_key="unused") as other:
            with other.messages.stream(**asking) as stream:
                asked = stream.get_final_message()
            (call,) = asked.content
            assert (asked.stop_reason, call.input) == ("tool_use", {"city": "Boston"})
            result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"celsius": 23}'}
            turns += [{"role": "assistant", "content": asked.content}, {"role": "user", "content": [result]}]
            with other.messages.stream(**asking) as stream:
                assert "23" in "".join(stream.text_stream)

        request |= {"messages": HI, "max_tokens": 8, "extra_body": {"return_token_ids": True}}
        choice = api.chat.completions.create(logprobs=True, top_logprobs=3, **request).choices[0]
        expected = reference_logits(
            GRANITE, client.tokenize(HI) + choice.token_ids[:-1], len(choice.token_ids)
        ).log_softmax(1)
    for entry, row in zip(choice.logprobs.content, expected, strict=True):
        assert [entry.logprob, *(top.logprob for top in entry.top_logprobs[1:])] == pytest.approx(
            row.topk(3).values.tolist(), abs=2e-3
        )
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode().startswith(choice.message.content)


def test_granite_calls_its_tool_once_and_answers_in_the_schema(served):
    weather = tool("get_weather", "Gives the present weather in a city.", city={"type": "string"})
    report = tool("", city={"type": "string"}, celsius={"type": "integer"})["function"]["parameters"]
    options = {"tools": [weather], "json_schema": report, "temperature": 0, "max_tokens": 60}
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    with served(GRANITE).client() as client:
        asked = client.chat(messages, **options)
        (call,) = asked.tool_calls
        messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny."}]
        assert json.loads(client.chat(messages, **options).text) == {"city": "Boston", "celsius": 23}


# One real model is enough for the slow path.
@pytest.mark.parametrize(("kernels", "model"), [("auto", GRANITE), ("auto", SMOL), ("portable", SMOL)])
def test_in_odd_chunks_and_micro_batches_with_preemption(stack, model, kernels):
    scheduler = {"long_prefill_token_threshold": 19, "target_itl_ms": 0}
    worker = {"max_num_batched_tokens": 50, "max_microbatch_tokens": 23, "num_kv_blocks": 6, "cpu_kernels": kernels}
    stack.start(model, scheduler=scheduler, **worker)
    with stack.client() as client:
        prompts = prompts_of(client, [120, 58, 122])
        results = stack.generate_together(prompts, max_tokens=20, **GREEDY)
    assert sum(done.timings.num_preemptions for done in results) > 0
    assert results[0].timings.num_prefill_chunks >= 7
    for prompt, done in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, done.token_ids)
