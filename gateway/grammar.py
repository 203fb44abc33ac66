"""Writes the grammar that a request's output format and tools call for."""

import json
import re
from collections import defaultdict
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from gateway.conversation import parameters_of
from gateway.formats import TAG, TAGGED, CallFormat
from gateway.grammar_check import unenforceable
from gateway.json_text import json_object
from gateway.reasoning import Reasoning
from gateway.schemas import Rewriter
from gateway.tool_calls import allows_parallel_calls, must_call, offered_tools
from gateway.vocabulary import Vocabulary
from steeple.errors import InvalidRequestError
from steeple.v1 import inference_pb2 as pb

MAX_GRAMMAR_BYTES = 256 << 10
# llguidance works out all the text that a grammar forces, anew for each token of each choice: 3 ms for this much.
MAX_FORCED_BYTES = 8 << 10
_REPEAT = re.compile(r'(?:{\s*|"min(?:Items|Length)": )(\d{1,9})')
# Unlimited whitespace would let a model spin until max_tokens.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_CALL_START = r'\{\s*"(name|arguments|parameters|type"\s*:\s*"function)"'


def grammar_source(request: pb.GenerateRequest) -> str | None:
    """The option that constrains the output, if any does."""
    params, chat = request.params, request.chat
    asked = {
        "json_schema": params.HasField("json_schema"),
        "json_object": params.json_object,
        "regex": params.HasField("regex"),
        "choice": bool(params.choice),
    }
    kinds = [name for name, present in asked.items() if present]
    if len(kinds) > 1:
        raise InvalidRequestError(f"{kinds[0]} and {kinds[1]} cannot both decide the output", param=kinds[1])
    tools = offered_tools(chat)
    if kinds and not must_call(chat):
        return kinds[0]
    enforced = must_call(chat) or len(tools) < len(chat.tools) or any(tool.strict for tool in tools)
    return "tools" if tools and enforced else None


def build_grammar(
    request: pb.GenerateRequest,
    vocabulary: Vocabulary,
    form: CallFormat = TAGGED,
    reasoning: Reasoning | None = None,
    only_strict: bool = False,
) -> str:
    """Empty when the output is free. It has yet to pass the GrammarChecker.

    A call that is forced is held to its tool's schema even if the tool is not strict, unless `only_strict` is set.
    """
    params, chat = request.params, request.chat
    if (name := grammar_source(request)) is None:
        return ""
    vocabulary.require_tokenizer(name)
    if params.ignore_eos or params.min_tokens or params.stop_token_ids:
        raise InvalidRequestError(
            f"{name} decides the end, so ignore_eos, min_tokens and stop_token_ids do not apply", param=name
        )
    tools = offered_tools(chat)
    texts = params.json_schema, params.regex, *params.choice, *(tool.parameters_json for tool in tools if tool.strict)
    if (size := sum(len(text.encode()) + 1 for text in texts)) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(f"{name} has {size} bytes; the limit is {MAX_GRAMMAR_BYTES}", param=name)
    size += sum(len(tool.parameters_json.encode()) for tool in tools if not tool.strict)
    all_schemas = must_call(chat) and not only_strict and size <= MAX_GRAMMAR_BYTES

    tokens = vocabulary.added_ids
    if must_call(chat):
        reply = ["reply: calls"]
    elif name == "tools":
        reply = _text_then_calls(form, tokens)
    else:
        reply = [f"reply: answer{' | calls' if tools else ''}", f"answer: {_answer(name, params)}"]
    rules = [*_start(reasoning, form.tags, tokens), *reply]
    if tools:
        rules += _calls(form, allows_parallel_calls(chat), tokens) + _call(form, tools, all_schemas, tokens)
    lark = "\n".join(rules)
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


def _literal(text: str, tokens: dict[str, int]) -> str:
    """To llguidance, an added token is not the text that it spells."""
    parts = [f"<[{tokens[part]}]>" if part in tokens else json.dumps(part) for part in TAG.split(text) if part]
    return " ".join(parts) or '""'


def _text_up_to(rule: str, mark: str, tokens: dict[str, int]) -> str:
    return f"{rule}{'' if mark in tokens else '[lazy]'}: {_ANY_TEXT} {_literal(mark, tokens)}"


