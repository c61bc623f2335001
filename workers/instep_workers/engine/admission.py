"""Refuses jobs that a worker cannot run, whatever the router has checked."""

from dataclasses import dataclass

from instep_core.errors import ContextLengthError, InvalidRequestError
from instep_core.messages import Job
from instep_workers.kv_cache.storage import Storage, peak_pages


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The sizes that an engine was built for."""

    vocab_size: int
    max_context: int
    step_tokens: int
    max_running: int


def check_job(job: Job, limits: Limits, storage: Storage, *, sees_images: bool) -> None:
    if job.pack:
        raise InvalidRequestError("This model generates text; it is no embedder or reranker.")
    if not job.prompt:
        raise InvalidRequestError("The prompt is empty; expected at least one token.", "prompt")
    length = len(job.prompt) + len(job.generated)
    if length + (job.sampling.max_tokens > len(job.generated)) > limits.max_context:
        raise ContextLengthError(
            f"The prompt has {length} tokens, which leaves no room for an answer in a context of "
            f"{limits.max_context}. Shorten the prompt.",
            "prompt",
        )
    biased = [token for token, _ in job.sampling.logit_bias]
    for name, tokens in (("prompt", (*job.prompt, *job.generated)), ("logit_bias", biased)):
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < limits.vocab_size:
                raise InvalidRequestError(
                    f"{name} has the token id {token}; expected 0 to {limits.vocab_size - 1}.", name
                )
    if job.images:
        if not sees_images:
            raise InvalidRequestError("The request has an image, but the model reads only text.")
        _check_images(job, limits, storage)


def _check_images(job: Job, limits: Limits, storage: Storage) -> None:
    end = 0
    for number, image in enumerate(job.images, 1):
        if not end <= image.start < image.start + image.length <= len(job.prompt):
            raise InvalidRequestError(f"Image {number} is out of order, or outside the prompt.")
        end = image.start + image.length
    # An image may run whole, and sliding layers then hold more pages than the context allows for.
    longest_step = max(limits.step_tokens, *(image.length for image in job.images))
    final_length = min(len(job.prompt) + job.sampling.max_tokens, limits.max_context)
    needed = peak_pages(storage.windows, final_length, longest_step) + len(storage.windows)
    if needed > storage.pages.size:
        raise ContextLengthError(
            f"With its images, the request needs {needed} cache pages, and there are "
            f"{storage.pages.size}. Lower max_tokens, or start the server with more --cache-tokens."
        )
