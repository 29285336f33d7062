"""Runs the steps of a loop, fast. It returns values and calls nobody: it knows no action, no clock and no run."""

from jaxloop._engine._budget import Budget, Counts, Proposal
from jaxloop._engine._compiled import CompiledExecutor
from jaxloop._engine._donation import Donate, Donation, Ownership
from jaxloop._engine._executor import Executor, Steps
from jaxloop._engine._feed import Feed
from jaxloop._engine._handle import StateHandle
from jaxloop._engine._lockstep import Lockstep
from jaxloop._engine._pipeline import Done, Pipeline
from jaxloop._engine._stepwise import StepwiseExecutor
from jaxloop._engine._tuning import Tuning

__all__ = [
    "Budget",
    "CompiledExecutor",
    "Counts",
    "Donate",
    "Donation",
    "Done",
    "Executor",
    "Feed",
    "Lockstep",
    "Ownership",
    "Pipeline",
    "Proposal",
    "StateHandle",
    "Steps",
    "StepwiseExecutor",
    "Tuning",
]
