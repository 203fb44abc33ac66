"""What the SDK sends and what it makes of the answer, against a server that only plays back."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import grpc
import pytest

import steeple
from steeple import AsyncClient, Client, InvalidRequestError, RankedDocument
from steeple.v1 import inference_pb2 as pb
from steeple.v1.inference_pb2_grpc import InferenceServiceServicer, add_InferenceServiceServicer_to_server

HI = [{"role": "user", "content": "hi"}]
ENCODED = {"usage": {"prompt_tokens": 7}, "timings": {"model": "m"}}
ADD = {"id": "call_1", "name": "add"}
TURN = [
    pb.GenerateResponse(reasoning="Let me "),
    pb.GenerateResponse(reasoning="add.", text="Adding.", tool_call_deltas=[ADD | {"arguments": '{"a"'}]),
    pb.GenerateResponse(
        tool_call_deltas=[{"arguments": ": 1}"}],
        tool_calls=[ADD | {"arguments": '{"a": 1}'}],
        finish_reason=pb.FINISH_REASON_TOOL_CALLS,
        usage={"reasoning_tokens": 3},
    ),
]
ANSWERS = {
    "Generate": lambda: iter(TURN),
    "Embed": lambda: pb.EmbedResponse(vectors=[{"values": [1, 0.5]}, {"values": [0, 2]}], **ENCODED),
    "Rerank": lambda: pb.RerankResponse(results=[{"index": 1, "score": 0.5}], **ENCODED),
    "Score": lambda: pb.ScoreResponse(scores=[0.25, 0.5], **ENCODED),
    "Tokenize": pb.TokenizeResponse,
    "Detokenize": pb.DetokenizeResponse,
    "GetStatus": lambda: pb.GetStatusResponse(models=[{"aliases": ["b"]}, {"kind": pb.MODEL_KIND_EMBED}]),
}


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Calls a method of one of the clients. `call.sent` is the request that the server got."""

    async def call_async(method, *arguments, **options):
        async with AsyncClient(address) as client:
            return await getattr(client, method)(*arguments, **options)

    def call(method, *arguments, **options):
        if request.param == "async":
            return asyncio.run(call_async(method, *arguments, **options))
        with Client(address) as client:
            return getattr(client, method)(*arguments, **options)

    servicer, server = InferenceServiceServicer(), grpc.server(ThreadPoolExecutor(2))
    for name, answer in ANSWERS.items():
        setattr(servicer, name, lambda sent, _, answer=answer: setattr(call, "sent", sent) or answer())
    add_InferenceServiceServicer_to_server(servicer, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield call
    server.stop(None)


@pytest.mark.parametrize("name", ["Usage", "Timings", "ToolCall", "ToolCallDelta", "WorkerStatus", "ModelStatus"])
def test_a_result_has_every_field_of_its_message(name):
    assert {item.name for item in fields(getattr(steeple, name))} == set(getattr(pb, name).DESCRIPTOR.fields_by_name)


def test_every_call_names_its_model(call):
    arguments = {"generate": ["a"], "chat": [HI], "generate_many": [["a"]], "tokenize": [HI], "detokenize": [[1]]}
    arguments |= {"embed": ["a"], "rerank": ["q", ["a"]], "score": ["q", "a"], "status": []}
    for method, given in arguments.items():
        call(method, *given, model=method)
        assert call.sent.model == method
    assert [(model.kind, model.aliases) for model in call("status").models] == [("generate", ["b"]), ("embed", [])]


def test_embed_rerank_and_score(call):
    done = call("embed", ["ab", [1, 2]], dimensions=2, prompt_name="")
    assert (done.vectors, done.usage.prompt_tokens, done.timings.model) == ([[1, 0.5], [0, 2]], 7, "m")
    inputs = [{"text": "ab"}, {"token_ids": {"ids": [1, 2]}}]
    assert call.sent == pb.EmbedRequest(inputs=inputs, dimensions=2, prompt_name="")
    assert call("rerank", "why", ["ab", "cd"], top_n=1).results == [RankedDocument(1, 0.5)]
    assert call.sent == pb.RerankRequest(query="why", documents=["ab", "cd"], top_n=1)
    assert call("score", "why", ["ab", "cd"], truncate_prompt_tokens=-1).scores == [0.25, 0.5]
    assert call.sent == pb.ScoreRequest(queries=["why"], documents=["ab", "cd"], truncate_prompt_tokens=-1)
    for inputs, options, blamed in [([1, 2], {}, "inputs"), ([None], {}, "inputs"), ("a", {"top_n": 1}, "top_n")]:
        with pytest.raises(InvalidRequestError, match=blamed):
            call("embed", inputs, **options)


def test_a_reply_goes_back_into_the_history_with_its_reasoning_and_calls(call):
    done = call("chat", HI)
    assert (done.reasoning, done.text, done.usage.reasoning_tokens) == ("Let me add.", "Adding.", 3)
    assert [piece.arguments for piece in done.tool_call_deltas] == ['{"a"', ": 1}"]
    refusals = [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No.", "reasoning_content": "Hm."}]
    call("chat", [done.message, *({"role": "assistant"} | refusal for refusal in refusals)])
    assert list(call.sent.chat.messages) == [
        pb.ChatMessage(role="assistant", content="Adding.", reasoning="Let me add.", tool_calls=TURN[2].tool_calls),
        pb.ChatMessage(role="assistant", content="No."),
        pb.ChatMessage(role="assistant", content="No.", reasoning="Hm."),
    ]


def test_chat_options_reach_the_request(call):
    def allowing(*names):
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}

    options = {"continue_final_message": True, "documents": [{"text": "d"}], "add_special_tokens": False}
    call("chat", HI, tool_choice=allowing("add"), **options)
    chat = call.sent.chat
    assert (chat.allowed_tools, chat.tool_choice) == (["add"], pb.TOOL_CHOICE_REQUIRED)
    assert chat.continue_final_message and chat.documents_json == '[{"text": "d"}]'
    assert call.sent.HasField("add_special_tokens")
    with pytest.raises(InvalidRequestError, match="at least one tool"):
        call("chat", HI, tool_choice=allowing())
