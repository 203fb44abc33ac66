"""Keyword options, and how they become a request. The gateway's HTTP front builds its requests here too."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar

from google.protobuf.message import Message

from steeple.content import add_content
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Prompts = Iterable[Prompt | Messages]
Texts = str | Sequence[str]
RequestT = TypeVar("RequestT", bound=Message)

MAX_CHOICES = 128
MAX_LOGPROBS = 20


class Range(NamedTuple):
    """What the gateway takes for a number that is left out, and what it accepts."""

    default: float | None
    lowest: float
    highest: float


class CallOptions(TypedDict, total=False):
    """The options of every call that runs a model. None means the default; docs/api.md explains them."""

    model: str | None
    request_id: str | None
    priority: int | None
    truncate_prompt_tokens: int | None


class EmbedOptions(CallOptions, total=False):
    dimensions: int | None
    prompt_name: str | None


class ScoreOptions(CallOptions, total=False):
    instruction: str | None


class RerankOptions(ScoreOptions, total=False):
    top_n: int | None


class Options(CallOptions, total=False):
    """The options of every generation call.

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
    grammar: str | None
    skip_special_tokens: bool | None
    cache_salt: str | None
    add_special_tokens: bool | None


class ChatOptions(Options, total=False):
    """Tools and `tool_choice` take OpenAI's forms."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    documents: Sequence[Mapping[str, Any]] | None
    reasoning_effort: str | None


class ManyOptions(ChatOptions, total=False):
    """The options of `generate_many`."""

    concurrency: int
    timeout: float | None


RANGES: dict[str, Range] = {
    name: hint.__metadata__[0] for name, hint in Options.__annotations__.items() if hasattr(hint, "__metadata__")
}
_CHAT_ONLY = ChatOptions.__annotations__.keys() - Options.__annotations__.keys()
_TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns protobuf's complaints about a value into an error that names the field."""
    try:
        yield
    except KeyError as error:
        raise InvalidRequestError(f"{name} lacks {error}", param=name) from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is invalid: {error}", param=name) from None


def prompt_request(prompt: Prompt, options: Mapping[str, Any]) -> pb.GenerateRequest:
    with blaming("prompt"):
        request = pb.GenerateRequest(**_text_or_ids(prompt))
    return _with_options(request, options, Options)


def chat_request(messages: Messages, options: Mapping[str, Any]) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    chat = request.chat  # Built in place, since each copy of a message copies its images.
    with blaming("messages"):
        for message in messages:
            _add_message(chat, message)
    with blaming("tools"):
        chat.tools.extend(_tool(tool) for tool in options.get("tools") or ())
    with blaming("tool_choice"):
        _choose_tools(chat, options.get("tool_choice") or "auto")
    with blaming("chat_template_kwargs"):
        variables = options.get("chat_template_kwargs") or {}
        if (effort := options.get("reasoning_effort")) is not None:
            variables = thinking_variables(effort != "none") | dict(variables)
        chat.template_kwargs_json = json.dumps(variables)
    with blaming("documents"):
        chat.documents_json = json.dumps(options["documents"]) if options.get("documents") else ""
    for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message", "reasoning_effort"):
        if options.get(name) is not None:
            with blaming(name):
                setattr(chat, name, options[name])
    rest = {name: value for name, value in options.items() if name not in _CHAT_ONLY}
    return _with_options(request, rest, Options)


def thinking_variables(think: bool) -> dict[str, Any]:
    """The chat template variables that turn reasoning on or off: Qwen's and Gemma's word, and Granite's."""
    return {"enable_thinking": think, "thinking": think}


def prompt_or_chat_request(prompt: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    is_chat = isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)
    return chat_request(prompt, options) if is_chat else prompt_request(prompt, options)


def embed_request(inputs: str | Sequence[Prompt], options: Mapping[str, Any]) -> pb.EmbedRequest:
    request = pb.EmbedRequest()
    with blaming("inputs"):
        for item in _listed(inputs):
            request.inputs.add(**_text_or_ids(item))
    return _with_options(request, options, EmbedOptions)


def rerank_request(query: str, documents: Sequence[str], options: Mapping[str, Any]) -> pb.RerankRequest:
    with blaming("query"):
        request = pb.RerankRequest(query=query)
    with blaming("documents"):
        request.documents.extend(_listed(documents))
    return _with_options(request, options, RerankOptions)


