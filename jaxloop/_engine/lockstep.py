"""Makes the processes of a job run the same steps, on windows that they have each read for themselves."""

import bisect
import copy
import itertools
import math
from typing import Any, NamedTuple

import jax

from jaxloop import distributed
from jaxloop._engine.executors import Executor, is_compiled
from jaxloop._engine.window import Window
from jaxloop._util import _batches, _tree
from jaxloop.distributed import Coordinator, _global_batch


class Wish(NamedTuple):
    """What one process would do next.

    Attributes:
        steps: The most steps for the next call; 0 ends the loop.
        examples: The number of examples after which the call must end.
        acts: Whether it has actions to run first.
    """

    steps: int
    examples: float = math.inf
    acts: bool = False


class Lockstep:
    """Training ends with the first process's data, and evaluation with the last's."""

    def __init__(self, step: Any, executor: Executor, trains: bool) -> None:
        self._executor, self._trains = executor, trains
        self._partitioner = step.partitioner if is_compiled(step) and step.partitioner.spans_processes() else None
        self._structure: Any = None

    def agree(self, window: Window | None, wish: Wish) -> tuple[Window | None, Wish]:
        """Returns the window to run, with the examples of all processes in its counts, and what all will do."""
        replies = Coordinator().gather("the next steps", [wish, window and self._describe(window)])
        wishes, offers = [Wish(*wish) for wish, _ in replies], [offer for _, offer in replies]
        steps = min(wish.steps for wish in wishes)
        if not steps or not (all if self._trains else any)(offers):
            return None, Wish(0)
        alike = all(offer and offer["runs"] and offer["form"] == offers[0]["form"] for offer in offers)
        if alike or self._partitioner is None:
            if not all(offers):
                raise ValueError("The processes have unequal numbers of batches. That needs a step with a partitioner.")
            assert window is not None
            shared = self._in_place(window, offers, steps)
        else:
            shared, steps = self._joined(window, offers), 1
        totals = list(itertools.accumulate(shared.counts[shared.cursor :]))
        steps = min(steps, bisect.bisect_left(totals, min(wish.examples for wish in wishes)) + 1)
        return shared, Wish(steps, acts=any(wish.acts for wish in wishes))

    def _describe(self, window: Window) -> dict[str, Any]:
        batch = window.batch(window.cursor)
        self._structure = jax.tree.structure(batch)
        return {
            "form": [_tree.form_of(batch), window.capacity, window.whole],
            "runs": self._executor.can_run(window),
            "cursor": window.cursor,
            "count": window.counts[window.cursor],
        }

    def _in_place(self, window: Window, offers: list[Any], steps: int) -> Window:
        if len({offer["cursor"] for offer in offers}) > 1:
            window.compact()
        self._executor.place(window)
        rows = range(window.cursor, window.cursor + steps)
        counts = [[offer["count"]] * steps for offer in offers]
        if not self._executor.counts_by_shape:
            counts = Coordinator().gather("counting examples", window.counts[rows.start : rows.stop])
        if not window.whole:
            self._check_unsplit(window, rows)
        shared = copy.copy(window)
        totals = counts[0] if window.whole else list(map(sum, zip(*counts, strict=True)))
        shared.origin, shared.counts = window, window.counts[: rows.start] + totals
        return shared

    def _check_unsplit(self, window: Window, rows: range) -> None:
        """JAX takes it on trust that the copies of an array that is not split are equal."""
        if self._partitioner is None or window.form is None:
            return
        for i, (path, leaf) in enumerate(_tree.named_leaves(window.batch(rows.start))):
            if self._partitioner.row_axis(path, leaf) is None:
                values = [jax.tree.leaves(window.batch(row))[i] for row in rows]
                if len(set(Coordinator().gather("comparing batches", _tree.fingerprint(values)))) > 1:
                    _global_batch.refuse_unlike(path)

    def _joined(self, window: Window | None, offers: list[Any]) -> Window:
        assert self._partitioner is not None
        if any(offer and offer["form"][2] for offer in offers):
            raise ValueError("Batches that are global arrays already must come in equal numbers and shapes everywhere.")
        share = window and _batches.as_arrays(window.batch(window.cursor))
        whole = distributed.global_batch(share, self._partitioner.row_axis, self._structure)
        if _batches.is_empty(whole):
            raise ValueError("A batch has no rows in any process. Filter empty batches out of the dataset.")
        shared = self._executor.open(whole, whole=True)
        shared.origin, shared.counts = window, [sum(offer["count"] for offer in offers if offer)]
        shared.marks = window.marks[window.cursor : window.cursor + 1] if window else []
        return shared
