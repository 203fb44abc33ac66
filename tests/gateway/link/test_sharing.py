"""What the choices of a call share is kept and sent once."""

import asyncio
import json
import random

import pytest

from gateway.access.caller import ANYONE
from gateway.grammar.writer import write_grammar
from gateway.http.openai.bodies import ChatBody, CompletionBody
from gateway.http.openai.chat_reply import ChatReply
from gateway.http.openai.completion_reply import CompletionReply
from gateway.limits.call_context import CallContext
from gateway.limits.memory import MemoryBudget, Reservation
from gateway.limits.threads import Threads
from gateway.link.choice import Choice
from gateway.link.generation import OUTPUT_TOKENS_PER_MESSAGE, Generation
from gateway.link.scheduler_link import SchedulerLink
from gateway.prompt.validation import validate
from gateway.prompt.vocabulary import Vocabulary
from gateway.request_path import RequestPath
from gateway.settings import GatewaySettings
from scheduler_svc.dispatch.session import BYTES_PER_MESSAGE, UPDATES_PER_MESSAGE, GatewaySession, unpack_requests
from steeple import InvalidRequestError, OverloadedError
from steeple.common.waiting import first_of
from steeple.options import prompt_request
from steeple.v1 import inference_pb2 as pb
from steeple.v1.scheduler_pb2 import Call, Capacity, Update
from steeple.v1.worker_pb2 import TokenDetail
from tests.support.tokenizers import tiny_model

CONTEXT = 1 << 20
# As docs/api.md states them.
FACTOR, BYTES_PER_CHOICE, BYTES_PER_CALL = 12, 80, 256


def large_vocabulary():
    model = tiny_model()
    model.vocab_size = 50_000
    return Vocabulary(model)


VOCABULARY = large_vocabulary()


def new_context(**fields):
    return CallContext(Reservation(MemoryBudget(1 << 30)), ANYONE, **fields)


def multiplied_body(rng):
    """Every field that can repeat is absent, small or large, whatever the others are."""

    def count(most):
        return rng.choice([1, rng.randint(1, most), most])

    def text(most):
        return rng.choice(["x", "🧭", '"', "\n"]) * count(most)

    def token_ids():
        return rng.sample(range(VOCABULARY.size), count(4096))

    properties = {f"{index}{text(4)}": {} for index in range(count(500))}
    grammars = [
        {"guided_choice": [text(4) for _ in range(count(2000))]},
        {"guided_regex": rng.choice(["a", "🧭", "/", r"\d"]) * count(2000)},
        {"guided_json": {"properties": properties}},
        {"stop_token_ids": token_ids(), "stop": [text(1024) for _ in range(count(64))]},
    ]
    optional = {
        "logit_bias": dict.fromkeys(map(str, token_ids()), 1),
        "cache_salt": text(1024),
        "request_id": "r" * 128,
    }
    body = {name: value for name, value in optional.items() if rng.random() < 0.5} | {"n": count(128)}
    if rng.random() < 0.7:
        prompts = [text(2000)] * count(16) if rng.random() < 0.5 else [token_ids()] * count(16)
        echo = {"echo": True, "logprobs": 0} if rng.random() < 0.3 else {}
        return CompletionBody, body | rng.choice(grammars) | echo | {"prompt": prompts}
    tools = [{"function": {"name": f"t{index}"}} for index in range(count(500))]
    body |= rng.choice([*grammars, {"tools": tools, "tool_choice": "required"}])
    return ChatBody, body | {"messages": [{"role": "user", "content": text(100)}] * count(100)}


def test_what_reaches_the_scheduler_stays_within_a_factor_of_the_body(monkeypatch):
    async def accept(spec):
        """Compiling these grammars would take minutes, and adds nothing to a message."""
        return write_grammar(spec, VOCABULARY.added_ids)

    monkeypatch.setattr(VOCABULARY.grammar_compiler, "compile", accept)

    async def messages_for(requests):
        """Those that the real request path sends at first, and again after it has lost a scheduler."""
        link = SchedulerLink(GatewaySettings())
        link._outbox, link.catalogue._announced[""] = asyncio.Queue(), VOCABULARY
        link.catalogue.update(Capacity(revisions=[{"ready": True, "max_model_len": CONTEXT}], routes=[{}]))

        async def call():
            async with RequestPath(GatewaySettings(), link).generate(requests, new_context(timeout=60)):
                raise AssertionError("no token was sent")

        async def resubmit():
            messages.append(await link._outbox.get())
            link._submit(*link._calls)
            messages.extend(link._outbox.get_nowait() for _ in range(link._outbox.qsize()))

        messages = []
        await first_of(call(), resubmit())
        return [each.completed() for each in messages]

    rng, num_accepted = random.Random(0), 0
    for _ in range(80):
        kind, body = multiplied_body(rng)
        data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
        try:
            first, again = asyncio.run(messages_for(kind.parse(data).requests()))
        except InvalidRequestError as error:
            assert "prompt_logprobs" in str(error)
            continue
        num_accepted += 1
        tickets = unpack_requests(first.call, GatewaySession(), 0)
        assert len(tickets) == body["n"] * len(body.get("prompt", [None]))
        for message in (first, again):
            assert message.ByteSize() <= FACTOR * len(data) + BYTES_PER_CHOICE * len(tickets) + BYTES_PER_CALL
        shared = {(id(t.sampling), id(r.stop_token_ids), id(r.cache_salt)) for r, t in tickets.items()}
        assert len(shared) == 1 and len({ticket.seed for ticket in tickets.values()}) == body["n"]
    assert num_accepted >= 60


