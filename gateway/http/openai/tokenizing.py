"""/tokenize and /detokenize, as vLLM has them."""

from starlette.responses import Response

from gateway.http.common.exchange import Exchange
from gateway.http.openai.bodies import DetokenizeBody, TokenizeBody
from steeple.options import detokenize_request


async def tokenize(exchange: Exchange[TokenizeBody]) -> Response:
    request = await exchange.read(TokenizeBody.request)
    model = await exchange.while_connected(exchange.path.model(request.model, exchange.context.caller))
    tokens = await exchange.while_connected(exchange.path.tokenize(request, exchange.context))
    content = {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_model_len}
    return await exchange.reply(len(tokens), content)


async def detokenize(exchange: Exchange[DetokenizeBody]) -> Response:
    request = await exchange.read(lambda body: detokenize_request(body.tokens, body.model))
    text = await exchange.while_connected(exchange.path.detokenize(request, exchange.context))
    return await exchange.reply(len(text), {"prompt": text})
