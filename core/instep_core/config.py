"""How one worker loads and runs its model."""

from dataclasses import dataclass
from typing import Literal

DType = Literal["auto", "float32", "float16", "bfloat16"]
Quantization = Literal["q8_0"]
Device = Literal["auto", "cpu", "cuda"]
Numerics = Literal["exact", "fast"]
Attention = Literal["auto", "triton", "flash-attn", "xformers"]

MAX_DRAFT_TOKENS = 16
MAX_THREADS = 1024
MAX_RANKS = 64
MAX_STEP_TOKENS = 32768


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    model: str
    """A hub name or a local path."""
    revision: str | None = None
    dtype: DType = "auto"
    """Precision of the weights; `auto` keeps the checkpoint's. The cache is float32 with
    `float32`, and float16 otherwise."""
    quantize: Quantization | None = None
    threads: int | None = None
    """None takes this worker's share of the cores."""
    cache_tokens: int | None = None
    """None sizes the cache from this worker's share of free memory."""
    max_context: int | None = None
    """None takes the model's own. The context is never longer than the cache."""
    snapshot_memory: int | None = None
    """Bytes for saved recurrent state. None takes a quarter of the cache's memory."""
    mmproj: str | None = None
    """The vision projector of a GGUF model."""
    encoder_cache_memory: int = 256 * 2**20
    """Bytes for the embeddings of images seen before."""
    draft: str | None = None
    """`ngram`, `mtp`, or the hub name or path of a drafter."""
    draft_tokens: int | None = None
    """A fixed depth, up to MAX_DRAFT_TOKENS. None adapts it to acceptance and load."""
    draft_layers: tuple[int, ...] | None = None
    """The target layers whose inputs an Eagle3 head reads, in place of those that it names."""
    device: Device = "auto"
    gpu_memory_fraction: float = 0.9
    """How much of the card the weights, a step and the cache may take together."""
    numerics: Numerics = "exact"
    attention: Attention = "auto"
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    host_workers: int = 1
    """How many workers share this machine's cores and memory."""
    step_tokens: int | None = None
    """The most tokens in one step: more prefill faster, fewer keep running streams smoother."""
    max_running: int = 256
    """The most sequences that hold cache pages at once."""

    @property
    def largest_step(self) -> int:
        """`step_tokens`, or what suits the device once that is resolved."""
        return self.step_tokens or (2048 if self.device == "cuda" else 256)

    @property
    def ranks(self) -> int:
        """How many processes one worker is."""
        return self.tensor_parallel * self.pipeline_parallel
