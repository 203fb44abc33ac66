"""InferenceService."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from google.protobuf.message import Message

from gateway.encoder_inputs import PairRequest
from gateway.request_path import RequestPath
from gateway.retrieval import respond
from steeple.common.rpc import Context
from steeple.errors import SteepleError, trailing_metadata
from steeple.v1 import inference_pb2 as pb
from steeple.v1.inference_pb2_grpc import InferenceServiceServicer


@asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except SteepleError as error:
        await context.abort(error.code, str(error)[:1000], trailing_metadata(error))


def _traceparent(context: Context) -> str:
    return str(dict(tuple(context.invocation_metadata() or ())).get("traceparent", ""))


class InferenceService(InferenceServiceServicer):
    def __init__(self, path: RequestPath) -> None:
        self._path = path

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with (
            _errors_as_status(context),
            self._path.generate([request], context.time_remaining(), _traceparent(context)) as generation,
        ):
            async for response in generation:
                await context.write(response)

    async def Embed(self, request: pb.EmbedRequest | PairRequest, context: Context) -> Message:
        async with _errors_as_status(context):
            return await respond(self._path, request, context.time_remaining(), _traceparent(context))

    Rerank = Score = Embed  # The request's type says which it is.

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            return pb.TokenizeResponse(token_ids=await self._path.tokenize(request))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with _errors_as_status(context):
            return pb.DetokenizeResponse(text=await self._path.detokenize(request))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        async with _errors_as_status(context):
            return await self._path.status(request.model)
