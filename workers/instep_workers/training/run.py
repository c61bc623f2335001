"""One run from start to end: gather answers, then train on them, within a budget of time."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.hardware import host
from instep_workers.training.examples import Example, Prompt, digest, split_prompts
from instep_workers.training.export import head_files
from instep_workers.training.folder import RunFolder, open_folder
from instep_workers.training.student import HeldOutAcceptance, Student
from instep_workers.training.teacher import BATCH_PROMPTS, Teacher

MAX_ANSWER_BYTES = 8 * 2**30

_ANSWERING_SHARE = 0.5
_ANSWERS_PER_PROMPT = 4
# Greedy answers repeat themselves, and so teach less.
_TEMPERATURE = 0.6
_CHECKPOINT_SECONDS = 60


def train_head(
    config: EngineConfig,
    prompts: Iterable[Prompt],
    output: Path,
    *,
    end_tokens: frozenset[int],
    seconds: float,
    report: Callable[[str], None],
    cpu_clock: Callable[[], float] = time.process_time,
) -> HeldOutAcceptance:
    """Starts or resumes a run, and returns the head's score on the prompts held out.

    `seconds` is processor time for each thread, so a pause or a busy machine takes none of it.
    """
    learnt, held_out = split_prompts(prompts)
    threads = config.threads or host.usable_cores()
    torch.set_num_threads(threads)
    with open_folder(output) as folder:
        teacher = Teacher(config, CpuBackend(threads), end_tokens)
        folder.claim(
            {"model or precision": digest(teacher.identity), "prompts": digest(held_out + learnt)}
        )
        run = _Run(config, teacher, folder, seconds, report, lambda: cpu_clock() / threads)
        tests = run.answers("held-out", held_out, temperature=0, seed=0)
        examples = run.gather(learnt)
        if not tests or not examples:
            raise ConfigError(
                f"{config.model} ended its answers at once, which leaves nothing to draft. "
                "Use prompts that call for longer answers."
            )
        return run.train(examples, tests)


@dataclass(slots=True)
class _Run:
    config: EngineConfig
    teacher: Teacher
    folder: RunFolder
    seconds: float
    report: Callable[[str], None]
    clock: Callable[[], float]
    answering_seconds: float = 0.0

    def answers(
        self, name: str, prompts: list[Prompt], temperature: float, seed: int
    ) -> list[Example]:
        while (saved := self.folder.load(name)) is None:
            began = self.clock()
            examples = [tuple(e) for e in self.teacher.answer(prompts, temperature, seed)]
            self.folder.save(name, {"examples": examples, "seconds": self.clock() - began})
        self.answering_seconds += saved["seconds"]
        return [Example(*tensors) for tensors in saved["examples"]]

    def gather(self, prompts: list[Prompt]) -> list[Example]:
        examples: list[Example] = []
        queue = prompts * _ANSWERS_PER_PROMPT
        for number in count():
            name = f"answers-{number}"
            batch = queue[number * BATCH_PROMPTS :][:BATCH_PROMPTS]
            is_saved = self.folder.load(name) is not None
            is_late = self.answering_seconds >= _ANSWERING_SHARE * self.seconds
            is_full = sum(example.size for example in examples) >= MAX_ANSWER_BYTES
            if not batch or (examples and not is_saved and (is_late or is_full)):
                break
            examples += self.answers(name, batch, _TEMPERATURE, seed=number)
            if not is_saved:
                tokens = sum(len(example.likely) for example in examples)
                self._progress(0, f"{len(examples):,} answers, {tokens:,} tokens")
        return examples

    def train(self, examples: list[Example], tests: list[Example]) -> HeldOutAcceptance:
        saved = self.folder.load("checkpoint")
        student = Student(self.teacher, examples, saved)
        spent: float = saved["seconds"] if saved else 0.0
        if saved:
            self._progress(spent, f"resuming after step {student.steps:,}")
        # Answers come in whole batches, which may overrun a short run's share.
        budget = max(self.seconds - self.answering_seconds, (1 - _ANSWERING_SHARE) * self.seconds)
        while True:
            until = min(budget, spent + min(_CHECKPOINT_SECONDS, budget / 4))
            while spent < until:
                began = self.clock()
                student.learn(spent / budget)
                spent += self.clock() - began
            self.folder.save("checkpoint", student.state() | {"seconds": spent})
            self._export(student)
            score = student.score(tests)
            epochs = student.seen / len(examples)
            self._progress(spent, f"step {student.steps:,}, epoch {epochs:.1f}; held out: {score}")
            if spent >= budget:
                return score

    def _export(self, student: Student) -> None:
        files = resolve_model(self.config.model, self.config.revision)
        architectures = files.config.get("architectures", [])
        for name, data in head_files(student.head, self.teacher, files.name, architectures).items():
            self.folder.write(name, data)

    def _progress(self, training_seconds: float, message: str) -> None:
        minutes = (self.answering_seconds + training_seconds) / 60
        self.report(f"{minutes:.1f} of {self.seconds / 60:g} minutes: {message}")
