"""Several ranks: their collectives, and a whole engine's bits. On a CPU, Gloo stands for NCCL."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from instep_core.config import Device, EngineConfig
from instep_core.kv_messages import Peer
from instep_kernels.ops import Backend
from instep_workers.check.case import SkipError, require
from instep_workers.check.child import Child
from instep_workers.check.collectives import try_collectives
from instep_workers.check.driver import SAMPLED, Driver, DriverPeers
from instep_workers.check.models.text import random_prompt, save_model
from instep_workers.hardware import devices
from instep_workers.parallel.communicator import serve_store
from instep_workers.parallel.rendezvous import LOOPBACK
from instep_workers.startup.build import start_engine

_CPU_RANKS = 2


def check_collectives(backend: Backend) -> str:
    """A process for each GPU, which sees only its own, as under Ray."""
    on_gpu = devices.on_gpu(backend)
    size = devices.gpu_count() if on_gpu else _CPU_RANKS
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # In falling order, which brings out a gather that follows the GPUs' order and not the ranks'.
    gpus = (visible.split(",") if visible else list(map(str, range(size))))[:size][::-1]
    store = serve_store(LOOPBACK)
    with ExitStack() as stack:
        waiting = {}
        for rank in range(size):
            own = {"CUDA_VISIBLE_DEVICES": gpus[rank]} if on_gpu else {}
            child = stack.enter_context(closing(Child(own)))
            child.start(partial(try_collectives, store.port, rank, size, on_gpu))
            waiting[child.connection] = child
        # In the order that they end, since the others would wait for one that has failed.
        while waiting:
            ready = wait(list(waiting))
            waiting.pop(next(each for each in waiting if each in ready)).result(0)
    if not on_gpu:
        return f"{size} ranks gathered in order, and handed on between stages"
    if size == 1:
        return "one rank gathered, captured, replayed and aborted; a second GPU would try the links"
    return f"{size} ranks gathered in order, captured, replayed, handed on, and aborted a wait"


def check_layout(backend: Backend, layout: str, folder: Path, family: str = "llama") -> str:
    device: Device = "cuda" if devices.on_gpu(backend) else "cpu"
    if device == "cuda" and devices.gpu_count() < 2:
        raise SkipError("it needs two GPUs")
    config = EngineConfig(
        model=str(save_model(folder, family)),
        device=device,
        dtype="bfloat16",
        threads=1,
        cache_tokens=256,
        max_context=64,
        step_tokens=16,
        max_running=2,
        kv_load="always",
    )
    prompts = [random_prompt(length, length) for length in (21, 3)]
    sampling, peers = replace(SAMPLED, max_tokens=8), DriverPeers()
    with ExitStack() as stack:
        for name, settings in (("one", config), ("two", replace(config, **{layout: 2}))):  # type: ignore[arg-type]
            engine = stack.enter_context(closing(start_engine(settings, backend, peers=peers)[0]))
            peers.drivers[name] = Driver(engine)
        one, two = peers.drivers.values()
        found = [[a.bits for a in driver.generate_all(prompts, sampling)] for driver in (one, two)]
        require(found[0] == found[1], "two ranks gave other bits than one")
        for name, taker in (("one", two), ("two", one)):
            peers.drivers[name].generate(prompts[0], sampling, cache_salt=name)
            answer = taker.generate(prompts[0], sampling, cache_salt=name, peer=Peer(name))
            require(answer.cached == len(prompts[0]) - 1, f"no pages came from {name} rank(s)")
            require(answer.bits == found[0][0], f"pages from {name} rank(s) gave other bits")
    return "two ranks give the bits of one, and each takes the other's pages"
