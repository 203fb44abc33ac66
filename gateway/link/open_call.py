"""What the link needs of a client's call, whether it generates or encodes."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from time import monotonic

from gateway.prompt.images.inputs import ChatImage
from steeple.errors import OverloadedError, SteepleError, UnavailableError, error_for
from steeple.v1.scheduler_pb2 import Call, Ending, Resumption, SessionRequest, Submission, Update


class ReplacedError(UnavailableError):
    """No worker has the call's revision or adapter, and its name has passed to another, on which it can start again."""


def add_times(submission: Submission, history: Resumption | None, arrived: float, deadline: float | None) -> Resumption:
    """Fills in its age, its timeout and, if it was submitted before, its history. Returns the history for next time."""
    now = monotonic()
    submission.elapsed_seconds = now - arrived
    if deadline is not None:
        submission.timeout_seconds = deadline - now
    if history is None:
        return Resumption(submitted_seconds=submission.elapsed_seconds)
    history.count += 1
    submission.resumption.CopyFrom(history)
    return history


def error_in(update: Update) -> SteepleError:
    error = error_for(update.error_code, update.error)
    if isinstance(error, OverloadedError) and update.rate_limits:
        error.retry_after = update.retry_after_seconds
        error.rate_limits = dict(update.rate_limits)
    return error


class OpenCall(ABC):
    def __init__(self, call: Call, deadline: float | None) -> None:
        """`call` has everything but the tokens."""
        self.call = call
        self.request_id = call.request_id
        self.deadline = deadline
        self.error: SteepleError | None = None
        # Its client has been given some of the answer, so the rest must come from the same revision.
        self.committed = False
        # The keys of its submissions that the scheduler has yet to finish.
        self.keys: set[int] = set()
        # Those of its prompts, by their hashes.
        self.images: dict[bytes, ChatImage] = {}
        self._changed = asyncio.Event()

    @property
    @abstractmethod
    def has_unread(self) -> bool:
        """Whether there is something to give the client."""

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The requests and the tokens that it adds to a queue."""

    @abstractmethod
    def take_keys(self, keys: Iterator[int]) -> None:
        """Takes a key for each of its submissions."""

    @abstractmethod
    def submissions(self) -> Iterable[Call]:
        """What is left to do, for a scheduler that knows nothing of it. The images' files are not in it yet."""

    @abstractmethod
    def receive(self, update: Update) -> Ending | None:
        """Applies an update for one of its `keys`. Returns an Ending if the scheduler must be told to stop."""

    def lose_scheduler(self) -> list[SessionRequest]:
        """Returns what the next scheduler must be told even if the call has ended by then."""
        return []

    def fail(self, error: SteepleError) -> None:
        self.error = self.error or error
        self._changed.set()

    async def commit(self) -> None:
        """Waits until there is something to give the client."""
        while not (self.has_unread or self.error):
            self._changed.clear()
            await self._changed.wait()
        if self.error and (isinstance(self.error, ReplacedError) or not self.has_unread):
            raise self.error
        self.committed = True
