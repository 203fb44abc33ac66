"""The request bodies, and how each becomes GenerateRequests. Ranges are the validator's business."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_type_hints

from pydantic import Field, create_model

from gateway.http_front.body import MAX_ITEMS as MAX_ITEMS
from gateway.http_front.body import Body, Ids, Objects, Texts, fail_fast
from gateway.http_front.generating import GeneratingBody
from steeple.connection import MAX_REQUEST_BYTES
from steeple.errors import InvalidRequestError
from steeple.options import Options, blaming, chat_request, prompt_request, tokenize_request
from steeple.v1 import inference_pb2 as pb

MAX_PROMPTS = 2048
COMPLETION_MAX_TOKENS = 16


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchemaFormat(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Body):
    """As vLLM spells them."""

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Texts | None = None


class Hints(Body):
    """Fields that ask for nothing."""

    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None
    # Accepted only with the value that describes what Steeple does.
    store: Literal[False] | None = None
    service_tier: Literal["auto", "default"] | None = None
    skip_special_tokens: Literal[True] | None = None


class ReplyFields(Body):
    """Fields that the routes and the replies act on."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None


_NOT_FOR_THE_REQUEST = {*Hints.model_fields, *ReplyFields.model_fields}

if TYPE_CHECKING:
    OptionFields = Body
else:
    # A field for each of the SDK's options, but for those that OpenAI's API asks for in other words.
    _REWORDED = ("logprobs", "prompt_logprobs", "json_schema", "json_object", "regex", "choice")
    _FIELDS = {name: (hint, None) for name, hint in get_type_hints(Options).items() if name not in _REWORDED}
    OptionFields = create_model("OptionFields", __base__=Body, **_FIELDS)


class GenerationBody(Hints, ReplyFields, GeneratingBody, OptionFields):
    # Options, with the types that JSON has for them.
    stop: str | Texts | None = None
    stop_token_ids: Ids | None = None
    logit_bias: dict[str, float] | None = None
    # Other words for options.
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None

    def for_reply(self) -> Self:
        kept = (*ReplyFields.model_fields, "echo", "logprobs")
        return self.model_construct(**{name: value for name, value in self if name in kept})

    def _options(self) -> dict[str, Any]:
        """All fields but the hints and the reply's. Whatever acts on one takes it out.

        Making the request then refuses any name that is left and is no option, so no field can be dropped unnoticed.
        """
        options = {name: value for name, value in self if name not in _NOT_FOR_THE_REQUEST}
        if (limit := options.pop("max_completion_tokens")) is not None:
            if options["max_tokens"] not in (None, limit):
                raise InvalidRequestError("max_tokens and max_completion_tokens disagree")
            options["max_tokens"] = limit
        with blaming("logit_bias"):
            options["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        formats: list[tuple[str, Any]] = [
            ("json_schema", options.pop("guided_json")),
            ("regex", options.pop("guided_regex")),
            ("choice", options.pop("guided_choice")),
        ]
        formats += [(name, value) for name, value in options.pop("structured_outputs") or () if value is not False]
        wanted = options.pop("response_format")
        if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise InvalidRequestError("response_format has json_schema exactly when that is its type")
        if wanted and wanted.type != "text":
            formats.append((wanted.type, wanted.json_schema.content if wanted.json_schema else True))
        formats = [(name, value) for name, value in formats if value is not None]
        if len(formats) > 1:
            raise InvalidRequestError("give only one of response_format, structured_outputs and the guided_ fields")
        return options | dict(formats)


class CompletionBody(GenerationBody):
    prompt: str | Ids | Texts | Annotated[list[Ids], fail_fast]
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = None
    suffix: Literal[""] | None = None

    def requests(self) -> list[pb.GenerateRequest]:
        options = self._options()
        del options["suffix"]  # It can only be empty.
        if options.pop("best_of") not in (None, options["n"] or 1):
            raise InvalidRequestError("best_of is not supported unless it equals n")
        given = options.pop("prompt")
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) > MAX_PROMPTS:
            raise InvalidRequestError(f"prompt has {len(prompts)} prompts; the limit is {MAX_PROMPTS}")
        if options.pop("echo"):
            options["prompt_logprobs"] = self.logprobs
        if options["max_tokens"] is None and "max_tokens" not in self.model_fields_set:
            options["max_tokens"] = COMPLETION_MAX_TOKENS
        first = prompt_request(prompts[0], options)
        # They are kept once here, but a worker is given them anew whenever it takes on a prompt.
        if first.params.ByteSize() * len(prompts) > MAX_REQUEST_BYTES:
            raise InvalidRequestError(f"the options, once for each prompt, exceed {MAX_REQUEST_BYTES} bytes")
        return [first, *(prompt_request(prompt, {}) for prompt in prompts[1:])]


class ChatBody(GenerationBody):
    messages: Objects
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Objects | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    modalities: Annotated[list[Literal["text"]], fail_fast] | None = None

    def requests(self) -> list[pb.GenerateRequest]:
        options = self._options()
        del options["modalities"]  # It can only be text.
        num_top = options.pop("top_logprobs") or 0
        if num_top and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true")
        options["logprobs"] = num_top if self.logprobs else None
        return [chat_request(options.pop("messages"), options)]


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Objects | None = None
    tools: Objects | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None

    def request(self) -> pb.TokenizeRequest:
        own = ("model", "prompt", "messages", "add_special_tokens")
        options = {name: value for name, value in self if name not in own and value is not None}
        if self.messages is not None and self.prompt is None:
            chat = chat_request(self.messages, options).chat
            return pb.TokenizeRequest(chat=chat, add_special_tokens=bool(self.add_special_tokens))
        if self.prompt is None or self.messages is not None or options:
            raise InvalidRequestError("give either prompt, or messages with their tools and template options")
        return tokenize_request(self.prompt, self.add_special_tokens is not False)


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Ids
