"""Keys files, and calls with a key."""

import json

from click.testing import CliRunner

from steeple_cli.commands import cli
from tests.support.dialects import send
from tests.support.stack import as_flags


def steeple(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def add_key(path, name, **options):
    return steeple("keys", "add", "--keys", path, *as_flags(options), "--", name).strip()


def call(gateway, key, route, body=None):
    """The response, with its `text`. Without a body it is a GET."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with send(gateway, route, body, headers, "GET" if body is None else "POST") as response:
        response.text = response.read().decode()
    response.json = lambda: json.loads(response.text)
    return response
