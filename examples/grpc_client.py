"""Streams an answer from a running `instep serve` over gRPC."""

import sys

import instep

target = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
messages = [{"role": "user", "content": "Why is the sky blue?"}]

with instep.Client(target) as client:
    try:
        for chunk in client.stream_chat(messages, max_tokens=48, seed=7):
            print(chunk.text, end="", flush=True)
    except instep.RetryableError as error:
        sys.exit(str(error))
print()
