"""What a context holds. Every change makes a new value, so a refused one leaves nothing behind."""

from dataclasses import dataclass, replace

from instep_core.errors import InvalidRequestError
from instep_core.messages import ImageSpan
from instep_router.types.request import Encoded

OPENING = "opening"
"""The role of the generation prompt: the tokens that open the assistant's turn."""
CUT = "cut"
"""The role of messages whose end was truncated."""


@dataclass(frozen=True, slots=True)
class TurnSpan:
    """Tokens that the chat template wrote, and the role of the last message among them."""

    start: int
    end: int
    role: str

    def truncated(self, length: int) -> "TurnSpan":
        if self.end <= length:
            return self
        return TurnSpan(self.start, length, OPENING if self.role == OPENING else CUT)


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredContext:
    """A context's tokens, with the images and chat turns among them."""

    tokens: tuple[int, ...] = ()
    message_ends: tuple[int, ...] = ()
    images: tuple[ImageSpan, ...] = ()
    turns: tuple[TurnSpan, ...] = ()
    cache_salt: str = ""
    model: str = ""
    """The served model whose tokens these are. Empty means the server's first."""
    adapter: str = ""
    """The adapter of that model which answers, if the context was created for one."""

    @property
    def length(self) -> int:
        return len(self.tokens)

    def prompt(self) -> Encoded:
        return Encoded(self.tokens, self.message_ends, self.images, chat=bool(self.turns))

    def extended(self, more: Encoded, skip: int = 0) -> "StoredContext":
        """Adds what follows the first `skip` tokens of `more`."""
        shift = self.length - skip
        ends = sorted({end + shift for end in more.message_ends if end > skip})
        images = (replace(image, start=image.start + shift) for image in more.images)
        return replace(
            self,
            tokens=self.tokens + more.tokens[skip:],
            message_ends=(*self.message_ends, *ends),
            images=(*self.images, *images),
        )

    def truncated(self, length: int) -> "StoredContext":
        if not 0 <= length <= self.length:
            raise InvalidRequestError(
                f"length is {length}, but the context holds {self.length} tokens; "
                f"expected a value from 0 to {self.length}.",
                "length",
            )
        for image in self.images:
            if image.start < length < image.start + image.length:
                raise InvalidRequestError(
                    f"length is {length}, which is inside an image. Truncate to {image.start} "
                    f"to drop the image, or to {image.start + image.length} to keep it.",
                    "length",
                )
        return replace(
            self,
            tokens=self.tokens[:length],
            message_ends=tuple(end for end in self.message_ends if end <= length),
            images=tuple(image for image in self.images if image.start < length),
            turns=tuple(turn.truncated(length) for turn in self.turns if turn.start < length),
        )
