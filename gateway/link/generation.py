"""One client call: its choices, and the responses that the client has not read yet."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from gateway.limits.call_context import CallContext
from gateway.link.choice import Choice
from gateway.link.open_call import OpenCall, error_in
from gateway.prompt.images.inputs import image_error
from gateway.prompt.vocabulary import Vocabulary
from steeple.errors import OverloadedError
from steeple.v1.inference_pb2 import GenerateResponse
from steeple.v1.scheduler_pb2 import Call, Ending, SessionRequest, Update

MAX_UNREAD_BYTES = 32 << 20
# Beside the most prompt tokens that a call may have, this keeps a message far below what the link takes.
OUTPUT_TOKENS_PER_MESSAGE = 1 << 20
# The most prompt logprobs to work on before the event loop may serve other streams.
ENTRIES_PER_YIELD = 256
# What Python adds to each small object that a list keeps.
OBJECT_BYTES = 64
# How much larger a message object is than its serialized form.
MESSAGE_FACTOR = 6
# A response of this size takes in no more.
MAX_JOINED_BYTES = 4 << 10


class Generation(OpenCall):
    def __init__(
        self, call: Call, choices: list[Choice], vocabulary: Vocabulary, context: CallContext, max_buffered: int
    ) -> None:
        """`call` has what the choices share, without their prompts."""
        super().__init__(call, context.deadline)
        self.memory = context.memory
        self.choices = choices
        self.vocabulary = vocabulary
        for placed in choices[0].request.images:  # Only a chat has any, and a call has one chat at most.
            self.images.setdefault(placed.image.hash, placed.image)
        self._by_key: dict[int, Choice] = {}
        self._unfinished = len(choices)
        # Serialized, since a message object takes several times the memory.
        self._unread: deque[bytes] = deque()
        self._num_unread = self._unread_bytes = 0
        self._max_buffered = max_buffered * len(choices)
        # A prompt's logprobs come with its first choice. They, and its other choices' responses that must wait for
        # them, are kept under that choice's index.
        self._prompt_logprobs: dict[int, GenerateResponse] = {}
        self._held: dict[int, list[bytes]] = defaultdict(list)
        self._wants_prompt_logprobs = call.sampling.HasField("prompt_logprobs")
        self._lacks_prompt_logprobs = set(range(len(choices))) if self._wants_prompt_logprobs else set()
        if len(choices) > 1:
            for choice in choices:
                choice.id_suffix = f"-{choice.index}"

    @property
    def model_name(self) -> str:
        return self.call.adapter.name or self.call.model

    @property
    def fingerprint(self) -> str:
        """Stands for all the weights that answer."""
        return "-".join(filter(None, (self.call.revision, self.call.adapter.fingerprint[:16])))

    def take_keys(self, keys: Iterator[int]) -> None:
        for choice in self.choices:
            choice.key = next(keys)
            self._by_key[choice.key] = choice
        self.keys = set(self._by_key)

    def submissions(self) -> Iterator[Call]:
        return self.submit(choice for choice in self.choices if choice.key in self.keys)

    def receive(self, update: Update) -> Ending | None:
        choice = self._by_key[update.key]
        had_ending = choice.ending is not None
        if update.error_code and had_ending:
            # The worker ran on past a stop string and then failed. The reply was complete before that.
            self._answer_without_record(choice)
        elif update.error_code:
            image = self.images.get(update.invalid_image)
            self.fail(image_error(image.place, update.error) if image else error_in(update))
            self.keys.remove(update.key)
        else:
            self.apply(choice, update)
            if update.HasField("timings"):
                self.keys.remove(update.key)
            elif not had_ending:
                return choice.ending
        return None

    def lose_scheduler(self) -> list[SessionRequest]:
        """Answers the choices whose text is complete, and that waited only for their timings."""
        endings = {c.key: c.ending for c in self.choices if c.ending is not None and c.key in self.keys}
        ended = [self._by_key[key] for key in endings]
        for choice in ended:
            self._answer_without_record(choice)
        return [
            SessionRequest(call=call, endings=[endings[each.key] for prompt in call.prompts for each in prompt.choices])
            for call in self.submit(ended)
        ]

    def submit(self, choices: Iterable[Choice]) -> Iterator[Call]:
        """One message, unless the choices are being resumed with very many tokens."""
        call = None
        last_prompt = None
        num_output = 0
        for choice in choices:
            if call is None:
                call = Call()
                last_prompt = None
                num_output = 0
                call.CopyFrom(self.call)
            if choice.request.prompt is not last_prompt:
                last_prompt = choice.request.prompt
                spans = [image.span() for image in choice.request.images]
                call.prompts.add(tokens=last_prompt, max_tokens=choice.request.max_tokens, images=spans)
            call.prompts[-1].choices.append(choice.submit(self.deadline))
            num_output += choice.num_generated
            if num_output >= OUTPUT_TOKENS_PER_MESSAGE:
                yield call
                call = None
        if call is not None:
            yield call

    def apply(self, choice: Choice, update: Update) -> None:
        for response in choice.apply(update):
            has_text = response.text or response.reasoning or response.tool_call_deltas
            if response.token_ids or has_text or response.finish_reason:
                response.request_id = self.request_id
                response.index = choice.index
                self._queue(choice, update, response)

    def _queue(self, choice: Choice, update: Update, response: GenerateResponse) -> None:
        if self.error:  # What it would read next has been dropped.
            return
        data = response.SerializeToString()
        try:
            if self._num_unread >= self._max_buffered or self._unread_bytes >= MAX_UNREAD_BYTES:
                raise OverloadedError(f"the client left {self._num_unread} tokens unread, so its stream was cut off")
            self.memory.add(len(data) + OBJECT_BYTES)
            if self._wants_prompt_logprobs:
                self._queue_behind_prompt_logprobs(choice, update, data)
            else:
                self._unread.append(data)
        except OverloadedError as error:
            self.fail(error)
            self._unread.clear()
            return
        self._num_unread += 1
        self._unread_bytes += len(data)
        self._changed.set()

    @property
    def size(self) -> tuple[int, int]:
        return len(self.choices), sum(choice.request.prompt_len for choice in self.choices)

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> GenerateResponse:
        while not self._unread:
            if self.error:
                raise self.error
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        response = GenerateResponse.FromString(self._unread[0])
        self._mark_read(response)
        if response.index in self._lacks_prompt_logprobs:
            self._lacks_prompt_logprobs.remove(response.index)
            await self._add_prompt_logprobs(response)
        return response

    def join_unread(self, response: GenerateResponse) -> None:
        """Adds to the response that was just read those of its choice that are next, and already here."""
        while self._unread and response.ByteSize() < MAX_JOINED_BYTES:
            following = GenerateResponse.FromString(self._unread[0])
            if not _may_join(response, following):
                return
            self._mark_read(following)
            # Merging appends to lists, but replaces strings.
            following.text = response.text + following.text
            following.reasoning = response.reasoning + following.reasoning
            response.MergeFrom(following)

    def _mark_read(self, response: GenerateResponse) -> None:
        """Takes the oldest unread response, which is this one, off the queue."""
        size = len(self._unread.popleft())
        self.memory.remove(size + OBJECT_BYTES)
        self._num_unread -= 1
        self._unread_bytes -= size
        if response.finish_reason:
            self._unfinished -= 1

    def _answer_without_record(self, choice: Choice) -> None:
        timings = choice.own_timings(self.call)
        self.apply(choice, Update(key=choice.key, timings=timings))
        self.keys.remove(choice.key)

    def _queue_behind_prompt_logprobs(self, choice: Choice, update: Update, data: bytes) -> None:
        first = choice.index - choice.request.index_in_prompt
        if first in self._prompt_logprobs:
            self._unread.append(data)
        elif choice.index == first:
            self.memory.add(MESSAGE_FACTOR * update.detail.ByteSize())
            self._prompt_logprobs[first] = GenerateResponse(prompt_logprobs=update.detail.prompt_logprobs)
            self._unread.extend([data, *self._held.pop(first, ())])
        else:
            self._held[first].append(data)

    async def _add_prompt_logprobs(self, response: GenerateResponse) -> None:
        index_in_prompt = self.choices[response.index].request.index_in_prompt
        shared = self._prompt_logprobs[response.index - index_in_prompt]
        if index_in_prompt == 0:  # It is read before the others.
            for count, entry in enumerate(shared.prompt_logprobs, 1):
                self.vocabulary.add_pieces(entry)
                if count % ENTRIES_PER_YIELD == 0:
                    await asyncio.sleep(0)
        response.MergeFrom(shared)


def _may_join(earlier: GenerateResponse, later: GenerateResponse) -> bool:
    """A response reads as reasoning, then text, then pieces of calls. Joining must keep what was written in order."""
    return later.index == earlier.index and not earlier.tool_call_deltas and not (earlier.text and later.reasoning)
