"""A batch that mixes the base model and several LoRA adapters gives each lone run's bits."""

from pathlib import Path
from typing import Any

import torch

from instep_core.checkpoint.adapter_files import read_adapter
from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_kernels.ops import Backend
from instep_workers.check.case import require
from instep_workers.check.driver import JobOutput
from instep_workers.check.exactness import (
    Engines,
    Request,
    check_distance,
    check_drafts,
    one_by_one,
    run_every_way,
    together,
    usual_requests,
)
from instep_workers.check.models.adapters import USUAL_MODULES, write_adapter
from instep_workers.check.models.pairs import PAIRS
from instep_workers.check.models.text import save_model

_KINDS: tuple[dict[str, Any], ...] = (
    {"rank": 4, "modules": f"{USUAL_MODULES}|model.embed_tokens|lm_head"},
    {"rank": 20, "dtype": torch.bfloat16},
    {"rank": 8, "dora": True},
)


def check_adapters(backend: Backend, family: str, folder: Path, **precision: Any) -> str:
    model = save_model(folder / "model", family)
    config = EngineConfig(model=str(model), **precision or {"dtype": "bfloat16"})
    engines, requests = Engines(backend, config), mixed_requests(model, folder)
    expected = _lone_answers(engines, requests)
    run_every_way(engines, requests, expected)

    roomy = engines.start()
    together(roomy, requests)
    tight = engines.start(lora_memory=roomy.engine.load().adapter_bytes - 1)
    answers = [answer.bits for answer in together(tight, requests)]
    require(answers == [x.bits for x in expected], "answers had other bits in little memory")
    require(tight.engine.load().adapter_evictions_total, "no adapter was evicted")
    return f"equal bits, and {check_distance(config, requests[0], expected[0])}"


def check_with_drafter(backend: Backend, pair: str, folder: Path) -> str:
    target, draft = PAIRS[pair](folder)
    config = EngineConfig(model=str(target), dtype="bfloat16", draft=str(draft), draft_tokens=3)
    engines, requests = Engines(backend, config), mixed_requests(target, folder)
    return check_drafts(engines, requests, _lone_answers(engines, requests))


def mixed_requests(model: Path, folder: Path) -> list[Request]:
    """The first three have one prompt, with two adapters and with none."""
    files = resolve_model(str(model))
    first, second, third = (
        read_adapter(str(write_adapter(model, folder / f"adapter{seed}", seed, **kind)), files)
        for seed, kind in enumerate(_KINDS)
    )
    long, *short = usual_requests(None)
    requests = [long, long, long, *short[:3]]
    adapters = (first, second, None, third, first, None)
    return [x._replace(adapter=adapter) for x, adapter in zip(requests, adapters, strict=True)]


def _lone_answers(engines: Engines, requests: list[Request]) -> list[JobOutput]:
    answers = one_by_one(engines.start(drafting=False), requests)
    require(not any(x.cached for x in answers[:3]), "adapters shared a prompt's pages")
    require(len({repr(x.bits) for x in answers[:3]}) == 3, "an adapter changed nothing")
    return answers
