"""A GPU's memory and its errors."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError, DeviceFaultError, DeviceFullError
from instep_kernels.batch import Batch
from instep_kernels.gpu import program
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.device import CudaGpu, Gpu
from instep_kernels.gpu.kernels.launch import redirected
from instep_kernels.gpu.padding import GRAPH_ROWS, StepShape, common_shapes, graph_shape
from instep_workers.check.driver import GREEDY
from instep_workers.check.models.text import save_model
from instep_workers.hardware import devices, host
from tests.support.gpus import BlindGpu, blind_backend, no_kernels, start_on

MIB, GIB = 2**20, 2**30
FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
FAULT = RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize(
    ("raised", "meaning"),
    [
        (FULL, DeviceFullError),
        (RuntimeError("Triton Error [CUDA]: out of memory"), DeviceFullError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), DeviceFullError),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error\nmore"), DeviceFaultError),
        (FAULT, DeviceFaultError),
        (RuntimeError("NCCL error in: x.cpp:1, unhandled cuda error"), DeviceFaultError),
        (RuntimeError("shapes cannot be multiplied"), RuntimeError),
    ],
)
def test_what_an_error_means(raised, meaning):
    with pytest.raises(meaning) as caught, Gpu().working():
        raise raised
    assert caught.type is meaning and "\n" not in str(caught.value)


def raising_once(error):
    errors = [error]

    def start(launch):
        if errors:
            raise errors.pop()

    return redirected(start)


def test_a_request_outlives_a_full_gpu_and_a_fault_ends_the_engine(llama):
    with no_kernels():
        driver, _ = start_on(blind_backend(), llama)
    with raising_once(FULL):
        answer = driver.generate([5, 6, 7], replace(GREEDY, max_tokens=3))
    assert (answer.error, len(answer.tokens)) == (None, 3)
    with raising_once(FAULT), pytest.raises(DeviceFaultError, match="illegal memory access"):
        driver.generate([8, 9])


@pytest.mark.parametrize(("fraction", "step"), [(0.9, 0), (0.9, 4 * MIB), (0.5, 4 * MIB)])
def test_the_cache_takes_what_the_fraction_and_the_measured_step_leave(llama, fraction, step):
    gpu = BlindGpu(free=15 * MIB, total=20 * MIB, step_bytes=step)
    settings = {"gpu_memory_fraction": fraction, "max_running": 64, "max_context": None}
    with no_kernels():
        driver, info = start_on(blind_backend(gpu), llama, step_tokens=2, **settings)
    page_bytes, room = 4096, 20 * MIB * fraction - 5 * MIB - step
    assert info.adapter_memory <= room / 20
    room -= info.adapter_memory
    assert room - 2 * page_bytes < driver.engine.load().pages_total * page_bytes <= room + 1


def test_no_room_for_a_step(llama):
    gpu = BlindGpu(free=2 * GIB, total=10 * GIB, step_bytes=3 * GIB)
    with no_kernels(), pytest.raises(ConfigError, match=r"needs 3 GiB, .* only 1 GiB"):
        start_on(blind_backend(gpu), llama)
    with raising_once(FULL), pytest.raises(ConfigError, match="no room for a step of 8 tokens"):
        start_on(blind_backend(), llama)


def test_a_model_too_large_for_the_gpu_is_refused_before_it_loads(llama):
    gpu = BlindGpu(free=250_000, total=250_000)
    with pytest.raises(ConfigError, match="q8_0 would fit, --tensor-parallel 2 would fit, --dev"):
        start_on(blind_backend(gpu), llama, gpu_memory_fraction=1.0)


@pytest.mark.parametrize(
    ("gibs", "advice"),
    [
        (100, "q8_0 would fit, --tensor-parallel 2 would fit, --device cpu would fit"),
        (140, "q8_0 would not fit, --tensor-parallel 4 would fit, --device cpu would fit"),
        (
            800,
            "q8_0 would not fit, --tensor-parallel up to 8 would not fit, "
            "--device cpu would not fit",
        ),
    ],
)
def test_the_refusal_says_what_would_fit(monkeypatch, gibs, advice):
    def weight_bytes(config):
        return gibs * GIB / config.tensor_parallel * (0.53 if config.quantize else 1)

    monkeypatch.setattr(host, "free_memory", lambda: 256 * GIB)
    backend = blind_backend(BlindGpu(free=80 * GIB, total=80 * GIB))
    with pytest.raises(ConfigError) as refusal:
        devices.check_fits_gpu(backend, EngineConfig(model="big"), weight_bytes)
    assert str(refusal.value) == (
        f"The weights of big need {gibs} GiB on each GPU, but 72 GiB of the blind GPU are free "
        f"within --gpu-memory-fraction 0.9: --quantize {advice}."
    )


def test_a_gpu_before_ampere_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(ConfigError, match=r"Tesla T4 has compute capability 7\.5; expected 8\.0"):
        CudaGpu(torch.device("cuda", 0))


def test_the_numerics_are_part_of_the_fingerprint(llama):
    with no_kernels():
        exact, again, fast = (
            start_on(blind_backend(numerics=numerics), llama, step_tokens=1)[1].engine_id
            for numerics in ("exact", "exact", "fast")
        )
    assert exact == again != fast


def test_every_small_step_fits_one_of_few_graphs():
    shapes = set()
    for rows in range(1, GRAPH_ROWS[-1] + 1):
        for outputs in {0, 1, rows // 2, rows - 1, rows}:
            own = StepShape(
                rows=rows, spans=1, outputs=outputs, groups=1, longest_span=rows, table_width=0
            )
            shapes.add(shape := graph_shape(own))
            assert shape.rows >= rows and shape.outputs >= outputs
            assert (shape.outputs == shape.rows) == (outputs == rows)
    assert len(shapes) < 70 and graph_shape(replace(own, rows=rows + 1)) is None


def doubling(backend):
    run = backend.compile(lambda ops: [ops.scale(ops.input(0, 3), 2.0)])

    def double(rows, pages=0):
        values = np.random.default_rng(rows).standard_normal((rows, 3), np.float32)
        batch = Batch(
            tokens=np.zeros(rows, np.int32),
            positions=np.arange(rows, dtype=np.int32),
            span_starts=np.array([0, rows], np.int32),
            pages=np.zeros(pages, np.int32),
            page_starts=np.array([0, pages], np.int32),
            inputs=(values,),
        )
        assert run(batch)[0].tolist() == (2 * values).tolist()

    return double


def test_graphs_are_dropped_when_their_buffer_is_outgrown(monkeypatch, device):
    monkeypatch.setattr(program, "FIRST_BUFFER_BYTES", 1024)
    backend, counts = GpuBackend(device), []
    double = doubling(backend)
    for rows, pages in [(8, 1), (5, 9), (7, 1000), (6, 1), (5, 1000)]:
        double(rows, pages)
        counts.append(backend.gpu.replays)
    assert counts == [0, 1, 1, 2, 3]


@pytest.mark.parametrize(("failures", "replays"), [(1, 6), (2, 5), (3, 0)])
def test_a_capture_that_lacks_memory_is_tried_again_twice(monkeypatch, failures, replays):
    backend, errors, released = GpuBackend(torch.device("cpu")), [FULL] * failures, []

    def record(work):
        if errors:
            raise errors.pop()
        return work

    monkeypatch.setattr(backend.gpu, "recorder", lambda: record)
    monkeypatch.setattr(backend.gpu, "release", lambda: released.append(True))
    run, one = backend.compile(lambda ops: []), np.zeros(1, np.int32)
    for _ in range(8):
        run(Batch(tokens=one, positions=one, span_starts=np.array([0, 1], np.int32)))
    assert (backend.gpu.replays, len(released)) == (replays, failures)


def test_a_failed_capture_costs_only_the_graphs(monkeypatch, device, caplog):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    backend = GpuBackend(device)
    monkeypatch.setattr(backend.gpu, "recorder", lambda: refuse)
    double = doubling(backend)
    for rows in (8, 7, 6):
        double(rows)
    assert (backend.gpu.replays, backend.gpu.failed_captures) == (0, 1)
    assert "capturing no more" in caplog.text


def test_a_failed_capture_keeps_the_graphs_before_it(monkeypatch):
    backend, errors = GpuBackend(torch.device("cpu")), []

    def record(work):
        if errors:
            raise errors.pop()
        return work

    monkeypatch.setattr(backend.gpu, "recorder", lambda: record)
    double = doubling(backend)
    for rows in (8, 7, 2):
        double(rows)
    errors.append(RuntimeError("operation not permitted when stream is capturing"))
    for rows in (2, 6):
        double(rows)
    assert (backend.gpu.replays, backend.gpu.failed_captures) == (2, 1)


@pytest.mark.parametrize("error", [None, RuntimeError("operation not permitted"), FULL])
@pytest.mark.parametrize(
    ("version", "fatal"), [("2.9.1", True), ("2.12.0+cu130", True), ("2.13.0", False)]
)
def test_an_invalidated_capture_ends_a_worker_on_old_torch(monkeypatch, version, fatal, error):
    class Graph:
        def capture_begin(self, **_):
            return

        def capture_end(self):
            if error is not FULL:
                raise torch.AcceleratorError("CUDA error: operation failed during capture")

    def work():
        if error:
            raise error

    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("graph_pool_handle", "Stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    # A lack of memory leaves the capture valid. The program goes on from a RuntimeError.
    with pytest.raises(DeviceFaultError if fatal and error is not FULL else RuntimeError):
        CudaGpu(torch.device("cuda", 0)).recorder()(work)


@pytest.mark.parametrize(("rows", "outputs"), [(100, 100), (2048, 20), (5, 0)])
def test_the_common_graphs_are_those_of_every_small_step_with_logits(rows, outputs):
    wanted = {
        graph_shape(StepShape(rows=r, spans=1, outputs=o, groups=1, longest_span=r, table_width=0))
        for r in range(1, min(rows, GRAPH_ROWS[-1]) + 1)
        for o in (range(1, min(r, outputs) + 1) if outputs else [0])
    }
    shapes = common_shapes(rows=rows, outputs=outputs, groups=1, longest_table=None)
    assert len(shapes) == len(wanted) and set(shapes) == wanted
    assert shapes[0].rows == max(shape.rows for shape in shapes)
