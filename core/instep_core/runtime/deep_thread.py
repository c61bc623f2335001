"""A thread for native code that recurses as deep as its input is long."""

import threading
from concurrent.futures import ThreadPoolExecutor

# Address space only: pages are not backed until they are touched.
_STACK_BYTES = 512 * 1024 * 1024
_lock = threading.Lock()


def deep_thread(name: str) -> ThreadPoolExecutor:
    """An executor with one huge stack. llguidance overflows the usual one on long rule chains."""
    executor = ThreadPoolExecutor(1, name)
    with _lock:  # The size is a setting of the whole process.
        usual = threading.stack_size(_STACK_BYTES)
        try:
            executor.submit(int)  # The first task starts the thread.
        finally:
            threading.stack_size(usual)
    return executor
