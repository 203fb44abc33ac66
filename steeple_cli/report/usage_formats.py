"""Usage as tables, JSON and CSV. Each keeps names as text, and a missing name apart from every real one."""

import calendar
import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict

from steeple_cli.report.log import Log
from steeple_cli.report.tables import Cells
from steeple_cli.report.usage import Names, Usage
from steeple_cli.text import counted, duration, printable, shorten

PERCENTILES = ("p50", "p90", "p99")
LATENCIES = {"first_token": "TTFT", "e2e": "e2e"}

# What starts a formula, in full width too, or an error value. With the apostrophe among them, the mark can be undone.
SPECIAL_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20#'")
MONTHS = {month.lower() for month in (*calendar.month_name[1:], *calendar.month_abbr[1:], "Sept")}
# The letters that a number, a date or a time may have.
NUMERIC_WORDS = MONTHS | {"e", "t", "z", "am", "pm"}


def as_json(log: Log, labels: Sequence[str], groups: dict[Names, Usage]) -> str:
    report = {
        "files": log.files,
        "skipped_lines": log.num_skipped,
        "repeated_records": log.num_repeated,
        "by": labels,
        "groups": [dict(zip(labels, names, strict=True)) | asdict(usage) for names, usage in groups.items()],
    }
    return json.dumps(report, indent=2)


def as_csv(labels: Sequence[str], groups: dict[Names, Usage], for_terminal: bool) -> str:
    rows = []
    for names, usage in groups.items():
        cells = map(_spreadsheet_text, names)
        if for_terminal:
            cells = map(printable, cells)
        rows.append(dict(zip(labels, cells, strict=True)) | _figures(usage))
    text = io.StringIO()
    # Quotes keep a name in one cell where a spreadsheet also splits at semicolons and tabs.
    writer = csv.DictWriter(text, list(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _figures(usage: Usage) -> dict[str, float | None]:
    figures = asdict(usage)
    for latency in LATENCIES:
        spread = figures.pop(latency)
        figures |= {f"{latency}_{rank}_seconds": spread[rank] for rank in PERCENTILES}
    return {column: figure and round(figure, 6) for column, figure in figures.items()}


def _spreadsheet_text(name: str | None) -> str:
    """Puts an apostrophe before a name that a spreadsheet would compute or convert, which quotes do not prevent."""
    if name is None:
        return ""
    starts_blank = not name[:1].strip() or not name[0].isprintable()
    return f"'{name}" if starts_blank or name.startswith(SPECIAL_STARTS) or _is_like_a_value(name) else name


def _is_like_a_value(name: str) -> bool:
    words = re.findall(r"[^\W\d]+", name.lower())
    if not re.search(r"\d", name):
        return words in (["true"], ["false"])
    return NUMERIC_WORDS.issuperset(words) and (not name[0].isalpha() or words[0] in MONTHS)


def as_tables(labels: Sequence[str], groups: dict[Names, Usage]) -> list[Cells]:
    """Two, since one would not fit a terminal."""
    count_headers = ("requests", "aborted", "failed", "prompt", "cached", "generated", "worker s")
    latency_headers = [f"{title} {rank}" for title in LATENCIES.values() for rank in PERCENTILES]
    count_rows = [(*map(_shown, names), *_counts(usage)) for names, usage in groups.items()]
    latency_rows = [(*map(_shown, names), *_latencies(usage)) for names, usage in groups.items()]
    name_columns = tuple(range(len(labels)))
    return [
        Cells("Usage", (*labels, *count_headers), count_rows, name_columns),
        Cells("Latency", (*labels, *latency_headers), latency_rows, name_columns),
    ]


def overview(log: Log, groups: dict[Names, Usage]) -> list[str]:
    requests = counted(sum(usage.requests for usage in groups.values()), "request")
    prompt = counted(sum(usage.prompt_tokens for usage in groups.values()), "prompt token")
    generated = sum(usage.generated_tokens for usage in groups.values())
    lines = [f"{requests} with {counted(len(log), 'choice')}, {prompt} and {generated:,} generated"]
    if log.num_skipped:
        lines.append(f"Note: Skipped {counted(log.num_skipped, 'line')} that could not be read.")
    if log.num_repeated:
        lines.append(f"Note: Left out {counted(log.num_repeated, 'repeated record')}.")
    if unknown := sum(usage.choices_without_worker_seconds for usage in groups.values()):
        lines.append(f"Note: Worker seconds are unknown for {counted(unknown, 'choice')}.")
    return lines


def _shown(name: str | None) -> str:
    """Quotes any but a plain name, so that none can pass for the missing one."""
    if name is None:
        return "(none)"
    return shorten(name if re.fullmatch(r"[\w./][\w./:@+-]*", name) else repr(name))


def _counts(usage: Usage) -> list[str]:
    requests = (usage.requests, usage.aborted, usage.failed)
    tokens = (usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens)
    at_least = ">=" if usage.choices_without_worker_seconds else ""
    seconds = "-" if usage.worker_seconds is None else f"{at_least}{usage.worker_seconds:,.2f}"
    return [*(f"{count:,}" for count in (*requests, *tokens)), seconds]


def _latencies(usage: Usage) -> list[str]:
    return [duration(getattr(getattr(usage, latency), rank)) for latency in LATENCIES for rank in PERCENTILES]