def generation_of(prompt, **options):
    request = prompt_request(prompt, options)
    choice_requests = validate(request, VOCABULARY, CONTEXT)
    choices = [Choice(index, choice_request, VOCABULARY, 0) for index, choice_request in enumerate(choice_requests)]
    return Generation(
        Call(request_id="r", sampling=choice_requests[0].sampling), choices, VOCABULARY, new_context(), 4096
    )


def test_long_outputs_are_resumed_in_several_messages():
    generation = generation_of([1, 2], n=5)
    for choice in generation.choices:
        choice._output.extend([choice.index] * (OUTPUT_TOKENS_PER_MESSAGE // 2))
    calls = [unpack_requests(call, GatewaySession(), 0) for call in generation.submit(generation.choices)]
    assert [[(request.id, *request.tokens[:3]) for request in call] for call in calls] == [
        [(f"r-{index}", 1, 2, index) for index in indexes] for indexes in ([0, 1], [2, 3], [4])
    ]


def test_one_choice_brings_the_prompts_logprobs_and_the_others_wait_for_them():
    generation = generation_of([97, 98], n=3, prompt_logprobs=0)
    (call,) = generation.submit(generation.choices)
    assert [choice.wants_prompt_logprobs for choice in call.prompts[0].choices] == [True, False, False]
    detail = TokenDetail(prompt_logprobs=[pb.Logprobs(chosen={"token_id": 98, "logprob": -1})])
    for index, update in [(2, {}), (2, {}), (0, {"detail": detail}), (1, {})]:
        generation.apply(generation.choices[index], Update(token_id=99, **update))

    async def read():
        return [await anext(generation) for _ in range(4)]

    pieces = [(r.index, [entry.chosen.piece for entry in r.prompt_logprobs]) for r in asyncio.run(read())]
    assert pieces == [(0, [b"b"]), (2, [b"b"]), (2, []), (1, [b"b"])]


def test_a_backlog_reaches_the_gateway_in_order_and_in_small_messages():
    async def drain(session):
        messages = []
        while session.has_news.is_set():
            messages.append(await session.next_message())
        return messages

    session, large = GatewaySession(), TokenDetail(error="x" * (BYTES_PER_MESSAGE // 3))
    for key in range(5000):
        session.update(key, large if key < 30 else None)
    messages = asyncio.run(drain(session))
    assert [update.key for message in messages for update in message.updates] == list(range(5000))
    assert max(message.ByteSize() for message in messages) < 2 * BYTES_PER_MESSAGE
    assert max(len(message.updates) for message in messages) == UPDATES_PER_MESSAGE
    assert not session.overflowed.is_set()
    for key in range(250):
        session.update(key, large)
    assert session.overflowed.is_set()


def add_logprobs(generation, count):
    list(generation.submit(generation.choices))
    entry = pb.Logprobs(chosen={"token_id": 97}, top=[{"token_id": 97, "logprob": -1}] * 20)
    for step in range(count):
        choice = generation.choices[step % len(generation.choices)]
        generation.apply(choice, Update(token_id=97, detail={"logprobs": entry}))


def test_what_many_choices_leave_unread_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("gateway.link.generation.MAX_UNREAD_BYTES", 100_000)
    generation = generation_of([1], n=128, logprobs=20)
    add_logprobs(generation, 128)
    assert generation.error is None
    add_logprobs(generation, 512)
    with pytest.raises(OverloadedError, match="unread"):
        asyncio.run(anext(generation))


@pytest.mark.parametrize(("limit", "named"), [("VALUES", "logprobs and echoed tokens"), ("BYTES", "2000 bytes")])
def test_an_unstreamed_reply_without_max_tokens_is_cut_off_at_its_limit(monkeypatch, limit, named):
    monkeypatch.setattr(f"gateway.http.openai.replies.MAX_WHOLE_{limit}", 2000)
    generation = generation_of([1], n=2, logprobs=20)
    add_logprobs(generation, 100)
    reply = ChatReply(ChatBody(messages=[]), [pb.GenerateRequest()], generation)
    with pytest.raises(InvalidRequestError, match=named):
        asyncio.run(reply.whole(Threads(lambda: None)))


def test_an_unstreamed_reply_counts_the_text_that_every_choice_echoes(monkeypatch):
    monkeypatch.setattr("gateway.http.openai.replies.MAX_ECHOED_BYTES", 199)
    body = CompletionBody(prompt="", echo=True)
    reply = CompletionReply(body, [pb.GenerateRequest()], generation_of([65] * 100, n=2))
    with pytest.raises(InvalidRequestError, match="may echo 199 bytes"):
        asyncio.run(reply.whole(Threads(lambda: None)))


def test_messages_are_one_call_only_if_they_have_the_same_key():
    session = GatewaySession()
    calls = [session.call_of(Call(key=key)) for key in (7, 7, 8, 0, 0)]
    assert calls[0] is calls[1] and len(set(calls)) == 4
