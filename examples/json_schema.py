"""Gets an answer that follows a JSON schema."""

import json
import sys

import instep

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
schema = {
    "type": "object",
    "properties": {
        "sentiment": {"enum": ["positive", "neutral", "negative"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["sentiment", "stars"],
    "additionalProperties": False,
}
question = "Rate this review as JSON: 'The soup was wonderful, and we will be back.'"

with instep.LLM(model) as llm:
    reply = llm.chat([{"role": "user", "content": question}], json_schema=schema, temperature=0)
rating = json.loads(reply.text)
print(f"{rating['sentiment']}, {rating['stars']} of 5")
