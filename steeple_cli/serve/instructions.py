"""What `steeple serve` prints once it is ready: its addresses, and a command to try for each kind of model."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from gateway.settings import GatewaySettings
from steeple.common.ports import LOOPBACK, join_address, reachable
from steeple.connection import DEFAULT_ADDRESS
from steeple_cli.text import printable

# By a worker's task: the arguments of `steeple`, or else a route and a body.
COMMANDS = {
    "chat": ["chat"],
    "images": ["chat", "What is in this picture?", "--image=FILE"],
    "generate": ["generate", "The capital of France is", "--max-tokens=16"],
}
REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "embed": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": "a pet", "documents": ["a car", "a cat"]}),
}


def http_url(gateway: GatewaySettings) -> str:
    return f"{'https' if gateway.tls_cert else 'http'}://{_address(gateway, gateway.port)}"


def instructions(gateway: GatewaySettings, tasks: dict[str, str]) -> str:
    """`tasks` has each model's name and what it is for."""
    examples = []
    for task in (*COMMANDS, *REQUESTS):
        rivals = [name for name, other in tasks.items() if other == task or {task, other} <= COMMANDS.keys()]
        if name := next((name for name in rivals if tasks[name] == task), None):
            # A request needs to name its model only where several could answer it.
            examples.append(_example(gateway, task, name if len(rivals) > 1 else None))
    lines = [
        f"Steeple is ready, serving {', '.join(tasks)}",
        f"  OpenAI API:  {http_url(gateway)}/v1",
        f"  API docs:    {http_url(gateway)}/docs",
        f'  Python SDK:  steeple.Client("{_address(gateway, gateway.grpc_port)}")',
        "",
        "Try it from another terminal:",
        *(f"  {shlex.join(words)}" for words in examples),
    ]
    return "\n".join(["", *map(printable, lines), ""])


def _example(gateway: GatewaySettings, task: str, model: str | None) -> list[str]:
    has_key = gateway.keys or any(gateway.api_key)
    if task in REQUESTS:
        route, body = REQUESTS[task]
        key = ["-H", "Authorization: Bearer KEY"] if has_key else []
        named = {"model": model} if model else {}
        return ["curl", f"{http_url(gateway)}/v1/{route}", *key, "--json", json.dumps(named | body)]
    address = _address(gateway, gateway.grpc_port)
    flags = {
        f"--model={model}": model,
        f"--address={address}": address != DEFAULT_ADDRESS,
        "--api-key=KEY": has_key,
        "--tls": gateway.tls_cert,
    }
    program = "steeple" if shutil.which("steeple") else os.path.relpath(Path(sys.executable).with_name("steeple"))
    return [program, *COMMANDS[task], *(flag for flag, is_needed in flags.items() if is_needed)]


def _address(gateway: GatewaySettings, port: int) -> str:
    host = reachable(gateway.host)
    return join_address("localhost" if host == LOOPBACK else host, port)
