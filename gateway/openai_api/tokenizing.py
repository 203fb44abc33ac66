"""/tokenize and /detokenize, as vLLM has them."""

from starlette.responses import Response

from gateway.http_front.exchange import Exchange, check_model
from gateway.openai_api.bodies import DetokenizeBody, TokenizeBody
from steeple.options import detokenize_request


async def tokenize(exchange: Exchange[TokenizeBody]) -> Response:
    model, request = await exchange.read(lambda body: (body.model, body.request()))
    await check_model(exchange.path, model)
    tokens = await exchange.while_connected(exchange.path.tokenize(request))
    content = {"tokens": tokens, "count": len(tokens), "max_model_len": exchange.path.link.capacity.max_model_len}
    return await exchange.reply(len(tokens), content)


async def detokenize(exchange: Exchange[DetokenizeBody]) -> Response:
    model, request = await exchange.read(lambda body: (body.model, detokenize_request(body.tokens)))
    await check_model(exchange.path, model)
    text = await exchange.while_connected(exchange.path.detokenize(request))
    return await exchange.reply(len(text), {"prompt": text})
