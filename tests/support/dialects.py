"""One conversation in each HTTP dialect, and its reply in one form. The makers' own types check every object."""

import json
from dataclasses import dataclass, field
from http.client import HTTPConnection

import anthropic.types
import openai.types.chat
import openai.types.responses
from pydantic import TypeAdapter
from pydantic_core import from_json

HI = [{"role": "user", "content": "hi"}]
ANY_OBJECT = {"type": "object"}


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    # Names and arguments.
    calls: list = field(default_factory=list)
    cut_short: bool = False
    num_tokens: int = 0

    def with_parsed_arguments(self):
        """Anthropic's unstreamed form has no other."""
        calls = [[name, from_json(text.strip() or "{}", allow_partial=True)] for name, text in self.calls]
        return Answer(self.reasoning, self.text, calls, self.cut_short, self.num_tokens)


def tool(name, description="", strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"function": {"name": name, "description": description, "parameters": schema, "strict": strict}}


def send(gateway, route, body, headers=None, method="POST"):
    connection = HTTPConnection("127.0.0.1", gateway.port, timeout=60)
    connection.request(method, route, json.dumps(body), headers or {})
    return connection.getresponse()


def events_of(response):
    for block in response.read().decode().removesuffix("\n\n").split("\n\n"):
        lines = dict(line.split(": ", 1) for line in block.split("\n"))
        if lines["data"] != "[DONE]":
            event = json.loads(lines["data"])
            assert lines.get("event") == event.get("type")
            yield event


class Dialect:
    def ask(self, gateway, stream, max_tokens, tools=(), **more):
        with send(gateway, self.route, self.body(max_tokens, tools) | {"stream": stream} | more) as response:
            assert response.status == 200, response.read()
            if stream:
                return self.gather([self.event.validate_python(event) for event in events_of(response)])
            return self.read(self.whole.model_validate_json(response.read()))

    def __repr__(self):
        return type(self).__name__


class Chat(Dialect):
    route, whole = "/v1/chat/completions", openai.types.chat.ChatCompletion
    event = TypeAdapter(openai.types.chat.ChatCompletionChunk)

    def body(self, max_tokens=8, tools=()):
        tools = [{"type": "function", "function": {"name": name, "parameters": ANY_OBJECT}} for name in tools]
        return {"messages": HI, "max_tokens": max_tokens, "tools": tools, "stream_options": {"include_usage": True}}

    def read(self, reply):
        message, cut_short = reply.choices[0].message, reply.choices[0].finish_reason == "length"
        calls = [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
        reasoning = getattr(message, "reasoning", "")
        return Answer(reasoning, message.content or "", calls, cut_short, reply.usage.completion_tokens)

    def gather(self, chunks):
        *choices, last = [chunk.choices[0] for chunk in chunks[:-1]]
        answer = Answer(cut_short=last.finish_reason == "length", num_tokens=chunks[-1].usage.completion_tokens)
        for delta in (choice.delta for choice in (*choices, last)):
            answer.reasoning += getattr(delta, "reasoning_content", "")
            answer.text += delta.content or ""
            for call in delta.tool_calls or ():
                if call.id:
                    answer.calls.append([call.function.name, ""])
                answer.calls[call.index][1] += call.function.arguments
        return answer


class Responses(Dialect):
    route, whole = "/v1/responses", openai.types.responses.Response
    event = TypeAdapter(openai.types.responses.ResponseStreamEvent)

    def body(self, max_tokens=8, tools=()):
        tools = [{"type": "function", "name": name, "parameters": ANY_OBJECT} for name in tools]
        return {"input": "hi", "max_output_tokens": max_tokens, "tools": tools}

    def read(self, reply):
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        calls = [[item.name, item.arguments] for item in reply.output if item.type == "function_call"]
        return Answer(reasoning, reply.output_text, calls, reply.status == "incomplete", reply.usage.output_tokens)

    def gather(self, events):
        final = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{final.status}")
        assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
        for index, item in enumerate(final.output):
            added, *middle, _ = [event for event in events if getattr(event, "output_index", None) == index]
            assert {added.item.id, *(event.item_id for event in middle)} == {item.id}
            text = "".join(event.delta for event in middle if event.type.endswith(".delta"))
            assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
        return self.read(final)


class Messages(Dialect):
    route, whole = "/v1/messages", anthropic.types.Message
    event = TypeAdapter(anthropic.types.RawMessageStreamEvent)

    def body(self, max_tokens=8, tools=()):
        tools = [{"name": name, "input_schema": ANY_OBJECT} for name in tools]
        return {"messages": HI, "max_tokens": max_tokens, "tools": tools}

    def read(self, reply):
        answer = Answer(cut_short=reply.stop_reason == "max_tokens", num_tokens=reply.usage.output_tokens)
        for block in reply.content:
            self._add(answer, block)
            if block.type == "tool_use":
                answer.calls.append([block.name, json.dumps(block.input)])
        return answer

    def gather(self, events):
        start, *middle, end, stop = events
        assert (start.type, end.type, stop.type) == ("message_start", "message_delta", "message_stop")
        answer = Answer(cut_short=end.delta.stop_reason == "max_tokens", num_tokens=end.usage.output_tokens)
        num_opened = num_closed = 0
        for event in middle:
            num_opened += event.type == "content_block_start"
            assert event.index == num_opened - 1 == num_closed
            num_closed += event.type == "content_block_stop"
            if event.type == "content_block_start" and event.content_block.type == "tool_use":
                answer.calls.append([event.content_block.name, ""])
            elif event.type == "content_block_delta":
                self._add(answer, event.delta)
        assert num_opened == num_closed
        return answer

    def _add(self, answer, part):
        answer.reasoning += getattr(part, "thinking", "")
        answer.text += getattr(part, "text", "")
        if part.type == "input_json_delta":
            answer.calls[-1][1] += part.partial_json


CHAT, RESPONSES, MESSAGES = DIALECTS = Chat(), Responses(), Messages()
