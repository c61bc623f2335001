"""Steps OpenVINO GenAI's ContinuousBatchingPipeline, which has no server of its own.

It runs in OpenVINO's environment, so it imports nothing of instep's. Requests and whole replies are
lines of JSON on its standard streams, as `pipe.py` describes. Tokens are timed here and not sent
until their answer ends, so that the pipeline pays for no streaming.
"""

import argparse
import json
import os
import select
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]

_CACHE_GIB = 2
# After a request or a reply another request often follows, which should not miss the next step.
_FOLLOW_UP_SECONDS = 0.003


@dataclass(slots=True)
class Answer:
    handle: Any
    prompt_tokens: int
    echo: bool
    arrivals: list[tuple[float, list[int]]] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Driver:
    def __init__(self, pipeline: Any, replies: TextIO) -> None:
        self.answers: dict[int, Answer] = {}
        self._pipeline = pipeline
        self._tokenizer = pipeline.get_tokenizer()
        self._replies = replies

    def accept(self, number: int, route: str, body: dict[str, Any]) -> None:
        if route == "/health":
            self._reply(number, [])
        elif route == "/tokenize":
            tokens = self._encode(body["prompt"], body["add_special_tokens"])
            self._reply(number, [(time.perf_counter(), json.dumps({"tokens": tokens}))])
        else:
            prompt = body.get("prompt") or self._encode(
                self._tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
            )
            tensor = openvino.Tensor(np.array([prompt], np.int64))
            handle = self._pipeline.add_request(number, tensor, _generation_config(body))
            self.answers[number] = Answer(handle, len(prompt), bool(body.get("echo")))

    def step(self) -> bool:
        """Returns whether an answer ended."""
        self._pipeline.step()
        now, running = time.perf_counter(), len(self.answers)
        for number, answer in list(self.answers.items()):
            while answer.handle.can_read():
                for output in answer.handle.read().values():
                    if tokens := output.generated_ids:
                        answer.arrivals.append((now, tokens))
                        answer.logprobs += output.generated_log_probs
            if (status := answer.handle.get_status()) == genai.GenerationStatus.FINISHED:
                self._reply(number, self._pieces(self.answers.pop(number), now))
            elif status != genai.GenerationStatus.RUNNING:
                sys.exit(f"A request of {answer.prompt_tokens} tokens ended with {status}.")
        return len(self.answers) < running

    def _pieces(self, answer: Answer, ended: float) -> list[tuple[float, str]]:
        """The body that an OpenAI-compatible server would have sent, and when."""
        if answer.echo:
            scored = {"logprobs": {"token_logprobs": [None, *answer.logprobs[1:]]}}
            return [(ended, json.dumps({"choices": [scored]}))]
        tokens = [token for _, arrived in answer.arrivals for token in arrived]
        last = {
            "choices": [{"finish_reason": "stop"}],
            "usage": {"prompt_tokens": answer.prompt_tokens, "completion_tokens": len(tokens)},
        }
        # The text goes with the first token, since a chunk of its own would count as an arrival.
        text = self._tokenizer.decode(tokens)
        events: list[tuple[float, object]] = [
            (moment, {"choices": [{"token_ids": arrived, "text": "" if index else text}]})
            for index, (moment, arrived) in enumerate(answer.arrivals)
        ]
        return [(at, f"data: {json.dumps(event)}\n\n") for at, event in [*events, (ended, last)]]

    def _encode(self, text: str, special: bool = False) -> list[int]:
        encoded = self._tokenizer.encode(text, add_special_tokens=special, max_length=2 * len(text))
        return list(encoded.input_ids.data[0].tolist())

    def _reply(self, number: int, pieces: list[tuple[float, str]]) -> None:
        print(json.dumps([number, pieces]), file=self._replies, flush=True)


def _generation_config(body: dict[str, Any]) -> Any:
    config = genai.GenerationConfig()
    config.echo = bool(body.get("echo"))
    # With no new tokens, it returns the prompt's tokens and their log-probabilities.
    config.max_new_tokens = 0 if config.echo else body["max_tokens"]
    config.ignore_eos = bool(body.get("ignore_eos"))
    if temperature := body.get("temperature"):
        config.do_sample, config.temperature = True, temperature
        config.top_p, config.rng_seed = body.get("top_p", 1.0), body.get("seed", 0)
    if structure := body.get("response_format"):
        schema = json.dumps(structure["json_schema"]["schema"])
        config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
    return config


def _open_pipeline() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder from `optimum-cli export openvino`")
    parser.add_argument("--max-batched-tokens", type=int, default=256)
    parser.add_argument("--property", action="append", default=[], metavar="NAME=VALUE")
    flags = parser.parse_args()
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = _CACHE_GIB
    scheduler.max_num_batched_tokens = flags.max_batched_tokens
    properties = dict(setting.split("=", 1) for setting in flags.property)
    return genai.ContinuousBatchingPipeline(flags.model, scheduler, "CPU", properties)


def _read_lines(unread: bytearray) -> Iterator[bytes]:
    """The lines that one read completes. Python's buffered reader would hide some from `select`."""
    if not (data := os.read(sys.stdin.fileno(), 2**20)):
        sys.exit()
    *lines, unread[:] = (bytes(unread) + data).split(b"\n")
    yield from lines


def main() -> None:
    # Whatever the library prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    driver, unread, patience = Driver(_open_pipeline(), replies), bytearray(), 0.0
    while True:
        if select.select([sys.stdin], [], [], patience if driver.answers else None)[0]:
            for line in _read_lines(unread):
                driver.accept(*json.loads(line))
            patience = _FOLLOW_UP_SECONDS
        else:
            patience = _FOLLOW_UP_SECONDS if driver.step() else 0.0


if __name__ == "__main__":
    main()
