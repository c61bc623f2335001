"""`python -m tests.simulator SEED` replays one seed; `FIRST COUNT` runs many."""

import argparse
import gc
import sys
import tempfile
import time
from collections import Counter

from tests.simulator.model import save_model_files
from tests.simulator.scenario import run_seed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    arguments = parser.parse_args()
    happened, failures = Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        files = save_model_files(folder)
        # A seed's garbage is cheapest to collect at once, and without walking torch's objects.
        gc.freeze()
        gc.disable()
        for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
            try:
                happened += run_seed(seed, files)
            except AssertionError as error:
                if arguments.count == 1:
                    raise
                failures += 1
                print(error, flush=True)
            gc.collect(0 if done % 500 else 2)
            if done % 500 == 0:
                print(f"{done} seeds done in {time.process_time():.0f} s of CPU", flush=True)
    print(f"{arguments.count} seeds, {failures} failed.")
    for event, times in sorted(happened.items()):
        print(f"{times:>10} {event}")
    return 1 if failures else 0


sys.exit(main())
