"""Sends the lines, and tries again where the gateway, not the request, was at fault."""

import asyncio
import ssl
from collections.abc import Callable, Iterable
from typing import Any

import aiohttp
import click
import msgspec

from steeple.common.waiting import all_or_none
from steeple_cli.batch.lines import InputLine, Output, Response

# Together, long enough for a gateway to restart.
RETRY_PAUSES = (0.5, 1, 2, 4, 8, 15)
HEALTH_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=30)


async def send_all(
    lines: Iterable[InputLine],
    write: Callable[[Output], None],
    url: str,
    api_key: str | None,
    tls: ssl.SSLContext,
    concurrency: int,
) -> None:
    left = iter(lines)

    async def work() -> None:
        for line in left:
            write(Output.failure(line, "invalid_line", line.fault) if line.fault else await _answer(session, url, line))

    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    async with aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0, ssl=tls),
        timeout=aiohttp.ClientTimeout(sock_connect=30),  # A reply may take any time.
    ) as session:
        try:
            async with session.get(f"{url}/health", allow_redirects=False, timeout=HEALTH_TIMEOUT) as response:
                response.raise_for_status()
            await all_or_none(work() for _ in range(concurrency))
        except aiohttp.ClientError as error:
            raise click.ClickException(f"no gateway answers HTTP at {url}: {error}") from None


async def _answer(session: aiohttp.ClientSession, url: str, line: InputLine) -> Output:
    pauses = list(RETRY_PAUSES)
    while True:
        try:
            output, is_final = await _post(session, url, line)
            if is_final:
                return output
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError) and not pauses:
                raise  # Every other line would fail too.
            output = Output.failure(line, "connection_error", str(error))
        status = output.response and output.response.status_code
        if status == 429:  # The queue is full or a limit is reached, perhaps by this batch's own requests.
            await asyncio.sleep(RETRY_PAUSES[0])
        elif status in (None, 502, 503) and pauses:
            await asyncio.sleep(pauses.pop(0))
        else:
            return output


async def _post(session: aiohttp.ClientSession, url: str, line: InputLine) -> tuple[Output, bool]:
    """Also whether the gateway says that trying again cannot help."""
    async with session.post(url + line.url, data=line.body, allow_redirects=False) as reply:
        content = await reply.read()
    if reply.status == 401:
        raise click.ClickException(f"{url} refused the key; give the gateway's with --api-key")
    return _output(line, reply, content), reply.headers.get("x-should-retry") == "false"


def _output(line: InputLine, reply: aiohttp.ClientResponse, content: bytes) -> Output:
    try:
        # In TEI's shape, /embed and /rerank answer with an array.
        body: Any = msgspec.json.decode(content, type=dict[str, Any] | list[Any])
    except msgspec.DecodeError:  # From a proxy.
        response = Response(reply.status, None, content.decode(errors="replace"))
        return Output.failure(line, "bad_reply", f"the reply, with status {reply.status}, is not JSON", response)
    response = Response(reply.status, reply.headers.get("X-Request-Id"), body)
    if reply.status == 200:
        return Output(line.id, line.custom_id, response)
    error = body["error"] if isinstance(body, dict) and isinstance(body.get("error"), dict) else {}
    return Output.failure(
        line, error.get("code") or f"http_{reply.status}", str(error.get("message", reply.reason)), response
    )
