"""A LoRA adapter, as slots and batches refer to it."""

from typing import Protocol


class Adapter(Protocol):
    """Only the device that packed it looks further inside."""

    @property
    def fingerprint(self) -> str: ...
