"""Answers many questions at once in this process, with a progress bar."""

import sys

import instep

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
countries = ["France", "Japan", "Kenya", "Peru", "Canada", "Norway"]
conversations = [
    [{"role": "user", "content": f"What is the capital of {country}?"}] for country in countries
]

with instep.LLM(model) as llm:
    replies = llm.chat_batch(conversations, max_tokens=16, temperature=0)
for country, reply in zip(countries, replies, strict=True):
    print(f"{country}: {reply.text!r}")
