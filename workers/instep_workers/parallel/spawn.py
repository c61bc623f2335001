"""Starts a worker's other ranks on this machine, where no cluster does."""

import os
import pickle
import subprocess
import sys

from instep_core.config import EngineConfig
from instep_core.errors import DeviceFaultError

_EXIT_SECONDS = 5.0


class LocalRanks:
    """The child processes of ranks 1 and up."""

    def __init__(self, config: EngineConfig, address: str, main_module: str) -> None:
        # Unlike multiprocessing, this never runs the caller's script again.
        command = [sys.executable, "-P", "-m", main_module]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, config.ranks):
            # In a session of its own, so that Ctrl-C is for the caller to answer.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, start_new_session=True, bufsize=0
            )
            assert process.stdin is not None
            process.stdin.write(pickle.dumps((config, rank, address)))
            self.processes.append(process)

    def check(self) -> None:
        for rank, process in enumerate(self.processes, 1):
            if (status := process.poll()) is not None:
                raise DeviceFaultError(f"Rank {rank} ended with status {status} before it joined.")

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def stop(self) -> None:
        for process in self.processes:
            assert process.stdin is not None
            process.stdin.close()
        for process in self.processes:
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
