"""The gateway process: its gRPC and HTTP servers, from start to drain."""

import asyncio
import gc

import structlog

from gateway.access.keyring import Keyring
from gateway.grpc_service import InferenceService
from gateway.http.app import build_app
from gateway.http.server import HttpServer
from gateway.link.scheduler_link import SchedulerLink
from gateway.request_path import RequestPath
from gateway.settings import GatewaySettings
from steeple.common.ports import join_address, listen
from steeple.common.rpc import Server
from steeple.common.waiting import first_of, shutdown_event, wait_until
from steeple.v1 import inference_pb2 as pb
from steeple.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server

log = structlog.get_logger()


async def serve(settings: GatewaySettings) -> None:
    stop = shutdown_event()
    keyring = Keyring(settings)
    link = SchedulerLink(settings)
    path = RequestPath(settings, link)
    http_socket = listen(settings.host, settings.port)
    service = pb.DESCRIPTOR.services_by_name["InferenceService"]
    inference = InferenceService(path, keyring)
    server = Server(
        settings, settings.grpc_port, service, public=True, has_keys=keyring.has_keys, receive=inference.receive
    )
    add_InferenceServiceServicer_to_server(inference, server.grpc)
    http = HttpServer(build_app(path, keyring, settings), settings)
    await server.start()
    http_address = join_address(settings.host, http_socket.getsockname()[1])
    log.info("listening", http=http_address, grpc=join_address(settings.host, server.port))
    gc.freeze()

    async def report_readiness() -> None:
        while True:
            await link.changed.wait()
            link.changed.clear()
            await server.set_readiness(path.why_not_ready)

    async def until_drained() -> None:
        await stop.wait()
        path.draining = True
        link.changed.set()
        if not await wait_until(lambda: not path.num_calls, settings.drain_timeout):
            link.fail_all("the gateway shut down before the request finished")
        await server.grpc.stop(1)
        http.should_exit = True
        await asyncio.Future()  # The HTTP server's end is the end.

    await first_of(http.serve([http_socket]), link.run(), keyring.follow_file(), report_readiness(), until_drained())
    log.info("stopped")
