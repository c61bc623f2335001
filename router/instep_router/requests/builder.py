"""Validates and tokenizes a request, and makes one job for each of its choices."""

from collections.abc import Sequence
from dataclasses import replace

from instep_core.errors import InvalidRequestError
from instep_core.messages import Job, WorkerInfo
from instep_core.sampling import Sampling
from instep_core.tokenization.reasoning import ReasoningCounter
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.access.request_context import RequestContext
from instep_router.config import MAX_CHOICES, MAX_REPLY_LOGPROBS
from instep_router.limits.validation import check_count
from instep_router.outputs.planner import OutputPlan, OutputPlanner
from instep_router.prompts.codec import PromptCodec
from instep_router.requests.choice import ChoiceState
from instep_router.requests.reasoning import reasoning_limit, reasoning_markers, thinking_budget
from instep_router.requests.resume import replay
from instep_router.requests.sampling import (
    answer_length,
    bad_word_tokens,
    check_salt,
    resolve_sampling,
)
from instep_router.types.output_spec import ToolUse
from instep_router.types.request import Chat, Prompt, Request, RequestOptions

# Replaying a token takes about as long as tokenizing this many characters.
_COST_OF_A_REPLAYED_TOKEN = 16
_COST_OF_A_WORD = 256


class ChoiceBuilder:
    """The input processor: turns a `Request` into `ChoiceState`s, or raises its refusal."""

    def __init__(
        self, codec: PromptCodec, planner: OutputPlanner, tokenizer: Tokenizer, defaults: Sampling
    ) -> None:
        self._tokenizer = tokenizer
        self._codec = codec
        self._planner = planner
        self._defaults = defaults

    async def build(
        self,
        id_: str,
        request: Request,
        workers: Sequence[WorkerInfo],
        context: RequestContext,
        adapter: str = "",
    ) -> list[ChoiceState]:
        options, resume = request.options, request.resume
        if resume and options.seed is None:
            raise InvalidRequestError(
                "seed is required with resume. Send the one that the stream's messages carry.",
                "seed",
            )
        max_context = min(worker.max_context for worker in workers)
        check_salt(options.cache_salt)
        cache_salt = context.caller.private_salt(options.cache_salt)
        sampling = resolve_sampling(options, self._defaults, workers[0].vocab_size)
        n = options.n or 1
        if not request.prompts:
            raise InvalidRequestError("prompt is empty; expected at least 1 token.", "prompt")
        check_count("prompt", len(request.prompts) * n, MAX_CHOICES, "choices (prompts times n)")
        encoded = await self._codec.encode_for_model(
            request.prompts, max_context, workers[0].vocab_size, options.add_special_tokens
        )
        tokenizer = self._tokenizer
        if words := options.bad_words:
            size = sum(_COST_OF_A_WORD + len(word) for word in words)
            runs = await self._codec.offload(size, lambda: bad_word_tokens(words, tokenizer))
            sampling = replace(sampling, bad_words=runs)

        choices: list[ChoiceState] = []
        # A completion's plan does not depend on its prompt, so one grammar serves them all.
        plain: OutputPlan | None = None
        for prompt, ready in zip(request.prompts, encoded, strict=True):
            tokens = ready.tokens
            length = answer_length(options, len(tokens), max_context, chat=ready.chat)
            continued = None
            if isinstance(prompt, Chat):
                continued = prompt.messages[-1] if prompt.continue_final_message else None
                plan = await self._planner.plan(
                    tokens,
                    tool_use=prompt.tool_use,
                    structure=options.structure,
                    continued=continued,
                )
            else:
                plan = plain = plain or await self._planner.plan((), structure=options.structure)
            limit, markers = reasoning_limit(prompt, options), reasoning_markers(plan)
            if limit is not None and plan is plain and plan.grammar is None:
                # Its text is not parsed, but it may hold a chat, as a context does.
                markers = reasoning_markers(await self._planner.plan(tokens, tool_use=ToolUse()))
            budget = thinking_budget(limit, markers, tokenizer)
            counter = ReasoningCounter(markers, tokenizer) if markers else None
            resolved = replace(
                sampling, max_tokens=length, grammar=plan.grammar, thinking_budget=budget
            )
            echo_text = await self._echo_text(prompt, tokens, options)
            for choice in range(n):
                job = Job(
                    id=f"{id_}-{len(choices)}",
                    prompt=tokens,
                    sampling=resolved,
                    choice=choice,
                    message_ends=ready.message_ends,
                    images=ready.images,
                    cache_salt=cache_salt,
                    shares_answers=bool(options.cache_salt),
                    priority=context.caller.terms.priority(options.priority),
                    tenant=context.caller.tenant,
                    request_id=context.request_id,
                    adapter=adapter,
                )
                processor = plan.processor(
                    stop=options.stop,
                    # A new message is a text of its own; any other answer continues its prompt.
                    prompt=() if ready.chat and not continued else tokens,
                    include_stop=options.include_stop_str_in_output,
                    skip_special=options.skip_special_tokens,
                    min_tokens=options.min_tokens,
                )
                rule = request.stop_rule() if request.stop_rule else None
                choices.append(ChoiceState(len(choices), job, processor, echo_text, rule, counter))
        scores = sum(_max_logprobs(choice.job) for choice in choices)
        check_count(
            options.field_name("logprobs") if options.logprobs is not None else "prompt_logprobs",
            scores,
            MAX_REPLY_LOGPROBS,
            "possible scores in this reply",
        )
        if resume:
            size = sum(len(tokens) for _, tokens in resume.choices) * _COST_OF_A_REPLAYED_TOKEN
            await self._codec.offload(size, lambda: replay(resume, choices, workers[0].vocab_size))
        return choices

    async def _echo_text(
        self, prompt: Prompt, tokens: Sequence[int], options: RequestOptions
    ) -> str | None:
        """None if the reply does not have the prompt, and empty if it has only its scores."""
        if not options.echo:
            return None if options.prompt_logprobs is None else ""
        if isinstance(prompt, str):
            return prompt
        return await self._codec.decode(tokens, skip_special=False)


def _max_logprobs(job: Job) -> int:
    sampling = job.sampling
    answer = 0 if sampling.logprobs is None else sampling.max_tokens * (sampling.logprobs + 1)
    scored = len(job.prompt) if sampling.score_prompt else 0
    return answer + scored * (sampling.prompt_alternatives + 1)
