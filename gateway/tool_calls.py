"""Which tools a chat offers, and their calls, picked out of generated text."""

import json
import re
import uuid
from collections.abc import Collection, Generator
from functools import cache

from gateway.formats import TAGGED, CallFormat
from gateway.json_text import json_object
from gateway.stop_strings import StopStrings
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

OPEN, CLOSE = TAGGED.marks[0], TAGGED.end_mark
MAX_TOOLS = 10_000
# Text that has not shown itself to be a call within this many characters is held back no longer.
MAX_HEAD_LENGTH = 256
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
# For arguments that are written as a string of JSON. Any other escape means the same inside them.
_ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "r": "\r", "t": "\t"}

# Text, a piece of a call, or a call that those pieces have completed.
Part = str | pb.ToolCallDelta | pb.ToolCall


def offered_tools(chat: pb.Chat) -> list[pb.Tool]:
    """Those that the model may call."""
    if len(chat.tools) > MAX_TOOLS:
        raise InvalidRequestError(f"tools has {len(chat.tools)} entries; the limit is {MAX_TOOLS}", param="tools")
    names = {tool.name for tool in chat.tools}
    if len(names) < len(chat.tools) or not all(map(_TOOL_NAME.fullmatch, names)):
        raise InvalidRequestError(
            "tools need distinct names of 1 to 128 letters, digits, '_', '.', ':' or '-'", param="tools"
        )
    if chat.tool_choice not in pb.ToolChoice.values():
        raise InvalidRequestError(f"tool_choice {chat.tool_choice} is unknown", param="tool_choice")
    allowed = {chat.tool_name} if chat.tool_name else set(chat.allowed_tools) or names
    tools = [tool for tool in chat.tools if tool.name in allowed and chat.tool_choice != pb.TOOL_CHOICE_NONE]
    if allowed - names or (must_call(chat) and not tools):
        raise InvalidRequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
    return tools


