"""What the default drafter gains or costs, against `--draft none`.

Usage: python -m benchmarks.drafting [MODEL] [--workload NAME]... [--draft SOURCE]

Two `instep.LLM`s take turns at each request, so that the machine's drift falls on both. Neither
sees a request twice.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Unpack

import instep
from benchmarks import tasks
from benchmarks.programs import is_gguf
from benchmarks.report import table

Messages = list[dict[str, str]]
# One batch's time varies by more than the few percent that are looked for.
_ROUNDS = 16


@dataclass(slots=True)
class _Side:
    """One engine, and its totals for the workload under way."""

    llm: instep.LLM
    tokens: int = 0
    accepted: int = 0
    seconds: float = 0.0
    reading_seconds: float = 0.0
    """Until the first tokens, which no drafter hastens. Measured for lone requests."""

    def ask(self, chats: list[Messages], options: instep.ChatOptions) -> list[str]:
        began = time.perf_counter()
        if len(chats) > 1:
            replies = self.llm.chat_batch(chats, **options)
            texts, usages = [reply.text for reply in replies], [reply.usage for reply in replies]
        else:
            stream = self.llm.stream_chat(chats[0], **options)
            chunks = [next(stream)]
            self.reading_seconds += time.perf_counter() - began
            chunks += stream
            texts = ["".join(chunk.text for chunk in chunks)]
            usages = [chunk.usage for chunk in chunks if chunk.usage]
        self.seconds += time.perf_counter() - began
        self.tokens += sum(usage.completion_tokens for usage in usages)
        self.accepted += sum(usage.accepted_prediction_tokens for usage in usages)
        return texts


@dataclass(slots=True)
class _Pair:
    plain: _Side
    drafting: _Side
    _turns: int = field(default=0, init=False)

    def ask(self, chats: list[Messages], **options: Unpack[instep.ChatOptions]) -> list[str]:
        options = {"temperature": 0, "seed": 1, **options}
        self._turns += 1
        sides = [self.plain, self.drafting][:: 1 if self._turns % 2 else -1]
        first, second = (side.ask(chats, options) for side in sides)
        if first != second:
            raise SystemExit(f"Drafting changed an answer: {first!r} against {second!r}.")
        return first


def _chats(questions: tuple[str, ...]) -> Iterator[Messages]:
    return ([{"role": "user", "content": question}] for question in questions)


def _in_turn(
    questions: tuple[str, ...], **options: Unpack[instep.ChatOptions]
) -> Callable[[_Pair], None]:
    def run(pair: _Pair) -> None:
        for chat in _chats(questions):
            pair.ask([chat], **options)

    return run


def _agent(pair: _Pair) -> None:
    chat = [{"role": role, "content": content} for role, content in tasks.AGENT_START]
    for order in tasks.AGENT_ORDERS:
        chat.append({"role": "user", "content": order})
        [call] = pair.ask([chat], max_tokens=96, cache_salt="agent")
        chat.append({"role": "assistant", "content": call})


def _numbered(questions: tuple[str, ...], number: int) -> tuple[str, ...]:
    return tuple(f"Question {number}: {question}" for question in questions)


def _surprises(pair: _Pair) -> None:
    for number in range(_ROUNDS // 2):
        # A small model's greedy answers soon loop, whatever it is asked.
        options: instep.ChatOptions = {"max_tokens": 32, "temperature": 1.5, "seed": number}
        _in_turn(_numbered(tasks.SURPRISES, number), **options)(pair)


def _crowd(pair: _Pair) -> None:
    for number in range(_ROUNDS):
        pair.ask(list(_chats(_numbered(tasks.CROWD, number))), max_tokens=64)


_WORKLOADS = {
    "rewrite": ("Rewriting code", _in_turn(tasks.REWRITES, max_tokens=256)),
    "agent": ("An agent's tool calls", _agent),
    "misses": ("Unpredictable text", _surprises),
    "crowd": ("16 streams", _crowd),
    "chat": ("Chat", _in_turn(tasks.CHATS, max_tokens=64)),
}


def _row(title: str, plain: _Side, drafting: _Side) -> list[str]:
    writing = [side.seconds - side.reading_seconds for side in (plain, drafting)]
    return [
        title,
        *(f"{side.tokens / side.seconds:.1f}" for side in (plain, drafting)),
        f"{drafting.tokens / (drafting.tokens - drafting.accepted):.2f}",
        f"{plain.seconds / drafting.seconds:.2f}×",
        f"{writing[0] / writing[1]:.2f}×" if plain.reading_seconds else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafting")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--workload", action="append", choices=_WORKLOADS, help="by default all but chat"
    )
    parser.add_argument("--draft", help="a drafter in place of the default one")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    def start(draft: str | None) -> instep.LLM:
        return instep.LLM(
            arguments.model,
            quantize=None if is_gguf(arguments.model) else "q8_0",
            threads=arguments.threads,
            cache_tokens=8192,
            draft=draft,
        )

    rows = []
    with start("none") as plain, start(arguments.draft) as drafting:
        _in_turn(("Count from one to ten.",), max_tokens=16)(_Pair(_Side(plain), _Side(drafting)))
        for name in dict.fromkeys(arguments.workload or [*_WORKLOADS][:4]):
            (title, run), pair = _WORKLOADS[name], _Pair(_Side(plain), _Side(drafting))
            run(pair)
            rows.append(_row(title, pair.plain, pair.drafting))
    header = ["Workload", "`--draft none`", "Drafting", "Tokens a step", "Gain"]
    print(table([*header, "After the first token"], rows))


if __name__ == "__main__":
    main()
