"""The main module of a rank that `parallel.spawn` starts. Its arguments come on standard input."""

import os
import pickle
import sys
import threading

from instep_core.errors import InstepError
from instep_workers.parallel.rendezvous import LOOPBACK


def _leave_with_parent() -> None:
    """Standard input closes when the parent ends, even if it is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _main() -> None:
    config, rank, address = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    # Imported late, so that a rank leaves with its parent even during these slow imports.
    import torch

    from instep_workers.startup.build import follow

    if config.device == "cuda":
        torch.cuda.set_device(rank)
    try:
        follow(config, rank, address, LOOPBACK)
    except InstepError:
        sys.exit(1)  # Rank 0 reports it.


if __name__ == "__main__":
    _main()
