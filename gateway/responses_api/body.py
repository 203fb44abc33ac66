"""The body of /v1/responses, and how it becomes a GenerateRequest."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from gateway.http_front.blocks import History, Replayed, texts_of
from gateway.http_front.body import MAX_ITEMS, Body, Hint, Json, Many, Texts, to_json
from gateway.http_front.generating_body import GeneratingBody, TemplateFields, conversation_request
from gateway.openai_api.bodies import Hints, wants_reasoning
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

_STATELESS = "Steeple stores no responses. Send the whole conversation in input, with earlier output items in full"
# A response repeats these.
_ECHOED = {"instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p", "truncation"}
_ECHOED_DEFAULTS = {
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


class TextPart(Replayed):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Replayed):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Parts = Many[Annotated[TextPart | RefusalPart, Field(discriminator="type")]]


class MessageItem(Replayed):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts

    def add_to(self, history: History) -> None:
        history.add_text(self.role, texts_of(self.content))


class ReasoningItem(Replayed):
    type: Literal["reasoning"]
    content: Parts | None = None
    summary: Parts | None = None

    def add_to(self, history: History) -> None:
        history.add_reasoning(texts_of(self.content or self.summary))


class CallItem(Replayed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, self.name, self.arguments)


class ResultItem(Replayed):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: str | Parts

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, texts_of(self.output))


def _with_type(item: Any) -> Any:
    """A message and a reference may each leave out their type."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    if kind == "item_reference":
        raise InvalidRequestError(f"input has an item_reference, but {_STATELESS}, as clients do if store is false")
    return item | {"type": kind}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type"), BeforeValidator(_with_type)
]


class FunctionTool(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Hint[Json] = None
    allowed_callers: Hint[Many[Literal["direct"]]] = None
    defer_loading: Hint[Literal[False]] = None


class NamedFunction(Body):
    type: Literal["function"]
    name: str

    def for_chat(self) -> Json:
        return {"function": {"name": self.name}}


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[NamedFunction]

    def for_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    content: Json | None = Field(None, alias="schema")
    name: Hint[str] = None
    description: Hint[str] = None
    strict: Hint[bool] = None


class TextConfig(Body):
    format: TextFormat | None = None
    verbosity: Hint[str] = None


class ReasoningConfig(Body):
    effort: str | None = None
    summary: Hint[str] = None
    generate_summary: Hint[str] = None
    context: Hint[Literal["auto"]] = None
    mode: Hint[str] = None


class ResponsesStreamOptions(Body):
    include_obfuscation: Hint[bool] = None


class ResponsesBody(Hints, TemplateFields, GeneratingBody):
    RENAMED = {  # noqa: RUF012
        "prompt": "input",
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "json_schema": "text.format",
    }

    input: str | Annotated[Many[Item], Field(max_length=MAX_ITEMS)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | Texts | None = None
    tools: Many[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: Texts | None = None
    # Declared only to be refused with advice.
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    background: Hint[Literal[False]] = None
    top_logprobs: Hint[Literal[0]] = None
    max_tool_calls: Hint[int] = None  # It limits only OpenAI's built-in tools.
    stream_options: Hint[ResponsesStreamOptions] = None
    _echoed: bytes

    def requests(self) -> list[pb.GenerateRequest]:
        options = self.asked()
        for name in ("previous_response_id", "conversation"):
            if options.pop(name):
                raise InvalidRequestError(f"{name} is not supported: {_STATELESS}")
        # All else that it can name belongs to images, built-in tools or encrypted reasoning, and a reply has none.
        if "message.output_text.logprobs" in (options.pop("include") or ()):
            raise InvalidRequestError("include: logprobs are not supported here; use /v1/chat/completions")
        options["max_tokens"] = options.pop("max_output_tokens")
        if options.pop("truncation") == "auto" and options["truncate_prompt_tokens"] is None:
            options["truncate_prompt_tokens"] = -1
        options["tools"] = [{"function": tool.asked()} for tool in self.tools or ()]
        if isinstance(self.tool_choice, Body):
            options["tool_choice"] = self.tool_choice.for_chat()
        options |= (options.pop("text") or TextConfig()).asked()
        options |= (options.pop("reasoning") or ReasoningConfig()).asked()
        if wanted := options.pop("format"):
            if (wanted.type == "json_schema") != (wanted.content is not None):
                raise InvalidRequestError("text.format has a schema exactly when its type is json_schema")
            options |= {"json_schema": wanted.content, "json_object": wanted.type == "json_object" or None}
        messages = _messages(options.pop("instructions"), options.pop("input"))
        think = wants_reasoning(options.pop("effort"))
        return [conversation_request(messages, options, think)]

    def for_reply(self) -> Self:
        kept = super().for_reply()
        given = self.model_dump(mode="json", include={*_ECHOED, *_ECHOED_DEFAULTS}, by_alias=True, exclude_none=True)
        kept._echoed = to_json(_ECHOED_DEFAULTS | given)
        return kept

    @property
    def echoed(self) -> bytes:
        """What a response repeats of its request, as JSON, since the objects could take twenty times as much."""
        return self._echoed


def _messages(instructions: str | None, items: str | list[Item]) -> list[Json]:
    history = History()
    if instructions:
        history.add_text("system", [instructions])
    for item in [MessageItem(role="user", content=items)] if isinstance(items, str) else items:
        item.add_to(history)
    return history.messages()
