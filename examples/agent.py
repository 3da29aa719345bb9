"""An agent with one tool, through OpenAI's SDK and the Responses API.

OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=any python examples/agent.py
"""

import json
from typing import Any

from openai import OpenAI

FORECASTS = {"Paris": "sunny, 21 degrees", "Oslo": "snow, -3 degrees"}
TOOL: Any = {
    "type": "function",
    "name": "get_weather",
    "description": "Gets the weather in a city.",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": list(FORECASTS)}},
        "required": ["city"],
    },
}
MOST_TURNS = 4

client = OpenAI()
items: list[Any] = [{"role": "user", "content": "What is the weather in Paris?"}]
for turn in range(MOST_TURNS):
    response = client.responses.create(
        input=items,
        tools=[TOOL],
        tool_choice="auto" if turn else "required",  # A small model would answer from memory.
        max_output_tokens=60,
        temperature=0,
    )
    items += response.output  # The server stores nothing, so each request has the whole history.
    if not (calls := [item for item in response.output if item.type == "function_call"]):
        print(response.output_text)
        break
    for call in calls:
        forecast = FORECASTS[json.loads(call.arguments)["city"]]
        print(f"{call.name}({call.arguments}) -> {forecast}")
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": forecast})
