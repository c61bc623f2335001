"""The collectives that start-up uses, so that one rank and many run the same code."""

from typing import TypeVar

from instep_workers.sharding.shard import Shard

_T = TypeVar("_T")


class Ranks:
    """One rank's view of its worker's ranks. This base class is a worker of a single rank."""

    shard = Shard()
    hosts: tuple[str, ...] = ("",)
    """Each rank's address."""
    rank = 0

    @property
    def on_host(self) -> int:
        """How many of them this machine has."""
        return self.hosts.count(self.hosts[self.rank])

    def all_gather_object(self, value: _T) -> list[_T]:
        """Waits until every rank has given a value, and returns them in the ranks' order."""
        return [value]

    def all_gather_on_host(self, value: _T) -> list[_T]:
        values = zip(self.hosts, self.all_gather_object(value), strict=True)
        return [theirs for host, theirs in values if host == self.hosts[self.rank]]


ALONE = Ranks()
