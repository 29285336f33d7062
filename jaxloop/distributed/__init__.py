"""Jobs of several processes."""

from jaxloop.distributed._collectives import connect, replicated, to_host, uncommitted
from jaxloop.distributed._coordinator import Coordinator
from jaxloop.distributed._global_batch import check_replicated, global_batch
from jaxloop.distributed._initialize import initialize, is_main

__all__ = [
    "Coordinator",
    "check_replicated",
    "connect",
    "global_batch",
    "initialize",
    "is_main",
    "replicated",
    "to_host",
    "uncommitted",
]
