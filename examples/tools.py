"""Lets the model call a function, and gives it the result."""

import json
import sys

import instep

model = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-0.5B-Instruct"
temperatures = {"Oslo": 4, "Cairo": 27}
tools = [
    {
        "type": "function",
        "function": {
            "name": "get_temperature",
            "description": "The temperature in a city now, in degrees Celsius.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": list(temperatures)}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    }
]
messages = [{"role": "user", "content": "How warm is it in Oslo?"}]

with instep.LLM(model) as llm:
    choice = llm.chat(
        messages, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
    ).choices[0]
    messages.append(choice.message)

    for call in choice.tool_calls:
        city = json.loads(call.arguments)["city"]
        print(f"{call.name}({city}) = {temperatures[city]}")
        result = str(temperatures[city])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    print("Answer:", llm.chat(messages, tools=tools, max_tokens=48, temperature=0).text)
