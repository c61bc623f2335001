"""When a request reached each of its stages, and on which workers. Times are monotonic."""

from dataclasses import dataclass, field

_MAX_MOVES = 128


@dataclass(frozen=True, slots=True)
class Move:
    """One failover of one choice, from the worker `source` to `target`."""

    at: float
    choice: int
    source: str
    target: str


@dataclass(slots=True)
class Timeline:
    admitted: float
    queue_seconds: float = 0.0
    first_progress: float | None = None
    ended: float | None = None
    workers: dict[int, str] = field(default_factory=dict)
    """Where each choice was last sent."""
    moves: list[Move] = field(default_factory=list)

    def place(self, at: float, choice: int, worker_id: str) -> Move | None:
        source, self.workers[choice] = self.workers.get(choice), worker_id
        if source is None:
            return None
        move = Move(at, choice, source, worker_id)
        if len(self.moves) < _MAX_MOVES:
            self.moves.append(move)
        return move

    def stages(self, now: float) -> list[tuple[str, float, float]]:
        """Each one's name, start and end, for the first choice that began."""
        ended = now if self.ended is None else self.ended
        if self.first_progress is None:
            return [("queue", self.admitted, ended)]
        computing = min(self.admitted + self.queue_seconds, self.first_progress)
        return [
            ("queue", self.admitted, computing),
            ("prompt", computing, self.first_progress),
            ("generation", self.first_progress, ended),
        ]
