"""NVML's real Python binding, over a stand-in for its library."""

import shutil
import socket
import sys
from contextlib import closing

import pytest

from instep_core.config import EngineConfig
from instep_core.errors import EngineError
from instep_core.gpu_messages import GpuLoad
from instep_core.messages import Job
from instep_core.sampling import Sampling
from instep_workers.hardware.gpu_monitor import STALE_SECONDS, GpuReadings
from instep_workers.worker import Worker
from tests.support import nvml
from tests.support.server import eventually

GIB = 2**30


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return nvml.compile_stand_in(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(compiled, tmp_path, monkeypatch):
    """Each test loads a copy, which has variables of its own."""
    driver = nvml.StandIn(shutil.copy(compiled, tmp_path), patch=monkeypatch.setattr)
    yield driver
    driver.set(hang=0)
    eventually(lambda: driver["open_handles"] == 0)


class Watched(GpuReadings):
    def __init__(self, ordinal):
        self.now = 0.0
        super().__init__(lambda: self.now)
        self.watch(ordinal)

    def when(self, condition):
        return eventually(lambda: next(filter(condition, self.current()), None))

    def first(self):
        return self.when(lambda gpu: gpu.uuid)


@pytest.fixture
def watch(driver):
    made = []
    yield lambda ordinal=1: made.append(Watched(ordinal)) or made[-1]
    driver.set(hang=0)
    for readings in made:
        readings.close()
        readings.monitor.thread.join()


def test_cudas_device_is_found_by_its_uuid(watch):
    assert watch(0).first() == GpuLoad(
        rank=0,
        host=socket.gethostname(),
        uuid=nvml.SECOND,
        memory_used_bytes=2 * GIB,
        memory_capacity_bytes=80 * GIB,
        utilization_ratio=0.5,
        temperature_celsius=62,
        power_watts=201.0,
        power_limit_watts=700.0,
        throttled_by=(),
        uncorrected_ecc_errors=0,
        errors_total={"ecc_corrected": 0, "ecc_uncorrected": 0},
    )
    assert watch(1).first().uuid == nvml.FIRST


def test_a_mig_instance_has_its_own_memory_and_errors(watch, driver):
    gpu = (readings := watch(2)).first()
    assert gpu.uuid == nvml.MIG
    assert (gpu.memory_used_bytes, gpu.memory_capacity_bytes) == (3 * GIB, 10 * GIB)
    assert (gpu.utilization_ratio, gpu.temperature_celsius, gpu.power_watts) == (None, 61, 100.5)
    for instance, xid in ((8, 94), (7, 48), (0xFFFFFFFF, 79)):
        driver.set(xid_instance=instance, xid=xid)
        eventually(lambda: driver["xid"] == 0)
    assert readings.when(lambda gpu: gpu.last_xid == 79).errors_total["xid"] == 2


def test_errors_count_from_the_workers_start(watch, driver):
    driver.set(ecc_corrected=40, ecc_uncorrected=1)
    readings = watch()
    assert readings.first().uncorrected_ecc_errors == 1
    driver.set(ecc_corrected=43, ecc_uncorrected=2, xid=31)
    readings.when(lambda gpu: gpu.uncorrected_ecc_errors == 2 and gpu.last_xid)
    driver.set(ecc_uncorrected=0, xid=63)  # An operator clears the count.
    gpu = readings.when(lambda gpu: gpu.uncorrected_ecc_errors == 0 and gpu.last_xid == 63)
    counts = {"ecc_corrected": 3, "ecc_uncorrected": 1, "xid": 1, "xid_application": 1}
    assert gpu.errors_total == counts


@pytest.mark.parametrize(
    ("reasons", "names"),
    [(0x1, ()), (0x4, ("power_cap",)), (0x20, ("thermal",)), (0x48, ("thermal", "hardware"))],
)
def test_an_idle_gpu_is_not_throttled(watch, driver, reasons, names):
    driver.set(clock_reasons=reasons)
    assert watch().first().throttled_by == names


def test_an_old_driver_gives_the_temperature(watch, driver):
    driver.set(old_driver=1)
    assert watch().first().temperature_celsius == 51


@pytest.mark.parametrize("status", [nvml.UNSUPPORTED, nvml.NO_PERMISSION])
def test_what_nvml_refuses_is_left_out(watch, driver, status):
    driver.set(status=status)
    assert watch().first() == GpuLoad(rank=0, host=socket.gethostname(), uuid=nvml.FIRST)


def test_a_gpu_that_falls_off_the_bus_does_not_respond(watch, driver):
    (readings := watch()).first()
    driver.set(status=nvml.LOST)
    readings.when(lambda gpu: not gpu.responding and gpu.memory_used_bytes is None)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_call_that_hangs_leaves_no_old_value(watch, driver, from_the_start):
    driver.set(hang=from_the_start)
    readings = watch()
    if not from_the_start:
        readings.first()
        driver.set(hang=1)
    eventually(lambda: driver["calls_hung"])
    assert readings.current()[0].responding
    readings.now += STALE_SECONDS + 1
    [gpu] = readings.current()
    assert (gpu.responding, gpu.temperature_celsius) == (False, None)
    driver.set(hang=0)
    readings.when(lambda gpu: gpu.responding and gpu.temperature_celsius)


@pytest.mark.parametrize("missing", ["package", "driver", "device"])
def test_without_nvml_there_is_a_warning_and_no_reading(
    watch, driver, monkeypatch, caplog, missing
):
    if missing == "package":
        monkeypatch.delitem(sys.modules, "instep_workers.hardware.nvml")
        monkeypatch.setitem(sys.modules, "pynvml", None)
    driver.set(init_status=nvml.DRIVER_NOT_LOADED * (missing == "driver"))
    (readings := watch(9 if missing == "device" else 1)).monitor.thread.join()
    assert readings.current() == ()
    cause = {"package": "nvidia-ml-py is not", "driver": "Not Loaded", "device": "error 101"}
    assert cause[missing] in caplog.text


def start_worker(model):
    return closing(Worker(EngineConfig(model=str(model), threads=1, cache_tokens=256)))


def test_a_worker_answers_and_closes_while_nvml_hangs(driver, text_model):
    driver.set(hang=1)
    with start_worker(text_model) as worker:
        eventually(lambda: driver["calls_hung"])
        link = worker.connect()
        sampling = Sampling(seed=1, max_tokens=2, temperature=0)
        worker.send(link, [Job(id="a", prompt=(5, 6), sampling=sampling)])
        eventually(lambda: any(each.finish for each in worker.receive(link, 1).progress))
    driver.set(hang=0)
    worker._gpus.monitor.thread.join()


def test_the_error_that_ends_a_worker_is_still_reported(driver, text_model):
    with start_worker(text_model) as worker:
        link = worker.connect()
        driver.set(xid=79)
        eventually(lambda: worker.load().gpus[0].last_xid)
        worker._fail(RuntimeError("CUDA error"))
        assert worker.receive(link, 1).load.gpus[0].errors_total["xid"] == 1
        with pytest.raises(EngineError, match="CUDA error"):
            worker.receive(link, 1)
