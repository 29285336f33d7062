"""Exchanges short messages between the hosts, through the key-value store of `jax.distributed`.

Each process posts its message and counts itself. The last to come posts all messages as the answer, for which the
others wait. So a process makes at most six requests, however many there are, and no device takes part.

The store cannot tell a process that is late from one that has died, or that waits in some other collective. A process
that has waited for long therefore posts an empty answer, which sends all to the devices. The first answer holds.
"""

import functools
import json
import zlib
from typing import Any

import jax

# Well below the heartbeat timeout, after which JAX aborts this process without an exception.
_SECONDS_TO_WAIT = 5
_MOST_BYTES_OF_ALL = 2**20
_NO_ANSWER = b"-"


def gather(number: int, message: bytes) -> list[bytes] | None:
    """Returns the message of each process. Or else None, in all processes: then they must use the devices.

    Args:
        number: The same in all processes, and one more than in the exchange before.
    """
    client = _client()
    if client is None:
        return None
    folder = f"jaxloop/{number}"
    count = jax.process_count()
    answer = None
    if len(message) * count > _MOST_BYTES_OF_ALL:
        answer = _settle(f"{folder}/answer", _NO_ANSWER)
    else:
        client.key_value_set(f"{folder}/messages/{jax.process_index()}", message.hex())
    if client.key_value_increment(f"{folder}/count", 1) == count:
        answer = answer or _settle(f"{folder}/answer", _joined(client.key_value_dir_get(f"{folder}/messages/")))
        client.key_value_delete(f"jaxloop/{number - 1}/")  # All have come here, so none is still reading that.
    answer = answer or _wait_for(f"{folder}/answer")
    if answer == _NO_ANSWER:
        return None
    return [bytes.fromhex(text) for text in json.loads(zlib.decompress(answer))]


@functools.cache
def _client() -> Any:
    """Returns None if there is no service, as on a TPU pod that has not called `initialize`."""
    if not jax.distributed.is_initialized():
        return None
    import orbax.checkpoint  # JAX does not export its client.

    return orbax.checkpoint.multihost.get_jax_distributed_client()


def _joined(entries: list[tuple[str, str]]) -> bytes:
    """The messages are much alike, so compressing them spares process 0 most of what it sends to each process."""
    by_process = {int(key.rpartition("/")[2]): text for key, text in entries}
    return zlib.compress(json.dumps([by_process[index] for index in sorted(by_process)]).encode())


def _wait_for(key: str) -> bytes:
    try:
        return _client().blocking_key_value_get_bytes(key, 1000 * _SECONDS_TO_WAIT)
    except jax.errors.JaxRuntimeError:
        return _settle(key, _NO_ANSWER)


def _settle(key: str, answer: bytes) -> bytes:
    """Posts an answer, unless another process has. Returns the one that holds."""
    try:
        _client().key_value_set_bytes(key, answer)
    except jax.errors.JaxRuntimeError:
        return _client().key_value_try_get_bytes(key)
    return answer
