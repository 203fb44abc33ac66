"""A chat as a template takes it: messages and tools in OpenAI's form, with whatever the template lacks made up for."""

import json
from hashlib import sha256
from itertools import groupby
from typing import Any

from gateway.formats import CallFormat
from gateway.json_text import json_object
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

ROLES = ("system", "developer", "user", "assistant", "tool")
Message = dict[str, Any]


def messages_of(chat: pb.Chat, source: str, form: CallFormat, knows_tools: bool) -> list[Message]:
    """`source` is the template's, and `knows_tools` says whether it shows tools and their results."""
    messages: list[Message] = []
    for are_results, turns in groupby(chat.messages, lambda given: given.role == "tool" and not knows_tools):
        if are_results:  # As one turn, since many templates insist that roles alternate.
            results = (f"<tool_response>\n{given.content}\n</tool_response>" for given in turns)
            messages.append({"role": "user", "content": "\n".join(results)})
        else:
            messages += (_message(given, source, form, knows_tools and "tool_calls" in source) for given in turns)
    return messages


def tools_of(chat: pb.Chat, source: str) -> list[dict[str, Any]]:
    tools = []
    for tool in chat.tools if chat.tool_choice != pb.TOOL_CHOICE_NONE else ():
        function = {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool)}
        # A template that picks a tool apart needs the empty parts too.
        shown = {key: value for key, value in function.items() if value or f".{key}" in source}
        tools.append({"type": "function", "function": shown})
    return tools


def parameters_of(tool: pb.Tool) -> dict[str, Any]:
    return json_object(tool.parameters_json, f"tools: the schema of {tool.name[:128]}")


def tools_note(tools: list[dict[str, Any]], form: CallFormat) -> str:
    """For a template that would not show them."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("tool_name", {"parameter": "value"})])
    return f"You can use these tools:\n{listing}\nTo use one, reply in this form:\n{example}"


def answer_note(params: pb.SamplingParams) -> str:
    """Without it, a model that wants to answer in prose, and may not, calls its tools for ever."""
    if params.HasField("json_schema"):
        shape = f"JSON that fits this schema: {params.json_schema}"
    elif params.json_object:
        shape = "a JSON object."
    elif params.HasField("regex"):
        shape = f"text that matches this regular expression: {params.regex}"
    elif params.choice:
        shape = f"one of these: {', '.join(params.choice)}"
    else:
        return ""
    return f"Once you need no more tools, give your final answer as nothing but {shape}"


def _message(message: pb.ChatMessage, source: str, form: CallFormat, shows_calls: bool) -> Message:
    if message.role not in ROLES:
        raise InvalidRequestError(
            f"messages: a role must be one of {', '.join(ROLES)}, not {message.role[:40]!r}", param="messages"
        )
    role = "system" if message.role == "developer" and "developer" not in source else message.role
    calls = [
        {"id": _id(call.id, form), "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
        for call in message.tool_calls
    ]
    content = message.content
    if calls and not shows_calls:  # Otherwise the model would see a result without its call.
        written = form.write((call.name, _arguments(call)) for call in message.tool_calls)
        content, calls = f"{content}\n{written}" if content else written, []
    optional = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": _id(message.tool_call_id, form) if role == "tool" else "",
        # Templates know it by several names.
        **dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning),
    }
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def _arguments(call: pb.ToolCall) -> dict[str, Any] | str:
    try:
        return json_object(call.arguments, "arguments")
    except InvalidRequestError:
        return call.arguments  # An agent sends back whatever it got, a call that was cut off too.


def _id(given: str, form: CallFormat) -> str:
    return given if form.id_length in (None, len(given)) else sha256(given.encode()).hexdigest()[: form.id_length]
