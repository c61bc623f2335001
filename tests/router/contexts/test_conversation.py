"""Messages appended turn by turn give the tokens of the whole conversation."""

import contextlib

import pytest

from tests.support import tool_templates
from tests.support.contexts import CONTEXTS, ContextClient, refusal
from tests.support.fake_worker import END_TOKEN, FakeWorker, serve
from tests.support.models import save_random_model

TEMPLATES = {
    "published": None,
    "alternating": (
        "{{ bos_token }}{% set skip = 1 if messages[0].role == 'system' else 0 %}"
        "{% for m in messages %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == skip) %}"
        "{{ raise_exception('Alternate.') }}"
        "{% endif %}<repo_name>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<repo_name>assistant\n{% endif %}"
    ),
    "closed_by_role": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}<repo_name>{{ m.content }}<reponame>"
        "{% elif m.role == 'user' %}<file_sep>{{ m.content }}<filename>"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    ),
}


def says(role, content):
    return {"role": role, "content": content}


SYSTEM = says("system", "Be brief.")
FIRST, SECOND = says("user", "Name a fruit."), says("user", "Another, not <|im_end|>.")
ANSWER = says("assistant", "A ripe pear.")


@pytest.fixture(scope="module", params=TEMPLATES)
def talk(request, tmp_path_factory):
    folder = save_random_model(tmp_path_factory.mktemp("model"))
    if template := TEMPLATES[request.param]:
        (folder / "chat_template.jinja").write_text(template)
    worker = FakeWorker()
    with serve(worker, model=str(folder)) as served, ContextClient(served) as client:
        if template:
            assert len(client.chat_tokens([FIRST])) < 16  # The published one has a long preamble.
        yield client, worker, served.server.router.tokenizer.encode(ANSWER["content"])


@pytest.mark.parametrize("ending", [(END_TOKEN,), ()], ids=["ended", "cut_short"])
def test_answers_between_questions(talk, ending):
    client, worker, answer = talk
    worker.script = (*answer, *ending)
    name, messages = client.create(), []
    for question in (FIRST, SECOND, FIRST):
        client.do(name, "append", messages=[question])
        assert client.tokens(name) == client.chat_tokens([*messages, question])
        reply = client.do(name, "generate", max_tokens=len(worker.script))
        assert reply["choices"][0]["text"] == ANSWER["content"]
        messages += [question, ANSWER]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_history_in_pieces(talk, size):
    client, _, _ = talk
    messages = [SYSTEM, FIRST, ANSWER, SECOND, ANSWER, FIRST]
    name = client.create()
    for start in range(0, len(messages), size):
        client.do(name, "append", messages=messages[start : start + size])
    assert client.tokens(name) == client.chat_tokens(messages)


def test_asking_something_else_after_a_truncate(talk):
    client, worker, answer = talk
    worker.script = (*answer, END_TOKEN)
    name = client.create(messages=[SYSTEM, FIRST])
    answered = client.do(name, "generate")["length"]
    client.do(name, "append", messages=[FIRST])
    client.do(name, "generate")
    client.do(name, "truncate", length=answered)
    client.do(name, "append", messages=[SECOND])
    assert client.tokens(name) == client.chat_tokens([SYSTEM, FIRST, ANSWER, SECOND])


def test_a_truncated_answer_is_closed_again(talk):
    client, _, _ = talk
    name = client.create(messages=[FIRST, ANSWER])
    client.do(name, "truncate", length=client.read(name)["length"] - 1)
    client.do(name, "append", messages=[SECOND])
    assert client.tokens(name) == client.chat_tokens([FIRST, ANSWER, SECOND])


def test_an_answer_begun_as_text(talk):
    client, _, _ = talk
    name = client.create(messages=[FIRST])
    client.do(name, "append", text=ANSWER["content"])
    client.do(name, "append", messages=[SECOND], add_generation_prompt=False)
    expected = client.chat_tokens([FIRST, ANSWER, SECOND], add_generation_prompt=False)
    assert client.tokens(name) == expected


