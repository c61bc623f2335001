"""Asks a vision model about an image file: python examples/images.py FILE [MODEL]"""

import sys
from pathlib import Path

import instep

if len(sys.argv) < 2:
    sys.exit(__doc__)
image = Path(sys.argv[1])
model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct"
content = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this image."}]

with instep.LLM(model) as llm:
    reply = llm.chat([{"role": "user", "content": content}], max_tokens=48, temperature=0)
print(reply.text)
print(f"The image and the question took {reply.usage.prompt_tokens} tokens.")