def _start(reasoning: Reasoning | None, call_tags: list[str], tokens: dict[str, int]) -> list[str]:
    """Reasoning is free text, in which a model may also try out a call."""
    if reasoning is None:
        return ["start: reply"]
    form = reasoning.form
    blanks = f"/[{json.dumps(form.blanks)[1:-1]}]{{1,2}}/"
    thought = f"thought ({blanks}? {_literal(form.answer_opening, tokens)})?"
    start = thought if reasoning.opened else f"({_literal(form.opening, tokens)} {thought})?"
    tags = " | ".join(f"<[{tokens[tag]}]>" for tag in call_tags if tag in tokens)
    if tags and form.closing in tokens:
        rule = f"thought: {_ANY_TEXT} (({tags}) {_ANY_TEXT})* {_literal(form.closing, tokens)}"
    else:
        rule = _text_up_to("thought", form.closing, tokens)
    return [f"start: {start} reply", rule]


def _text_then_calls(form: CallFormat, tokens: dict[str, int]) -> list[str]:
    """Free text, in which whatever the parser would take for the start of a call must go on as one."""
    leads = {f"lead_{index}": mark for index, mark in enumerate(form.marks) if mark}
    unmarked, text = "", _ANY_TEXT
    if "" in form.marks:
        # The lexer cannot go back, so text must part from a call within the call's first literal.
        start = rf"\[\s*\{{|{_CALL_START}" if form.listed else _CALL_START
        unmarked, text = " | after_mark", rf"{_ANY_TEXT} & ~/\s*({start})(?s:.*)/"
    return [
        f"reply: TEXT | ({' | '.join(leads)}) after_mark{unmarked}",
        f"TEXT: {text}",
        *(_text_up_to(rule, mark, tokens).replace(_ANY_TEXT, "TEXT") for rule, mark in leads.items()),
    ]


def _calls(form: CallFormat, parallel: bool, tokens: dict[str, int]) -> list[str]:
    mark = _literal(form.marks[0], tokens)
    separator = '", "' if form.listed else f"{_literal(form.between_calls, tokens)} {mark}"
    calls = f"call ({separator} call)*" if parallel and not form.single else "call"
    # A SentencePiece model puts a space before the list.
    return [f"calls: {mark} after_mark", f'after_mark: " "? "[" {calls} "]"' if form.listed else f"after_mark: {calls}"]


def _call(form: CallFormat, tools: list[pb.Tool], all_schemas: bool, tokens: dict[str, int]) -> list[str]:
    # Tools with the same schema share a rule, since the parser takes only about 2,000 alternatives.
    names = defaultdict(list)
    for tool in tools:
        schema = (parameters_of(tool) or {"additionalProperties": False}) if tool.strict or all_schemas else {}
        owner = f"the tool {tool.name}: " if tool.strict else None
        names[_json({"type": "object"} | schema, "tools", owner)].append(tool.name)
    before, after = (_literal(part, tokens) for part in form.heads[0].split("NAME"))
    options = " | ".join(f"NAME_{index} {after} arguments_{index}" for index in range(len(names)))
    rules = [f"call: {before} ({options}) {_literal(form.tail + form.end_mark, tokens)}"]
    for index, (arguments, group) in enumerate(names.items()):
        # Each schema stays a root of its own, so that its $refs resolve.
        rules.append(f"arguments_{index}: {arguments} // the tool {group[0]}: ")
        rules.append(f"NAME_{index}: {' | '.join(map(json.dumps, group))}")
    return rules


def _answer(kind: str, params: pb.SamplingParams) -> str:
    if kind == "regex":
        # llguidance would drop it without a word.
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
            raise InvalidRequestError("regex ends in a backslash that escapes nothing", param=kind)
        # Otherwise \d would let the model write any script's digits.
        return f"/{regex_to_lark(params.regex, use_ascii='d')}/" if params.regex else '""'
    if kind == "choice":
        # One terminal, since the parser takes only about 2,000 alternatives.
        return "CHOICE\nCHOICE: " + " | ".join(json.dumps(option, ensure_ascii=False) for option in params.choice)
    return _json(json_object(params.json_schema, kind) if kind == "json_schema" else {"type": "object"}, kind, "")


def _json(schema: dict[str, Any], name: str, owner: str | None) -> str:
    """An error names the option and the schema's `owner`. A schema without one is enforced as far as it can be."""
    problems = Rewriter(schema).problems
    if problems and owner is not None:
        raise unenforceable(name, f"{owner}{problems[0]} is not supported")
    return "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})
