"""Renders a conversation with the model's Jinja template, in Hugging Face's dialect."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from time import thread_time
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.json_text import json_object, most_values
from gateway.threads import stop_if_caller_left
from steeple.errors import InvalidRequestError, SteepleError
from steeple.v1 import inference_pb2 as pb
from steeple.v1.scheduler_pb2 import Model

MAX_CHAT_VALUES = 200_000
MAX_RENDERED_CHARACTERS = 8 << 20
RENDER_SECONDS = 1.0
ROLES = ("system", "developer", "user", "assistant", "tool")
# Templates take these from the tokenizer, and some ask whether they are defined.
_SPECIAL_TOKENS = {f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
# The variable through which every loop of a template asks whether it may go on.
_CHECK = "_check_rendering"
# These tags only mark the assistant's text for training.
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


class ChatTemplate:
    def __init__(self, model: Model) -> None:
        self._sources = dict(model.chat_templates)
        self._variables = dict(model.special_tokens)
        self._compiled: dict[str, Template] = {}
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own tojson sorts keys and escapes HTML, which is not what models were trained on.
        self._jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        self._jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self._jinja.concat = _bounded_concat  # type: ignore[method-assign]

    def render(self, chat: pb.Chat) -> str:
        if not chat.messages:
            raise InvalidRequestError("messages must not be empty")
        _check_size(chat)
        tools = [_tool(tool) for tool in chat.tools] if chat.tool_choice != pb.TOOL_CHOICE_NONE else []
        source = self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default")
        if source is None:
            raise InvalidRequestError("the model has no chat template; send a text prompt instead")
        if tools and "<tool_call>" not in source:
            raise InvalidRequestError("tools are not supported: the model's chat template has no <tool_call> form")
        messages = [_message(message, knows_developer="developer" in source) for message in chat.messages]
        generate = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
        deadline = thread_time() + RENDER_SECONDS

        def check() -> None:
            stop_if_caller_left()
            if thread_time() > deadline:
                raise InvalidRequestError(
                    f"the chat template takes over {RENDER_SECONDS:g} s on these messages and chat_template_kwargs"
                )

        own = {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": generate,
            _CHECK: check,
            **self._variables,
        }
        extra = json_object(chat.template_kwargs_json, "chat_template_kwargs")
        if reserved := extra.keys() & {*own, *_SPECIAL_TOKENS, *self._jinja.globals}:
            raise InvalidRequestError(f"chat_template_kwargs must not set {min(reserved)}")
        try:
            if source not in self._compiled:
                self._compiled[source] = self._compile(source)
            return self._compiled[source].render({"documents": None} | extra | own)
        except SteepleError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way on what it is given.
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from None

    def _compile(self, source: str) -> Template:
        plain = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        tree = self._jinja.parse(plain)
        # Nothing can stop a rendering from outside, so each round of a loop and each call of a macro starts by asking.
        for repeated in list(tree.find_all((nodes.For, nodes.Macro))):
            call = nodes.Call(nodes.Name(_CHECK, "load"), [], [], None, None)
            repeated.body.insert(0, nodes.ExprStmt(call).set_lineno(repeated.lineno))  # type: ignore[attr-defined]
        return self._jinja.from_string(tree.set_environment(self._jinja))  # type: ignore[arg-type]


def _check_size(chat: pb.Chat) -> None:
    """Before any of it becomes Python objects."""
    total = len(chat.messages) + len(chat.tools) + most_values(chat.template_kwargs_json)
    if total <= MAX_CHAT_VALUES:
        total += sum(most_values(tool.parameters_json) for tool in chat.tools)
        total += sum(most_values(call.arguments) for message in chat.messages for call in message.tool_calls)
    if total > MAX_CHAT_VALUES:
        raise InvalidRequestError(
            f"messages, tools and chat_template_kwargs come to {total} JSON values; the limit is {MAX_CHAT_VALUES}"
        )


def _bounded_concat(pieces: Iterable[str]) -> str:
    """Jinja joins all output with this, that of macros too."""
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        length += len(piece)
        if length > MAX_RENDERED_CHARACTERS:
            raise InvalidRequestError(f"the chat template writes more than {MAX_RENDERED_CHARACTERS} characters")
    return "".join(kept)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _message(message: pb.ChatMessage, knows_developer: bool) -> dict[str, Any]:
    if message.role not in ROLES:
        raise InvalidRequestError(f"messages: a role must be one of {', '.join(ROLES)}, not {message.role[:40]!r}")
    role = "system" if message.role == "developer" and not knows_developer else message.role
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json_object(call.arguments, "a tool call's arguments")},
        }
        for call in message.tool_calls
    ]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": role, "content": message.content} | {key: value for key, value in optional.items() if value}


def _tool(tool: pb.Tool) -> dict[str, Any]:
    parameters = json_object(tool.parameters_json, "a tool's parameters")
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}
