"""What a router sends to a worker, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from instep_core.errors import InstepError
from instep_core.gpu_messages import GpuLoad
from instep_core.kv_messages import Peer, SourceLoad, TierEvents
from instep_core.sampling import Sampling
from instep_core.tenants import Holding, Tenant

# A program that only calls a server imports this module, and should not wait for numpy.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["stop", "length"]
MissReason = Literal["new", "no_snapshot", "evicted", "inside_image"]

# Most answers end long before `max_tokens`, which by default is the whole context.
_EXPECTED_ANSWER_TOKENS = 256
_SMALLEST_CHARGE = 64


class LinkClosedError(InstepError):
    """The worker runs on, but has closed this router's link and cancelled its jobs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageSpan:
    """An image, or one tile of it, already at the size that the model's encoder takes."""

    start: int
    """The position of the first of its placeholder tokens, which are consecutive."""
    length: int
    width: int
    height: int
    pixels: bytes = field(repr=False)
    """8-bit RGB, row by row."""
    digest: bytes
    """A collision-resistant hash of the size and the pixels."""


@dataclass(frozen=True, slots=True)
class Pack:
    """Says that a job's prompt is several texts end to end, each to be embedded or scored alone."""

    lengths: tuple[int, ...]
    second_starts: tuple[int, ...] = ()
    """Where in each text the tokens of type 1 begin. Empty if all are of type 0."""
    unpooled: int = 0
    """How many tokens at the start of each text are left out of pooling."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One choice of one request. It holds all that any worker needs to go on with it."""

    id: str
    prompt: tuple[int, ...]
    sampling: Sampling
    choice: int = 0
    generated: tuple[int, ...] = ()
    """The answer so far, when the job moves from another worker."""
    message_ends: tuple[int, ...] = ()
    """The prompt's length at the end of each message, where later requests may branch off."""
    images: tuple[ImageSpan, ...] = ()
    """In the prompt's order."""
    cache_salt: str = ""
    """Jobs share cached prefixes only if their salts are equal."""
    shares_answers: bool = False
    """Whether its caller chose the salt, so that such jobs may draft from each other's answers."""
    priority: int = 0
    """Lower runs sooner, among its tenant's jobs. It never changes an answer."""
    tenant: Tenant = field(default_factory=Tenant)
    request_id: str = ""
    """For logs."""
    age: float = 0.0
    """Seconds that it has spent elsewhere. It takes its turn as if it had come that much sooner."""
    peer: Peer | None = None
    """Where to fetch the pages that this worker lacks. If that fails, they are computed."""
    adapter: str = ""
    """The digest of its LoRA adapter, if any. A worker that lacks it asks: `Report.wanted`."""
    pack: Pack | None = None
    """Set for an embedder or a reranker, which answers with one `Progress` that has `vectors`."""

    @property
    def charge(self) -> int:
        """How many tokens it takes of a queue. The choices of one prompt share its pages."""
        answer = min(self.sampling.max_tokens, _EXPECTED_ANSWER_TOKENS)
        return max((0 if self.choice else len(self.prompt)) + answer, _SMALLEST_CHARGE)


@dataclass(frozen=True, slots=True)
class Isolate:
    """Asks for the whole worker, for the job of this id, which is sent after the `Ack`.

    Jobs that came before run to their end, and later ones wait for a `Release` of this id, which
    says that the router has heard the job's end. So it knows whether a crash was that job's alone.
    """

    id: str


@dataclass(frozen=True, slots=True)
class Release:
    """Ends the isolation that `Isolate` began, and drops the job if it is still running."""

    id: str


@dataclass(frozen=True, slots=True)
class Cancel:
    """Ends a job, of which nothing more is reported. An unknown id is ignored."""

    id: str


@dataclass(frozen=True, slots=True)
class ResetCache:
    """Empties the prefix cache. Running jobs go on, and later jobs reuse nothing of theirs."""

    id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Probe:
    """Asks how much of a prompt is in the prefix cache."""

    id: str
    prompt: tuple[int, ...]
    images: tuple[ImageSpan, ...] = ()
    cache_salt: str = ""
    adapter: str = ""


@dataclass(frozen=True, slots=True)
class LoadAdapter:
    """Asks the worker to get an adapter, as a job would, and to check it against the model."""

    id: str
    adapter: str


@dataclass(frozen=True, slots=True, eq=False)
class AdapterContent:
    """A router's answer to a digest in `Report.wanted`."""

    adapter: str
    snapshot: "NDArray[np.uint8] | None" = field(default=None, repr=False)
    """An array, since Ray passes that without copying it."""
    error: InstepError | None = None
    """Why there is no snapshot. This router's jobs that wait for it fail with that."""


Command = Job | Isolate | Release | Cancel | ResetCache | Probe | LoadAdapter | AdapterContent


