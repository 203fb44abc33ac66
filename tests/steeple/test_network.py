"""Proxies, address families, and callers that are not the SDK."""

import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import grpc
import pytest
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from steeple import Client, UnavailableError
from steeple.common.ports import join_address, listen
from tests.support.stack import eventually, http_get

needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this host has no IPv6")


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def asked_of_proxy(fake_server, monkeypatch):
    """Sets http_proxy to a proxy that notes each target, and connects to the test's gateway whatever that is."""
    targets = []

    class Tunnel(StreamRequestHandler):
        def handle(self):
            targets.append(self.rfile.readline().split()[1].decode())
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(fake_server.gateway.address.split(":")) as gateway:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                threading.Thread(target=pump, args=(gateway, self.connection), daemon=True).start()
                pump(self.connection, gateway)

    with ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("grpc_proxy", "https_proxy", "no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_address[1]}")
        yield targets
        proxy.shutdown()


@pytest.mark.parametrize("host", ["localhost", "LocalHost", "127.0.0.1", "dns:///localhost", "ipv4:127.0.0.1"])
def test_this_machine_is_called_directly(fake_server, asked_of_proxy, host):
    with Client(fake_server.gateway.address.replace("127.0.0.1", host)) as client:
        assert client.status().ready
    assert asked_of_proxy == []


@pytest.mark.parametrize("address", ["steeple.invalid:50051", "localhost.invalid:50051"])
def test_another_host_is_called_through_the_proxy(asked_of_proxy, address):
    with Client(address) as client:
        assert client.status().ready
    assert asked_of_proxy == [address]


@needs_ipv6
def test_ipv6_loopback_is_called_directly_too(asked_of_proxy):
    with socket.socket(socket.AF_INET6) as closed:
        closed.bind(("::1", 0))
        with Client(f"[::1]:{closed.getsockname()[1]}") as client, pytest.raises(UnavailableError):
            client.status()
    assert asked_of_proxy == []


@needs_ipv6
def test_every_port_of_host_colon_colon_answers_in_both_families(stack):
    gateway = stack.add_gateway(host="::", api_key="key")
    eventually(lambda: gateway.events("listening"))
    for host in ("127.0.0.1", "::1"):
        assert [http_get(port, "/health", host)[0] for port in (gateway.port, gateway.metrics_port)] == [200, 200]
        with Client(join_address(host, int(gateway.address.split(":")[1])), api_key="key") as client:
            assert not client.status().has_scheduler


def test_http_connections_send_small_writes_at_once():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_the_default_keepalive_is_one_that_any_grpc_server_allows():
    # Being hung up on takes over half a minute of silence, which is too long to wait for here.
    assert Client()._options["grpc.keepalive_time_ms"] >= 5 * 60 * 1000


@pytest.mark.parametrize(
    "method",
    [
        "steeple.v1.InferenceService/Generate",
        "steeple.v1.InferenceService/Tokenize",
        "grpc.health.v1.Health/Check",
        "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "steeple.v1.SchedulerService/Session",
    ],
)
def test_a_malformed_message_is_an_invalid_argument(fake_server, method):
    address = f"127.0.0.1:{fake_server.scheduler_port}" if "Scheduler" in method else fake_server.gateway.address
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as refused:
        list(channel.stream_stream(f"/{method}")(iter([b"\x0a\xff"]), timeout=30))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT and "not valid protobuf" in refused.value.details()


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_both_versions_of_reflection_answer(fake_server, version):
    question = ServerReflectionRequest(list_services="").SerializeToString()
    with grpc.insecure_channel(fake_server.gateway.address) as channel:
        ask = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
        (answer,) = map(ServerReflectionResponse.FromString, ask(iter([question]), timeout=30))
    assert "steeple.v1.InferenceService" in [service.name for service in answer.list_services_response.service]
