"""Reads one GPU through NVML. Any call may hang, so only `gpu_monitor`'s thread makes them."""

import ctypes
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from uuid import UUID

import pynvml

from instep_core.gpu_messages import GpuError, GpuLoad, Throttle

_log = logging.getLogger(__name__)

_CUDA_DRIVER = "libcuda.so.1"
_THROTTLES: dict[Throttle, int] = {
    "power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hardware": pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}
_ECC: dict[GpuError, int] = {
    "ecc_corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
    "ecc_uncorrected": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
}
# Faults of a program, after which NVIDIA's Kubernetes device plugin still holds a GPU healthy.
_APPLICATION_XIDS = {13, 31, 43, 45, 68, 109}
_NO_MIG_INSTANCE = 0xFFFFFFFF


def cuda_uuid(ordinal: int) -> UUID:
    """NVML numbers GPUs in its own order and ignores CUDA_VISIBLE_DEVICES, so only UUIDs match.

    This call of the driver's is the one that gives a MIG instance's own UUID, not its GPU's.
    """
    driver, device, raw = ctypes.CDLL(_CUDA_DRIVER), ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuDeviceGet(ctypes.byref(device), ordinal)
    if status := status or driver.cuDeviceGetUuid_v2(raw, device):
        raise OSError(f"CUDA gave error {status} for the UUID of device {ordinal}")
    return UUID(bytes=raw.raw)


class NvmlGpu:
    """A GPU or a MIG instance. An instance has its own memory, and its GPU's other values."""

    def __init__(self, ordinal: int, blank: GpuLoad) -> None:
        """`blank` says whose GPU it is."""
        uuid = cuda_uuid(ordinal)
        pynvml.nvmlInit()
        self._instance: int | None = None
        try:
            self._device = self._board = pynvml.nvmlDeviceGetHandleByUUID(name := f"GPU-{uuid}")
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument):
            self._device = pynvml.nvmlDeviceGetHandleByUUID(name := f"MIG-{uuid}")
            self._board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._device)
            self._instance = pynvml.nvmlDeviceGetGpuInstanceId(self._device)
        self._blank = replace(blank, uuid=name)
        self._lost = False
        self._errors = Counter[GpuError]()
        self._ecc: dict[GpuError, int] = {}
        """The driver's counts at the last reading."""
        self._last_xid: int | None = None
        self._events = self._ask(pynvml.nvmlEventSetCreate)
        if self._events is not None:
            xids = pynvml.nvmlEventTypeXidCriticalError
            self._ask(pynvml.nvmlDeviceRegisterEvents, self._board, xids, self._events)

    def read(self) -> GpuLoad:
        ask, board, self._lost = self._ask, self._board, False
        # Version 2 leaves out what the driver reserves, as nvidia-smi does.
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, self._device, pynvml.nvmlMemory_v2)
        busy = ask(pynvml.nvmlDeviceGetUtilizationRates, self._device)
        # Old drivers have only the second, which NVML 13 deprecates.
        temperature = ask(pynvml.nvmlDeviceGetTemperatureV, board, pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = ask(pynvml.nvmlDeviceGetTemperature, board, pynvml.NVML_TEMPERATURE_GPU)
        milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage, board)
        limit = ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, board)
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, board)
        self._count_ecc_errors()
        return replace(
            self._blank,
            responding=not self._lost,
            memory_used_bytes=None if memory is None else memory.used,
            memory_capacity_bytes=None if memory is None else memory.total - memory.reserved,
            utilization_ratio=None if busy is None else busy.gpu / 100,
            temperature_celsius=temperature,
            power_watts=None if milliwatts is None else milliwatts / 1000,
            power_limit_watts=None if limit is None else limit / 1000,
            throttled_by=None if reasons is None else _throttles(reasons),
            uncorrected_ecc_errors=self._ecc.get("ecc_uncorrected"),
            last_xid=self._last_xid,
            errors_total=dict(self._errors),
        )

    def await_xid(self, seconds: float) -> bool:
        """Counts the next Xid error, if one comes in that time, and returns whether one did."""
        deadline, event = time.monotonic() + seconds, None
        if self._events is not None:
            event = self._ask(pynvml.nvmlEventSetWait_v2, self._events, int(1000 * seconds))
        if event is None:
            # A wait that fails does so at once.
            time.sleep(max(0.0, deadline - time.monotonic()))
            return False
        if self._instance is not None and event.gpuInstanceId not in (
            self._instance,
            _NO_MIG_INSTANCE,
        ):
            return False
        xid = event.eventData
        if xid != self._last_xid:
            _log.error("%s on %s reported Xid %d", self._blank.uuid, self._blank.host, xid)
        self._errors["xid_application" if xid in _APPLICATION_XIDS else "xid"] += 1
        self._last_xid = xid
        return True

    def with_xids(self, reading: GpuLoad) -> GpuLoad:
        """An earlier reading, with the errors that have come since. It does not call NVML."""
        return replace(reading, last_xid=self._last_xid, errors_total=dict(self._errors))

    def close(self) -> None:
        if self._events is not None:
            self._ask(pynvml.nvmlEventSetFree, self._events)
        self._ask(pynvml.nvmlShutdown)

    def _count_ecc_errors(self) -> None:
        for kind, type_ in _ECC.items():
            count = self._ask(
                pynvml.nvmlDeviceGetTotalEccErrors, self._board, type_, pynvml.NVML_VOLATILE_ECC
            )
            if count is not None:
                # An operator can clear the driver's counts.
                self._errors[kind] += max(0, count - self._ecc.get(kind, count))
                self._ecc[kind] = count

    def _ask(self, call: Callable[..., Any], *arguments: object) -> Any:
        """None if this GPU, its driver or this user cannot give the answer."""
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            self._lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            return None


def _throttles(reasons: int) -> tuple[Throttle, ...]:
    return tuple(name for name, bits in _THROTTLES.items() if reasons & bits)
