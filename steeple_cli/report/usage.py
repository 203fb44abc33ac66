"""What each tenant, model, revision or adapter used, counted as its clients were told."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steeple_cli.report.log import Log
from steeple_cli.report.summary import Spread, spread

# A group's name under each of `--by`'s labels, or None where its records have none.
Names = tuple[str | None, ...]


@dataclass(frozen=True)
class Usage:
    """`--json` and `--csv` print these fields as they are."""

    requests: int
    aborted: int
    failed: int
    choices: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    # The sum over the records that have it, or None if none has.
    worker_seconds: float | None
    choices_without_worker_seconds: int
    first_token: Spread
    e2e: Spread


def usage_by(log: Log, labels: Sequence[str]) -> dict[Names, Usage]:
    aborted = _ended_with(log, "abort")
    failed = _ended_with(log, "error")
    # A request that was cut short counts the part of its prompt that was computed, if its record says how much.
    prefilled = log.column("prefilled_tokens")
    prompt = np.where((aborted | failed) & ~np.isnan(prefilled), prefilled, log.column("prompt_tokens"))
    cached = np.minimum(np.nan_to_num(log.column("cached_tokens")), prompt)

    def usage_of(choices: NDArray[np.int64]) -> Usage:
        # Every choice has a record, and the first stands for the prompt.
        requests = choices[log.column("choice")[choices] == 0]
        seconds = log.column("worker_seconds")[choices]
        num_unknown = int(np.isnan(seconds).sum())
        return Usage(
            requests=len(requests),
            aborted=int(aborted[requests].sum()),
            failed=int(failed[requests].sum()),
            choices=len(choices),
            prompt_tokens=int(prompt[requests].sum()),
            cached_tokens=int(cached[requests].sum()),
            generated_tokens=int(log.column("generated_tokens")[choices].sum()),
            worker_seconds=float(np.nansum(seconds)) if num_unknown < len(choices) else None,
            choices_without_worker_seconds=num_unknown,
            first_token=spread(log.column("first_token")[choices]),
            e2e=spread(log.column("e2e")[choices]),
        )

    groups = _rows_by(log, labels)
    return {names: usage_of(np.asarray(groups[names])) for names in sorted(groups, key=_unnamed_last)}


def _ended_with(log: Log, reason: str) -> NDArray[np.bool_]:
    return np.fromiter((each == reason for each in log.finish_reasons), bool, len(log))


def _rows_by(log: Log, labels: Sequence[str]) -> "dict[Names, array[int]]":
    columns = {"tenant": log.tenants, "model": log.models, "revision": log.revisions, "adapter": log.adapters}
    rows: defaultdict[Names, array[int]] = defaultdict(lambda: array("q"))
    for index, names in enumerate(zip(*(columns[label] for label in labels), strict=True)):
        rows[names].append(index)
    return rows


def _unnamed_last(names: Names) -> list[tuple[bool, str]]:
    return [(name is None, name or "") for name in names]
