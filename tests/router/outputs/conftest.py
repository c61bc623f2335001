import asyncio

import pytest

from instep_router.outputs.planner import OutputPlanner
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.types.messages import Message
from tests.support.tool_templates import TEMPLATES, marker_tokenizer


class Family:
    def __init__(self, source, tokenizer):
        self.tokenizer = tokenizer
        self.template = ChatTemplate(source, tokenizer)
        self.planner = OutputPlanner(self.template, tokenizer)

    def plan(self, tool_use=None, structure=None, **kwargs):
        tools = tool_use.offered if tool_use else ()
        prompt = self.template.render([Message("user", "tea")], tools=tools, kwargs=kwargs).tokens
        return asyncio.run(self.planner.plan(prompt, tool_use=tool_use, structure=structure))

    def written(self, calls):
        """The calls as the template writes them, which is what its model was trained to write."""
        message = Message("assistant", None, tool_calls=tuple(calls))
        tokens = self.template.render([message], add_generation_prompt=False).tokens
        text = self.tokenizer.decode(tokens, skip_special=False)
        return text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marker_tokenizer(tmp_path_factory.mktemp("markers"))


@pytest.fixture(scope="module")
def families(tokenizer):
    made = {name: Family(source, tokenizer) for name, source in TEMPLATES.items()}
    yield made
    for family in made.values():
        family.planner.close()


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request, families):
    return families[request.param]


@pytest.fixture
def granite(tokenizer):
    """Like Granite 3's, its template asks for calls and writes none."""
    source = (
        "{% if tools %}Respond with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    made = Family(source, tokenizer)
    yield made
    made.planner.close()
