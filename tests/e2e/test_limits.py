"""The limits of both fronts, on a model with a long context and a token of 4,096 letters."""

import json
import socket
from contextlib import suppress
from http.client import HTTPConnection

import pytest

from steeple import InvalidRequestError
from tests.support.model_free import expected_output
from tests.support.stack import Stack, eventually
from tests.support.tokenizers import BOS, byte_level

HI = [{"role": "user", "content": "hi"}]
TOKENIZER = byte_level()
TOKENIZER.add_tokens(["w" * 4096])
LONG_TOKEN = TOKENIZER.token_to_id("w" * 4096)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = {
        "limits": {"max_model_len": 200_000, "num_blocks": 3200},
        "model": {"tokenizer_json": TOKENIZER.to_str()},
    }
    with Stack(tmp_path_factory.mktemp("limits")) as stack:
        yield stack.start(gateway={"client_timeout": 0.5}, step_seconds=0.005, **options)


def post(server, route, body):
    connection = HTTPConnection("127.0.0.1", server.gateway.port, timeout=60)
    connection.request("POST", route, json.dumps(body, separators=(",", ":")))
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/tokenize", {"prompt": "a" * 8_000_000}, "limit of 1048576"),
        ("/v1/completions", {"prompt": "a" * 8_000_000}, "limit of 200000"),
        ("/detokenize", {"tokens": [1] * 1_100_000}, "the limit is 1048576"),
        ("/detokenize", {"tokens": [LONG_TOKEN] * 3000}, "the limit is 8388608"),
        ("/v1/completions", {"prompt": "a", "metadata": {"a": [[]] * 500_000}}, "the limit is 500000"),
        ("/v1/completions", {"prompt": [1] * 10_000, "n": 128, "echo": True}, "1048576 logprobs and echoed tokens"),
        (
            "/v1/chat/completions",
            {"messages": HI, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 400},
            "1048576 logprobs and echoed tokens",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_http_request_past_a_limit_is_told_which(server, route, body, named):
    status, reply = post(server, route, body)
    assert status == 400 and named in reply["error"]["message"]


def test_grpc_has_the_same_limits(server):
    with server.client() as client:
        assert client.detokenize(client.tokenize("a" * 100_000)) == "<s>" + "a" * 100_000
        for call, argument, named in [
            (client.tokenize, "a" * 9_000_000, "the limit is 8388608"),
            (client.tokenize, "a" * (1 << 20), "1048577 tokens; the limit is 1048576"),
            (client.detokenize, [1] * 1_100_000, "the limit is 1048576"),
            (client.detokenize, [LONG_TOKEN] * 3000, "the limit is 8388608"),
        ]:
            with pytest.raises(InvalidRequestError, match=named):
                call(argument)


def test_a_chat_gets_further_special_tokens_only_when_it_asks(server):
    bodies = [{"messages": HI, "add_special_tokens": wanted} for wanted in (None, False, True)]
    assert [post(server, "/tokenize", body)[1]["tokens"].count(BOS) for body in bodies] == [1, 1, 2]


def raw_post(route, body):
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def test_stalled_clients_are_disconnected_and_patient_ones_are_not(server):
    large = raw_post("/detokenize", json.dumps({"tokens": [LONG_TOKEN] * 2000}))
    idle = HTTPConnection("127.0.0.1", server.gateway.port, timeout=60)
    idle.request("GET", "/health")
    idle.getresponse().read()
    stalled = []
    for sent in (b"", large[:20], large[:-5], large):
        stalled.append(connection := socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", server.gateway.port))
        connection.sendall(sent)

    # This takes several timeouts, in which it is the client that waits.
    reply = post(server, "/v1/completions", {"prompt": [1], "max_tokens": 300, "return_token_ids": True})[1]
    assert reply["choices"][0]["token_ids"] == expected_output([1], 300)
    events = eventually(lambda: len(found := server.gateway.events("client_stalled")) >= 4 and found)
    assert sorted(event["stopped"] for event in events) == ["reading", "sending", "sending", "sending"]
    for connection in stalled:
        received = 0
        with connection, suppress(ConnectionResetError):
            while data := connection.recv(1 << 20):
                received += len(data)
        assert received < 2000 * 4096
    idle.request("GET", "/health")
    assert idle.getresponse().status == 200
