"""Another process's rank reports its own GPU through rank 0."""

from contextlib import closing
from functools import partial

from instep_core.config import EngineConfig
from instep_workers.hardware.gpu_monitor import GpuReadings
from instep_workers.parallel.rendezvous import Rendezvous
from instep_workers.startup.build import start_engine
from tests.support import nvml
from tests.support.server import eventually


def test_rank_0_has_the_reading_of_every_rank(groups, llama, tmp_path, monkeypatch):
    library = nvml.compile_stand_in(tmp_path)
    nvml.StandIn(library, ordinal=0, patch=monkeypatch.setattr)
    config = EngineConfig(model=str(llama), threads=1, cache_tokens=256, pipeline_parallel=2)
    rendezvous = Rendezvous()
    groups.follow(config, 1, rendezvous.address, backend=partial(nvml.watched_backend, library, 1))
    with closing(GpuReadings()) as gpus:
        engine, _ = start_engine(config, rendezvous=rendezvous, gpus=gpus)
        with closing(engine):
            eventually(lambda: [gpu.uuid for gpu in gpus.current()] == [nvml.SECOND, nvml.FIRST])
            assert [(g.rank, g.temperature_celsius) for g in gpus.current()] == [(0, 62), (1, 61)]
    gpus.monitor.thread.join()
