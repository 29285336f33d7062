"""What all steps share: compilation, the host hooks and the actions around a pure `run`."""

import abc
import collections
import contextlib
import contextvars
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging

from jaxloop._jaxpr._recompile import RecompileNotice
from jaxloop._util import _arrays, _batches, _checks, _settings, _states, _tree
from jaxloop.actions import ActionLike, ActionList
from jaxloop.distributed import Coordinator
from jaxloop.outputs import Averaged, Skipped, flatten_outputs, stack_outputs, step_outputs
from jaxloop.partition import Partitioner, SingleDevicePartitioner
from jaxloop.schedule import Clock
from jaxloop.step._flops import FlopCounter
from jaxloop.types import Batch, Output, State

# `run` takes only a state and a batch, so the batch's place in an evaluation reaches it this way.
batch_index: contextvars.ContextVar[Any] = contextvars.ContextVar("batch_index", default=0)


class BaseStep(abc.ABC):
    """The interface of `Step` and `FunctionStep`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _checks.not_defined(cls, "should_shard_batch", "return_state_from_step")

    def __init__(
        self,
        partitioner: Partitioner | None,
        train: bool,
        begin_actions: Sequence[ActionLike] | None = (),
        end_actions: Sequence[ActionLike] | None = (),
    ) -> None:
        if not isinstance(partitioner, Partitioner | None):
            raise TypeError(f"`partitioner` must be an instance of `Partitioner`; got {partitioner!r}.")
        if not isinstance(train, bool):
            raise TypeError(f"`train` must be True or False; got {train!r}.")
        self._partitioner = partitioner or SingleDevicePartitioner()
        self._train = train
        self._begin_actions = ActionList("begin_actions", begin_actions)
        self._end_actions = ActionList("end_actions", end_actions)
        self._calls = 0
        self._examples = 0
        self._first_call: float | None = None
        self._counter = _batches.Counter()
        self._notice = RecompileNotice(f"The {'train' if train else 'eval'} step")
        self._traces = 0
        self._state_shapes: State = None
        self._flop_counter = FlopCounter(self)
        self._jit_options: dict[str, Any] = {}
        self._cache: dict[Any, Any] = {}
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    @property
    def train(self) -> bool:
        """Whether this step trains."""
        return self._train

    @property
    def partitioner(self) -> Partitioner:
        """Where the state and the batches live."""
        return self._partitioner

    @property
    def num_flops(self) -> int | None:
        """The FLOPs of a step on the first batch that it ran, as `stats.flop` counts them; None before that."""
        return self._flop_counter.first.flops if self._flop_counter.first else None

    @abc.abstractmethod
    def run(self, state: State, batch: Batch) -> tuple[State, Output | None]:
        """The step itself: pure, so that it works under any `jit`, `vmap` or `scan`."""

    def preprocess_batch(self, batch: Batch) -> Batch:
        """A host hook that turns what the dataset gives into arrays. Loops call it ahead of the device."""
        return batch

    def begin(self, state: State, batch: Batch) -> tuple[State, Batch]:
        """A host hook before each step. If it is overridden, loops run one step per call."""
        return state, batch

    def end(self, state: State, outputs: Output | None) -> tuple[State, Output | None]:
        """A host hook after each step. If it is overridden, loops run one step per call."""
        return state, outputs

    def count_examples(self, batch: Batch) -> int:
        """Returns the number of examples in a preprocessed batch: the leading size that its arrays share."""
        return self._counter(batch)

    def compile(self, **jit_options: Any) -> None:
        """Drops what was compiled, and sets options for `jax.jit`. With any, loops run one step per call."""
        previous, self._jit_options, self._cache = self._jit_options, jit_options, {}
        try:
            self._compiled(indexed=False, donate=False)
        except TypeError:
            self._jit_options = previous
            raise

    def __call__(self, state: State, batch: Batch, *, log_num_flops: bool = False) -> tuple[State, Output | None]:
        """Runs the compiled step, with its hooks and actions. `state` stays valid. `log_num_flops` logs those once."""
        result = self._call(state, batch)
        if log_num_flops:
            self._flop_counter.log()
        return result

    def _call(self, state: State, batch: Batch) -> tuple[State, Output | None]:
        batch = self.preprocess_batch(batch)
        if not (self._begin_actions.actions or self._end_actions.actions):
            return self._hooked(state, batch)[:2]
        examples = int(self.count_examples(batch))
        before = self._clock(state)
        count = (before.steps if self.train else self._calls) + 1
        stop = self._begin_actions.run_due(state, None, count, before)
        outputs = None
        if not stop:
            state, outputs, exact = self._hooked(state, batch)
            self._calls, self._examples = self._calls + 1, self._examples + examples
            if self._end_actions.any_due(count, clock := self._clock(state)):
                name = "train" if self.train else "eval"
                seen = step_outputs(stack_outputs(exact()), name, clock.steps, examples)
                stop = self._end_actions.run_due(state, seen, count, clock)
        if stop:
            stop.state, stop.outputs = state, outputs
            raise stop
        return state, outputs

    def _clock(self, state: State) -> Clock:
        """The clock of a step that is called without a loop."""
        step = _states.step_of(state)
        self._first_call = self._first_call or time.monotonic()
        return Clock(self._calls if step is None else step, self._examples, 0, time.monotonic() - self._first_call)

    def _overrides(self, name: str, base: type | None = None) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(base or BaseStep, name)

    def _hooked(
        self, state: State, batch: Batch, index: int = 0, donate: bool = False, whole: bool = False
    ) -> tuple[State, Output | None, Callable[[], Output]]:
        """Runs `begin`, the compiled step and `end`. The third result gives the outputs with their weights."""
        state, batch = pair(self.begin(state, batch), "`begin`", "(state, batch)")
        placed = self._placed(batch := _batches.as_arrays(batch), whole)
        state = _states.as_arrays(state)
        indexed = bool(index) and hasattr(state, "step") and hasattr(state, "replace")
        if indexed:
            # A partitioner compiles functions of exactly two arguments, so the index travels with the step.
            state = state.replace(step=_with_index(state.step, index))
        traces, started = self._traces, time.perf_counter()
        compiled = self._unsharded(indexed, state) if placed is None else self._compiled(indexed, donate)
        with _settings.as_asked():
            state, (outputs, weighed, token) = compiled(state, batch if placed is None else placed)
        if self._traces != traces:
            self._notice.compiled(time.perf_counter() - started)
        self._limit_flight(token)
        plain = {name: outputs[name] for name in weighed}
        state, outputs = pair(self.end(state, outputs), "`end`", "(state, outputs)")

        def exact() -> Output:
            named = flatten_outputs(outputs)
            return {name: weighed[name] if plain.get(name) is value else value for name, value in named.items()}

        return state, outputs, exact

    def _placed(self, batch: Batch, whole: bool) -> Batch | None:
        """Returns None for a batch that the partitioner cannot place, since its rows do not divide."""
        if not whole or _batches.is_global(batch):
            try:
                return self.partitioner.shard_batch(batch)
            except ValueError as error:
                if Coordinator().active or not re.search("divisible|evenly divide", str(error)):
                    raise
        return self.partitioner.shard_global_batch(batch)

    def _limit_flight(self, token: Any) -> None:
        """With jax 0.10, some 40 calls with collectives in flight deadlock on a CPU."""
        if not isinstance(token, jax.core.Tracer) and isinstance(token, jax.Array) and token.sharding.num_devices > 1:
            self._in_flight.append(token)
            if len(self._in_flight) > 8:
                self._in_flight.popleft().block_until_ready()

    def _single(self, indexed: bool) -> Callable[..., Any]:
        def step(state: State, batch: Batch) -> tuple[State, Any]:
            index = 0
            if indexed:
                state, index = state.replace(step=state.step[0]), state.step[1]
            if not _settings.jit_is_off():
                self._flop_counter.note_shapes(state, batch)
            state, outputs = self._traced(state, batch, index)
            entries = outputs.items() if isinstance(outputs, dict) else ()
            weighed = {name: value for name, value in entries if isinstance(value, Averaged | Skipped)}
            return state, (as_plain(outputs) if weighed else outputs, weighed, jnp.zeros(()))

        return step

    def _compiled(self, indexed: bool, donate: bool) -> Callable[..., Any]:
        if (indexed, donate) not in self._cache:
            options = {**({"donate_argnums": 0} if donate else {}), **self._jit_options}
            self._cache[indexed, donate] = self.partitioner.partition(self._single(indexed), **options)
        return self._cache[indexed, donate]

    def _unsharded(self, indexed: bool, state: State) -> Callable[..., Any]:
        """Compiles the step for a batch that goes whole to every device. The state stays laid out as it is."""
        leaves, structure = jax.tree.flatten(state)
        key = ("unsharded", indexed, structure, shardings := tuple(x.sharding if x.committed else None for x in leaves))
        if key not in self._cache:
            logging.warning("A batch's rows do not divide among the devices, so each device runs all of them.")
            self._cache[key] = jax.jit(
                self._single(indexed), out_shardings=(jax.tree.unflatten(structure, shardings), None)
            )
        compiled, mesh = self._cache[key], self.partitioner.mesh

        def call(state: State, batch: Batch) -> Any:
            with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
                return compiled(state, batch)

        return call

    def _run_exactly(self, state: State, batch: Batch) -> Any:
        """Like `run`, but an average may keep its weight."""
        return self.run(state, batch)

    def _traced(self, state: State, batch: Batch, index: Any) -> tuple[State, Any]:
        """Runs the step under a trace, and checks what it returns."""
        if not _settings.jit_is_off():
            self._notice.see(state, batch)
            self._traces += 1
        before = jax.tree.map(lambda leaf: leaf, state)  # `run` may change a dict in place.
        token = batch_index.set(index)
        try:
            state, outputs = pair(self._run_exactly(state, batch), "A step", "(state, outputs)")
        finally:
            batch_index.reset(token)
        if changes := _tree.differences("state", before, state):
            raise TypeError(
                f"The step changed the state's form: {_tree.some(changes)}. It must return the structure, "
                "shapes and dtypes that it got; cast the result, or give the first state that form."
            )
        for path, leaf in _tree.named_leaves(outputs):
            if not (_tree.is_array(leaf) or isinstance(leaf, int | float | complex)):
                raise TypeError(f"The output {path!r} is {_tree.describe(leaf)}; a step can return only arrays.")
        return state, outputs


def as_plain(outputs: Output) -> Output:
    def plain(value: Any) -> Any:
        return value._value(jnp) if isinstance(value, Averaged | Skipped) else value

    return {name: plain(value) for name, value in outputs.items()}


def pair(result: Any, who: str, what: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        found = f"{len(result)} values" if type(result) is tuple else _tree.describe(result)
        raise TypeError(f"{who} must return `{what}`; it returned {found}.")
    return result


@_arrays.jit
def _with_index(step: jax.Array, index: int) -> jax.Array:
    return jnp.stack([step, jnp.full_like(step, index)])