def score_request(queries: Texts, documents: Texts, options: Mapping[str, Any]) -> pb.ScoreRequest:
    with blaming("queries"):
        request = pb.ScoreRequest(queries=_listed(queries))
    with blaming("documents"):
        request.documents.extend(_listed(documents))
    return _with_options(request, options, ScoreOptions)


def tokenize_request(
    prompt: str | Messages, add_special_tokens: bool | None = None, model: str | None = None
) -> pb.TokenizeRequest:
    with blaming("prompt"):
        given: dict[str, Any] = {"add_special_tokens": add_special_tokens, "model": model}
        if isinstance(prompt, str):
            return pb.TokenizeRequest(text=prompt, **given)
        return pb.TokenizeRequest(chat=chat_request(prompt, {}).chat, **given)


def detokenize_request(token_ids: Sequence[int], model: str | None = None) -> pb.DetokenizeRequest:
    with blaming("tokens"):
        return pb.DetokenizeRequest(token_ids=token_ids, model=model)


def cancel_request(request_id: str, tenant: str | None) -> pb.CancelRequest:
    with blaming("request_id"):
        return pb.CancelRequest(request_id=request_id, tenant=tenant)


def _listed(items: str | Sequence[Any]) -> Sequence[Any]:
    """Python would take a lone string for a list of its characters."""
    return [items] if isinstance(items, str) else items


def _text_or_ids(prompt: Prompt) -> dict[str, Any]:
    return {"text": prompt} if isinstance(prompt, str) else {"token_ids": pb.TokenIds(ids=list(prompt))}


def _with_options(request: RequestT, options: Mapping[str, Any], known: type) -> RequestT:
    for name, value in options.items():
        if name not in known.__annotations__:
            raise InvalidRequestError(f"{name} is not a supported option", param=name)
        if value is None:
            continue
        with blaming(name):
            if isinstance(request, pb.GenerateRequest) and name in request.params.DESCRIPTOR.fields_by_name:
                request.params.MergeFrom(_sampling_param(name, value))
            else:
                setattr(request, name, value)
    return request


def _sampling_param(name: str, value: Any) -> pb.SamplingParams:
    if name == "stop" and isinstance(value, str):
        value = [value] if value else []
    elif name == "choice" and (isinstance(value, str) or not value):
        raise ValueError("give a list of at least one string")
    elif name == "json_schema" and not isinstance(value, str):
        value = json.dumps(value)
    elif name == "top_k":
        value = min(value, 2**63 - 1)
    return pb.SamplingParams(**{name: value})


def _choose_tools(chat: pb.Chat, choice: Any) -> None:
    if not isinstance(choice, str):
        if choice.get("type") != "allowed_tools":
            chat.tool_name = _function_name(choice)
            return
        allowed = choice["allowed_tools"]
        chat.allowed_tools.extend(map(_function_name, allowed["tools"]))
        if not chat.allowed_tools:  # In the request, an empty list allows them all.
            raise ValueError("allowed_tools needs at least one tool")
        choice = allowed.get("mode", "auto")
    if choice not in _TOOL_CHOICES:
        raise ValueError("use auto, none, required, a named function or allowed_tools")
    chat.tool_choice = _TOOL_CHOICES[choice]


def _function_name(tool: Mapping[str, Any]) -> Any:
    if tool.get("type", "function") != "function" or not tool["function"]["name"]:
        raise ValueError("as an object, it must have the type function and a name")
    return tool["function"]["name"]


def _add_message(chat: pb.Chat, message: Mapping[str, Any]) -> None:
    if name := next(filter(message.get, ("function_call", "audio")), None):
        raise ValueError(f"a message's {name} is not supported")
    content = message.get("content")
    calls = [
        pb.ToolCall(
            id=call.get("id"), name=call["function"]["name"], arguments=_json(call["function"].get("arguments"))
        )
        for call in message.get("tool_calls") or ()
    ]
    added = chat.messages.add(
        role=message["role"],
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
        name=message.get("name"),
        tool_calls=calls,
        tool_call_id=message.get("tool_call_id"),
    )
    if isinstance(content, list):
        add_content(added, len(chat.messages) - 1, content)
    elif (text := message.get("refusal") if content is None else content) is not None:
        added.content = text


def _tool(tool: Mapping[str, Any]) -> pb.Tool:
    if tool.get("type", "function") != "function":
        raise ValueError("only function tools are supported")
    function = tool["function"]
    return pb.Tool(
        name=function["name"],
        description=function.get("description"),
        parameters_json=_json(function.get("parameters")),
        strict=function.get("strict"),
        defer_loading=function.get("defer_loading"),
    )


def _json(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
