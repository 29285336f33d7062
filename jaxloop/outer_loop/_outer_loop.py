"""The loop that interleaves training and evaluation."""

import copy
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from absl import logging

from jaxloop._adapt import _datasets, _overrides
from jaxloop._state import _states
from jaxloop._util import _checks, _repr, _settings
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.data import Stream
from jaxloop.errors import Rollback
from jaxloop.eval_loop import EvalLoop
from jaxloop.loop import Loop
from jaxloop.outer_loop import _first_state, _origin, _wiring
from jaxloop.outer_loop._evaluation import EvalContext, EvalSpec, Evaluation
from jaxloop.outer_loop._interrupted import InterruptKeeper
from jaxloop.outputs import STOP_LOOP, Outputs
from jaxloop.run import Checkpointer, RunContext, SignalHandler
from jaxloop.schedule import Clock, Every
from jaxloop.step import StepProgram
from jaxloop.types import Dataset, Position, State, Usage

# A run that is one loop would never come to a number of loops.
_SAVES_WITHIN_ONE_LOOP = Every(seconds=300)


class _LastCall(NamedTuple):
    """Where the last call ended, so that the next can go on from there."""

    clock: Clock
    is_its_state: Callable[[State], bool]


class OuterLoop:
    """Runs a train loop again and again, with eval loops in between, until a limit is met.

    To train further, call it again with the state that it returned, the same dataset and a higher limit. After an
    error, it can go on only from a checkpoint. It handles signals only if the run saves; otherwise Ctrl-C acts at once,
    and the exception's `state` is the last good one, or None if a step had just overwritten it. Before each evaluation,
    it calls the eval dataset's `set_epoch`, if there is one, with 0.

    Without a train loop, it writes nothing to the checkpoint directory, and skips a step that is deleted or damaged.
    Started again, it evaluates every step that is kept, and logs only what the log lacks.

    Args:
        train_loop: Without one, the eval loops run once; or, with a `checkpoint_spec`, on each checkpoint
            as it appears.
        eval_loops: Their names must differ; those without one are numbered.
        checkpoint_spec: Where to resume from and save to.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> train = jl.TrainLoop(jl.FunctionStep(lambda mean, x: ((mean + x.mean()) / 2, None)))
        >>> evaluate = jl.EvalLoop(jl.FunctionStep(lambda mean, x: {"error": abs(x.mean() - mean)}, train=False))
        >>> data = [np.full(4, 8.0)] * 2
        >>> state, outputs = jl.OuterLoop(train, [evaluate])(0.0, data, train_epochs=2, eval_specs=[jl.EvalSpec(data)])
        >>> outputs.step, outputs.stop_reason, outputs.evals["eval"].summary()
        (4, 'completed', {'error': 0.5})
    """

    def __init__(
        self,
        train_loop: Loop | None = None,
        eval_loops: Sequence[EvalLoop] | None = None,
        checkpoint_spec: CheckpointSpec | None = None,
    ) -> None:
        self._train_loop = train_loop
        self._eval_loops: list[EvalLoop] = _checks.listed("eval_loops", eval_loops)
        self._spec = checkpoint_spec
        _wiring.check_parts(train_loop, self._eval_loops, checkpoint_spec)
        self._last_call: _LastCall | None = None
        self._stream: Stream | None = None
        self._bookmark: Position | None = None  # A copy has this in place of the stream.
        self._keeper = InterruptKeeper()

    def __getstate__(self) -> dict[str, object]:
        """A copy knows where the last call ended, but holds neither its data nor its state."""
        return {
            **vars(self),
            "_last_call": self._last_call and _LastCall(self._last_call.clock, lambda state: False),
            "_stream": None,
            "_bookmark": self._stream.bookmark() if self._stream else self._bookmark,
            "_keeper": InterruptKeeper(),
        }

    def __repr__(self) -> str:
        return _repr.of(
            self,
            loops=[loop.name for loop in self._loops()],
            checkpoints=self._spec and self._spec.checkpoint_dir,
        )

    def __call__(
        self,
        state: State,
        train_dataset: Dataset | None = None,
        train_total_steps: int | None = None,
        train_loop_steps: int | None = None,
        eval_specs: Sequence[EvalSpec] | None = None,
        *,
        train_epochs: int | None = None,
        train_total_examples: int | None = None,
        train_total_seconds: float | None = None,
        train_total_tokens: int | None = None,
        log_num_flops: bool = False,
    ) -> tuple[State, Outputs]:
        """Trains until the first limit is met, the data ends, or an action stops the run.

        Args:
            state: The state to start from, unless there is a checkpoint. Or a function without arguments that makes
                it, so that the run holds the only copy, and may overwrite those arrays. A resume only traces it.
            train_dataset: An iterable of batches, or a function that returns one.
            train_total_steps: The global step at which to end.
            train_loop_steps: Rounds of training end at multiples of this. By default a round is an epoch or, without
                `train_epochs`, lasts until an evaluation or one of its actions is due by an `Every`.
            eval_specs: One `EvalSpec` for each eval loop.
            train_epochs: How often to go through `train_dataset`.
            train_total_examples: End with the step that reaches this many examples.
            train_total_seconds: End once this much time has passed.
            train_total_tokens: End with the step that reaches this many tokens, by the step's `count_tokens`.
            log_num_flops: Log the FLOPs of a train step, at the end.

        Returns:
            The last state, and the last round's outputs with `evals`, `stop_reason`, `usage` and `history` set.
            Without a train loop, they are the last evaluation's.
        """
        limits = _limits(train_total_steps, train_epochs, train_total_examples, train_total_seconds, train_total_tokens)
        loop_steps = _checks.optional_integer("train_loop_steps", train_loop_steps)
        if self._train_loop is not None:
            _datasets.check("train_dataset", train_dataset)
        elif train_dataset is not None:
            raise ValueError("There is a `train_dataset`, but this `OuterLoop` has no `train_loop`. Give it one.")
        specs = _checks.listed("eval_specs", eval_specs)
        _wiring.check_eval_specs(self._eval_loops, specs, self._spec.best if self._spec else None)

        if self._train_loop is None:
            result = self._evaluate_only(state() if _first_state.is_function(state) else state, specs)
        else:
            loop_ends = _loop_ends(self._train_loop, loop_steps, limits, specs)
            result = self._train(self._train_loop, state, train_dataset, specs, limits, loop_ends)
        if log_num_flops:
            StepProgram.of((self._train_loop or self._eval_loops[0]).step).counters.log_flops()
        return result

    def _train(
        self,
        train: Loop,
        state: State,
        dataset: Dataset,
        specs: list[EvalSpec],
        limits: Mapping[str, float],
        loop_ends: list[Every],
    ) -> tuple[State, Outputs]:
        saver = self._checkpointer(loop_ends)
        keeper = self._keeper if saver is None and _settings.is_in_notebook() else None
        origin = _origin.find(train, state, self._clock_to_continue(state), saver, keeper, limits)
        self._last_call = None
        data = self._stream_of(dataset, limits, origin.continues or bool(keeper and origin.snapshot))
        pairs = zip(self._eval_loops, specs, strict=True)
        evaluations = [Evaluation(loop, spec, origin.first_clock) for loop, spec in pairs]
        keeps_state = any(map(_may_keep_results, self._loops()))
        run = RunContext(
            [train, *self._eval_loops],
            data,
            limits=limits,
            monitors=[monitor for monitor in (saver, keeper) if monitor],
            components={evaluation.loop.name: evaluation for evaluation in evaluations},
            loop_ends=loop_ends,
            clock=origin.last_clock,
            keeps_state=keeps_state,
            changes_data=any(spec.should_eval_fn for spec in specs),
        )
        if self._may_roll_back() and train.loop_state.info.donates and not origin.is_ours:
            raise ValueError("A rollback may need the first state, which `donate=True` gives away. Pass a function.")
        state, donate = origin.restored_into(run, train, evaluations, loop_ends)

        earlier_usage = Usage()
        while True:
            try:
                with run.running(state, donate=donate and not keeps_state):
                    if keeper or (saver and saver.uses_snapshots):
                        run.add_monitor(SignalHandler())
                    while not _evaluate_and_commit(run, state, evaluations):
                        state, _ = train(state, data, run.loop_length())
                    run.run_final_actions(train, state)
                    _evaluate_last_step(run, state, evaluations, EvalContext(run.clock.steps, run.loop_count))
                break
            except Rollback as rollback:
                traceback.clear_frames(rollback.__traceback__)  # They hold the bad state.
                del state
                earlier_usage += run.usage()
                state = origin.rolled_back(run, rollback)
                donate = origin.is_ours

        self._last_call = _LastCall(run.clock, _states.recognizer(state))
        return state, _result(run, train.loop_state.last_outputs, train.name, evaluations, earlier_usage)

    def _evaluate_only(self, state: State, specs: list[EvalSpec]) -> tuple[State, Outputs]:
        start = Clock(steps=_states.step_of(state) or 0)
        evaluations = [Evaluation(loop, spec, start) for loop, spec in zip(self._eval_loops, specs, strict=True)]
        run = RunContext(self._eval_loops, shared=True if self._spec else None)
        with run.running(state):
            context: EvalContext | None = EvalContext(run.clock.steps, 0)
            if self._spec is not None:
                state, context = _follow(run, self._spec, state, evaluations)
            if context is not None:
                _evaluate_last_step(run, state, evaluations, context)
        last = next((each.outputs for each in reversed(evaluations) if each.outputs is not None), None)
        return state, _result(run, last, "train", evaluations, Usage())

    def _checkpointer(self, loop_ends: list[Every]) -> Checkpointer | None:
        spec = self._spec
        if spec is None:
            return None
        if not loop_ends and not isinstance(spec.interval, Every | None):
            spec = dataclasses.replace(spec, interval=_SAVES_WITHIN_ONE_LOOP)
        return Checkpointer(spec)

    def _clock_to_continue(self, state: State) -> Clock | None:
        """Returns the clock of the last call, if `state` is where that call ended."""
        last = self._last_call
        if last is None or _first_state.is_function(state):
            return None
        step = _states.step_of(state)
        if step is None:
            # A state that counts no steps might be a new one, which must not replace a checkpoint.
            return last.clock if self._spec is None or last.is_its_state(state) else None
        return last.clock if step == last.clock.steps else None

    def _stream_of(self, dataset: Dataset, limits: Mapping[str, float], continues: bool) -> Stream:
        """Keeps the last call's stream, with what was read ahead, if this call goes on with the same data."""
        stream = self._stream
        epochs = int(limits["epochs"]) if "epochs" in limits else None
        if stream and _is_same(stream.dataset, dataset) and (continues or isinstance(dataset, Iterator)):
            stream.limit_epochs(epochs)
            return stream
        fast_forward = self._spec is None or self._spec.fast_forward
        track_state = self._spec is not None or (bool(_datasets.accessors(dataset)) and self._may_roll_back())
        self._stream = Stream(dataset, epochs, fast_forward=fast_forward, track_state=track_state)
        if continues and self._bookmark:
            self._stream.go_on_from(self._bookmark)
        self._bookmark = None
        return self._stream

    def _loops(self) -> list[Loop]:
        return [loop for loop in (self._train_loop, *self._eval_loops) if loop]

    def _may_roll_back(self) -> bool:
        return any(loop.loop_state.may_roll_back for loop in self._loops())

    # For scripts in which an instance named `outer_loop` hides the module.
    CheckpointSpec = CheckpointSpec
    EvalSpec = EvalSpec
    STOP_LOOP = STOP_LOOP


