"""An agent's long conversation over each API, on a real engine and its prefix cache."""

import contextlib
import json
from dataclasses import replace
from itertools import count

import pytest

from instep._local.link import LocalLink
from instep_core.config import EngineConfig
from instep_core.messages import Job
from instep_workers.worker import Worker
from tests.support.answers import call, thought
from tests.support.fake_worker import serve
from tests.support.models import save_random_model
from tests.support.router_client import RouterClient
from tests.support.scripted import Script, template_file

TURNS = 20
TURNS_IN_A_TASK = 5
SYSTEM = "You mend programs."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


class ScriptedLink(LocalLink):
    """A real worker, which a grammar of token ids holds to the script."""

    def __init__(self, worker, script):
        super().__init__(worker)
        self._script = script

    def send(self, commands):
        super().send([self._held(c) if isinstance(c, Job) else c for c in commands])

    def _held(self, job):
        grammar = "start: " + " ".join(f"<[{token}]>" for token in self._script.answer(job))
        return replace(job, sampling=replace(job.sampling, grammar=grammar))


class ChatAgent:
    """Each agent keeps its history as its API returns it.

    `turn` sends the user's text, or else a result for each call of the last reply. It returns the
    count of cached tokens.
    """

    def __init__(self, client):
        self.client = client
        self.history = [{"role": "system", "content": SYSTEM}]

    def turn(self, text, result):
        if text:
            self.history.append({"role": "user", "content": text})
        else:
            self.history += [
                {"role": "tool", "tool_call_id": called["id"], "content": result}
                for called in self.history[-1]["tool_calls"]
            ]
        tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
        reply = self.client.chat(self.history, tools=tools).raise_for_status().json()
        self.history.append(reply["choices"][0]["message"])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


class MessagesAgent:
    """As Claude Code does, it changes its first system block, and moves `cache_control` along."""

    def __init__(self, client):
        self.client = client
        self.history = []
        self.numbers = count()

    def turn(self, text, result):
        blocks = [{"type": "text", "text": text}]
        if not text:
            blocks = [
                {"type": "tool_result", "tool_use_id": block["id"], "content": result}
                for block in self.history[-1]["content"]
                if block["type"] == "tool_use"
            ]
        marked = [*blocks[:-1], blocks[-1] | {"cache_control": {"type": "ephemeral"}}]
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={next(self.numbers)};"
        body = {
            "system": [{"type": "text", "text": part} for part in (billing, SYSTEM)],
            "messages": [*self.history, {"role": "user", "content": marked}],
            "tools": [{"name": "read", "input_schema": SCHEMA}],
            "thinking": {"type": "adaptive"},
            "max_tokens": 32000,
        }
        reply = self.client.post("/v1/messages?beta=true", json=body).raise_for_status().json()
        self.history.append({"role": "user", "content": text or blocks})
        self.history.append({"role": "assistant", "content": reply["content"]})
        return reply["usage"]["cache_read_input_tokens"]


class ResponsesAgent:
    """As Codex does, it stores nothing and sends every item again."""

    store = False

    def __init__(self, client):
        self.client = client
        self.history = []
        self.last = {"id": None}

    def turn(self, text, result):
        items = [{"role": "user", "content": text}]
        if not text:
            items = [
                {"type": "function_call_output", "call_id": item["call_id"], "output": result}
                for item in self.last["output"]
                if item["type"] == "function_call"
            ]
        body = {
            "instructions": SYSTEM,
            "input": items if self.store else self.history + items,
            "previous_response_id": self.last["id"] if self.store else None,
            "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
            "store": self.store,
        }
        self.last = self.client.post("/v1/responses", json=body).raise_for_status().json()
        self.history += items + self.last["output"]
        return self.last["usage"]["input_tokens_details"]["cached_tokens"]


class StoredResponsesAgent(ResponsesAgent):
    """It sends only what is new, with the last response's id."""

    store = True


AGENTS = [ChatAgent, MessagesAgent, ResponsesAgent, StoredResponsesAgent]


@pytest.fixture(scope="module")
def agent_server(tmp_path_factory):
    model, script = str(save_random_model(tmp_path_factory.mktemp("model"))), Script()
    worker = Worker(EngineConfig(model=model, threads=1, cache_tokens=8192))
    with (
        contextlib.closing(ScriptedLink(worker, script)) as link,
        template_file() as template,
        serve(link, model=model, chat_template=template) as served,
        RouterClient(served) as client,
    ):
        script.tokenizer = served.server.router.tokenizer
        yield served, client, script


def answer(turn):
    """Calls, then two at once after some text, and at the end of a task only text."""
    step, read = turn % TURNS_IN_A_TASK, call("read", path=f"é{turn}.py")
    said = {2: f"Both.\n{read}\n{call('read', path='b')}", TURNS_IN_A_TASK - 1: "Done."}
    return thought(f"Step {turn}.") + said.get(step, read)


@pytest.mark.parametrize("kind", AGENTS)
def test_each_turn_computes_only_what_follows_the_last_change_to_the_prompt(agent_server, kind):
    served, client, script = agent_server
    served.submit(served.server.router.reset_cache()).result(30)
    script.say(*map(answer, range(TURNS)))
    agent = kind(client)
    cached = [
        agent.turn("" if turn % TURNS_IN_A_TASK else f"Task {turn}.", json.dumps({"line": turn}))
        for turn in range(TURNS)
    ]

    prompts = [job.prompt for job in script.jobs]
    expected = [0]
    for turn in range(1, TURNS):
        if turn % TURNS_IN_A_TASK:
            said = script.tokenizer.encode(answer(turn - 1), add_special_tokens=False)
            expected.append(len(prompts[turn - 1]) + len(said))
        else:
            # The template now drops the last task's reasoning. `<think>` and `<tool_call>` part
            # after their first token.
            expected.append(len(prompts[turn - TURNS_IN_A_TASK]) + 1)
    assert cached == expected
    assert script.prompts[-1].count("<think>") == TURNS_IN_A_TASK - 1
