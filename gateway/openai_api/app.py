"""The routes."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import structlog
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gateway.metrics import all_metrics, note_error
from gateway.openai_api.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from gateway.openai_api.replies import Json, to_json
from gateway.openai_api.responses import (
    BodyTooLargeError,
    GenerationResponse,
    ModelNotFoundError,
    error_body,
    error_response,
    while_connected,
)
from gateway.request_path import RequestPath
from gateway.settings import GatewaySettings
from gateway.validation import REQUEST_ID
from steeple.common.rpc import bearer_matches
from steeple.errors import AuthenticationError, SteepleError
from steeple.options import detokenize_request
from steeple.v1 import inference_pb2 as pb

log = structlog.get_logger()

MAX_BODY_BYTES = 8 << 20
T = TypeVar("T")


def build_app(path: RequestPath, settings: GatewaySettings) -> FastAPI:
    started, api_key = int(time.time()), settings.api_key

    async def authorize(request: Request) -> None:
        if api_key and not bearer_matches(request.headers.get("authorization"), api_key):
            raise AuthenticationError("the API key is missing or wrong")

    app = FastAPI(title="Steeple", version="1", redoc_url=None)
    api = APIRouter(dependencies=[Depends(authorize)])

    async def check_model(name: str | None) -> None:
        served = (await path.link.vocabulary()).model.name
        if name and name != served:
            raise ModelNotFoundError(f"the model {name[:200]!r} does not exist; this server has {served!r}")

    async def read(request: Request, convert: Callable[[bytes], T]) -> T:
        """A parsed body can take twenty times its bytes, so it lives only as long as `convert` runs."""
        data = await _read(request)
        return await while_connected(request.receive, path.threads.run(len(data), convert, data))

    async def json_response(size: int, content: Json) -> Response:
        return Response(await path.threads.run(size, to_json, content), media_type="application/json")

    async def generate(request: Request, kind: type[GenerationBody]) -> Response:
        def convert(data: bytes) -> tuple[GenerationBody, list[pb.GenerateRequest]]:
            body = kind.parse(data)
            request.state.request_id = body.request_id = body.request_id or _request_id(request)
            return body.for_reply(), body.requests()

        arrived = time.monotonic()
        body, requests = await read(request, convert)
        await check_model(body.model)
        return GenerationResponse(path, body, requests, request.headers.get("traceparent", ""), arrived)

    @api.post("/v1/completions", **_takes(CompletionBody))
    async def completions(request: Request) -> Response:
        """Continues text or token ids."""
        return await generate(request, CompletionBody)

    @api.post("/v1/chat/completions", **_takes(ChatBody))
    async def chat_completions(request: Request) -> Response:
        """Answers a conversation."""
        return await generate(request, ChatBody)

    @api.post("/tokenize", **_takes(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        def convert(data: bytes) -> tuple[str | None, pb.TokenizeRequest]:
            body = TokenizeBody.parse(data)
            return body.model, body.request()

        model, prompt = await read(request, convert)
        await check_model(model)
        tokens = await while_connected(request.receive, path.tokenize(prompt))
        content = {"tokens": tokens, "count": len(tokens), "max_model_len": path.link.capacity.max_model_len}
        return await json_response(len(tokens), content)

    @api.post("/detokenize", **_takes(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        def convert(data: bytes) -> tuple[str | None, pb.DetokenizeRequest]:
            body = DetokenizeBody.parse(data)
            return body.model, detokenize_request(body.tokens)

        model, tokens = await read(request, convert)
        await check_model(model)
        text = await while_connected(request.receive, path.detokenize(tokens))
        return await json_response(len(text), {"prompt": text})

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        await check_model(name)
        card = {"id": path.link.model_name, "object": "model", "created": started, "owned_by": "steeple"}
        return card | {"max_model_len": path.link.capacity.max_model_len}

    @api.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(path.link.model_name)] if path.link.model_name else []}

    @api.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(all_metrics(settings.metrics_from), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/health")
    async def health() -> Json:
        """The gateway is alive."""
        return {"status": "ok"}

    @app.get("/ready", responses={503: {"description": "No worker can serve, or the gateway is stuck or draining."}})
    async def ready() -> Response:
        """A worker can serve."""
        return JSONResponse({"ready": path.ready}, 200 if path.ready else 503)

    @app.exception_handler(SteepleError)
    async def refused(request: Request, error: SteepleError) -> Response:
        note_error(log.bind(request_id=_request_id(request)), "request_refused", error)
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.detail), error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def left_early(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    app.include_router(api)
    bodies = [(kind, "validation") for kind in (CompletionBody, ChatBody, TokenizeBody, DetokenizeBody)]
    _, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _request_id(request: Request) -> str | None:
    """The body's, once that is read. A proxy may have set the header, so an unusable one is not the caller's fault."""
    given: str = getattr(request.state, "request_id", None) or request.headers.get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else None


def _takes(kind: type[Body]) -> dict[str, Any]:
    """Documents a body that the route reads itself, since FastAPI would read any size and parse it on the loop."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
        "responses": {"4XX": {"description": "An error in OpenAI's form."}},
    }


async def _read(request: Request) -> bytes:
    too_large = f"the body exceeds the limit of {MAX_BODY_BYTES} bytes"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise BodyTooLargeError(too_large)
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise BodyTooLargeError(too_large)
    return bytes(data)
