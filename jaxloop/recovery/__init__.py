"""Takes a run back to before a bad step, and keeps the history of its attempts."""

from jaxloop.recovery._journal import Journal as Journal
from jaxloop.recovery._rollback import Recovery as Recovery
from jaxloop.recovery._rollback import rollback_for as rollback_for

__all__: list[str] = []