@dataclass(frozen=True, slots=True)
class Ack:
    """Says that a `ResetCache`, a `Probe` or a `LoadAdapter` is done, or an `Isolate` granted."""

    id: str
    cached_tokens: int = 0
    error: InstepError | None = None
    """Why an adapter was refused."""


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own log-probability of one token, before penalties and filters."""

    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()
    """The likeliest token ids with their log-probabilities, best first."""


@dataclass(frozen=True, slots=True)
class Started:
    """Sent once, with a job's first progress."""

    cached_tokens: int
    queue_seconds: float
    prompt_scores: Sequence[Logprob] = ()
    """With `score_prompt`, one for each prompt token but the first, as `PackedLogprobs`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """What one job gained. `finish` or `error` makes it the job's last."""

    id: str
    position: int
    """Where `tokens[0]` stands, counted from the start of the prompt."""
    tokens: tuple[int, ...] = ()
    """A stop token is the last of these."""
    scores: tuple[Logprob, ...] = ()
    """One for each token, if the job asked for them."""
    started: Started | None = None
    finish: FinishReason | None = None
    error: InstepError | None = None
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    vectors: bytes = field(default=b"", repr=False)
    """A row of little-endian float32 for each text of a `Pack`. A reranker's is its logit."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """A worker's live state. The totals count from that worker's start."""

    running: int = 0
    waiting: int = 0
    uncomputed_tokens: int = 0
    queue_seconds: float = 0.0
    """How long the oldest job that has not begun has waited."""
    stalled_seconds: float = 0.0
    """How long the worker has had work and computed nothing."""
    isolations: int = 0
    """Jobs that have the worker to themselves, or wait to."""
    memory_bytes: int = 0
    """Resident in the worker's process."""
    pages_in_use: int = 0
    """Held by live requests. Pages that only the prefix cache holds are `pages_cached`."""
    pages_cached: int = 0
    pages_total: int = 0
    steps_total: int = 0
    computed_tokens_total: int = 0
    preemptions_total: int = 0
    position_violations_total: int = 0
    snapshot_bytes: int = 0
    missed_tokens_total: tuple[tuple[MissReason, int], ...] = ()
    """Prompt tokens that were computed rather than taken from the prefix cache."""
    encoder_cache_bytes: int = 0
    images_encoded_total: int = 0
    proposed_drafts_total: tuple[int, ...] = ()
    """By position in the chain."""
    accepted_drafts_total: tuple[int, ...] = ()
    drafter_failures_total: int = 0
    loading: int = 0
    """How many of the waiting jobs wait for pages from a tier or a peer."""
    sources: tuple[SourceLoad, ...] = ()
    prefill_tokens_per_second: float = 0.0
    """Measured over recent steps. Zero until there has been one with a prompt."""
    adapters: tuple[str, ...] = ()
    """The digests of the adapters that it holds."""
    adapter_bytes: int = 0
    awaiting_adapters: int = 0
    """How many of the waiting jobs wait for an adapter, or for room for one."""
    adapter_loads_total: int = 0
    adapter_evictions_total: int = 0
    gpus: tuple[GpuLoad, ...] = ()
    """Empty on CPUs, and without NVML."""


@dataclass(frozen=True, slots=True)
class Report:
    """One message for all of a router's jobs. A job may appear several times, in order."""

    progress: tuple[Progress, ...]
    load: Load
    replies: tuple[Ack, ...] = ()
    listed: tuple[int, ...] = ()
    """KV events: the hashes of newly cached prefixes. A link's first report has them all."""
    unlisted: tuple[int, ...] = ()
    """Those that the cache can no longer serve."""
    other_jobs: int = 0
    """Those of other routers."""
    other_charge: int = 0
    other_holdings: tuple[Holding, ...] = ()
    """The same by tenant."""
    counted: bool = True
    """Whether this is the one router whose metrics show the worker's load."""
    counted_before: Load | None = None
    """Set when `counted` passes to this router: the totals that others have counted."""
    tiers: tuple[TierEvents, ...] = ()
    """As `listed` and `unlisted`, for each tier that has changed."""
    wanted: tuple[str, ...] = ()
    """Adapters that this router's commands name. It answers each with an `AdapterContent`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerInfo:
    """What a worker knows once its model is loaded."""

    pid: int
    engine_id: str
    """Equal for workers that give the same bits for the same job."""
    vocab_size: int
    """Rows of the embedding, which may be more than the tokenizer has tokens."""
    max_context: int
    """The most tokens in a prompt and its answer together."""
    cache_tokens: int
    threads: int
    kernels: str
    """For example `cpu/avx2`."""
    fixed_bytes: int = 0
    """The most memory that a CPU rank takes beside its pages: weights and recurrent state."""
    cache_bytes: int = 0
    """One rank's pages, once all have been used."""
    prefill_only: bool = False
    """Whether routers send it only prompts to read for other workers."""
    block_scope: str = ""
    """Equal for workers that can use one another's KV blocks."""
    block_token_bytes: int = 0
    """What a token takes in the blocks that travel."""
    weights: str = ""
    """The id of the order for new weights that it follows. Empty for the first weights."""
    adapter_memory: int = 0
    """The bytes that its adapters may take together."""
    max_adapters: int = 0
    """The most that it holds at once, however small."""
