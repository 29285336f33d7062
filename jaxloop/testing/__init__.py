"""Checks with which to prove parts of your own. Each raises an `AssertionError` that says what is wrong."""

from jaxloop.testing._metric import check_metric
from jaxloop.testing._model import check_model
from jaxloop.testing._partitioner import check_partitioner
from jaxloop.testing._resume import check_resume

__all__ = ["check_metric", "check_model", "check_partitioner", "check_resume"]
