"""The application: the POST routes of `routes.py`, and the few GET routes."""

import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from importlib import metadata

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gateway.access.caller import Caller
from gateway.access.keyring import Keyring
from gateway.http.common.body import Body, Json
from gateway.http.common.errors import error_body
from gateway.http.common.exchange import Exchange, usable_id
from gateway.http.routes import ROUTES, Route
from gateway.limits.memory import Reservation
from gateway.link.catalogue import ServedModel
from gateway.metrics import all_metrics, note_error
from gateway.request_path import RequestPath
from gateway.settings import GatewaySettings
from steeple.common.probes import readiness
from steeple.common.rpc import bearer_token
from steeple.errors import RATE_LIMIT_PREFIX, SteepleError
from steeple.v1.inference_pb2 import ModelKind

log = structlog.get_logger()

_RATE_LIMIT_HEADERS = [
    f"{RATE_LIMIT_PREFIX}{what}-{unit}" for what in ("limit", "remaining", "reset") for unit in ("requests", "tokens")
]


class _Deferred(Response):
    """Gives a handler the connection, so that it can hold its memory until the client has read the reply."""

    def __init__(self, serve: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(send)


def build_app(path: RequestPath, keyring: Keyring, settings: GatewaySettings) -> FastAPI:
    started = int(time.time())

    def authenticate(request: Request) -> Caller:
        headers = request.headers
        # Anthropic's clients send the second.
        caller = keyring.authenticate(bearer_token(headers.get("authorization")), headers.get("x-api-key", "").encode())
        request.state.tenant = caller.tenant.name or None
        return caller

    # Serves Swagger UI's files itself, so that /docs works without a network.
    app = FastAPIOffline(title="Steeple", version="1", redoc_url=None, static_url="/docs/static")
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            # An address copied from a browser ends in a slash, which an origin never has.
            allow_origins=[origin.strip().rstrip("/") for origin in settings.allowed_origins.split(",")],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After", *_RATE_LIMIT_HEADERS],
        )

    async def serve(route: Route, request: Request, caller: Caller, send: Send) -> None:
        with closing(Reservation(path.memory)) as memory, suppress(ClientDisconnect):
            exchange = Exchange(path, request, route.body, caller, memory, send)
            try:
                if (response := await route.handle(exchange)) is None:  # It was streamed.
                    return
                memory.resize(len(response.body))
            except SteepleError as error:
                response = _refuse(route.body, request, error, exchange.request_id)
            await exchange.start_reply(response.status_code, response.raw_headers)
            await exchange.write(bytes(response.body), is_last=True)

    def add(route: Route) -> None:
        async def post(request: Request) -> Response:
            try:
                return _Deferred(partial(serve, route, request, authenticate(request)))
            except SteepleError as error:
                return _refuse(route.body, request, error)

        # The handler reads the body itself, since FastAPI would read any size and parse it on the loop.
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{route.body.__name__}"}}}
        app.post(
            route.path,
            summary=route.summary,
            openapi_extra={"requestBody": {"required": True, "content": content}},
            responses={"4XX": {"description": "An error that names its cause."}},
        )(post)

    for route in ROUTES:
        add(route)

    def model_object(model: ServedModel, name: str, caller: Caller) -> Json:
        kind = ModelKind.Name(model.kind).removeprefix("MODEL_KIND_").lower()
        standard_fields = {"id": name, "object": "model", "created": started, "owned_by": "steeple"}
        fields: Json = standard_fields | {"max_model_len": model.max_model_len, "kind": kind}
        if model.adapter and path.link.catalogue.named(model.name, caller):
            fields["parent"] = model.name
        return fields

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        caller = authenticate(request)
        served = await path.model(name, caller)
        return model_object(served, name or served.public_name, caller)

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        """Under each of their names. Those that generate come first, since many clients take the first."""
        caller = authenticate(request)
        served = sorted(path.link.catalogue.open_to(caller), key=lambda each: each.kind)
        listed = [model_object(each, name, caller) for each in served for name in (each.public_name, *each.aliases)]
        return {"object": "list", "data": listed}

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics(request: Request) -> Response:
        """For Prometheus, with an admin's key."""
        authenticate(request).require_admin("/metrics")
        return Response(all_metrics(settings.metrics_from), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/health")
    async def health() -> Json:
        """The gateway is alive."""
        return {"status": "ok"}

    @app.get("/version")
    def version() -> Json:
        """Steeple's release."""
        return {"version": metadata.version("steeple")}

    @app.get("/ready", responses={503: {"description": "Not ready, for the `reason` in the body."}})
    async def ready() -> Response:
        """A worker can serve."""
        status, body = readiness(path.why_not_ready)
        return JSONResponse(body, status)

    @app.exception_handler(SteepleError)
    async def refused(request: Request, error: SteepleError) -> Response:
        return _refuse(Body, request, error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.detail), error.status_code, error.headers)

    bodies = [(route.body, "validation") for route in ROUTES]
    _, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _refuse(kind: type[Body], request: Request, error: SteepleError, request_id: str | None = None) -> Response:
    request_id = usable_id(request_id or request.headers.get("x-request-id"))
    note_error(log.bind(request_id=request_id, tenant=getattr(request.state, "tenant", None)), "request_refused", error)
    return kind.error_response(error)
