"""Keeps the latest instant from which a run could go on, and sets a run back to one."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from absl import logging

from jaxloop._adapt import _hooks
from jaxloop._adapt._hooks import Hooks
from jaxloop._engine import StateHandle
from jaxloop._util import _json
from jaxloop.loop import LoopProgress, LoopState
from jaxloop.outputs import Accumulator, Outputs
from jaxloop.run._training import Training
from jaxloop.schedule import Clock
from jaxloop.types import Position, Snapshot, is_donated


@runtime_checkable
class Resumable(Protocol):
    """Anything with plain data to keep in checkpoints."""

    def get_state(self) -> Any: ...
    def set_state(self, saved: Any, /) -> None: ...


class _Instant(NamedTuple):
    """The part of a snapshot that changes with every call. It costs nothing to keep.

    Attributes:
        stop: The reason of a request to stop, if there had been one.
        progress: The train loop that was under way.
        is_uncommitted: Whether a train loop had returned, and the code after it had not reached `commit`.
        outputs: Those of the last train loop.
    """

    state: StateHandle
    clock: Clock
    position: Position | None
    stop: str | None
    progress: LoopProgress | None
    is_uncommitted: bool
    outputs: Outputs | None


class Ledger:
    """Knows every resumable part of a run by name, and pairs each instant with the states that those had then.

    Attributes:
        loops: The run's loops.
        train_loop: The one of them that trains.
        components: The run's other resumable parts.
        training: Where the train loop stands.
    """

    def __init__(self, loops: Sequence[LoopState], components: Mapping[str, Resumable] | None) -> None:
        self.loops = _checked_loops(loops)
        self.train_loop = next((loop for loop in loops if loop.info.trains), None)
        self.components = _checked_components(components)
        self.training = Training()
        self._instant: _Instant | None = None
        self._snapshot: Snapshot | None = None
        self._pinned: tuple[StateHandle, Snapshot] | None = None
        self._loop_states: dict[str, tuple[dict[str, Any], dict[str, int]]] = {}
        self._action_states: dict[int, Any] = {}
        self._component_states: dict[str, Any] = {}

    @property
    def state(self) -> StateHandle | None:
        """The state of the latest instant."""
        return self._instant.state if self._instant else None

    @property
    def position(self) -> Position | None:
        """The place in the data at the latest instant."""
        return self._instant.position if self._instant else None

    def pin(self) -> None:
        """Makes the latest instant the one to resume from, whatever is noted later, until `unpin`."""
        if self._pinned is None and self._instant is not None:
            self._pinned = (self._instant.state, self.snapshot())

    def unpin(self) -> None:
        self._pinned = None

    def has_lost_pinned_state(self) -> bool:
        if self._pinned is None:
            return False
        state, _ = self._pinned
        return state.replay is None and state.is_overwritten()

    def snapshot_to_resume(self) -> Snapshot:
        if self._pinned is None:
            return self.snapshot()
        state, snapshot = self._pinned
        if is_donated(snapshot.state) and state.recover():
            snapshot = dataclasses.replace(snapshot, state=state.peek())
            self._pinned = (state, snapshot)
        return snapshot

    def capture(self, names: Collection[str] | None = None) -> None:
        """Copies the states of the loops and the components of these names, with their actions'; by default, of all."""
        loop_states = {}
        action_states = {}
        for loop in self.loops:
            if names is None or loop.name in names:
                actions = loop.resumable_actions()
                # An action may sit on several loops, so those hold it by its identity.
                loop_states[loop.name] = (loop.get_state(), {name: id(action) for name, action in actions.items()})
                action_states.update({id(action): _encoded_state(action) for action in actions.values()})
        chosen = self.components.keys() if names is None else self.components.keys() & names
        component_states = {name: _encoded_state(self.components[name]) for name in chosen}
        # Only now, since a `get_state` that fails must leave the last instant whole.
        self._loop_states.update(loop_states)
        self._action_states.update(action_states)
        self._component_states.update(component_states)

    def note(self, state: StateHandle, clock: Clock, position: Position | None, stop: str | None) -> None:
        """Takes this as the latest instant, with the states that were captured last."""
        training = self.training
        outputs = self.train_loop.last_outputs if self.train_loop else None
        self._instant = _Instant(state, clock, position, stop, training.progress, training.has_returned, outputs)
        self._snapshot = None

    def forget(self) -> None:
        """Lets go of the state."""
        self._instant = None
        self._snapshot = None
        self._pinned = None

    def forget_snapshot(self) -> None:
        """Has the next snapshot built anew, since the state has been computed again."""
        self._snapshot = None

    def snapshot(self) -> Snapshot:
        """Returns the same object until another instant is noted."""
        if self._instant is None:
            raise RuntimeError("There is no snapshot before the run has begun.")
        if self._snapshot is None:
            self._snapshot = self._build(self._instant)
        return self._snapshot

    def snapshot_of_start(self, clock: Clock, position: Position) -> Snapshot | None:
        """Returns a snapshot without a state, of a run that has not begun. None if a part cannot give its own yet."""
        try:
            self.capture()
            return self._build(_Instant(StateHandle.of(None), clock, position, None, None, False, None))
        except Exception:  # Only a run that saves or rolls back needs them, and says so when it does.
            return None

    def reset(self, clock: Clock) -> None:
        """Has the loops forget earlier runs."""
        for loop in self.loops:
            loop.reset(clock)

    def restore(self, snapshot: Snapshot) -> None:
        """Sets loops, actions and components to the snapshot. One that it does not hold keeps its own state."""
        for name, saved in snapshot.components.items():
            if name in self.components:
                self.components[name].set_state(saved)
            elif snapshot.progress is None or name not in snapshot.progress["loops"]:
                logging.warning("The checkpoint holds the component %r, which this run lacks. It is dropped.", name)
        self.reset(snapshot.clock)
        self.training = Training()
        if snapshot.progress is None:
            return
        self._restore_loops(snapshot.progress, snapshot.clock, snapshot.is_fork)
        unfinished = snapshot.progress["unfinished"]
        if not unfinished:
            self.training = Training(had_returned=snapshot.progress["uncommitted"])
            return
        accumulator = Accumulator()
        accumulator.set_state(unfinished["record"])
        self.training = Training(LoopProgress(Clock.from_dict(unfinished["began"]), accumulator, is_resumed=True))

    def _build(self, instant: _Instant) -> Snapshot:
        clock = instant.clock
        if instant.position is not None and instant.position.epochs > clock.epochs:
            # That a batch ended its epoch may show only when the next one is read.
            clock = dataclasses.replace(clock, epochs=instant.position.epochs)
        unfinished = None
        if instant.progress is not None:
            began = instant.progress.began
            record = instant.progress.accumulator.get_state(clock.steps - began.steps)
            unfinished = {"began": began.to_dict(), "record": record}
        loops = {}
        for name, (saved, actions) in self._loop_states.items():
            loops[name] = {**saved, "actions": {key: self._action_states[action] for key, action in actions.items()}}
        progress = {
            "loops": loops,
            "stop": instant.stop,
            "outputs": None if instant.outputs is None else instant.outputs.get_state(),
            "unfinished": unfinished,
            "uncommitted": instant.is_uncommitted,
        }
        components = {name: _json.decode(saved) for name, saved in self._component_states.items()}
        return Snapshot(instant.state.peek(), clock, instant.position, components, progress)

    def _restore_loops(self, progress: Mapping[str, Any], clock: Clock, is_fork: bool) -> None:
        restored: set[int] = set()
        for loop in self.loops:
            entry = progress["loops"].get(loop.name)
            if entry is None:
                continue
            has_outputs = loop.info.trains and progress["outputs"]
            loop.set_state(entry, _train_outputs(progress["outputs"], clock) if has_outputs else None)
            actions = loop.resumable_actions()
            for name, saved_name in loop.saved_names(entry).items():
                if id(actions[name]) not in restored:
                    restored.add(id(actions[name]))
                    hooks = Hooks.of(actions[name])
                    forks = is_fork and hooks.on_fork is not _hooks.ignore
                    restore = hooks.on_fork if forks else hooks.set_state
                    restore(_json.decode(entry["actions"][saved_name]))
        self._say_which_start_afresh(restored)

    def _say_which_start_afresh(self, restored: set[int]) -> None:
        for loop in self.loops:
            for name, action in loop.resumable_actions().items():
                if id(action) not in restored:
                    restored.add(id(action))
                    message = "The checkpoint has no state for this %s of the loop %r, so it starts afresh."
                    logging.warning(message, name.partition("#")[0], loop.name)


