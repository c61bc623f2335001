"""Lets a stream go on from the tokens that its caller has, which another router sent."""

import hashlib
from array import array
from collections.abc import Sequence

from instep_core.errors import ConflictError, InvalidRequestError
from instep_core.messages import Job
from instep_router.limits.validation import check_token_ids
from instep_router.requests.choice import ChoiceState
from instep_router.types.request import Resume


def prompt_digest(job: Job) -> str:
    digest = hashlib.sha256(array("I", job.prompt))
    for image in job.images:
        digest.update(image.digest)
    return digest.hexdigest()[:16]


def replay(resume: Resume, choices: Sequence[ChoiceState], vocab_size: int) -> None:
    """Brings each choice to where the caller left it."""
    if resume.prompt_digest not in ("", prompt_digest(choices[0].job)):
        raise ConflictError(
            "The prompt is not the one that the stream began with: the request, the chat template, "
            "the date in it or an image has changed. Start the stream again.",
            "resume.prompt_digest",
        )
    unseen = set(range(len(choices)))
    for at, (index, tokens) in enumerate(resume.choices):
        field = f"resume.choices[{at}]"
        if index not in unseen:
            raise InvalidRequestError(
                f"{field}.index is {index}; expected each of 0 to {len(choices) - 1} at most once.",
                f"{field}.index",
            )
        unseen.remove(index)
        check_token_ids(f"{field}.token_ids", tokens, vocab_size)
        choices[index].replay(tokens)
        if (kept := len(choices[index].tokens)) < len(tokens):
            raise InvalidRequestError(
                f"{field}.token_ids has {len(tokens)} tokens, but this answer ends after {kept}. "
                "Send the options that the stream began with.",
                f"{field}.token_ids",
            )
