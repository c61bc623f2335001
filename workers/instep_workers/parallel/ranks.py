"""What start-up needs of a worker's ranks. All take the same steps, and so does one alone."""

from typing import TypeVar

from instep_workers.parallel.share import Share

_T = TypeVar("_T")


class Ranks:
    share = Share()
    hosts: tuple[str, ...] = ("",)
    """Each rank's address."""
    rank = 0

    @property
    def on_host(self) -> int:
        """How many of them this machine has."""
        return self.hosts.count(self.hosts[self.rank])

    def compare(self, value: _T) -> list[_T]:
        """Waits until every rank has given a value, and returns them in the ranks' order."""
        return [value]

    def compare_on_host(self, value: _T) -> list[_T]:
        values = zip(self.hosts, self.compare(value), strict=True)
        return [theirs for host, theirs in values if host == self.hosts[self.rank]]


ALONE = Ranks()
