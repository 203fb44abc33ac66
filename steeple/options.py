"""Keyword options, and how they become a request. The gateway's HTTP front builds its requests here too."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from typing import Annotated, Any, NamedTuple, TypedDict

from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

MAX_CHOICES = 128
MAX_LOGPROBS = 20


class Range(NamedTuple):
    """What the gateway takes for a number that is left out, and what it accepts."""

    default: float | None
    lowest: float
    highest: float


class Options(TypedDict, total=False):
    """The options of every generation call. None means the default; docs/api.md explains them.

    The HTTP bodies' fields and the validator's ranges are made from this list.
    """

    max_tokens: int | None
    temperature: Annotated[float | None, Range(1, 0, 100)]
    top_k: Annotated[int | None, Range(0, -1, inf)]
    top_p: Annotated[float | None, Range(1, 0, 1)]
    min_p: Annotated[float | None, Range(0, 0, 1)]
    seed: int | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    min_tokens: Annotated[int | None, Range(0, 0, inf)]
    n: Annotated[int | None, Range(1, 1, MAX_CHOICES)]
    presence_penalty: Annotated[float | None, Range(0, -2, 2)]
    frequency_penalty: Annotated[float | None, Range(0, -2, 2)]
    repetition_penalty: Annotated[float | None, Range(1, 0.01, 100)]
    logit_bias: Mapping[int, float] | None
    logprobs: Annotated[int | None, Range(None, 0, MAX_LOGPROBS)]
    prompt_logprobs: Annotated[int | None, Range(None, 0, MAX_LOGPROBS)]
    json_schema: Mapping[str, Any] | str | None
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    request_id: str | None
    priority: int | None
    cache_salt: str | None


class ChatOptions(Options, total=False):
    """Tools and `tool_choice` take OpenAI's forms."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None


_CHAT_ONLY = ChatOptions.__annotations__.keys() - Options.__annotations__.keys()
_TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns protobuf's complaints about a value into an error that names the field."""
    try:
        yield
    except KeyError as error:
        raise InvalidRequestError(f"{name} lacks {error}") from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is invalid: {error}") from None


def prompt_request(prompt: Prompt, options: Mapping[str, Any]) -> pb.GenerateRequest:
    with blaming("prompt"):
        if isinstance(prompt, str):
            request = pb.GenerateRequest(text=prompt)
        else:
            request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt))
    return _with_options(request, options)


def chat_request(messages: Messages, options: Mapping[str, Any]) -> pb.GenerateRequest:
    with blaming("messages"):
        chat = pb.Chat(messages=[_message(message) for message in messages])
    with blaming("tools"):
        chat.tools.extend(_tool(tool) for tool in options.get("tools") or ())
    with blaming("tool_choice"):
        choice = options.get("tool_choice") or "auto"
        if not isinstance(choice, str):
            if choice.get("type", "function") != "function" or not choice["function"]["name"]:
                raise ValueError("as an object, it must have the type function and a name")
            chat.tool_name = choice["function"]["name"]
        elif choice in _TOOL_CHOICES:
            chat.tool_choice = _TOOL_CHOICES[choice]
        else:
            raise ValueError("use auto, none, required or a named function")
    with blaming("chat_template_kwargs"):
        chat.template_kwargs_json = json.dumps(options.get("chat_template_kwargs") or {})
    for name in ("parallel_tool_calls", "add_generation_prompt"):
        if options.get(name) is not None:
            with blaming(name):
                setattr(chat, name, options[name])
    rest = {name: value for name, value in options.items() if name not in _CHAT_ONLY}
    return _with_options(pb.GenerateRequest(chat=chat), rest)


def tokenize_request(prompt: str | Messages, add_special_tokens: bool = True) -> pb.TokenizeRequest:
    if not isinstance(prompt, str):
        return pb.TokenizeRequest(chat=chat_request(prompt, {}).chat)
    with blaming("prompt"):
        return pb.TokenizeRequest(text=prompt, add_special_tokens=add_special_tokens)


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    with blaming("tokens"):
        return pb.DetokenizeRequest(token_ids=token_ids)


def _with_options(request: pb.GenerateRequest, options: Mapping[str, Any]) -> pb.GenerateRequest:
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise InvalidRequestError(f"{name} is not a supported option")
        if value is None:
            continue
        with blaming(name):
            if name in request.DESCRIPTOR.fields_by_name:
                setattr(request, name, value)
                continue
            if name == "stop" and isinstance(value, str):
                value = [value] if value else []
            elif name == "choice" and (isinstance(value, str) or not value):
                raise ValueError("give a list of at least one string")
            elif name == "json_schema" and not isinstance(value, str):
                value = json.dumps(value)
            elif name == "top_k":
                value = min(value, 2**63 - 1)
            request.params.MergeFrom(pb.SamplingParams(**{name: value}))
    return request


def _message(message: Mapping[str, Any]) -> pb.ChatMessage:
    content = message.get("content")
    if isinstance(content, list):
        if any(part["type"] != "text" for part in content):
            raise ValueError("only text content is supported")
        content = "\n".join(part["text"] for part in content)
    calls = [
        pb.ToolCall(
            id=call.get("id"), name=call["function"]["name"], arguments=_json(call["function"].get("arguments"))
        )
        for call in message.get("tool_calls") or ()
    ]
    return pb.ChatMessage(
        role=message["role"],
        content=content,
        name=message.get("name"),
        tool_calls=calls,
        tool_call_id=message.get("tool_call_id"),
    )


def _tool(tool: Mapping[str, Any]) -> pb.Tool:
    if tool.get("type", "function") != "function":
        raise ValueError("only function tools are supported")
    function = tool["function"]
    return pb.Tool(
        name=function["name"],
        description=function.get("description"),
        parameters_json=_json(function.get("parameters")),
        strict=function.get("strict"),
    )


def _json(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
