"""The bodies of /v1/messages and its count_tokens, how they become requests, and Anthropic's shape of an error."""

from typing import Literal

from pydantic import Field

from gateway.http.anthropic.content import Message, TextBlock
from gateway.http.anthropic.tools import Tool
from gateway.http.common.blocks import History, texts_of
from gateway.http.common.body import Body, Hint, Json, Many, Objects, Texts
from gateway.http.common.errors import MAX_MESSAGE_LENGTH, status_of
from gateway.http.common.generation_body import GenerationBody, TemplateFields, conversation_request
from steeple.errors import InvalidRequestError, SteepleError
from steeple.options import blaming
from steeple.v1 import inference_pb2 as pb

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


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
    effort: str | None = None


class CountTokensBody(TemplateFields, GenerationBody):
    messages: Many[Message]
    system: str | Many[TextBlock] | None = None
    max_tokens: int | None = None
    stop_sequences: Texts | None = None
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    metadata: Hint[Json] = None
    cache_control: Hint[Json] = None
    context_management: Hint[Json] = None
    diagnostics: Hint[Json] = None
    # It asks Anthropic to screen the reply's calls. Without a verdict, Claude Code screens them itself.
    safeguards: Hint[Json | Objects] = None
    service_tier: Hint[str] = None
    speed: Hint[str] = None

    def requests(self) -> list[pb.GenerateRequest]:
        options = self.asked()
        history = History()
        for tool in self.tools or ():
            tool.add_to(history.toolbox)
        if system := options.pop("system"):
            history.add_content("system", texts_of(system))
        for message in options.pop("messages"):
            message.add_to(history)
        self._image_places = history.image_places("messages", self.messages)
        # A last turn of the assistant is the start of its answer.
        if self.messages and self.messages[-1].role == "assistant" and self.continue_final_message is None:
            options["continue_final_message"] = True
        options["stop"] = options.pop("stop_sequences")
        if self.tool_choice:
            options |= self.tool_choice.options()
        options["tools"] = history.toolbox.for_chat(options["tool_choice"])
        options |= (options.pop("output_config") or OutputConfig()).asked()
        if wanted := options.pop("format"):
            options["json_schema"] = wanted.content
        thinking = options.pop("thinking")
        effort = options.pop("effort")
        request = conversation_request(history.messages(), options, thinking and thinking.type != "disabled")
        # Unlike OpenAI's effort, this one does not turn reasoning on.
        with blaming("output_config"):
            request.chat.reasoning_effort = effort or ""
        return [request]

    @classmethod
    def error_json(cls, error: SteepleError) -> Json:
        kind = _ERROR_TYPES.get(status_of(error), "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)[:MAX_MESSAGE_LENGTH]}}


class MessagesBody(CountTokensBody):
    # Clients must give max_tokens, so they fill in the limit of Anthropic's own models.
    FIT_MAX_TOKENS = True

    max_tokens: int