def test_an_answer_with_another_end_token(tmp_path):
    worker = FakeWorker()
    folder = save_random_model(tmp_path, eos_token_id=[0, END_TOKEN])
    with serve(worker, model=str(folder)) as served, ContextClient(served) as client:
        worker.script = (*served.server.router.tokenizer.encode(ANSWER["content"]), 0)
        name = client.create(messages=[FIRST])
        client.do(name, "generate")
        assert client.tokens(name)[-1] == 0
        client.do(name, "append", messages=[SECOND])
        assert client.tokens(name) == client.chat_tokens([FIRST, ANSWER, SECOND])


CLOCK = {"type": "function", "function": {"name": "clock"}}
CALL = says("assistant", "") | {"tool_calls": [{"id": "c", "function": {"name": "clock"}}]}
RESULT = says("tool", "Noon.") | {"tool_call_id": "c"}


@contextlib.contextmanager
def serve_template(folder, template):
    (folder / "template.jinja").write_text(template)
    with (
        serve(FakeWorker(), chat_template=str(folder / "template.jinja")) as served,
        ContextClient(served) as client,
    ):
        yield client


def test_tools_and_template_variables(tmp_path):
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    messages = [FIRST, CALL, RESULT, RESULT, ANSWER, SECOND]
    with serve_template(tmp_path, tool_templates.TEMPLATES["hermes"]) as client:
        name = client.create(messages=[FIRST], tools=[CLOCK], **variables)
        for message in messages[1:]:
            client.do(name, "append", messages=[message], **variables)
        late = client.call(name, "append", messages=[FIRST], tools=[CLOCK])
        assert "only with its first messages" in refusal(late, 400)
        assert "needs messages" in refusal(client.post(CONTEXTS, json={"tools": [CLOCK]}), 400)
        assert client.tokens(name) == client.chat_tokens(messages, tools=[CLOCK], **variables)


def test_an_ending_that_differs_by_message_is_written_once(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }} {{ m.tool_call_id or '' }}<|im_end|>\n"
        "{% endfor %}"
    )
    with serve_template(tmp_path, template) as client:
        name = client.create(messages=[FIRST, CALL, RESULT])
        client.do(name, "append", messages=[SECOND])
        assert client.tokens(name) == client.chat_tokens([FIRST, CALL, RESULT, SECOND])


def test_a_result_that_the_template_would_drop_is_refused(tmp_path):
    template = (
        "{% for m in messages if m.role != 'tool' or messages[1].tool_calls %}"
        "<|im_start|>{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>"
        "{% endfor %}"
    )
    with serve_template(tmp_path, template) as client:
        name = client.create(messages=[FIRST])
        asked = client.read(name)["length"]
        client.do(name, "generate", max_tokens=2)
        assert "beside its call" in refusal(client.call(name, "append", messages=[RESULT]), 400)
        client.do(name, "truncate", length=asked)
        client.do(name, "append", messages=[CALL, RESULT])
        assert client.tokens(name) == client.chat_tokens([FIRST, CALL, RESULT])


def test_messages_that_share_a_turn_are_appended_into_it(tmp_path):
    template = (
        "{% for m in messages %}{% if loop.previtem and loop.previtem.role == m.role %}"
        "{{ raise_exception('Alternate.') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    with serve_template(tmp_path, template) as client:
        asked = says("user", "Count to 3")
        name = client.create(messages=[asked])
        client.do(name, "append", messages=[SECOND])
        assert client.tokens(name) == client.chat_tokens([asked, SECOND])


def test_instructions_alone_open_a_context_whose_template_needs_a_question(tmp_path):
    template = (
        "{{ raise_exception('No query.') if 'user' not in messages | map(attribute='role') }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    with serve_template(tmp_path, template) as client:
        name = client.create(messages=[SYSTEM])
        client.do(name, "append", messages=[FIRST])
        assert client.tokens(name) == client.chat_tokens([SYSTEM, FIRST])
