"""Every case of `instep check`, by name. A name starts with its part."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from instep_kernels.comparisons import CASES, CPU_CASES, FAR_CASES, LARGE_CASES
from instep_kernels.ops import Backend
from instep_workers.check import adapters, exactness, kernel_speed, kernels, pooling, ranks, speed
from instep_workers.check.case import GIB, CheckCase, Needs, require
from instep_workers.check.models.families import FAMILIES
from instep_workers.check.models.pairs import PAIRS
from instep_workers.check.models.pooling import POOLING_MODELS
from instep_workers.check.models.vision import VISION_FAMILIES
from instep_workers.hardware import devices

Cases = Iterator[tuple[str, CheckCase]]

_ALONE = Needs(alone=True)
_WEIGHTS = {"bfloat16": "BF16", "Q4_K": "Q4_K"}


@cache
def cases_for(*, gpu: bool) -> dict[str, CheckCase]:
    parts = {"kernels": _kernels, "exactness": _exactness, "ranks": _ranks, "speed": _speed}
    return {f"{part}/{name}": case for part, cases in parts.items() for name, case in cases(gpu)}


def _kernels(gpu: bool) -> Cases:
    for name, case in (CASES if gpu else CASES | CPU_CASES).items():
        yield name, CheckCase(partial(kernels.check_op, case=case))
    for name, request in kernels.SAMPLE_REQUESTS.items():
        yield f"sampling/{name}", CheckCase(partial(kernels.check_sampling, request=request))
    if not gpu:
        return
    # Imported late, since they need Triton.
    from instep_kernels.gpu.padding import GRAPH_ROWS
    from instep_workers.check import packages

    # A tile follows a layer's width and a step's rows, which are padded up to the largest graph.
    sizes = sorted({*GRAPH_ROWS, 17, 129, GRAPH_ROWS[-1] + 1, 2048})
    for name, case in LARGE_CASES.items():
        cuts = () if case.whole_spans else sizes
        yield name, CheckCase(partial(kernels.check_op, case=case, sizes=cuts), Needs(GIB))
        close = partial(kernels.check_op, case=case, exact=False)
        yield f"fast/{name}", CheckCase(close, Needs(GIB), "fast")
    for name, case in FAR_CASES.items():
        far = partial(kernels.check_far_memory, case=case)
        yield f"high-addresses/{name}", CheckCase(far, Needs(kernels.FAR_BYTES + GIB))
    for name, (role, spec) in packages.TRIALS.items():
        trial = partial(packages.check_package, role=role, spec=spec)
        yield f"packages/{name}", CheckCase(trial, Needs(GIB))


def _exactness(gpu: bool) -> Cases:
    runs: dict[str, Callable[..., str]] = {
        **{family: partial(exactness.check_family, family=family) for family in FAMILIES},
        "llama/float32": partial(exactness.check_family, family="llama", dtype="float32"),
        "llama/float16": partial(exactness.check_family, family="llama", dtype="float16"),
        "llama/q8_0": partial(exactness.check_family, family="llama", quantize="q8_0"),
        **{
            f"{family}/kv-q8_0": partial(
                exactness.check_family, family=family, dtype="bfloat16", kv_dtype="q8_0"
            )
            for family in ("llama", "gemma4")
        },
        **{
            f"images/{name}": partial(exactness.check_vision, family=name)
            for name in VISION_FAMILIES
        },
        **{f"pooling/{name}": partial(pooling.check_pooling, name=name) for name in POOLING_MODELS},
        "pooling/bfloat16": partial(pooling.check_pooling, name="mpnet", dtype="bfloat16"),
        "pooling/q8_0": partial(pooling.check_pooling, name="bert", quantize="q8_0"),
        **{f"drafter/{name}": partial(exactness.check_drafter, pair=name) for name in PAIRS},
        "adapters/llama": partial(adapters.check_adapters, family="llama"),
        "adapters/llama/q8_0": partial(adapters.check_adapters, family="llama", quantize="q8_0"),
        "adapters/qwen3_5": partial(adapters.check_adapters, family="qwen3_5"),
        "adapters/eagle3-dense": partial(adapters.check_with_drafter, pair="eagle3-dense"),
        **{
            f"gpu-layers/{name}": partial(exactness.check_split, pair=name)
            for name in ("eagle3-vision", "mtp-hybrid")
        },
    }
    for name, run in runs.items():
        yield name, CheckCase(partial(_with_graphs, partial(_in_folder, run)), Needs(GIB // 2))
    # These also fill Triton's cache with the kernels of `speed`, whose cases run one at a time.
    for name, kind in _WEIGHTS.items() if gpu else ():
        wide = partial(exactness.check_real_widths, kind=kind)
        yield f"llama-8b/{name}", CheckCase(partial(_with_graphs, wide), Needs(6 * GIB))


def _ranks(gpu: bool) -> Cases:
    yield "nccl" if gpu else "gloo", CheckCase(ranks.check_collectives, Needs(2 * GIB))
    for layout in ("tensor_parallel", "pipeline_parallel"):
        run = partial(_in_folder, partial(ranks.check_layout, layout=layout))
        yield layout.replace("_", "-"), CheckCase(run, Needs(2 * GIB))
    if gpu:
        # A GPU arranges recurrent state in a way of its own, which must divide among ranks too.
        hybrid = partial(ranks.check_layout, layout="tensor_parallel", family="qwen3_5")
        yield "tensor-parallel/hybrid", CheckCase(partial(_in_folder, hybrid), Needs(2 * GIB))


def _speed(gpu: bool) -> Cases:
    for name, kind in _WEIGHTS.items():
        yield f"llama-8b/{name}", CheckCase(partial(speed.measure_speed, kind=kind), _ALONE)
    if gpu:
        yield "llama-8b/fast", CheckCase(speed.measure_speed, _ALONE, "fast")
        yield "copy", CheckCase(kernel_speed.time_copy, _ALONE)
        yield "matmul", CheckCase(kernel_speed.time_matmuls, _ALONE)
        yield "attention", CheckCase(kernel_speed.time_attention, _ALONE)


def _in_folder(run: Callable[..., str], backend: Backend) -> str:
    with TemporaryDirectory(prefix="instep-check-") as folder:
        return run(backend, folder=Path(folder))


def _with_graphs(run: Callable[[Backend], str], backend: Backend) -> str:
    """On a GPU, equal bits say little unless some of the steps were replayed graphs."""
    seen = run(backend)
    if not devices.on_gpu(backend):
        return seen
    require(not backend.gpu.failed_captures, f"{backend.gpu.failed_captures} captures failed")
    require(backend.gpu.replays, "no graph was replayed")
    return f"{seen}; {backend.gpu.replays} steps were replays"
