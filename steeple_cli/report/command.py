"""The command and its flags."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from steeple_cli.text import model_name, name

if TYPE_CHECKING:
    from steeple_cli.report.log import Log

LABELS = ("tenant", "model", "revision", "adapter")


def _parse_labels(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    labels = dict.fromkeys(label.strip() for value in values for label in value.split(","))
    return [click.Choice(LABELS).convert(label, parameter, context) for label in labels]


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--by",
    metavar="LABEL",
    multiple=True,
    callback=_parse_labels,
    help="Show usage by tenant, model, revision or adapter, or by several: tenant,model.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the usage as CSV. Needs --by.")
@click.option("--html", metavar="PAGE", type=click.Path(path_type=Path), help="Also write a page with a waterfall.")
@click.option(
    "--top", metavar="N", type=click.IntRange(1), default=10, show_default=True, help="Slow requests to list."
)
@click.option("--model", metavar="NAME", help="Report on this model's requests only.")
def report(
    files: tuple[str, ...], by: list[str], as_json: bool, as_csv: bool, html: Path | None, top: int, model: str | None
) -> None:
    """Show where requests' time went, and what to change, or who used what.

    FILE is a request_metrics.jsonl of Steeple or vllm-spyre, a scheduler's JSON log, or - for standard input.
    """
    from steeple_cli.report import page, terminal
    from steeple_cli.report.advice import advise_each_model
    from steeple_cli.report.reading import read_logs
    from steeple_cli.report.summary import summarise

    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    if as_csv and not by:
        raise click.UsageError("--csv needs --by, such as --by tenant")
    if html == Path("-"):
        raise click.ClickException("--html needs a file's name; standard output has the text or the JSON")
    # `--html *.jsonl` would otherwise destroy the first log.
    if html and html.suffix.lower() not in (".html", ".htm") and os.path.isfile(html) and html.stat().st_size:
        raise click.ClickException(f"--html would overwrite {name(str(html))}; give it a name that ends in .html")
    log = read_logs(files)
    if model is not None:
        rows = log.rows_by(log.models)
        if model not in rows:
            raise click.ClickException(
                f"no record is for {name(model)}; the log has {', '.join(map(model_name, rows))}"
            )
        log = log.part(rows[model])
    if html or not by:
        summary = summarise(log, top)
        advice = advise_each_model(log, summary)
    if html:
        try:
            html.write_text(page.render(log, summary, advice), encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"cannot write {name(str(html))}: {error.strerror}") from None
    if by:
        _print_usage(log, by, as_json, as_csv)
    elif as_json:
        click.echo(json.dumps(asdict(summary) | {"advice": list(map(asdict, advice))}, indent=2))
    else:
        terminal.show(summary, advice)


def _print_usage(log: "Log", labels: list[str], as_json: bool, as_csv: bool) -> None:
    from steeple_cli.report import terminal, usage_formats
    from steeple_cli.report.usage import usage_by

    groups = usage_by(log, labels)
    if as_json:
        click.echo(usage_formats.as_json(log, labels, groups))
    elif as_csv:
        # As bytes, so that neither the locale nor click changes a name.
        click.echo(usage_formats.as_csv(labels, groups, sys.stdout.isatty()).encode(), nl=False)
    else:
        terminal.show_unfolded(usage_formats.overview(log, groups), usage_formats.as_tables(labels, groups))
