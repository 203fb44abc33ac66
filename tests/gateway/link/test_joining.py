"""Tokens that have gathered for a gRPC client reach it in one response, which says the same as they would apart."""

import asyncio

from gateway.access.caller import ANYONE
from gateway.limits.call_context import CallContext
from gateway.limits.memory import MemoryBudget, Reservation
from gateway.link.choice import Choice
from gateway.link.generation import MAX_JOINED_BYTES, Generation
from gateway.prompt.validation import validate
from steeple.options import chat_request
from steeple.v1 import inference_pb2 as pb
from steeple.v1.scheduler_pb2 import Call, Update
from tests.support.families import family_vocabulary

VOCABULARY = family_vocabulary("qwen-3")
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def joined(*texts, **options):
    """What a client reads once the choices have written these texts, one after the other."""
    request = chat_request([{"role": "user", "content": "hi"}], {"n": len(texts), **options})
    choices = [Choice(index, each, VOCABULARY, 0) for index, each in enumerate(validate(request, VOCABULARY, 8192))]
    generation = Generation(Call(), choices, VOCABULARY, CallContext(Reservation(MemoryBudget(1 << 30)), ANYONE), 4096)
    list(generation.submit(choices))
    for choice, text in zip(choices, texts, strict=True):
        for token in VOCABULARY.encode(text, add_special_tokens=False):
            generation.apply(choice, Update(token_id=token, detail={"logprobs": {"chosen": {"token_id": token}}}))
        generation.apply(choice, Update(finish_reason=pb.FINISH_REASON_STOP, timings={}))

    async def read():
        responses = []
        async for response in generation:
            generation.join_unread(response)
            responses.append(response)
        return responses

    return asyncio.run(read())


def test_each_choices_tokens_are_joined_with_their_logprobs_and_its_end():
    first, second = joined("<think>a b</think>c d", "e f")
    assert [(r.index, r.reasoning, r.text) for r in (first, second)] == [(0, "a b", "c d"), (1, "", "e f")]
    assert list(second.token_ids) == VOCABULARY.encode("e f", add_special_tokens=False)
    for response in first, second:
        assert [entry.chosen.token_id for entry in response.logprobs] == list(response.token_ids)
        assert response.finish_reason and response.usage.completion_tokens == len(response.token_ids)


def test_text_that_follows_a_call_is_not_put_before_it():
    responses = joined(f"Hm. {CALL} Done.", tools=[{"function": {"name": "add"}}])
    assert (responses[0].text, responses[0].tool_call_deltas[0].name) == ("Hm. ", "add")
    assert (responses[-1].text, list(responses[-1].tool_call_deltas)) == ("Done.", [])
    assert "".join(delta.arguments for response in responses for delta in response.tool_call_deltas) == '{"a": 1}'


def test_a_long_backlog_comes_in_several_responses():
    responses = joined("ab " * 500)
    assert "".join(response.text for response in responses) == "ab " * 500
    assert len(responses) > 1 and max(response.ByteSize() for response in responses) < MAX_JOINED_BYTES + 100
