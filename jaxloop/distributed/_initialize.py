"""Joins a process to its job."""

from typing import Any

import jax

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

    Args:
        coordinator_address: The `host:port` of process 0.
        num_processes: The number of processes in the job.
        process_id: The index of this process, from 0.
        heartbeat_timeout_seconds: How long after a process has died the others end.
        shutdown_timeout_seconds: How long a process that has finished waits for the others.
        **options: Further arguments of `jax.distributed.initialize`.
    """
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
