"""How one worker loads and runs its model."""

from dataclasses import dataclass, replace
from typing import Literal

from instep_core.errors import ConfigError
from instep_core.settings import (
    MODEL,
    WORKER,
    Fraction,
    Integer,
    IntegerOrAuto,
    ListOf,
    OneOf,
    Size,
    Switch,
    Text,
    setting,
)

DType = Literal["auto", "float32", "float16", "bfloat16"]
Quantization = Literal["q8_0"]
KvDType = Literal["auto", "float32", "float16", "int16", "q8_0"]
Device = Literal["auto", "cpu", "cuda"]
Numerics = Literal["exact", "fast"]
KvLoad = Literal["auto", "always"]
Attention = Literal["auto", "triton", "flash-attn", "xformers"]

MAX_DRAFT_TOKENS = 16
MAX_THREADS = 1024
MAX_RANKS = 64
MAX_STEP_TOKENS = 32768
DEFAULT_MAX_RUNNING = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """The settings of one worker."""

    model: str
    """A hub name or a local path."""
    first_model: tuple[str, str | None] | None = None
    """The model and revision that the server started with, if `model` is newer weights."""
    revision: str | None = setting(
        MODEL,
        Text("REV"),
        None,
        "A branch, tag or commit on the hub. It also covers an `--mmproj` in the same repository.",
        unset="`main`",
    )
    dtype: DType = setting(
        MODEL, OneOf(DType), "auto", "Precision of the weights; `auto` keeps the checkpoint's."
    )
    quantize: Quantization | None = setting(
        MODEL, OneOf(Quantization), None, "Quantises the weights to 8 bits as they load."
    )
    kv_dtype: KvDType = setting(
        MODEL,
        OneOf(KvDType),
        "auto",
        "Precision of the KV cache. `auto` is float32 with `--dtype float32`, and otherwise "
        "int16 on a CPU and float16 on a GPU. `q8_0` takes about half of float16's memory.",
    )
    threads: int | None = setting(
        WORKER,
        Integer(1, MAX_THREADS),
        None,
        "Threads for each worker, or for each of its ranks.",
        unset="a share of the cores",
    )
    no_matrix_unit: bool = setting(
        WORKER, Switch(), False, "Turns off [AMX or i8mm](matrix-units.md). No answer changes."
    )
    cache_tokens: int | None = setting(
        WORKER, Integer(2), None, "Tokens in each worker's KV cache.", unset="from free memory"
    )
    max_context: int | None = setting(
        MODEL,
        Integer(2),
        None,
        "The most tokens in a prompt and its answer. Never more than the KV cache holds.",
        unset="the model's",
        aliases=("max_model_len",),
    )
    snapshot_memory: int | None = setting(
        WORKER,
        Size(),
        None,
        "Each worker's memory for saved recurrent state.",
        unset="a quarter of the cache's",
    )
    kv_host_memory: int | None = setting(
        WORKER,
        Size(),
        None,
        "Each worker's host memory for the pages that its [KV cache](kv-cache.md) evicts.",
    )
    kv_disk: str | None = setting(
        WORKER,
        Text("DIR", path=True),
        None,
        "A folder that keeps cached pages across restarts. Workers may share it. "
        "Prompts can be recovered from its files.",
    )
    kv_disk_size: int = setting(
        WORKER,
        Size(),
        16 * 2**30,
        "The most that `--kv-disk` holds, for all the workers that share it.",
        needs="kv_disk",
    )
    kv_load: KvLoad = setting(
        WORKER,
        OneOf(KvLoad),
        "auto",
        "`auto` loads pages from [a tier or a peer](kv-cache.md) only when measured rates say "
        "that it beats computing them.",
    )
    mmproj: str | None = setting(
        MODEL,
        Text("SOURCE", path=True),
        None,
        "A GGUF model's vision projector: a file, or `owner/repo:F16`.",
    )
    encoder_cache_memory: int = setting(
        WORKER, Size(), 256 * 2**20, "Each worker's memory for the embeddings of recent images."
    )
    lora_memory: int | None = setting(
        WORKER,
        Size(),
        None,
        "Each worker's or rank's memory for [adapters](adapters.md). The least recently used "
        "go, and requests wait for room.",
        unset="1/8 of free memory, or 1/20 on a GPU, up to 4 GiB",
    )
    draft: str | None = setting(
        MODEL,
        Text("SOURCE", path=True),
        None,
        "A drafter for [speculative decoding](speculation.md): "
        "`none`, `ngram`, `mtp`, a hub name, a folder or a GGUF file.",
        unset="`ngram` on a CPU without `--pipeline-parallel`, or else `none`",
    )
    draft_tokens: int | None = setting(
        MODEL,
        Integer(1, MAX_DRAFT_TOKENS),
        None,
        "A fixed number of tokens to draft in each step.",
        unset="adapts",
        needs="draft",
    )
    draft_layers: tuple[int, ...] | None = setting(
        MODEL,
        ListOf(int, "N,..."),
        None,
        "The layers whose inputs an Eagle3 head reads.",
        unset="the head's",
        needs="draft",
    )
    device: Device = setting(
        WORKER,
        OneOf(Device),
        "auto",
        "`auto` takes [GPUs](gpu.md) where there are any. Each rank needs a GPU of its own.",
    )
    gpu_memory_fraction: float = setting(
        WORKER,
        Fraction(),
        0.9,
        "How much of a GPU's memory may be in use, by this process and others together.",
        aliases=("gpu_memory_utilization",),
    )
    gpu_layers: int | Literal["auto"] | None = setting(
        WORKER,
        IntegerOrAuto(1),
        None,
        "How many of the last layers are on the GPU. [The rest run on the CPU]"
        "(gpu.md#a-model-larger-than-the-gpu). `auto` is as many as fit beside the cache.",
        unset="all, or `auto` if they do not fit",
    )
    numerics: Numerics = setting(
        WORKER,
        OneOf(Numerics),
        "exact",
        "On a GPU, `fast` gives up [the same bits](exactness.md) for speed.",
    )
    attention: Attention = setting(
        WORKER,
        OneOf(Attention),
        "auto",
        "The attention kernels on a GPU. `flash-attn` and `xformers` need `--numerics fast`.",
    )
    tensor_parallel: int = setting(
        WORKER,
        Integer(1, MAX_RANKS),
        1,
        "[Ranks](parallel.md) that shard each layer.",
        aliases=("tensor_parallel_size",),
    )
    pipeline_parallel: int = setting(
        WORKER,
        Integer(1, MAX_RANKS),
        1,
        "Stages that split the layers. A worker has this many times `--tensor-parallel` ranks.",
        aliases=("pipeline_parallel_size",),
    )
    host_workers: int = 1
    """How many workers share this machine's cores and memory."""
    memory_share: int | None = None
    """The free bytes that a CPU worker may count on, where other models share its machine."""
    usual_lora_memory: int | None = None
    """What adapters get without `--lora-memory`, in place of a share of what is free now."""
    has_peers: bool = False
    """Whether the cluster may have other workers to fetch pages from."""
    step_tokens: int | None = setting(
        WORKER,
        Integer(1, MAX_STEP_TOKENS),
        None,
        "The most tokens in one step. More prefill faster and take more memory; "
        "fewer keep running streams smoother. No answer depends on it.",
        unset="256 on a CPU, 2048 on a GPU, 512 on both",
    )
    max_running: int = setting(
        WORKER,
        Integer(1, MAX_STEP_TOKENS),
        DEFAULT_MAX_RUNNING,
        "The most sequences in a worker's batch; the rest wait. Fewer run if `--step-tokens`, "
        "the KV cache or the memory for recurrent state is short. A small value also bounds the "
        "KV cache, to twice this many contexts. No answer depends on it.",
        aliases=("max_num_seqs",),
    )

    def __post_init__(self) -> None:
        if self.draft == "none" and (self.draft_tokens or self.draft_layers):
            flag = "--draft-tokens" if self.draft_tokens else "--draft-layers"
            raise ConfigError(f"{flag} is for a drafter, and --draft is none. Leave it out.")
        if self.gpu_layers is not None and self.ranks > 1:
            raise ConfigError(
                f"--gpu-layers splits a model between the CPU and one GPU, but a worker has "
                f"{self.ranks} ranks. Leave it out, or --tensor-parallel and --pipeline-parallel."
            )
        if isinstance(self.gpu_layers, int) and self.device == "cpu":
            raise ConfigError(
                f"--gpu-layers {self.gpu_layers} needs a GPU, and this worker runs on the CPU. "
                "Leave it out, or use --device cuda."
            )

    @property
    def named_draft(self) -> str | None:
        """The drafter that was asked for. The default one needs no files and no memory."""
        return None if self.draft == "none" else self.draft

    @property
    def largest_step(self) -> int:
        """`step_tokens`, or what suits the devices once they and `gpu_layers` are resolved."""
        # A split model's steps go at the CPU's pace, but an image of the usual size fits in one.
        on_gpu = 512 if isinstance(self.gpu_layers, int) else 2048
        return self.step_tokens or (on_gpu if self.device == "cuda" else 256)

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """The model and revision whose tokenizer the routers have."""
        return self.first_model or (self.model, self.revision)

    def with_weights(self, source: str) -> "EngineConfig":
        """The same worker with the weights of a local checkpoint, or with its own for none."""
        if not source:
            return self
        return replace(self, model=source, revision=None, first_model=self.tokenizer_source)

    @property
    def ranks(self) -> int:
        """How many processes one worker is."""
        return self.tensor_parallel * self.pipeline_parallel
