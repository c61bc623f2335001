"""One run of `instep bench`: learns what the server accepts, then tries each level of load."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from instep._bench.client import BenchClient, Messages, only_model
from instep._bench.endpoint import Endpoint
from instep._bench.errors import BenchmarkError, RequestError
from instep._bench.load import Level, LoadTrial
from instep._bench.prompts import synthetic_prompt

_PROBE_WORDS = 8
_PROBE_OUTPUT_TOKENS = 16
_SECONDS_BETWEEN_LOGGED_UPDATES = 10


@dataclass(slots=True, kw_only=True)
class Session:
    endpoint: Endpoint
    model: str | None
    levels: Sequence[Level]
    requests: int | None
    prompts: Sequence[Messages]
    """If there are none, they are made up, with `prompt_tokens` each."""
    prompt_tokens: int
    output_tokens: int
    notes: list[str] = field(default_factory=list)
    """What a reader of the figures should know."""
    trials: list[LoadTrial] = field(default_factory=list)

    async def run(self, on_trial: Callable[[LoadTrial], None]) -> None:
        """An interrupted trial is passed on too."""
        try:
            client, prompts = await self._prepare()
            for level in self.levels:
                self.trials.append(trial := LoadTrial(level))
                try:
                    await self._try(trial, client, prompts)
                finally:
                    on_trial(trial)
        finally:
            await self.endpoint.close()

    async def _prepare(self) -> tuple[BenchClient, Iterator[Messages]]:
        """Its one request also warms the server up, and shows a wrong key or model at once."""
        try:
            self.model = self.model or await only_model(self.endpoint)
            # An answer to a real prompt ends by itself: what follows would flatter a drafter.
            client, reply = await BenchClient(
                self.endpoint, self.model, ignores_end=not self.prompts
            ).adapted(synthetic_prompt(_PROBE_WORDS), min(self.output_tokens, _PROBE_OUTPUT_TOKENS))
        except RequestError as error:
            stop = "" if str(error).endswith((".", "?", "!")) else "."
            raise BenchmarkError(f"{error}{stop} {error.advice}") from error
        if not client.chats:
            self.notes.append("The server refused a chat, so prompts go to /completions.")
        if reply.prompt_tokens is None:
            self.notes.append("The server reports no usage, so each chunk counts as one token.")
        if self.prompts:
            if sum(map(self._count, self.levels)) > len(self.prompts):
                self.notes.append("Prompts are sent more than once, so a cache may answer them.")
            return client, itertools.cycle(self.prompts)

        if not client.ignores_end:
            self.notes.append("The server refused ignore_eos, so answers may end early.")
        template_tokens = max(0, (reply.prompt_tokens or 0) - _PROBE_WORDS)
        if self.prompt_tokens <= template_tokens:
            self.notes.append(
                f"With the model's template, the shortest prompt has {template_tokens + 1} tokens."
            )
        return client, map(
            synthetic_prompt, itertools.repeat(max(1, self.prompt_tokens - template_tokens))
        )

    def _count(self, level: Level) -> int:
        if self.prompts and not self.requests:
            return max(1, len(self.prompts) // len(self.levels))
        return self.requests or level.usual_requests

    async def _try(
        self, trial: LoadTrial, client: BenchClient, prompts: Iterator[Messages]
    ) -> None:
        count, terminal = self._count(trial.level), sys.stderr.isatty()
        with tqdm(
            total=count,
            desc=str(trial.level),
            unit="request",
            leave=not terminal,
            mininterval=0.1 if terminal else _SECONDS_BETWEEN_LOGGED_UPDATES,
        ) as progress:

            def on_end() -> None:
                progress.set_postfix_str(f"{len(trial.failures)} failed", refresh=False)
                progress.update()

            await trial.run(count, lambda: client.chat(next(prompts), self.output_tokens), on_end)
