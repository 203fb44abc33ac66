"""The bodies of /v1/messages and its count_tokens, how they become requests, and Anthropic's shape of an error."""

from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from gateway.http_front.blocks import History, Replayed, texts_of
from gateway.http_front.body import Body, Hint, Json, Many, Texts
from gateway.http_front.errors import MAX_MESSAGE_LENGTH, status_of
from gateway.http_front.exchange import Exchange
from gateway.http_front.generating_body import GeneratingBody, TemplateFields, conversation_request
from steeple.errors import InvalidRequestError, SteepleError
from steeple.v1 import inference_pb2 as pb

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class TextBlock(Replayed):
    type: Literal["text"]
    text: str


class ThinkingBlock(Replayed):
    # Redacted thinking is encrypted, for Anthropic's models alone.
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def add_to(self, history: History) -> None:
        history.add_reasoning([self.thinking])


class ToolUseBlock(Replayed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def add_to(self, history: History) -> None:
        history.add_call(self.id, self.name, self.input)


class ToolResultBlock(Replayed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[TextBlock] | None = None
    is_error: bool | None = None

    def add_to(self, history: History) -> None:
        # Chat templates have no flag for it.
        history.add_result(self.tool_use_id, ["Error:"] * bool(self.is_error) + texts_of(self.content))


ContentBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Message(Replayed):
    role: Literal["system", "user", "assistant"]
    content: str | Many[ContentBlock]

    def add_to(self, history: History) -> None:
        if isinstance(self.content, str):
            history.add_text(self.role, [self.content])
            return
        # In Anthropic's API too, the results of calls come before a turn's text.
        for block in self.content:
            if not isinstance(block, TextBlock):
                block.add_to(history)
        if texts := [block.text for block in self.content if isinstance(block, TextBlock)]:
            history.add_text(self.role, texts)


class CustomTool(Body):
    type: Hint[Literal["custom"]] = None
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None
    cache_control: Hint[Json] = None
    eager_input_streaming: Hint[bool] = None
    allowed_callers: Hint[Many[Literal["direct"]]] = None
    defer_loading: Hint[Literal[False]] = None


class ToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def options(self) -> Json:
        if (self.type == "tool") != (self.name is not None):
            raise InvalidRequestError("tool_choice has a name exactly when its type is tool")
        choice = {"any": "required", "tool": {"function": {"name": self.name}}}.get(self.type, self.type)
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Hint[int] = None
    display: Hint[str] = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: Hint[str] = None


class CountTokensBody(TemplateFields, GeneratingBody):
    messages: Many[Message]
    system: str | Many[TextBlock] | None = None
    max_tokens: int | None = None
    stop_sequences: Texts | None = None
    tools: Many[CustomTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    metadata: Hint[Json] = None
    cache_control: Hint[Json] = None
    context_management: Hint[Json] = None
    diagnostics: Hint[Json] = None
    service_tier: Hint[str] = None
    speed: Hint[str] = None

    def requests(self) -> list[pb.GenerateRequest]:
        options, history = self.asked(), History()
        if system := options.pop("system"):
            history.add_text("system", texts_of(system))
        for message in options.pop("messages"):
            message.add_to(history)
        # A last turn of the assistant is the start of its answer.
        if self.messages and self.messages[-1].role == "assistant" and self.continue_final_message is None:
            options["continue_final_message"] = True
        options["stop"] = options.pop("stop_sequences")
        options["tools"] = [{"function": tool.asked()} for tool in self.tools or ()]
        if self.tool_choice:
            options |= self.tool_choice.options()
        options |= (options.pop("output_config") or OutputConfig()).asked()
        if wanted := options.pop("format"):
            options["json_schema"] = wanted.content
        thinking = options.pop("thinking")
        return [conversation_request(history.messages(), options, thinking and thinking.type != "disabled")]

    @classmethod
    def error_json(cls, error: SteepleError) -> Json:
        kind = _ERROR_TYPES.get(status_of(error), "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)[:MAX_MESSAGE_LENGTH]}}


class MessagesBody(CountTokensBody):
    # Clients must give max_tokens, so they fill in the limit of Anthropic's own models.
    FIT_MAX_TOKENS = True

    max_tokens: int


async def count_tokens(exchange: Exchange[CountTokensBody]) -> Response:
    (request,) = await exchange.read(CountTokensBody.requests)
    count = await exchange.while_connected(exchange.path.count_tokens(request))
    return await exchange.reply(0, {"input_tokens": count})
