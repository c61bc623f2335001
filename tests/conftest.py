import re
import signal
from pathlib import Path

GPU_TESTS = Path(__file__).with_name("gpu")
# `make test-clients` runs them, in an environment of their own.
collect_ignore = ["clients"]


def pytest_configure():
    # A run in the background would hand an ignored Ctrl-C down to every process that it starts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """The GPU tests cannot be imported without Triton, which only `make test-triton` installs."""
    markers = config.getoption("markexpr")
    if collection_path == GPU_TESTS and markers and not re.search("(?<!not )triton", markers):
        return True
    return None
