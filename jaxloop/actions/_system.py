"""Logs how busy the machine is."""

import contextlib
import ctypes
import importlib
from types import ModuleType
from typing import Any

import jax

from jaxloop import distributed
from jaxloop._util import _copies
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.actions._summary import SummaryAction
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import Run, State

# Our name for each entry of `Device.memory_stats()` that is logged.
_DEVICE_MEMORY_NAMES = {"bytes_in_use": "memory_bytes", "peak_bytes_in_use": "peak_memory_bytes"}
_CUDA_SUCCESS = 0


class SystemStatsAction(Action):
    """Writes the load of process 0's machine, under `system/`.

    | Name | Meaning |
    |---|---|
    | `cpu_percent` | This process's use of the CPU since the last write; 100 is one core |
    | `process_memory_bytes` | This process's resident memory |
    | `host_memory_percent` | How much of the machine's memory is in use |
    | `device<i>/memory_bytes`, `device<i>/peak_memory_bytes` | For each device that reports its memory |
    | `gpu<i>/utilization_percent` | For each NVIDIA GPU in use, numbered as by `nvidia-smi`; needs the extra `nvml` |

    Args:
        writer: Any writer that `SummaryAction` takes.
        interval: When to write.
    """

    keeps_state = False

    def __init__(self, writer: object, interval: Interval = 1) -> None:
        super().__init__(interval)
        self._summary = SummaryAction(writer)
        self._process = _this_process()
        self._nvml: ModuleType | None = None
        self._last_step: int | None = None

    __getstate__ = _copies.resetting(_process=None, _nvml=None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _process=_this_process())

    def on_run_begin(self, run: Run) -> None:
        """Rewinds the log as `SummaryAction` does, and connects to NVIDIA's driver if there is one."""
        self._summary.on_run_begin(run)
        self._nvml = _start_nvml()

    def on_run_end(self, run: Run) -> None:
        """Tells the writer how the run ended, and disconnects from NVIDIA's driver."""
        self._summary.on_run_end(run)
        nvml = self._nvml
        self._nvml = None
        if nvml:
            nvml.nvmlShutdown()

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        step = needs_outputs(self, outputs).step
        # On several loops, this action is called more than once at the same step.
        if step == self._last_step or not distributed.is_main():
            return
        self._last_step = step
        stats = {**self._host_stats(), **_device_memory_stats(), **self._gpu_stats()}
        self._summary(state, Outputs(stats, name="system", step=step))

    def flush(self) -> None:
        """Flushes the writer."""
        self._summary.flush()

    def get_state(self) -> dict[str, Any]:
        """Returns the writer's state, if it has one."""
        return self._summary.get_state()

    def set_state(self, saved: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._summary.set_state(saved)

    def on_fork(self, saved: dict[str, Any]) -> None:
        """Leaves the other run's log alone."""

    def _host_stats(self) -> dict[str, float]:
        import psutil

        return {
            "cpu_percent": self._process.cpu_percent(),
            "process_memory_bytes": self._process.memory_info().rss,
            "host_memory_percent": psutil.virtual_memory().percent,
        }

    def _gpu_stats(self) -> dict[str, float]:
        nvml = self._nvml
        if nvml is None:
            return {}
        stats = {}
        for bus_id in _bus_ids():
            with contextlib.suppress(nvml.NVMLError):  # A partitioned GPU does not report its utilisation.
                handle = nvml.nvmlDeviceGetHandleByPciBusId(bus_id)
                index = nvml.nvmlDeviceGetIndex(handle)
                stats[f"gpu{index}/utilization_percent"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return stats


def _this_process() -> Any:
    import psutil

    process = psutil.Process()
    process.cpu_percent()  # Each call measures since the one before, so the first only starts the count.
    return process


def _bus_ids() -> list[bytes]:
    """Asks CUDA where this process's GPUs are. NVML lists all of the machine's, and may number them differently."""
    ordinals = [device.local_hardware_id for device in jax.local_devices() if device.platform == "gpu"]
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    bus_ids = []
    for ordinal in ordinals:
        device = ctypes.c_int()
        bus_id = ctypes.create_string_buffer(32)
        if cuda.cuDeviceGet(ctypes.pointer(device), ordinal) != _CUDA_SUCCESS:
            continue
        if cuda.cuDeviceGetPCIBusId(bus_id, len(bus_id), device) == _CUDA_SUCCESS:
            bus_ids.append(bus_id.value)
    return bus_ids


def _start_nvml() -> ModuleType | None:
    """Returns NVIDIA's management library, or None on a machine without that package or without a driver."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml


def _device_memory_stats() -> dict[str, float]:
    stats = {}
    for index, device in enumerate(jax.local_devices()):
        memory = device.memory_stats() or {}
        for key, name in _DEVICE_MEMORY_NAMES.items():
            if key in memory:
                stats[f"device{index}/{name}"] = memory[key]
    return stats
