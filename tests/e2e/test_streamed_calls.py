"""Every format of calls, through the scripted worker, in every dialect."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.dialects import CHAT, DIALECTS, RESPONSES, Answer, events_of, send
from tests.support.families import FAMILIES, family_tokenizer
from tests.support.stack import Stack, eventually, http_get
from tests.support.tokenizers import EOS

F, G = '{"name":"f","arguments":{"a":"é"}}', '{"name":"g","arguments":{}}'
CALLS = [["f", '{"a":"é"}'], ["g", "{}"]]
# One family for each format: what its model writes, and what that means.
OUTPUTS = {
    "qwen-3": (f"<think>é</think>A<tool_call>{F}</tool_call>", Answer("é", "A", CALLS[:1])),
    "granite-3.3": (f"<|tool_call|>[{F},{G}]", Answer(calls=CALLS)),
    "llama-3": (F.replace("arguments", "parameters"), Answer(calls=CALLS[:1])),
    "mistral-old": (f"[TOOL_CALLS][{F}]", Answer(calls=CALLS[:1])),
    "mistral-new": ('[THINK]é[/THINK]A[TOOL_CALLS]f[ARGS]{"a":"é"}[TOOL_CALLS]g[ARGS]{}', Answer("é", "A", CALLS)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("families")) as stack:
        stack.start(workers=0)
        for family in OUTPUTS:
            model = {
                "tokenizer_json": family_tokenizer(family).to_str(),
                "chat_templates": {"default": FAMILIES[family][0]},
            }
            stack.add_fake_worker(model=model | {"name": family})
        eventually(lambda: all(f'"{family}"' in http_get(stack.gateway.port, "/v1/models")[1] for family in OUTPUTS))
        yield stack


def tokens_of(family, text):
    return [*family_tokenizer(family).encode(text, add_special_tokens=False).ids, EOS]


@pytest.mark.parametrize("family", OUTPUTS)
def test_output_cut_at_every_token_is_the_same_streamed_or_not_in_all_dialects(server, family):
    text, expected = OUTPUTS[family]
    tokens = tokens_of(family, text)
    options = {"tools": "fg", "model": family, "request_id": server.script(tokens)}

    def answer_with(max_tokens):
        *exact, parsed = (
            dialect.ask(server.gateway, stream, max_tokens, **options)
            for dialect in DIALECTS
            for stream in (True, False)
        )
        assert exact == [exact[0]] * 5 and parsed.with_parsed_arguments() == exact[0].with_parsed_arguments()
        return exact[0]

    whole = answer_with(len(tokens))
    assert whole == replace(expected, num_tokens=whole.num_tokens)
    with ThreadPoolExecutor(4) as pool:
        cut = list(pool.map(answer_with, range(1, whole.num_tokens)))
    assert all(answer.cut_short for answer in cut)
    # Arguments are given as they are written, and a call that has begun is never text as well.
    begun = [answer for answer in cut if answer.calls]
    assert ["f", '{"a":'] in [answer.calls[0] for answer in begun]
    assert {answer.text for answer in begun if len(answer.calls) == len(expected.calls)} == {expected.text}


def test_a_response_says_which_calls_are_incomplete(server):
    def statuses(text, max_tokens):
        name = server.script(tokens_of("qwen-3", text))
        body = RESPONSES.body(max_tokens, "fg") | {"model": "qwen-3", "request_id": name}
        reply = json.load(send(server.gateway, RESPONSES.route, body))
        return reply["status"], [item["status"] for item in reply["output"] if item["type"] == "function_call"]

    twice = f"<tool_call>{G}</tool_call>" * 2
    assert statuses(twice, 55) == ("incomplete", ["completed", "incomplete"])
    assert statuses(twice, 57) == ("incomplete", ["completed", "completed"])
    assert statuses(twice.replace("{}", "{?}", 1), 99) == ("completed", ["completed"])


def test_chat_counts_reasoning_and_takes_vllms_switches(server):
    name = server.script(tokens_of("qwen-3", "<think>abc</think>A.B"))
    options = {"model": "qwen-3", "request_id": name, "stop": "."}
    switches = {"include_reasoning": False, "include_stop_str_in_output": True}
    for stream in (False, True):
        assert CHAT.ask(server.gateway, stream, 20, **options) == Answer("abc", "A", num_tokens=7)
        assert CHAT.ask(server.gateway, stream, 20, **options, **switches) == Answer("", "A.", num_tokens=7)
    *_, last = events_of(send(server.gateway, CHAT.route, CHAT.body(20) | options | {"stream": True}))
    assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}
