"""Counts one request against its key: in the metrics, and in the key's limits on rate."""

from instep_core.errors import OverloadedError
from instep_router.access.rates import RateLimitError
from instep_router.access.request_context import Caller
from instep_router.observability.metrics import Metrics


class Meter:
    def __init__(self, caller: Caller, metrics: Metrics, likely_cached: int) -> None:
        self._rates, self._metrics = caller.rates, metrics
        self._usage = metrics.keys.of(caller.terms.name)
        self._deferred = likely_cached

    def check(self) -> None:
        self._rates.check()

    def refused(self, error: OverloadedError) -> None:
        limited = isinstance(error, RateLimitError)
        self._metrics.rejected.labels("rate_limited" if limited else "overloaded").inc()
        self._usage.rate_limited += limited
        self._usage.overloaded += not limited

    def admitted(self, prompt_tokens: int, resumed_tokens: int) -> None:
        """A worker reads the tokens of a stream that is resumed as it reads a prompt."""
        self._rates.requests.spend(1)
        self._rates.tokens.spend(prompt_tokens + resumed_tokens - self._deferred)
        self._usage.requests += 1
        self._usage.open_requests += 1
        self._usage.prompt_tokens += prompt_tokens

    def cached(self, tokens: int) -> None:
        """Gives back what the prefix cache had, so that a conversation pays for each turn once."""
        self._rates.tokens.spend(self._deferred - tokens)
        self._deferred = 0

    def first_token(self, seconds: float) -> None:
        self._usage.first_tokens += 1
        self._usage.first_token_seconds += seconds

    def generated(self, tokens: int) -> None:
        self._rates.tokens.spend(tokens)
        self._usage.generated_tokens += tokens

    def ended(self) -> None:
        self._usage.open_requests -= 1
