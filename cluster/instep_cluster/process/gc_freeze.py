"""Keeps Python's garbage collector away from what lasts as long as an actor's process.

Torch and transformers bring 300,000 objects. Each full collection would walk them all, and stop
every stream for a quarter of a second.
"""

import contextlib
import ctypes
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Imports leave next to no garbage, and looking for it takes a quarter of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def settle() -> None:
    """Once start-up is over, freezes its objects and gives freed memory back to the system."""
    gc.collect()
    gc.freeze()
    # glibc keeps freed memory that lies between live blocks, as after parsing a tokenizer.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