def _train_outputs(saved: Mapping[str, Any], clock: Clock) -> Outputs:
    outputs = Outputs.from_state(saved)
    if outputs.step == clock.steps:
        outputs.clock = clock
    return outputs


def _checked_loops(loops: Sequence[LoopState]) -> Sequence[LoopState]:
    names = [loop.name for loop in loops]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"{names.count(name)} loops are named {name!r}, so their metrics would mix. Give each a `name=`."
            )
    training = [loop.name for loop in loops if loop.info.trains]
    if len(training) > 1:
        raise ValueError(
            f"A run has one clock, so it takes one train loop; got {training}. Give each a run of its own."
        )
    return loops


def _checked_components(components: Mapping[str, Resumable] | None) -> dict[str, Resumable]:
    if not isinstance(components, Mapping | None):
        raise TypeError(f"`components` must be a dict from names to objects; got a {type(components).__name__}.")
    for name, component in (components or {}).items():
        if not isinstance(name, str) or not isinstance(component, Resumable):
            raise TypeError(
                f"`components[{name!r}]` needs a string as its name, and the methods `get_state` and `set_state`; "
                f"it is a {type(component).__name__}."
            )
    return dict(components or {})


def _encoded_state(owner: Resumable) -> Any:
    return _json.encode(owner.get_state(), f"{type(owner).__name__}.get_state()")
