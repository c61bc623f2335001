"""Validates and tokenizes a request, and makes one job for each of its choices."""

from collections.abc import Sequence
from dataclasses import replace

from instep_core.errors import InvalidRequestError
from instep_core.messages import Job, Sampling, WorkerInfo
from instep_router.access.request_context import RequestContext
from instep_router.config import MAX_CHOICES, MAX_REPLY_LOGPROBS
from instep_router.limits.validation import check_count
from instep_router.outputs.planner import OutputPlan, OutputPlanner
from instep_router.prompts.codec import PromptCodec
from instep_router.requests.choice import ChoiceState
from instep_router.requests.resume import replay
from instep_router.requests.sampling import answer_length, check_salt, resolve_sampling
from instep_router.types.request import Chat, Request

# Replaying a token takes about as long as tokenizing this many characters.
_COST_OF_A_REPLAYED_TOKEN = 16


class ChoiceBuilder:
    """The input processor: turns a `Request` into `ChoiceState`s, or raises its refusal."""

    def __init__(self, codec: PromptCodec, planner: OutputPlanner, defaults: Sampling) -> None:
        self._codec = codec
        self._planner = planner
        self._defaults = defaults

    async def build(
        self, id_: str, request: Request, workers: Sequence[WorkerInfo], context: RequestContext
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
            request.prompts, max_context, workers[0].vocab_size
        )

        choices: list[ChoiceState] = []
        # A completion's plan does not depend on its prompt, so one grammar serves them all.
        plain: OutputPlan | None = None
        for prompt, ready in zip(request.prompts, encoded, strict=True):
            tokens = ready.tokens
            length = answer_length(options, len(tokens), max_context, chat=ready.chat)
            if isinstance(prompt, Chat):
                plan = await self._planner.plan(
                    tokens, tool_use=prompt.tool_use, structure=options.structure
                )
            else:
                plan = plain = plain or await self._planner.plan((), structure=options.structure)
            echo_text = None
            if options.echo and isinstance(prompt, str):
                echo_text = prompt
            elif options.echo:
                echo_text = await self._codec.decode(tokens, skip_special=False)
            for choice in range(n):
                job = Job(
                    id=f"{id_}-{len(choices)}",
                    prompt=tokens,
                    sampling=replace(sampling, max_tokens=length, grammar=plan.grammar),
                    choice=choice,
                    message_ends=ready.message_ends,
                    images=ready.images,
                    cache_salt=cache_salt,
                    priority=options.priority,
                    request_id=context.request_id,
                )
                # A chat's answer is a text of its own; a completion continues its prompt.
                processor = plan.processor(stop=options.stop, prompt=() if ready.chat else tokens)
                rule = request.stop_rule() if request.stop_rule else None
                choices.append(ChoiceState(len(choices), job, processor, echo_text, rule))
        scores = sum(_max_logprobs(choice.job) for choice in choices)
        check_count(
            options.field_name("logprobs"),
            scores,
            MAX_REPLY_LOGPROBS,
            "possible scores in this reply",
        )
        if resume:
            size = sum(len(tokens) for _, tokens in resume.choices) * _COST_OF_A_REPLAYED_TOKEN
            await self._codec.offload(size, lambda: replay(resume, choices, workers[0].vocab_size))
        return choices


def _max_logprobs(job: Job) -> int:
    sampling = job.sampling
    if sampling.logprobs is None:
        return 0
    scored_tokens = sampling.max_tokens + (len(job.prompt) if sampling.score_prompt else 0)
    return scored_tokens * (sampling.logprobs + 1)
