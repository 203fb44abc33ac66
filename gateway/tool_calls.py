"""Which tools a chat offers, and their calls, in the <tool_call> form, picked out of generated text."""

import json
import re
import uuid
from collections.abc import Collection

from gateway.json_text import json_object
from gateway.stop_strings import StopStrings
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MAX_TOOLS = 10_000
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


def offered_tools(chat: pb.Chat) -> list[pb.Tool]:
    """Those that the model may call."""
    if len(chat.tools) > MAX_TOOLS:
        raise InvalidRequestError(f"tools has {len(chat.tools)} entries; the limit is {MAX_TOOLS}")
    names = [tool.name for tool in chat.tools]
    if len(set(names)) < len(names) or not all(map(_TOOL_NAME.fullmatch, names)):
        raise InvalidRequestError("tools need distinct names of 1 to 128 letters, digits, '_', '.', ':' or '-'")
    if chat.tool_choice not in pb.ToolChoice.values():
        raise InvalidRequestError(f"tool_choice {chat.tool_choice} is unknown")
    tools = [
        tool for tool in chat.tools if chat.tool_name in ("", tool.name) and chat.tool_choice != pb.TOOL_CHOICE_NONE
    ]
    if must_call(chat) and not tools:
        raise InvalidRequestError("tool_choice asks for a tool that is not in tools")
    return tools


def allows_parallel_calls(chat: pb.Chat) -> bool:
    return not chat.tool_name and (chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"))


def must_call(chat: pb.Chat) -> bool:
    return bool(chat.tool_name) or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED


class ToolCallParser:
    """A call is reported once it is complete and valid. Anything else, a call cut short included, stays text."""

    def __init__(self, names: Collection[str], parallel: bool) -> None:
        self.num_calls = 0
        self._names, self._parallel = names, parallel
        self._opening = StopStrings([OPEN])
        self._body: str | None = None
        self._after_call = False

    @property
    def is_done(self) -> bool:
        return self.num_calls > 0 and not self._parallel

    def feed(self, text: str) -> tuple[str, list[pb.ToolCall]]:
        content, calls = "", []
        while text and not self.is_done:
            if self._body is None:
                if self._after_call:
                    text = text.lstrip()
                before, rest = self._opening.feed(text)
                content += before
                if before:
                    self._after_call = False
                self._body, text = (None, "") if rest is None else ("", rest)
                continue
            # The closing tag may also stand inside a string argument, where it leaves the JSON incomplete.
            searched = max(0, len(self._body) - len(CLOSE) + 1)
            self._body, text = self._body + text, ""
            while (end := self._body.find(CLOSE, searched)) >= 0 and _inside_string(self._body[:end]):
                searched = end + 1
            if end >= 0:
                body, text, self._body = self._body[:end], self._body[end + len(CLOSE) :], None
                if call := self._parse(body):
                    calls.append(call)
                    self.num_calls += 1
                    self._after_call = True
                else:
                    content += OPEN + body + CLOSE
        return content, calls

    def flush(self) -> str:
        return self._opening.flush() if self._body is None else OPEN + self._body

    def _parse(self, body: str) -> pb.ToolCall | None:
        try:
            call = json_object(body, "a call")
            name, arguments = call.get("name"), call.get("arguments")
            # Some models write the arguments as a string of JSON.
            arguments = json_object(arguments if isinstance(arguments, str) else json.dumps(arguments), "arguments")
        except InvalidRequestError:
            return None
        if not isinstance(name, str) or name not in self._names:
            return None
        return pb.ToolCall(
            id=f"call_{uuid.uuid4().hex[:24]}", name=name, arguments=json.dumps(arguments, ensure_ascii=False)
        )


def _inside_string(text: str) -> bool:
    return text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1
