"""`steeple keys`: adds, lists and removes the tenants' keys."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import tomlkit
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gateway.access.keys_file import check_tenant, hash_of
from steeple_cli.flags import env_name
from steeple_cli.keys.editing import editing, explained, read_tenants
from steeple_cli.text import printable

KEY_PREFIX = "sk-steeple-"
KEY_BYTES = 24
# A key is known by this many leading digits of its hash.
ID_DIGITS = 8

keys_option: Callable[[Any], Any] = click.option(
    "--keys",
    "path",
    required=True,
    envvar=env_name("keys"),
    type=click.Path(dir_okay=False, path_type=Path),
    help="The keys file.",
)


@click.group()
def keys() -> None:
    """Add, list and remove the tenants' keys. Gateways follow the file within seconds."""


@keys.command()
@click.argument("name")
@keys_option
@click.option("--models", metavar="NAME,...", help="The models and adapters that it may use. [default: all]")
@click.option("--weight", type=float, metavar="X", help="Its share of a busy model. [default: 1]")
@click.option("--max-concurrent", type=int, metavar="N", help="Most requests at a time.")
@click.option("--tokens-per-minute", type=int, metavar="N", help="Most prompt and generated tokens a minute.")
@click.option("--best-priority", type=int, metavar="N", help="The lowest priority value that it may ask for.")
@click.option("--cache-group", metavar="NAME", help="Share cached prefixes with the tenants in this group.")
@click.option("--admin", is_flag=True, default=None, help="It sees and cancels all requests, and loads adapters.")
def add(name: str, path: Path, **options: Any) -> None:
    """Make a key for the tenant NAME, and print it. The options apply to all of that tenant's keys."""
    settings = {key: value for key, value in options.items() if value is not None}
    if "models" in settings:
        settings["models"] = [model.strip() for model in settings["models"].split(",")]
    key = KEY_PREFIX + secrets.token_hex(KEY_BYTES)
    key_hash = hash_of(key.encode())
    with explained():
        check_tenant(name, settings)
    with editing(path, adding=name) as tenants:
        tenants[name].setdefault("keys", tomlkit.array().multiline(True)).append(key_hash)
        tenants[name].update(settings)
    click.echo(key)
    click.echo(f"That is key {_id_of(key_hash)} of {printable(name)}. It cannot be shown again.", err=True)


@keys.command("list")
@keys_option
def list_keys(path: Path) -> None:
    """Show each tenant, the ids of its keys, and its settings."""
    table = Table(
        *(Column(title, overflow="fold") for title in ("tenant", "keys", "settings")), box=None, pad_edge=False
    )
    for name, settings in read_tenants(path).items():
        ids = " ".join(map(_id_of, settings.pop("keys", ())))
        shown = [f"{key}={tomlkit.item(value).as_string()}" for key, value in settings.items()]
        table.add_row(*(Text(printable(cell)) for cell in (name, ids, " ".join(shown))))
    Console().print(table)


@keys.command()
@click.argument("name")
@keys_option
@click.option("--id", "key_id", metavar="ID", help="Only this key, as `list` shows it. The tenant stays.")
def remove(name: str, path: Path, key_id: str | None) -> None:
    """Remove the tenant NAME with all its keys."""
    with editing(path) as tenants:
        if name not in tenants:
            raise click.ClickException(f"{path} has no tenant {name!r}")
        if key_id is None:
            del tenants[name]
            return
        hashes = tenants[name].get("keys", [])
        if not (doomed := [each for each in hashes if _id_of(each) == key_id.lower()]):
            raise click.ClickException(f"the tenant {name!r} has no key with that id; `steeple keys list` shows them")
        for key_hash in doomed:
            hashes.remove(key_hash)


def _id_of(key_hash: str) -> str:
    return key_hash.partition(":")[2][:ID_DIGITS].lower()