def allows_parallel_calls(chat: pb.Chat) -> bool:
    return not chat.tool_name and (chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"))


def must_call(chat: pb.Chat) -> bool:
    return bool(chat.tool_name) or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED


class ToolCallParser:
    """A call begins once its name is known and its arguments open. What does not end as a valid call is text.

    From a mark on it reads one character at a time, so the result cannot depend on how the text was split.
    """

    def __init__(self, names: Collection[str], parallel: bool, form: CallFormat = TAGGED) -> None:
        # Those that are complete.
        self.num_calls = 0
        # Whether a call has begun and is not complete.
        self.in_arguments = False
        self._names, self._parallel, self._form = names, parallel and not form.single, form
        self._marks = StopStrings([mark for mark in (*form.marks, form.end_mark) if mark])
        self._parts: list[Part] = []
        self._num_begun = 0
        # Blanks and end marks that follow a call belong to it.
        self._after_call = False
        # While calls are being read: their reader, and what it has taken since the mark or the last complete call.
        self._reader: Generator[None, str, None] | None = None
        self._taken: list[str] = []
        self._nesting = _Nesting()
        if "" in form.marks:
            self._start_reader("")

    @property
    def is_done(self) -> bool:
        return self.num_calls > 0 and not self._parallel

    def read(self, text: str) -> list[Part]:
        """What the text adds, in order."""
        while text and not self.is_done:
            text = self._pass_to_reader(text) if self._reader else self._find_mark(text)
        parts, self._parts = self._parts, []
        return parts

    def feed(self, text: str) -> tuple[str, list[pb.ToolCall]]:
        """Like `read`, without the pieces of calls."""
        parts = self.read(text)
        return "".join(p for p in parts if isinstance(p, str)), [p for p in parts if isinstance(p, pb.ToolCall)]

    def flush(self) -> str:
        """What was held back, an unfinished call included."""
        held = self._marks.flush() or "".join(self._taken)
        return "" if self._after_call and self._form.end_mark.startswith(held) else held

    def _find_mark(self, text: str) -> str:
        before, rest = self._marks.feed(text)
        self._add_text(before)
        if rest is None:
            return ""
        if self._marks.found != self._form.end_mark:
            self._start_reader(self._marks.found)
        elif not self._after_call:
            self._add_text(self._marks.found)
        return rest

    def _add_text(self, text: str) -> None:
        if text := text.lstrip() if self._after_call else text:
            self._parts.append(text)
            self._after_call = False

    def _start_reader(self, mark: str) -> None:
        self._taken, self._nesting, self._after_call = [mark], _Nesting(), False
        self._reader = self._read_calls(marked=bool(mark))
        next(self._reader)

    def _pass_to_reader(self, text: str) -> str:
        """Returns the text from the first character that is not the reader's."""
        assert self._reader
        for at, character in enumerate(text):
            try:
                self._nesting.step(character)
                self._reader.send(character)
            except (StopIteration, _NotJsonError):
                self._add_text("".join(self._taken))
                self._reader, self._taken, self.in_arguments = None, [], False
                return text[at:]
            if self.is_done:
                break
            if not self._after_call:
                self._taken.append(character)
        return ""

    def _read_calls(self, marked: bool) -> Generator[None, str, None]:
        """Each `yield` takes the present character and gets the next one. Returning leaves the present one."""
        character = yield
        while True:
            while character.isspace() or (self._form.listed and character in "[,"):
                character = yield
            if character == "]" and self._after_call:
                yield
                return
            if character != "{" and "{" in self._form.heads[0]:
                return
            self._after_call = False
            yield from self._read_call(character, marked)
            while self._after_call and self._nesting.depth:  # The tail, and any further keys.
                yield
            character = yield
            if not (self._after_call and self._form.listed):
                return

    def _read_call(self, character: str, marked: bool) -> Generator[None, str, None]:
        head = [character]
        while len(head) <= MAX_HEAD_LENGTH or (marked and self._nesting.depth):
            if character == "{" and len(head) <= MAX_HEAD_LENGTH:
                match = _head_pattern(self._form).fullmatch("".join(head))
                if match and (name := match[match.lastindex or 0]) in self._names:
                    yield from self._read_arguments(name, quoted=head[-2] == '"')
                    return
            if character == "}" and self._nesting.depth <= 0:
                self._read_whole("".join(head))
                return
            head.append(character := (yield))

    def _read_arguments(self, name: str, quoted: bool) -> Generator[None, str, None]:
        call_id, nesting, arguments = self._begin(name), _Nesting(), []
        character = "{"
        while True:
            nesting.step(character)
            arguments.append(character)
            self._add_arguments(character)
            if not nesting.depth:
                self._complete(call_id, name, "".join(arguments))
                return
            character = yield
            if quoted and character == "\\":
                character = yield
                character = _ESCAPES.get(character, "\\" + character)

    def _read_whole(self, text: str) -> None:
        """For an object whose keys are not the usual ones, or not in the usual order."""
        try:
            call = json_object(text, "a call")
            name, given = call.get("name"), call.get("arguments", call.get("parameters"))
            value = json_object(given if isinstance(given, str) else json.dumps(given), "arguments")
        except InvalidRequestError:
            return
        if isinstance(name, str) and name in self._names:
            call_id, arguments = self._begin(name), json.dumps(value, ensure_ascii=False)
            self._add_arguments(arguments)
            self._complete(call_id, name, arguments)

    def _begin(self, name: str) -> str:
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        self._parts.append(pb.ToolCallDelta(index=self._num_begun, id=call_id, name=name))
        self._num_begun += 1
        self.in_arguments = True
        return call_id

    def _add_arguments(self, text: str) -> None:
        if self._parts and isinstance(last := self._parts[-1], pb.ToolCallDelta):
            last.arguments += text
        else:
            self._parts.append(pb.ToolCallDelta(index=self._num_begun - 1, arguments=text))

    def _complete(self, call_id: str, name: str, arguments: str) -> None:
        self.in_arguments = False
        try:
            json_object(arguments, "arguments")
        except InvalidRequestError:
            return
        self._parts.append(pb.ToolCall(id=call_id, name=name, arguments=arguments))
        self.num_calls += 1
        self._taken, self._after_call = [], True


class _NotJsonError(Exception):
    pass


class _Nesting:
    """How many JSON objects are open."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def step(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._in_string, self._escaped = character != '"', character == "\\"
        elif character == "<":  # Probably a mark, after a call that lacks a brace.
            raise _NotJsonError
        else:
            self._in_string = character == '"'
            self.depth += (character == "{") - (character == "}")


@cache
def _head_pattern(form: CallFormat) -> re.Pattern[str]:
    """Any of the heads, spaced in any way, and the arguments' first brace. Its last group is the name."""
    blanks = {"NAME": f"({_TOOL_NAME.pattern})", "ID": r"\w+"}
    heads = [
        r"\s*".join(blanks.get(word, re.escape(word)) for word in re.findall(r"\w+|\S", head)) for head in form.heads
    ]
    return re.compile(rf'(?:{"|".join(heads)})\s*"?\{{')
