"""A model that gives set answers, behind a real router and a template with tools and reasoning."""

import contextlib
import tempfile
from collections import deque
from pathlib import Path

from instep_core.messages import Job
from tests.support.fake_worker import END_TOKEN, FakeWorker, serve

# As Qwen3's does, it drops the reasoning from before the user's last message.
TEMPLATE = (
    "{% set last = namespace(user=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index0 > last.user %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


class Script:
    """The answers that are still to be given, and the jobs that asked since `say`."""

    def __init__(self):
        self.tokenizer = None
        self.jobs = []
        self._answers = deque()

    def say(self, *answers):
        """One answer for each job to come. `tests.support.answers` writes calls and reasoning."""
        self.jobs, self._answers = [], deque(answers)

    @property
    def prompts(self):
        return [self.tokenizer.decode(job.prompt, skip_special=False) for job in self.jobs]

    def answer(self, job):
        self.jobs.append(job)
        text = self._answers.popleft() if self._answers else "The script has ended."
        return self.tokenizer.encode(text, add_special_tokens=False)


class ScriptedWorker(FakeWorker):
    """A `FakeWorker` with an answer of its own for each job. It heeds no grammar."""

    def __init__(self, script):
        super().__init__(max_context=65536, cache_tokens=2**20)
        self._script = script
        self._answers = {}

    def send(self, commands):
        for job in commands:
            if isinstance(job, Job):
                self._answers[job.id] = (*self._script.answer(job), END_TOKEN)
        super().send(commands)

    def _step(self, job, answer):
        self.script = self._answers[job.id]
        return super()._step(job, answer)


@contextlib.contextmanager
def template_file():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "agent.jinja"
        path.write_text(TEMPLATE)
        yield str(path)


@contextlib.contextmanager
def serve_scripted(**config):
    """Yields a `Served` and its `Script`, whose `worker` is the `ScriptedWorker`."""
    script = Script()
    script.worker = ScriptedWorker(script)
    with template_file() as path, serve(script.worker, chat_template=path, **config) as served:
        script.tokenizer = served.server.router.tokenizer
        yield served, script
