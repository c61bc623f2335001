"""Bounds the memory of the request bodies that a router holds, over HTTP and gRPC together."""

from typing import Self

from instep_core.errors import OverloadedError
from instep_router.limits.pacing import SMALL_BODY_BYTES, PerLoop

MAX_BODY_BYTES = 256 * 2**20
BYTES_PER_VALUE = 48
"""What a number or a short string takes once it is parsed, with the lists that refer to it."""

_LARGE_BYTES = 2**20
_SHARE_OF_LARGE = 0.75

_CLAIMS: PerLoop[list[int]] = PerLoop(lambda: [0])


class BodyClaim:
    """One request's share of the memory for bodies, released when the `with` block ends.

    A small body is never refused, nor is a lone one, and large ones leave room for the others.
    """

    def __init__(self) -> None:
        self._total = _CLAIMS.get()
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def resize(self, size: int) -> None:
        size = size if size > SMALL_BODY_BYTES else 0
        others = self._total[0] - self._size
        limit = int(MAX_BODY_BYTES * (_SHARE_OF_LARGE if size > _LARGE_BYTES else 1))
        if size > self._size and others and others + size > limit:
            raise OverloadedError(
                f"The bodies of other requests take {others} bytes, this one would add {size}, "
                f"and the limit is {limit}. Try again shortly."
            )
        self._total[0], self._size = others + size, size
