"""An agent: it calls tools until it can answer. Needs `pip install openai`, and a model that calls tools."""

import json
import sys
from typing import Any

from openai import OpenAI


def stock(item: str) -> str:
    """Says how many of an item the shop has."""
    return json.dumps({"item": item, "in_stock": {"bell": 12, "rope": 7}.get(item.lower().removesuffix("s"), 0)})


parameters = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
tools: Any = [{"type": "function", "name": "stock", "description": stock.__doc__, "parameters": parameters}]

client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000/v1", api_key="unused")
model = client.models.list().data[0].id
history: list[Any] = [{"role": "user", "content": "How many bells and how many ropes does the shop have?"}]
for _ in range(5):
    with client.responses.stream(model=model, input=history, tools=tools, temperature=0) as stream:
        for event in stream:
            if event.type == "response.output_text.delta":
                print(event.delta, end="", flush=True)
        output = stream.get_final_response().output
    history += output
    calls = [item for item in output if item.type == "function_call"]
    if not calls:
        break
    for call in calls:
        result = stock(**json.loads(call.arguments))
        print(f"[{call.name}({call.arguments}) = {result}]")
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
print()
