"""The records as one table, compact enough for millions."""

import sys
from array import array
from collections import defaultdict
from functools import cached_property
from struct import Struct
from typing import Any

import numpy as np

from steeple_cli.report.causes import Column, split
from steeple_cli.report.record import Numbers, Record

_WIDTH = len(Numbers._fields)
_pack = Struct(f"{_WIDTH}d").pack


class Log:
    def __init__(self) -> None:
        self.request_ids: list[str] = []
        self.workers: list[str | None] = []
        self.models: list[str | None] = []
        self.revisions: list[str | None] = []
        self.tenants: list[str | None] = []
        self.adapters: list[str | None] = []
        self.finish_reasons: list[str] = []
        self._numbers = array("d")  # Row after row: 8 bytes a number, where a float in a tuple takes 32.
        self.files: list[str] = []
        self.num_skipped = 0
        self.num_repeated = 0

    def __len__(self) -> int:
        return len(self.request_ids)

    def row(self, index: int) -> Numbers:
        return Numbers._make(self._numbers[index * _WIDTH : (index + 1) * _WIDTH])

    def add(self, record: Record) -> None:
        self.request_ids.append(record.request_id)
        self.workers.append(record.worker and sys.intern(record.worker))
        self.models.append(record.model and sys.intern(record.model))
        self.revisions.append(record.revision and sys.intern(record.revision))
        self.tenants.append(record.tenant and sys.intern(record.tenant))
        self.adapters.append(record.adapter and sys.intern(record.adapter))
        self.finish_reasons.append(sys.intern(record.finish_reason))
        self._numbers.frombytes(_pack(*record.numbers))  # Faster than extend().

    def replace(self, index: int, record: Record) -> None:
        """With another record of the same request."""
        self.workers[index] = record.worker
        self.finish_reasons[index] = record.finish_reason
        self.models[index] = record.model
        self.revisions[index] = record.revision
        self.tenants[index] = record.tenant
        self.adapters[index] = record.adapter
        self._numbers[index * _WIDTH : (index + 1) * _WIDTH] = array("d", record.numbers)

    @staticmethod
    def rows_by(labels: list[str | None]) -> dict[str | None, list[int]]:
        """The rows of each of the `workers` or `models`, the busiest first."""
        rows: defaultdict[str | None, list[int]] = defaultdict(list)
        for index, label in enumerate(labels):
            rows[label].append(index)
        return dict(sorted(rows.items(), key=lambda item: (-len(item[1]), item[0] or "")))

    def part(self, rows: list[int]) -> "Log":
        part = Log()
        for name in ("request_ids", "workers", "models", "revisions", "tenants", "adapters", "finish_reasons"):
            getattr(part, name).extend(map(getattr(self, name).__getitem__, rows))
        part._numbers.frombytes(np.frombuffer(self._numbers).reshape(-1, _WIDTH)[rows].data.cast("B"))
        part.files = self.files
        part.num_skipped = self.num_skipped
        part.num_repeated = self.num_repeated
        return part

    def column(self, field: str) -> Column:
        return np.frombuffer(self._numbers)[Numbers._fields.index(field) :: _WIDTH]

    def total(self, field: str) -> int:
        return int(np.nansum(self.column(field)))

    def seconds_by_cause(self, rows: Any = slice(None)) -> dict[str, float]:
        """`rows` is anything that indexes an array."""
        return {cause: float(column[rows].sum()) for cause, column in self._causes.items()}

    @cached_property
    def arrivals(self) -> Column:
        return self.column("finished") - self.column("e2e")

    @cached_property
    def zoneless(self) -> bool:
        return bool(self.column("zoneless").all())

    @cached_property
    def _causes(self) -> dict[str, Column]:
        return split(self.column)
