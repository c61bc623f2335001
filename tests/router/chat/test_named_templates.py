"""Models that publish one template for plain chats and another for tools."""

import json

import pytest
from transformers import AutoTokenizer

from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.prompts.chat.chat import ChatTemplate
from tests.support.gguf_files import stub_model
from tests.support.histories import AGENT_TOOLS, HISTORIES, user
from tests.support.tokenizer_styles import CHATML, save_tokenizer
from tests.support.tool_templates import TEMPLATES

# As in Hermes's, `tools` must be a list.
NAMED = {"default": CHATML, "tool_use": "{% for _ in tools %}{% endfor %}" + TEMPLATES["hermes"]}


def listed(folder, named=NAMED):
    files = save_tokenizer(folder, "qwen3")
    path = folder / "tokenizer_config.json"
    templates = [{"name": name, "template": source} for name, source in named.items()]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": templates}))
    return files


def in_a_folder(folder):
    files = listed(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    return files


def in_gguf(folder):
    key = "tokenizer.chat_template"
    contents = stub_model(**{key: NAMED["default"], f"{key}.tool_use": NAMED["tool_use"]})
    return resolve_model(str(contents.write(folder / "model.gguf")))


@pytest.mark.parametrize("save", [listed, in_a_folder, in_gguf])
def test_tool_use_serves_the_chats_that_have_tools(tmp_path, save):
    files = save(tmp_path)
    tokenizer = load_tokenizer(files)
    template = ChatTemplate.load(files, tokenizer)
    for name, messages, tools in (
        ("default", [user("a")], ()),
        ("tool_use", [user("a")], AGENT_TOOLS),
        ("tool_use", HISTORIES["a round"], ()),
    ):
        alone = ChatTemplate(NAMED[name], tokenizer).render(messages, tools=tools)
        assert template.render(messages, tools=tools) == alone
    assert "<tool_call>" in template.source


def test_the_digest_covers_each_template(tmp_path):
    tokenizer = load_tokenizer(listed(tmp_path))
    versions = [NAMED, *(NAMED | {name: "other"} for name in NAMED)]
    digests = {ChatTemplate.load(listed(tmp_path, named), tokenizer).digest for named in versions}
    assert len(digests) == 3
    assert ChatTemplate.load(in_a_folder(tmp_path), tokenizer).digest in digests
