"""Turns a gap into a request for the router, the same for every frontend."""

from collections.abc import Mapping
from dataclasses import replace

from instep_core.errors import ContextLengthError, InvalidRequestError
from instep_router.infill.prompt import Gap, InfillPromptBuilder
from instep_router.infill.tokens import find_infill_tokens
from instep_router.limits.validation import check_count
from instep_router.requests.sampling import DEFAULT_COMPLETION_TOKENS
from instep_router.router import Router
from instep_router.types.request import Prompt, Request, RequestOptions

MAX_FILES = 1024
DEFAULT_INFILL_TOKENS = 128
_MAX_RESERVED_TOKENS = 256
_SIZE_PER_FILE = 64


class Infill:
    """The fill-in-the-middle API.

    Building one reads the whole vocabulary, so it blocks.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        tokens = find_infill_tokens(router.tokenizer)
        self._builder = InfillPromptBuilder(router.tokenizer, tokens) if tokens else None

    async def prepare(
        self, gap: Gap, options: RequestOptions, model: str = ""
    ) -> tuple[Request, bool]:
        """The request, and whether the gap's surroundings were cut to fit."""
        self._router.model(model)
        builder = self._require_builder()
        check_count("files", len(gap.files), MAX_FILES)
        max_context = self.max_context()
        wanted = DEFAULT_INFILL_TOKENS if options.max_tokens is None else options.max_tokens
        if wanted == -1:
            wanted = max_context
        reserved = min(max(wanted, 0), _MAX_RESERVED_TOKENS, max_context // 4)
        window = min(self._router.config.infill_window or max_context, max_context - reserved)
        size = gap.characters + _SIZE_PER_FILE * len(gap.files)
        prompt, truncated = await self._router.codec.offload(
            size, lambda: builder.build(gap, window)
        )
        options = replace(options, max_tokens=min(wanted, max_context - len(prompt.tokens)))
        if not options.ignore_eos:
            endings = (*options.stop_token_ids, *builder.tokens.endings)
            options = replace(options, stop_token_ids=endings)
        return Request(prompts=(prompt,), options=options, model=model), truncated

    async def with_suffix(self, request: Request, suffix: str) -> Request:
        """A completion's reply cannot report a cut, so what does not fit is refused."""
        self._require_builder("suffix")
        options = request.options
        if options.echo:
            raise InvalidRequestError("echo cannot be used with suffix. Remove one.", "echo")
        if options.max_tokens is None:
            options = replace(options, max_tokens=DEFAULT_COMPLETION_TOKENS)
        await self._router.codec.refuse_overlong(suffix, self.max_context(), "suffix")
        prompts: list[Prompt] = []
        for prefix in request.prompts:
            if not isinstance(prefix, str):
                raise InvalidRequestError(
                    "prompt is token ids; expected text, since suffix is set.", "prompt"
                )
            await self._router.codec.refuse_overlong(prefix, self.max_context(), "prompt")
            gap = Gap(prefix=prefix, suffix=suffix)
            filled, truncated = await self.prepare(gap, options, request.model)
            if truncated:
                limit = self._router.config.infill_window or self.max_context()
                raise ContextLengthError(
                    f"The prompt and the suffix do not fit the infill window of {limit} tokens "
                    "with room for the answer. Shorten them, or send them to /infill, which cuts "
                    "them to fit.",
                    "suffix",
                )
            prompts += filled.prompts
            request = replace(
                request, options=replace(filled.options, max_tokens=options.max_tokens)
            )
        return replace(request, prompts=tuple(prompts))

    def max_context(self) -> int:
        return min(worker.max_context for worker in self._router.require_serving())

    def _require_builder(self, field: str | None = None) -> InfillPromptBuilder:
        self._router.require_task("generate")
        if self._builder is None:
            raise InvalidRequestError(
                f"The model {self._router.config.model_name!r} has no infill tokens, such as "
                "<|fim_prefix|>, <|fim_suffix|> and <|fim_middle|>, so it cannot fill a gap "
                "before a suffix. Serve a model trained for infill, such as Qwen2.5-Coder.",
                field,
            )
        return self._builder


Infills = Mapping[Router, Infill]
"""Each model's own."""
