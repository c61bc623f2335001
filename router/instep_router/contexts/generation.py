"""Generating on a context."""

from collections.abc import Awaitable, Callable
from typing import Self

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.contexts.context import StoredContext
from instep_router.requests.generation import Generation
from instep_router.types.events import Delta
from instep_router.types.request import Encoded


class ContextGeneration:
    """A generation that appends its tokens to a context.

    Read it as a `Generation`. Its end is seen only once the context has been stored.
    """

    def __init__(
        self,
        generation: Generation,
        tokenizer: Tokenizer,
        context: StoredContext,
        save: Callable[[StoredContext], Awaitable[None]],
    ) -> None:
        self.generation = generation
        self.tokenizer = tokenizer
        self.context = context
        """The context as it was last stored."""
        self._save = save
        self._unsaved: list[int] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        return await self._take(await anext(self.generation))

    async def collect(self) -> list[Delta]:
        return await self._take(await self.generation.collect())

    async def keep_read_tokens(self) -> None:
        await self._keep(tuple(self._unsaved))

    async def _take(self, deltas: list[Delta]) -> list[Delta]:
        [delta] = deltas
        if delta.finish:
            await self._keep((*self._unsaved, *delta.tokens))
        else:
            self._unsaved += delta.tokens
        return deltas

    async def _keep(self, tokens: tuple[int, ...]) -> None:
        if tokens:
            longer = self.context.extended(Encoded(tokens))
            await self._save(longer)
            self.context, self._unsaved = longer, []
