"""Keeps the latest instant from which a run could go on, and sets a run back to one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from absl import logging

from jaxloop._util import _json
from jaxloop.data import Position
from jaxloop.outputs import Accumulator, Outputs
from jaxloop.run._loops import LoopComponent, LoopProgress
from jaxloop.run._snapshot import Snapshot
from jaxloop.run._training import Training
from jaxloop.schedule import Clock
from jaxloop.types import State


@runtime_checkable
class Resumable(Protocol):
    """Anything with plain data to keep in checkpoints."""

    def get_state(self) -> Any: ...
    def set_state(self, saved: Any, /) -> None: ...


class Instant(NamedTuple):
    """The part of a snapshot that changes with every call. It costs nothing to keep.

    Attributes:
        state: Returns the state as it was then.
        stop: The reason of a request to stop, if there had been one.
        progress: The train loop that was under way.
        is_uncommitted: Whether a train loop had returned, and the code after it had not reached `commit`.
    """

    state: Callable[[], State]
    clock: Clock
    position: Position | None
    stop: str | None
    progress: LoopProgress | None
    is_uncommitted: bool


class Recorder:
    """Pairs each instant with the states that the actions and the components had at that instant."""

    def __init__(self, loops: list[LoopComponent], components: Mapping[str, Resumable]) -> None:
        self._loops = loops
        self._components = components
        self._train_loop = next((loop for loop in loops if loop.trains), None)
        self._instant: Instant | None = None
        self._snapshot: Snapshot | None = None
        self._outputs: Outputs | None = None
        self._captured_version: int | None = None
        self._loop_states: dict[str, Any] = {}
        self._component_states: dict[str, Any] = {}

    @property
    def instant(self) -> Instant | None:
        return self._instant

    def record(self, instant: Instant, version: int | None) -> None:
        """Takes `instant` as the latest.

        Args:
            version: Stands for the states of the loops, the actions and the components. They are copied again
                unless this is the same number as the last time.
        """
        if version is None or version != self._captured_version:
            loops = {loop.name: {**loop.get_state(), "actions": _action_states(loop)} for loop in self._loops}
            components = {name: _encoded_state(component) for name, component in self._components.items()}
            # Only now, since a `get_state` that fails must leave the last instant whole.
            self._loop_states = loops
            self._component_states = components
            self._captured_version = version
        self.note(instant)

    def note(self, instant: Instant) -> None:
        """Takes `instant` as the latest, in a run that needs its state but no snapshot."""
        self._instant = instant
        self._outputs = self._train_loop.last_outputs if self._train_loop else None
        self._snapshot = None

    def replace_state(self, state: State) -> None:
        """Gives the latest instant other arrays, which hold the same values."""
        assert self._instant is not None
        self._instant = self._instant._replace(state=lambda: state)
        self._snapshot = None

    def forget(self) -> None:
        """Lets go of the state."""
        self._instant = None
        self._snapshot = None

    def snapshot(self) -> Snapshot:
        """Returns the same object until another instant is recorded."""
        if self._instant is None:
            raise RuntimeError("There is no snapshot before the run has begun.")
        if self._snapshot is None:
            self._snapshot = self._build(self._instant)
        return self._snapshot

    def origin(self, clock: Clock, position: Position) -> Snapshot | None:
        """Returns a snapshot without a state, of a run that has not begun. None if a part cannot give its own yet."""
        try:
            self.record(Instant(lambda: None, clock, position, None, None, False), version=None)
            return self.snapshot()
        except Exception:  # Only a run that saves or rolls back needs them, and says so when it does.
            return None
        finally:
            self.forget()

    def _build(self, instant: Instant) -> Snapshot:
        clock = instant.clock
        if instant.position is not None and instant.position.epochs > clock.epochs:
            # That a batch ended its epoch may show only when the next one is read.
            clock = dataclasses.replace(clock, epochs=instant.position.epochs)
        unfinished = None
        if instant.progress is not None:
            began = instant.progress.began
            record = instant.progress.accumulator.get_state(clock.steps - began.steps)
            unfinished = {"began": began.to_dict(), "record": record}
        progress = {
            "loops": self._loop_states,
            "stop": instant.stop,
            "outputs": None if self._outputs is None else self._outputs.get_state(),
            "unfinished": unfinished,
            "uncommitted": instant.is_uncommitted,
        }
        components = {name: _json.decode(saved) for name, saved in self._component_states.items()}
        return Snapshot(instant.state(), clock, instant.position, components, progress)

    def restore(self, snapshot: Snapshot) -> Training:
        """Sets loops, actions and components to the snapshot. One that it does not hold keeps its own state.

        Returns:
            Where the train loop stood.
        """
        for name, saved in snapshot.components.items():
            if name in self._components:
                self._components[name].set_state(saved)
            elif snapshot.progress is None or name not in snapshot.progress["loops"]:
                logging.warning("The checkpoint holds the component %r, which this run lacks. It is dropped.", name)
        for loop in self._loops:
            loop.reset(snapshot.clock)
        if snapshot.progress is None:
            return Training()
        self._restore_loops(snapshot.progress, snapshot.is_fork)
        unfinished = snapshot.progress["unfinished"]
        if not unfinished:
            return Training(had_returned=snapshot.progress["uncommitted"])
        accumulator = Accumulator()
        accumulator.set_state(unfinished["record"])
        return Training(LoopProgress(Clock.from_dict(unfinished["began"]), accumulator, is_resumed=True))

    def _restore_loops(self, progress: Mapping[str, Any], is_fork: bool) -> None:
        restored: list[object] = []  # An action may sit on several loops.
        for loop in self._loops:
            entry = progress["loops"].get(loop.name)
            if entry is None:
                continue
            has_outputs = loop.trains and progress["outputs"]
            loop.set_state(entry, Outputs.from_state(progress["outputs"]) if has_outputs else None)
            for name, action in _resumable_actions(loop).items():
                if name in entry["actions"] and not any(action is other for other in restored):
                    restored.append(action)
                    restore = action.on_fork if is_fork and hasattr(action, "on_fork") else action.set_state
                    restore(_json.decode(entry["actions"][name]))


def checked_components(components: Mapping[str, Resumable] | None) -> dict[str, Resumable]:
    if not isinstance(components, Mapping | None):
        raise TypeError(f"`components` must be a dict from names to objects; got a {type(components).__name__}.")
    for name, component in (components or {}).items():
        if not isinstance(name, str) or not isinstance(component, Resumable):
            raise TypeError(
                f"`components[{name!r}]` needs a string as its name, and the methods `get_state` and `set_state`; "
                f"it is a {type(component).__name__}."
            )
    return dict(components or {})


def _resumable_actions(loop: LoopComponent) -> dict[str, Any]:
    found = {}
    for name, action in loop.named_actions().items():
        if hasattr(action, "get_state") != hasattr(action, "set_state"):
            raise TypeError(f"{type(action).__name__} needs both `get_state` and `set_state`, or neither.")
        if hasattr(action, "get_state"):
            found[name] = action
    return found


def _action_states(loop: LoopComponent) -> dict[str, Any]:
    return {name: _encoded_state(action) for name, action in _resumable_actions(loop).items()}


def _encoded_state(owner: Resumable) -> Any:
    return _json.encode(owner.get_state(), f"{type(owner).__name__}.get_state()")
