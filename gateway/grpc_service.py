"""InferenceService, the gateway's gRPC API."""

from contextlib import closing
from contextvars import ContextVar
from functools import partial
from typing import Any

from google.protobuf.message import Message

from gateway.access.caller import Caller
from gateway.access.keyring import Keyring
from gateway.limits.call_context import CallContext
from gateway.limits.memory import LARGE_CALL_BYTES, Reservation
from gateway.limits.request_size import check_serialized_size
from gateway.limits.uploads import Uploads
from gateway.link.encoding import FLOAT_BYTES, Encoded, floats
from gateway.prompt.input_limit import EncoderRequest
from gateway.request_path import RequestPath
from steeple.common.rpc import Context, bearer_token, errors_as_status
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb
from steeple.v1.inference_pb2_grpc import InferenceServiceServicer

# What the process may take beyond its budget before it turns uploads away.
UNCOUNTED_BYTES = 256 << 20

# Of the call that this task serves. A message's ByteSize would serialize it, and stall all streams for a large one.
_request_bytes: ContextVar[int] = ContextVar("request_bytes")
_caller: ContextVar[Caller] = ContextVar("caller")


class InferenceService(InferenceServiceServicer):
    def __init__(self, path: RequestPath, keyring: Keyring) -> None:
        self._keyring = keyring
        self._path = path
        self._uploads = Uploads(path.memory.limit + UNCOUNTED_BYTES)

    async def receive(self, method: str, context: Context) -> bytes:
        """Every call's request, unless its key is wrong, it would be too costly to parse or there is no room."""
        async with errors_as_status(context):
            _caller.set(self._keyring.authenticate(bearer_token(_header(context, "authorization"))))
            request = await self._uploads.receive(partial(_read, context))
            self._path.memory.note_arrival(len(request))
            check_serialized_size(method, request)
            if len(request) > LARGE_CALL_BYTES:
                with closing(Reservation(self._path.memory)) as trial:
                    trial.add(len(request))
            _request_bytes.set(len(request))
            return request

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with errors_as_status(context), self._path.generate([request], self._open(context)) as call:
            async for response in call:
                # gRPC costs far more for a message than for a byte, on both of its ends.
                call.join_unread(response)
                size = response.ByteSize()
                call.memory.add(size)
                await context.write(response)
                call.memory.remove(size)

    async def Embed(self, request: EncoderRequest, context: Context) -> Message:
        async with errors_as_status(context):
            # A value is held twice: in the response, and in the response's bytes.
            encoded = await self._path.encode(request, self._open(context), 2 * FLOAT_BYTES)
            return await self._path.reply_threads.run(encoded.size, _encoder_response, request, encoded)

    Rerank = Score = Embed  # The request's type says which it is.

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with errors_as_status(context):
            call = self._open(context)
            token_ids = await self._path.tokenize(request, call)
            call.memory.add(8 * len(token_ids))
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with errors_as_status(context):
            call = self._open(context)
            response = pb.DetokenizeResponse(text=await self._path.detokenize(request, call))
            call.memory.add(2 * response.ByteSize())
            return response

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        async with errors_as_status(context):
            return await self._path.status(request.model, _caller.get())

    async def GetActivity(self, request: pb.GetActivityRequest, context: Context) -> pb.GetActivityResponse:
        async with errors_as_status(context):
            return await self._path.activity(_caller.get())

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        async with errors_as_status(context):
            return pb.CancelResponse(num_cancelled=await self._path.cancel(request, _caller.get()))

    def _open(self, context: Context) -> CallContext:
        """Its memory stays reserved until gRPC has sent the last reply, which may be long after the handler returns."""
        memory = Reservation(self._path.memory)
        context.add_done_callback(lambda _: memory.close())  # type: ignore[arg-type]
        memory.add(_request_bytes.get())
        return CallContext(memory, _caller.get(), _header(context, "traceparent"), context.time_remaining())


def _header(context: Context, name: str) -> str:
    return str(dict(tuple(context.invocation_metadata() or ())).get(name, ""))


async def _read(context: Context) -> bytes:
    if not isinstance(request := await context.read(), bytes):
        raise InvalidRequestError("the call has no request")
    return request


def _encoder_response(request: EncoderRequest, encoded: Encoded) -> Message:
    common: Any = {"usage": pb.Usage(prompt_tokens=encoded.timings.num_prompt_tokens), "timings": encoded.timings}
    if isinstance(request, pb.ScoreRequest):
        return pb.ScoreResponse(scores=encoded.scores(), **common)
    if isinstance(request, pb.RerankRequest):
        results = [pb.RankedDocument(index=index, score=score) for index, score in encoded.ranking(request.top_n)]
        return pb.RerankResponse(results=results, **common)
    response = pb.EmbedResponse(**common)
    for vector in encoded.vectors(request.dimensions):
        response.vectors.add(values=floats(vector))
    return response
