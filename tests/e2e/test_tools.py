"""Tools and the options that shape a prompt, through the SDK and real processes."""

import pytest

from steeple import InvalidRequestError
from tests.support.dialects import tool
from tests.support.tokenizers import EOS

HI = [{"role": "user", "content": "hi"}]


def test_text_that_follows_a_call_arrives_after_it(fake_server):
    text = 'a<tool_call>{"name": "f", "arguments": {}}</tool_call>b'
    name = fake_server.script([*text.encode(), EOS])
    with fake_server.client() as client:
        # The stop string holds all of the text back until the last token.
        chunks = list(client.stream_chat(HI, tools=[tool("f")], stop=text + "!", request_id=name))
    news = [(chunk.text, [delta.arguments for delta in chunk.tool_call_deltas]) for chunk in chunks]
    assert [item for item in news if any(item)] == [("a", ["{}"]), ("b", [])]


def test_a_tool_that_is_not_strict_is_called_whatever_its_schema(tiny_server):
    options = {"tool_choice": {"function": {"name": "f"}}, "logit_bias": {ord("}"): 100}, "seed": 0}
    with tiny_server.client() as client:
        (call,) = client.chat(HI, tools=[tool("f", a={"type": "nonsense"})], **options).tool_calls
        assert (call.name, call.arguments) == ("f", "{}")
        with pytest.raises(InvalidRequestError, match=r"the tool f: .*nonsense") as caught:
            client.chat(HI, tools=[tool("f", strict=True, a={"type": "nonsense"})], **options)
    assert caught.value.param == "tools"


def test_no_tokens_can_be_asked_for_with_the_prompts_logprobs(tiny_server):
    options = {"prompt_logprobs": 1, "n": 2, "stop": "x", "logit_bias": {EOS: 100}}
    with tiny_server.client() as client:
        expected = client.generate("abc", max_tokens=1, **options).prompt_logprobs
        choices = client.generate("abc", max_tokens=0, **options).choices
    assert len(expected) == 3 and [choice.prompt_logprobs for choice in choices] == [expected] * 2
    assert [(c.text, c.token_ids, c.usage.completion_tokens, c.finish_reason) for c in choices] == [
        ("", [], 0, "length")
    ] * 2
