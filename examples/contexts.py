"""Keeps a conversation warm, branches it, and starts again without reloading the model."""

import sys

import instep

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"


def ask(context: instep.Context, question: str) -> str:
    context.append(messages=[{"role": "user", "content": question}])
    return context.generate(max_tokens=32, temperature=0).text


with instep.LLM(model) as llm, llm.create_context() as context:
    first = ask(context, "Name a fruit.")
    print("First:", first)

    with context.fork() as branch:
        print("In a branch:", ask(branch, "What colour is it?"))

    context.reset()
    print("The same after a reset:", ask(context, "Name a fruit.") == first)
