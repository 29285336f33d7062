"""Joins a process to its job."""

import math
import os
from collections.abc import Mapping
from typing import Any

import jax
from absl import logging

from jaxloop.distributed import _failure


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    heartbeat_timeout_seconds: int = 20,
    shutdown_timeout_seconds: int = 600,
    **options: Any,
) -> None:
    """Joins this process to its job. Call it in every process, before any other use of JAX.

    It is `jax.distributed.initialize`, except that SIGTERM keeps its meaning, and that an uncaught exception ends
    the process at once instead of waiting for the others. On a TPU pod and under Slurm it needs no arguments.
    JAX's own function works too, but then SIGTERM is ignored in a run without a `CheckpointSpec`.

    After an error in one process, the others wait up to an hour for a save, and 15 seconds for anything else. A slow
    process is waited for without limit. A leaf of a batch that has no rows must be the same in all processes. Local
    batches of different sizes are joined on the hosts, which is slow. All processes must call `checkpoint.save`. The
    actions' states that are saved are those of process 0.

    Args:
        coordinator_address: The `host:port` of process 0.
        num_processes: The number of processes in the job.
        process_id: The index of this process, from 0.
        heartbeat_timeout_seconds: How long after a process has died the others end.
        shutdown_timeout_seconds: How long a process that has finished waits for the others.
        **options: Further arguments of `jax.distributed.initialize`.
    """
    detects_devices = options.get("cluster_detection_method") in (None, "slurm") and not options.get("local_device_ids")
    if detects_devices:
        _warn_of_idle_gpus(os.environ)
    # The preemption service swallows SIGTERM, in a handler that Python can neither see nor put back.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator_address,
        num_processes,
        process_id,
        heartbeat_timeout_seconds=heartbeat_timeout_seconds,
        shutdown_timeout_seconds=shutdown_timeout_seconds,
        **options,
    )
    _failure.exit_on_uncaught_errors()


def is_main() -> bool:
    """Returns whether this is process 0, the one that prints and writes."""
    return jax.process_index() == 0


def _warn_of_idle_gpus(environment: Mapping[str, str]) -> None:
    """Under Slurm, JAX gives each task only the GPU that has the task's number on its node."""
    names = ("SLURM_GPUS_ON_NODE", "SLURM_NTASKS", "SLURM_STEP_NUM_NODES")
    if "JAX_LOCAL_DEVICE_IDS" in environment or not all(environment.get(name, "").isdigit() for name in names):
        return
    gpus, tasks, nodes = (int(environment[name]) for name in names)
    tasks_per_node = math.ceil(tasks / nodes)
    if tasks_per_node < gpus and environment.get("SLURM_LOCALID") == "0":
        logging.warning(
            "This node has %d GPUs, but only %d Slurm task(s), and JAX gives each task one GPU. Start the job with "
            "`--ntasks-per-node=%d`, or pass each task's GPUs as `initialize(local_device_ids=...)`.",
            gpus,
            tasks_per_node,
            gpus,
        )
