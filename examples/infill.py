"""Writes the code between a prefix and a suffix. The model must have been trained for infill."""

import sys

import instep

model = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-Coder-0.5B"
prefix = "from shapes import PI\n\n\ndef circle_area(radius):\n    return "
suffix = "\n\n\nprint(circle_area(2))\n"

with instep.LLM(model) as llm:
    reply = llm.infill(
        prefix, suffix, files={"shapes.py": "PI = 3.14159\n"}, max_tokens=24, temperature=0
    )
print(prefix + reply.text + suffix, end="")