def _limits(
    steps: int | None, epochs: int | None, examples: int | None, seconds: float | None, tokens: int | None
) -> dict[str, float]:
    given = {
        "steps": _checks.optional_integer("train_total_steps", steps, minimum=0),
        "epochs": _checks.optional_integer("train_epochs", epochs, minimum=0),
        "examples": _checks.optional_integer("train_total_examples", examples, minimum=0),
        "tokens": _checks.optional_integer("train_total_tokens", tokens, minimum=0),
        "seconds": None if seconds is None else _checks.positive("train_total_seconds", seconds),
    }
    return {unit: limit for unit, limit in given.items() if limit is not None}


def _loop_ends(train: Loop, loop_steps: int | None, limits: Mapping[str, float], specs: list[EvalSpec]) -> list[Every]:
    if loop_steps is not None:
        return [Every(steps=loop_steps)]
    if "epochs" in limits:
        return [Every(epochs=1)]
    evaluations = [spec.eval_loop_interval for spec in specs if isinstance(spec.eval_loop_interval, Every)]
    return evaluations + train.loop_state.schedules(with_step=False)


def _may_keep_results(loop: Loop) -> bool:
    """A subclass's own `__call__` sees the states on their way in and out."""
    promise = _overrides.declared(loop, "keeps_state", ("__call__",))
    return _overrides.overrides(loop, Loop, "__call__") and promise is not False


