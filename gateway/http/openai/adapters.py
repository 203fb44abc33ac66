"""/v1/load_lora_adapter and /v1/unload_lora_adapter, as vLLM has them."""

from typing import Annotated

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from gateway.access.caller import Caller
from gateway.http.common.body import Body, Hint
from gateway.http.common.exchange import Exchange
from gateway.link.adapters import load_adapter, unload_adapter
from steeple.errors import PermissionDeniedError

# As for --lora-modules: not blank, and without control characters.
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^\P{Cc}*[^\s\p{Cc}]\P{Cc}*$")]


class LoadAdapterBody(Body):
    lora_name: Name
    lora_path: Annotated[str, Field(min_length=1, max_length=4096, description="A folder under --lora-dir.")]
    load_inplace: Annotated[bool, Field(description="Replace an adapter of that name.")] = False
    model: Annotated[str | None, Field(description="Its base, where several models generate.")] = None


class UnloadAdapterBody(Body):
    lora_name: Name
    lora_int_id: Hint[int] = None
    lora_path: Hint[str] = None


async def load(exchange: Exchange[LoadAdapterBody]) -> Response:
    _require_admin_key(exchange.context.caller)
    body = await exchange.read(lambda body: body)
    loading = load_adapter(exchange.path.link, body.lora_name, body.lora_path, body.model or "", body.load_inplace)
    await exchange.while_connected(loading)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is loaded.")


async def unload(exchange: Exchange[UnloadAdapterBody]) -> Response:
    _require_admin_key(exchange.context.caller)
    name = await exchange.read(lambda body: body.lora_name)
    await exchange.while_connected(unload_adapter(exchange.path.link, name))
    return PlainTextResponse(f"Success: the adapter {name!r} is unloaded.")


def _require_admin_key(caller: Caller) -> None:
    caller.require_admin("loading or unloading an adapter")
    if not caller.has_key:
        raise PermissionDeniedError("loading or unloading an adapter needs an admin's key: set --api-key or --keys")
