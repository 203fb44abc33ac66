"""gRPC servers and channels as every service sets them up."""

import hmac
import inspect
import ipaddress
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
import structlog
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from steeple.common.ports import free_port, join_address
from steeple.common.probes import Probes
from steeple.common.settings import ServiceSettings, StartupError
from steeple.connection import MAX_IMAGES_BYTES, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, open_channel, transport_options
from steeple.errors import SteepleError, trailing_metadata

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]
# Reads the bytes of a call's one request, in gRPC's place. It is given the method's name, and may end the call.
Receive = Callable[[str, Context], Awaitable[bytes]]
# A frozen or cut-off service is noticed within the sum of these.
PING_SECONDS = 2
PING_TIMEOUT_SECONDS = 5


class Server:
    """One service, with standard health and reflection. Health for "" means alive; for the service's name, ready."""

    def __init__(
        self,
        settings: ServiceSettings,
        port: int,
        service: ServiceDescriptor,
        secret: str | None = None,
        *,
        public: bool = False,
        has_keys: bool = False,
        probes: Probes | None = None,
        receive: Receive | None = None,
    ) -> None:
        """Callers must show the secret, if any. A service that `has_keys` checks those itself, in `receive`.

        `probes` may have been opened earlier.
        """
        options = transport_options(*((30, 30) if public else (PING_SECONDS, PING_TIMEOUT_SECONDS))) | {
            "grpc.so_reuseport": 0,
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 500,
            "grpc.max_receive_message_length": MAX_REQUEST_BYTES + MAX_IMAGES_BYTES if public else MAX_MESSAGE_BYTES,
            # By default gRPC starts to shed calls when 1,000 arrive at once.
            "grpc.server.max_pending_requests": 20_000,
            "grpc.server.max_pending_requests_hard_limit": 30_000,
        }
        self._name = service.full_name
        guards = [_RequireSecret(self._name, secret)] if secret else []
        self.grpc = grpc.aio.server(
            options=list(options.items()), interceptors=[*guards, _RefuseMalformed(self._name, receive)]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        _add_reflection(self.grpc, [self._name, health.SERVICE_NAME, reflection.SERVICE_NAME])
        self.port = _bind(self.grpc, settings, port)
        self._probes = probes or Probes(settings)
        if not (secret or has_keys or settings.tls_mutual or is_loopback(settings.host)):
            log.warning(
                "LISTENING BEYOND LOOPBACK WITHOUT CREDENTIALS: anyone who can reach this port can use it",
                address=join_address(settings.host, self.port),
                remedy=f"set {'--api-key' if public else '--internal-token'}",
            )

    async def start(self) -> None:
        await self.set_readiness(self._probes.reason)
        await self.grpc.start()

    async def set_readiness(self, reason: str | None) -> None:
        """`reason` says why the service is not ready. None means that it is."""
        self._probes.reason = reason
        statuses = health_pb2.HealthCheckResponse
        await self._health.set(self._name, statuses.NOT_SERVING if reason else statuses.SERVING)


def _add_reflection(server: grpc.aio.Server, services: list[str]) -> None:
    """The library knows only v1alpha. v1 has the same messages under another name."""
    handler: Any = grpc.stream_stream_rpc_method_handler(
        reflection.aio.ReflectionServicer(services).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    for name in ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME):
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": handler})])


def _bind(server: grpc.aio.Server, settings: ServiceSettings, port: int) -> int:
    if port:
        free_port(settings.host, port)  # gRPC's own failure names no cause.
    address = join_address(settings.host, port)
    try:
        if not (settings.tls_cert and settings.tls_key):
            return server.add_insecure_port(address)
        pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
        authority = settings.tls_ca.read_bytes() if settings.tls_ca and settings.tls_mutual else None
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair], authority, settings.tls_mutual))
    except RuntimeError:
        hint = ": check that the TLS certificate and key are PEM and match" if settings.tls_cert else ""
        raise StartupError(f"cannot listen on {address}{hint}") from None


def is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))


def bearer_token(header: str | bytes | None) -> bytes:
    """Empty if the authorization header has none."""
    scheme, _, token = (header.encode() if isinstance(header, str) else header or b"").partition(b" ")
    return token if scheme.lower() == b"bearer" else b""


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except SteepleError as error:
        await context.abort(error.code, str(error)[:1000], trailing_metadata(error))


class _RequireSecret(grpc.aio.ServerInterceptor):
    """Guards one service. Health and reflection stay open, for probes."""

    def __init__(self, service: str, secret: str) -> None:
        self._prefix = f"/{service}/"
        self._secret = secret.encode()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        token = bearer_token(dict(details.invocation_metadata).get("authorization"))
        if not details.method.startswith(self._prefix) or hmac.compare_digest(token, self._secret):
            return await continuation(details)

        async def refuse(requests: Any, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the internal token is missing or wrong")

        return grpc.stream_stream_rpc_method_handler(refuse)


class _RefuseMalformed(grpc.aio.ServerInterceptor):
    """Parses requests inside the call, where a failure can be given a status. gRPC itself would say UNKNOWN."""

    def __init__(self, service: str, receive: Receive | None) -> None:
        """`receive` is for that service alone."""
        self._prefix = f"/{service}/"
        self._receive = receive

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if (handler := await continuation(details)) is None:
            return None
        side = {False: "unary", True: "stream"}
        kind = f"{side[handler.request_streaming]}_{side[handler.response_streaming]}"
        receive = self._receive if details.method.startswith(self._prefix) else None
        # gRPC leaves the reading to a handler that takes a stream, and a client cannot tell the difference.
        served_as = f"stream_{side[handler.response_streaming]}" if receive else kind

        async def parse(data: bytes, context: Context) -> Any:
            try:
                return handler.request_deserializer(data)
            except DecodeError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the request is not valid protobuf: {error}")

        async def call(received: Any, context: Context) -> Any:
            if handler.request_streaming:
                request = (await parse(data, context) async for data in received)
            elif receive:
                request = await parse(await receive(details.method.removeprefix(self._prefix), context), context)
            else:
                request = await parse(received, context)
            outcome = getattr(handler, kind)(request, context)
            if not inspect.isasyncgen(outcome):
                return await outcome
            async for response in outcome:
                await context.write(response)

        new_handler = getattr(grpc, f"{served_as}_rpc_method_handler")
        return new_handler(call, response_serializer=handler.response_serializer)


def internal_channel(address: str, settings: ServiceSettings, tls: bool = True) -> grpc.aio.Channel:
    # Internal traffic never goes through the proxy that a host may have for downloads.
    options = transport_options(PING_SECONDS, PING_TIMEOUT_SECONDS) | {"grpc.enable_http_proxy": 0}
    channel: grpc.aio.Channel = open_channel(grpc.aio, address, settings.client_tls if tls else None, options)
    return channel


def internal_metadata(settings: ServiceSettings) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {settings.internal_token}"),) if settings.internal_token else ()
