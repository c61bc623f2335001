"""What can be appended to a context."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from instep_core.errors import ContextLengthError, InvalidRequestError
from instep_router.contexts.context import StoredContext
from instep_router.contexts.conversation import append_messages
from instep_router.limits.validation import check_text, check_token_ids
from instep_router.prompts.continuation import encode_continuation
from instep_router.router import Router
from instep_router.types.messages import Message, Tool
from instep_router.types.output_spec import ToolUse
from instep_router.types.request import Chat, Encoded

_KINDS = ("text", "tokens", "messages", "images")


@dataclass(frozen=True, slots=True, kw_only=True)
class Contents:
    """One of `text`, `tokens`, `messages` and `images`. Nothing in it has been checked yet."""

    text: str = ""
    tokens: tuple[int, ...] = ()
    messages: tuple[Message, ...] = ()
    images: tuple[str | bytes, ...] = ()
    """URLs or the bytes of files."""
    parse_special: bool = True
    tools: tuple[Tool, ...] = ()
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    """None opens the assistant's turn after a message from the user or a tool."""
    reasoning_effort: str | None = None

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in _KINDS if getattr(self, kind)]


async def append_contents(
    router: Router, context: StoredContext, contents: Contents
) -> StoredContext:
    for_template = {
        "tools": contents.tools,
        "chat_template_kwargs": contents.template_kwargs,
        "reasoning_effort": contents.reasoning_effort,
    }
    for name, value in for_template.items():
        if value and not contents.messages:
            raise InvalidRequestError(f"{name} needs messages. Send them together.", name)
    if not (kinds := contents.kinds):
        raise InvalidRequestError(
            "The append is empty; expected one of text, tokens, messages and images."
        )
    if len(kinds) > 1:
        raise InvalidRequestError(
            f"The append has {' and '.join(kinds)}; expected only one, since their order would "
            "be unclear. Append them one after another.",
            kinds[1],
        )
    workers = router.require_serving()
    limit = min(worker.max_context for worker in workers)
    if contents.messages:
        opens = contents.add_generation_prompt
        if opens is None:
            opens = contents.messages[-1].role in ("user", "tool")
        chat = Chat(
            contents.messages,
            opens,
            ToolUse(contents.tools),
            contents.template_kwargs,
            reasoning_effort=contents.reasoning_effort,
        )
        await router.codec.refuse_overlong(chat, limit)
        longer = await append_messages(router, context, chat)
    elif contents.images:
        longer = context.extended(await router.codec.encode_images(contents.images))
    elif contents.text:
        await router.codec.refuse_overlong(contents.text, limit, "text")
        longer = context.extended(await _encode_text(router, contents, first=not context.tokens))
    else:
        await router.codec.refuse_overlong(contents.tokens, limit, "tokens")
        check_token_ids("tokens", contents.tokens, workers[0].vocab_size)
        longer = context.extended(Encoded(contents.tokens))

    if longer.length > limit:
        raise ContextLengthError(
            f"The context holds {context.length} tokens, and would hold {longer.length} with "
            f"the {kinds[0]}; the model's limit is {limit}. Append less, or truncate first.",
            kinds[0],
        )
    return longer


async def _encode_text(router: Router, contents: Contents, *, first: bool) -> Encoded:
    text, parse_special = contents.text, contents.parse_special

    def encode() -> list[int]:
        check_text("text", text)
        if first:
            return router.tokenizer.encode(text, parse_special=parse_special)
        return encode_continuation(router.tokenizer, text, parse_special=parse_special)

    return Encoded(tuple(await router.codec.offload(len(text), encode)))