def _follow(
    run: RunContext, spec: CheckpointSpec, state: State, evaluations: list[Evaluation]
) -> tuple[State, EvalContext | None]:
    """Evaluates checkpoints as they appear. Returns the last state, and its context unless there is no more to do."""
    context = None
    for count, snapshot in enumerate(Checkpointer(spec).follow(like=state), 1):
        run.move_to(snapshot)
        state = snapshot.state
        context = EvalContext(run.clock.steps, count, is_continuous_eval=True)
        for evaluation in evaluations:
            evaluation.run_if_due(run, state, context)
        run.flush()
        if run.is_stopping:
            return state, None
    if context is None:
        logging.warning("No checkpoint of %s was evaluated.", spec.checkpoint_dir)
    return state, context


def _evaluate_and_commit(run: RunContext, state: State, evaluations: list[Evaluation]) -> bool:
    """Returns whether training is over."""
    context = EvalContext(run.clock.steps, run.loop_count)
    for evaluation in evaluations:
        evaluation.run_if_due(run, state, context)
    run.commit(state)
    return run.stop_reason is not None


def _evaluate_last_step(run: RunContext, state: State, evaluations: list[Evaluation], context: EvalContext) -> None:
    for evaluation in evaluations:
        evaluation.run_once(run, state, context)
    for evaluation in evaluations:
        evaluation.recover_outputs(run, state)


def _result(run: RunContext, last: Outputs | None, name: str, evaluations: list[Evaluation], earlier: Usage) -> Outputs:
    outputs = copy.copy(Outputs(name=name, step=run.clock.steps) if last is None else last)
    outputs.evals = {e.loop.name: e.outputs for e in evaluations if e.outputs is not None}
    if any(np.any(each.get(STOP_LOOP, False)) for each in outputs.evals.values()):
        outputs[STOP_LOOP] = True
    outputs.stop_reason = run.stop_reason
    outputs.usage = earlier + run.usage()
    outputs.history = run.history()
    if outputs.clock is None:  # The run was finished before this launch.
        outputs.clock = run.clock
    return outputs


def _is_same(old: Dataset, new: Dataset) -> bool:
    return old is new or (inspect.ismethod(new) and new == old)
