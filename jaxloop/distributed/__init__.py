"""Jobs of several processes."""

from jaxloop.distributed._collectives import connect as connect
from jaxloop.distributed._collectives import replicated as replicated
from jaxloop.distributed._collectives import to_host as to_host
from jaxloop.distributed._collectives import uncommitted as uncommitted
from jaxloop.distributed._coordinator import Coordinator
from jaxloop.distributed._global_batch import check_replicated as check_replicated
from jaxloop.distributed._global_batch import global_batch as global_batch
from jaxloop.distributed._initialize import initialize, is_main

__all__ = ["Coordinator", "initialize", "is_main"]
