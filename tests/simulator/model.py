"""A model with no arithmetic, whose output depends on every cache slot that it reads."""

import json
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import DeviceFaultError, DeviceFullError
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS, first_visible
from instep_kernels.sampling import SampledToken
from instep_workers.engine.model_runner import Runner
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_cache.storage import Storage

LETTERS = "abcdefghijklmnopqrstuvwxyz"
END_TOKEN = len(LETTERS)
IMAGE_TOKEN = END_TOKEN + 1
POISON_TOKEN = END_TOKEN + 2
"""Computing it crashes the worker."""
VOCAB_SIZE = 32
# Few letters, so that drafts are often right and stop strings are met.
_ANSWERS = [0] * 24 + [1] * 12 + [2] * 6 + [3] * 5 + [END_TOKEN]


def save_model_files(folder):
    """All that a router reads of a model. Each token is a letter."""
    folder = Path(folder)
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return resolve_model(str(folder))


@dataclass(frozen=True)
class Layout:
    windows: tuple = (None,)
    recurrent: bool = False


class NoRepeats:
    """A grammar: no letter follows itself, and the answer has at least `least` of them."""

    def __init__(self, least):
        self._least = least

    def allowed_after(self, answer):
        bits = 0b1111 & ~(1 << answer[-1] if answer else 0)
        return np.array([bits | (len(answer) >= self._least) << END_TOKEN], np.int32)


class ToyModel(Runner):
    """A slot holds a hash of its item and of the slot before it, as real keys depend on those."""

    def __init__(self, layout, pages, weights=0, max_running=8, max_snapshots=4):
        self.weights = weights
        self.short_of_memory = False
        """Makes the next step of several sequences fail, after it has written."""
        self.on_plan = lambda plan: None
        self.encoder = SimpleNamespace(
            vision=SimpleNamespace(bidirectional=True, token_side=None),
            cached_bytes=0,
            images_encoded=0,
        )
        slots = 3 * max_running + max_snapshots + 16 if layout.recurrent else 0
        self.pages = [[0] * PAGE_TOKENS for _ in range(pages)]
        self.states = [0] * slots
        self._last_picks = []
        self.storage = Storage(
            windows=layout.windows,
            pages=Pool(pages),
            copy_page=self.copy_page,
            slots=Pool(slots) if slots else None,
            slot_bytes=1,
            max_snapshots=max_snapshots if slots else 0,
        )

    def copy_page(self, source, destination):
        self.pages[destination] = list(self.pages[source])

    def run(self, plan, draws):
        return self.start(plan)(draws)()

    def start(self, plan):
        self.on_plan(plan)
        if any(POISON_TOKEN in span.items for span in plan):
            raise DeviceFaultError("The toy model met its poison.")
        failing = self.short_of_memory and len(plan) > 1
        logits = [row for span in plan for row in self._compute(span, self.weights + failing)]
        if failing:
            self.short_of_memory = False
            raise DeviceFullError("The toy model ran out of memory.")

        def sample(draws):
            if not draws:
                return list
            picks = [_pick(row, draw) for row, draw in zip(logits, draws, strict=True)]
            self._last_picks = picks
            return lambda: picks

        return sample

    def _compute(self, span, weights):
        items = list(span.items)
        if span.pending is not None:
            items[-1] = self._last_picks[span.pending].token
        groups = [[self.pages[page] for page in table] for table in span.pages]
        for group, pages in enumerate(groups):
            page, offset = divmod(span.start - 1, PAGE_TOKENS)
            value = pages[page][offset] if span.start else 0
            seed = hash((group, weights))
            for position, item in enumerate(items, span.start):
                value = hash((value, item, seed))
                pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = value
        states = {}
        if self.storage.slots:
            state = 0 if span.state_read == NO_SLOT else self.states[span.state_read]
            for position, item in enumerate(items, span.start):
                state = states[position] = hash((state, item, weights))
            for length, slot in span.state_writes:
                self.states[slot] = states[length - 1]
        if not span.outputs:
            return []
        slots = [tuple(chain.from_iterable(pages)) for pages in groups]
        views = list(zip(slots, self.storage.windows, strict=True))
        return [
            hash((states.get(at, 0), *(row[first_visible(at, w) : at + 1] for row, w in views)))
            for at in span.outputs
        ]


def _pick(logits, draw):
    logprob = -(logits % 2**40) / 2**36
    if draw.given is not None:
        return SampledToken(draw.given, logprob, [])
    noise = draw.noise_key if draw.temperature else 0
    chosen = hash((logits, noise, tuple(draw.answer), tuple(draw.prompt)))
    answers = _ANSWERS
    if draw.allowed is not None:
        allowed = int(draw.allowed[0])
        answers = [token for token in _ANSWERS if allowed >> token & 1]
    return SampledToken(answers[chosen % len(answers)], logprob, [])
