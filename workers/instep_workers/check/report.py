"""Prints each check's result as it ends."""

from collections.abc import Callable

from instep_core.errors import DeviceFaultError


class CheckError(Exception):
    """What a check found, in words for the operator."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


class CheckReport:
    """Runs checks, prints their results and counts the failures."""

    def __init__(self) -> None:
        self.passed = 0
        self.failed: list[str] = []

    def heading(self, text: str) -> None:
        print(f"\n{text}", flush=True)

    def note(self, text: str) -> None:
        print(f"        {text}", flush=True)

    def check(self, name: str, run: Callable[[], str]) -> None:
        """`run` says what it saw, or raises."""
        try:
            seen = run()
        except Exception as error:
            self.failed.append(name)
            kind = "" if isinstance(error, CheckError) else f"{type(error).__name__}: "
            print(f"FAILED  {name}: {kind}{' '.join(str(error).split())}", flush=True)
            if isinstance(error, DeviceFaultError):
                # After a fault, CUDA fails every later call.
                raise
        else:
            self.passed += 1
            print(f"ok      {name}: {seen}", flush=True)

    def conclude(self) -> bool:
        total = self.passed + len(self.failed)
        if self.failed:
            print(f"\n{len(self.failed)} of {total} checks failed: {'; '.join(self.failed)}")
        else:
            print(f"\nAll {total} checks passed.")
        return not self.failed
