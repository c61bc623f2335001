"""Once its cache is full, a worker keeps nothing of the requests that it has served."""

import random
from contextlib import closing

from instep_core.config import EngineConfig
from instep_core.messages import Cancel, Job
from instep_core.sampling import Sampling
from instep_workers.worker import Worker
from tests.support.leaks import live_blocks
from tests.support.models import save_random_model, save_small_tokenizer

AT_ONCE = 50


def serve(worker, chance, requests):
    """Each has its own id, and half their own salt. Some are cancelled, and links come and go."""
    for _ in range(requests // AT_ONCE):
        jobs = [
            Job(
                id=str(chance.random()),
                prompt=tuple(chance.choices(range(200), k=chance.randint(1, 20))),
                sampling=Sampling(seed=0, max_tokens=2),
                cache_salt=str(chance.random()) if index % 2 else "",
            )
            for index in range(AT_ONCE)
        ]
        link, waiting = worker.connect(), {job.id for job in jobs[5:]}
        worker.send(link, [*jobs, *(Cancel(job.id) for job in jobs[:5])])
        while waiting:
            for progress in worker.receive(link, 60).progress:
                assert not progress.error
                if progress.finish:
                    waiting.remove(progress.id)
        worker.disconnect(link)
    return live_blocks()


def test_a_workers_objects_level_off(tmp_path):
    model = save_random_model(tmp_path, vocab_size=256)
    save_small_tokenizer(model, 256)
    config = EngineConfig(model=str(model), threads=1, cache_tokens=1024, device="cpu")
    with closing(Worker(config, lease_seconds=3600)) as worker:
        chance = random.Random(0)
        warm = serve(worker, chance, 1000)
        later = serve(worker, chance, 3000)
    # One object kept for each request would add 3,000.
    assert later - warm < 1000
