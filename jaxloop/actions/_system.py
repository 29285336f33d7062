"""Logs how busy the machine is."""

import contextlib
import importlib
from typing import Any

import jax

from jaxloop import distributed
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.actions._summary import SummaryAction
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import Run, State


class SystemStatsAction(Action):
    """Writes the load of process 0's machine, under `system/`.

    That is `cpu_percent` (this process since the last write; 100 is one core), `process_memory_bytes` and
    `host_memory_percent`; for each device that tells, `memory_bytes` and `peak_memory_bytes`; and for each NVIDIA
    GPU, with the extra `nvml`, `utilization_percent`.
    """

    def __init__(self, writer: Any, interval: Interval = 1) -> None:
        import psutil

        super().__init__(interval)
        self._summary = SummaryAction(writer)
        self._host_memory, self._process = psutil.virtual_memory, psutil.Process()
        self._process.cpu_percent()
        self._nvml: Any = None
        self._step: int | None = None

    def on_run_begin(self, run: Run) -> None:
        """Looks for NVML."""
        self._summary.on_run_begin(run)
        with contextlib.suppress(Exception):  # Most machines have no such library, or no driver.
            nvml = importlib.import_module("pynvml")
            nvml.nvmlInit()
            self._nvml = nvml

    def on_run_end(self, run: Run) -> None:
        """Lets go of NVML."""
        nvml, self._nvml = self._nvml, None
        if nvml:
            nvml.nvmlShutdown()

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        step = needs_outputs(self, outputs).step
        if step != self._step and distributed.is_main():
            self._step = step
            self._summary(state, Outputs(self._read(), name="system", step=step))

    def flush(self) -> None:
        """Flushes the writer."""
        self._summary.flush()

    def get_state(self) -> dict[str, Any]:
        """Returns the writer's state, if it has one."""
        return self._summary.get_state()

    def set_state(self, saved: dict[str, Any]) -> None:
        """Undoes `get_state`."""
        self._summary.set_state(saved)

    def _read(self) -> dict[str, float]:
        stats = {
            "cpu_percent": self._process.cpu_percent(),
            "process_memory_bytes": self._process.memory_info().rss,
            "host_memory_percent": self._host_memory().percent,
        }
        for i, device in enumerate(jax.local_devices()):
            memory = device.memory_stats() or {}
            names = {"memory_bytes": "bytes_in_use", "peak_memory_bytes": "peak_bytes_in_use"}
            stats.update({f"device{i}/{name}": memory[key] for name, key in names.items() if key in memory})
        for i in range(self._nvml.nvmlDeviceGetCount() if self._nvml else 0):
            with contextlib.suppress(self._nvml.NVMLError):  # A partitioned GPU does not tell.
                rates = self._nvml.nvmlDeviceGetUtilizationRates(self._nvml.nvmlDeviceGetHandleByIndex(i))
                stats[f"gpu{i}/utilization_percent"] = rates.gpu
        return stats
