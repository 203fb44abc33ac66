"""Writes the grammar that a request's output format and tools call for."""

import json
import re
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from gateway.json_text import json_object
from gateway.tool_calls import CLOSE, OPEN, allows_parallel_calls, must_call, offered_tools
from gateway.vocabulary import Vocabulary
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

MAX_GRAMMAR_BYTES = 256 << 10
# llguidance works out all the text that a grammar forces, anew for each token of each choice: 3 ms for this much.
MAX_FORCED_BYTES = 8 << 10
_REPEAT = re.compile(r'(?:{\s*|"min(?:Items|Length)": )(\d{1,9})')
# Unlimited whitespace would let a model spin until max_tokens.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_source(request: pb.GenerateRequest) -> str | None:
    """The option that constrains the output, if any does."""
    params = request.params
    asked = {
        "json_schema": params.HasField("json_schema"),
        "json_object": params.json_object,
        "regex": params.HasField("regex"),
        "choice": bool(params.choice),
        "tools": bool(offered_tools(request.chat)),
    }
    kinds = [name for name, present in asked.items() if present]
    if len(set(kinds) - {"tools"}) > 1 or (len(kinds) > 1 and must_call(request.chat)):
        raise InvalidRequestError(f"{kinds[0]} and {kinds[1]} cannot both decide the output")
    enforced = must_call(request.chat) or any(tool.strict for tool in request.chat.tools)
    return kinds[0] if kinds and (kinds != ["tools"] or enforced) else None


def build_grammar(request: pb.GenerateRequest, vocabulary: Vocabulary) -> str:
    """Empty when the output is free. It has yet to pass the GrammarChecker."""
    params = request.params
    if (name := grammar_source(request)) is None:
        return ""
    vocabulary.require_tokenizer(name)
    if params.stop and name.startswith("json"):
        raise InvalidRequestError(f"stop cannot be used with {name}, since it would cut the JSON short")
    if params.ignore_eos or params.min_tokens or params.stop_token_ids:
        raise InvalidRequestError(f"{name} decides the end, so ignore_eos, min_tokens and stop_token_ids do not apply")
    texts = params.json_schema, params.regex, *params.choice, *(tool.parameters_json for tool in request.chat.tools)
    if (size := sum(len(text.encode()) + 1 for text in texts)) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(f"{name} has {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")

    lark = _lark(name, request, vocabulary)
    # llguidance would force a text such as <think> as that added token, and then find that it is not text.
    unescaped = lark.replace("\\", "")
    spells_token = any(token.startswith("<") and token in unescaped for token in vocabulary.added_ids)
    if spells_token or _may_force_much(lark):
        lark = '%llguidance {"no_forcing": true}\n' + lark
    return LLMatcher.grammar_from_lark(lark)


def _may_force_much(lark: str) -> bool:
    """Errs towards yes. Without forcing, the same texts are allowed, and the model chooses how to cut them up."""
    size = len(lark.encode())
    for count in _REPEAT.findall(lark):
        if size <= MAX_FORCED_BYTES:
            size *= max(1, int(count))
    return size > MAX_FORCED_BYTES


def _lark(kind: str, request: pb.GenerateRequest, vocabulary: Vocabulary) -> str:
    """The rules for an answer of this kind, and for any calls that may follow it or take its place."""
    chat, answer = request.chat, _answer(kind, request.params)
    if not (tools := offered_tools(chat)):
        return f"start: {answer}"

    def tag(text: str) -> str:
        token_id = vocabulary.added_ids.get(text)
        return json.dumps(text) if token_id is None else f"<[{token_id}]>"

    calls = 'call ("\\n" call)*' if allows_parallel_calls(chat) else "call"
    optional = f"answer ({calls})?" if kind == "tools" else f"answer | {calls}"
    rules = [
        f"start: {calls if must_call(chat) else optional}",
        f"answer: {answer}",
        f'call: {tag(OPEN)} "\\n" ({" | ".join(f"tool_{i}" for i in range(len(tools)))}) "}}\\n" {tag(CLOSE)}',
    ]
    for index, tool in enumerate(tools):
        # Each schema stays a root of its own, so that its $refs resolve.
        schema = json_object(tool.parameters_json, "a tool's parameters") or {"additionalProperties": False}
        schema = schema if tool.strict or must_call(chat) else {}
        opening = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
        rules += [
            f"tool_{index}: {opening} arguments_{index}",
            f"arguments_{index}: {_json({'type': 'object'} | schema)}",
        ]
    return "\n".join(rules)


def _answer(kind: str, params: pb.SamplingParams) -> str:
    if kind == "regex":
        # llguidance would drop it without a word.
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
            raise InvalidRequestError("regex ends in a backslash that escapes nothing")
        # Otherwise \d would let the model write any script's digits.
        return f"/{regex_to_lark(params.regex, use_ascii='d')}/" if params.regex else '""'
    if kind == "choice":
        # One terminal, since the parser takes only about 2,000 alternatives.
        return "CHOICE\nCHOICE: " + " | ".join(json.dumps(option, ensure_ascii=False) for option in params.choice)
    if kind == "tools":
        return "/(?s:.*)/"
    return _json(json_object(params.json_schema, kind) if kind == "json_schema" else {"type": "object"})


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(_without_annotations(schema) | {"x-guidance": JSON_OPTIONS})


def _without_annotations(schema: Any) -> Any:
    """Drops what schema generators write that constrains nothing, and that llguidance would refuse."""
    if isinstance(schema, list):
        return [_without_annotations(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            result[key] = {name: _without_annotations(inner) for name, inner in value.items()}
        elif (key, value) not in (("propertyNames", {"type": "string"}), ("format", "binary"), ("format", "password")):
            result[key] = value if key in ("const", "enum") else _without_annotations(value)
    return result
