"""Writes the trained model for other tools."""

from collections.abc import Callable, Mapping

from jaxloop import checkpoint, distributed
from jaxloop._state import _eval_weights, _states
from jaxloop._storage import _files, _paths, _set_aside
from jaxloop._util import _extras, _tree
from jaxloop.actions._base import Action, step_for_file
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import PyTree, Run, State

_SUFFIX = ".safetensors"


class ExportAction(Action):
    """Writes the model that an evaluation would use to `directory/<step>.safetensors`.

    That is `Step.eval_weights` of the eval loop that it is attached to; on a train loop, of the run's first eval loop,
    or else of the train step. Of a `FunctionStep`, it is the `params`, with its `batch_stats` and `model_state`.

    Args:
        directory: Where the files go. Those of another run, or of steps that a run makes again, move to `superseded/`.
        interval: When to write. The last round of a run is always written.
        select: From the state to another tree to write, such as `lambda state: state.params`.
    """

    keeps_state = False
    run_at_end = True

    def __init__(
        self, directory: _paths.PathLike, interval: Interval = 1, *, select: Callable[[State], PyTree] | None = None
    ) -> None:
        super().__init__(interval)
        if not (select is None or callable(select)):
            raise TypeError(f"`select` must be a function of the state, such as `lambda s: s.params`; got {select!r}.")
        self._select = select
        self._by_loop: Mapping[str, Callable[[State], PyTree]] = {}
        _extras.require("safetensors", "export", "ExportAction")
        self._directory = _paths.resolve("directory", directory)
        _files.prepare(self._directory)

    def on_run_begin(self, run: Run) -> None:
        """Sets aside the files of later steps, which would pass for this run's."""
        of_evaluations = {name: weights for name, weights in run.eval_weights.items() if name != run.train_loop}
        self._by_loop = of_evaluations or run.eval_weights
        if self._select is None and not self._by_loop:
            _check_is_plain(run.state)
        if run.train_loop is None or not distributed.is_main():
            return
        for name in _files.names(self._directory):
            step = name.removesuffix(_SUFFIX)
            if step != name and step.isdecimal() and int(step) > run.clock.steps:
                _set_aside.set_aside(self._directory / name)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        weights = self._selector(outputs)(state)
        file = self._directory / f"{step_for_file(state, outputs)}{_SUFFIX}"
        if distributed.is_main() and _files.exists(file):
            _set_aside.set_aside(file)
        checkpoint.export_weights(file, weights)

    def _selector(self, outputs: Outputs | None) -> Callable[[State], PyTree]:
        if self._select is not None:
            return self._select
        if isinstance(outputs, Outputs) and outputs.name in self._by_loop:
            return self._by_loop[outputs.name]
        return next(iter(self._by_loop.values()), _weights_without_model)


def _weights_without_model(state: State) -> PyTree:
    _check_is_plain(state)
    return _eval_weights.of_any_state(state)


def _check_is_plain(state: State) -> None:
    if _tree.has_unnamed_keys(_states.params_of(state)):
        raise ValueError(
            "The state holds LoRA's adapters or a reparametrisation, and no `Step` of a loop says how to merge them. "
            "Pass `ExportAction(select=step.eval_weights)`."
        )
