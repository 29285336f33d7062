"""One attempt at a run, which is one `running` block: what happens on the way in, and on every way out."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from absl import logging

from jaxloop import distributed
from jaxloop.data import Position, Stream
from jaxloop.loop import Limits, Loop, offer_state
from jaxloop.recovery import Recovery
from jaxloop.run import _limits, _signals
from jaxloop.run._ledger import Ledger
from jaxloop.run._monitor import Monitor, RunView
from jaxloop.run._supervisor import RunSupervisor
from jaxloop.types import Run


class Attempt:
    """Attaches the monitors, begins the actions and hands the loops their supervisor; and undoes all that."""

    def __init__(
        self,
        supervisor: RunSupervisor,
        ledger: Ledger,
        limits: Limits,
        data: Stream | None,
        recovery: Recovery,
        *,
        expected_steps: int | None,
        restored_step: int | None,
    ) -> None:
        self.supervisor = supervisor
        self._ledger = ledger
        self._limits = limits
        self._data = data
        self._recovery = recovery
        self._expected_steps = expected_steps
        self._restored_step = restored_step
        self._keeper = supervisor.keeper
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self, loops: Sequence[Loop], monitors: Sequence[Monitor]) -> Iterator[None]:
        supervisor = self.supervisor
        self._ledger.training.conclude(None)
        self._position_data()
        with self._stack:
            self._stack.callback(self._release)
            for monitor in monitors:
                supervisor.monitors.add(monitor, self._view(), self._stack)
            with supervisor.actions.running(self._describe, supervisor.flush):
                self._repair()
                supervisor.start(supervisor.state)
                with self._ending(), _signals.signal_before_errors(), contextlib.ExitStack() as supervised:
                    for loop in loops:
                        supervised.enter_context(loop.supervised_by(supervisor))
                    yield
                    self._finish_loops()

    def add_monitor(self, monitor: Monitor) -> None:
        self.supervisor.monitors.add(monitor, self._view(), self._stack)
        self.supervisor.stage(self.supervisor.state)

    # The way in.

    def _position_data(self) -> None:
        data = self._data
        clock = self._keeper.clock
        if self._ledger.train_loop is not None:
            _limits.check_position(data, clock, is_restored=self._restored_step is not None)
            _limits.check_tokens(self._limits.totals, clock)
            if data is not None and data.is_at_start:
                data.seek(Position(epoch=clock.epochs))
        if self._recovery.is_expected:
            self._recovery.check_can_go_back()
        if data is not None and self._recovery.needs_start:
            self._recovery.keep_start(clock, data.position, self._ledger.snapshot_of_start)

    def _repair(self) -> None:
        """Carries out what the rollbacks so far have decided."""
        keeper = self._keeper
        data = self._data
        if self._recovery.leave_out_bad_batches(keeper.clock.steps) and data is not None:
            keeper.advance(epochs=data.position.epochs if data.counts_epochs else None)
            keeper.synchronize()
        if last_step := self._recovery.last_step():
            step, reason = last_step
            self.supervisor.actions.call_at(step, lambda: keeper.stop(reason))
            if keeper.clock.steps >= step:
                keeper.stop(reason)

    def _describe(self) -> Run:
        run = self._describe_without_monitors()
        for hooks in self.supervisor.monitors.hooks:
            run = hooks.describe(run)
        return run

    def _describe_without_monitors(self) -> Run:
        data = self._data
        train_loop = self._ledger.train_loop
        return self.supervisor.actions.describe(
            self.supervisor.state,
            limits=self._limits.totals,
            expected_steps=self._expected_steps,
            restored_step=self._restored_step,
            train_loop=train_loop.name if train_loop else None,
            eval_weights={name: fn for loop in self._ledger.loops for name, fn in loop.eval_weights.items()},
            find_spoilt=train_loop.findings if train_loop else lambda state: [],
            stop_reason=self._ledger.training.stop_reason,
            history=self._recovery.journal.history,
            batches_skipped=lambda: data.num_skipped if data else 0,
        )

    def _view(self) -> RunView:
        supervisor = self.supervisor
        ledger = self._ledger
        donates = any(loop.info.donates for loop in ledger.loops)
        return RunView(
            first=dataclasses.replace(self._describe_without_monitors(), state=None),
            state=lambda: supervisor.state,
            clock=lambda: supervisor.keeper.clock,
            phase=lambda: supervisor.monitors.phase,
            stop_reason=lambda: ledger.training.stop_reason,
            has_new_work=lambda: supervisor.has_new_work,
            snapshot=supervisor.snapshot,
            is_in_place=lambda: donates or supervisor.actions.ownership.owns_any,
            drain=supervisor.drain,
            flush=supervisor.flush,
            loops=ledger.loops,
            data=self._data,
            coordinator=self._keeper.coordinator,
            timer=supervisor.timer,
            recovery=self._recovery,
        )

    # The ways out.

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """Has the monitors finish, and the journal say how the attempt ended."""
        training = self._ledger.training
        try:
            yield
            self._finish_monitors(None)
            self.supervisor.serve_monitors("other")
        except BaseException as error:
            try:
                self._fail(error)
            finally:
                self._recovery.journal.end(error)
            raise
        if training.stop_reason is None:
            training.conclude("stopped" if self._keeper.stop_request else "completed")
        self._recovery.journal.end(training.stop_reason)

    def _finish_loops(self) -> None:
        training = self._ledger.training
        if training.progress is not None:
            return
        training.commit()
        self.supervisor.stop_waiting()
        for loop in self._ledger.loops:
            self.supervisor.run_final_actions(loop)
        self.supervisor.stage(self.supervisor.state)
        if distributed.is_main() or not self._keeper.coordinator.active:
            self._explain(training.stop_reason)

    def _explain(self, stop_reason: str | None) -> None:
        keeper = self._keeper
        steps = keeper.clock.steps
        if stop_reason == "data_exhausted" and (self._limits.totals or keeper.coordinator.active):
            _limits.warn_of_exhausted_data(steps, keeper.coordinator.active)
        elif stop_reason == "stopped":
            logging.warning("Training was stopped at step %d: %s.", steps, keeper.stop_text or "an action asked")
        elif self._ledger.train_loop and keeper.first.steps == steps > 0:
            _limits.warn_of_met_limit(self._limits, keeper.clock)

    def _fail(self, error: BaseException) -> None:
        supervisor = self.supervisor
        last_good = self._ledger.state
        assert last_good is not None
        self._ledger.training.conclude(None)
        can_work_together = self._keeper.coordinator.announce(error)
        if last_good.is_overwritten():
            self._ledger.forget_snapshot()
        supervisor.take(offer_state(error, last_good, default=supervisor.state), is_checked=True)
        if can_work_together:
            self._finish_monitors(error)

    def _finish_monitors(self, error: BaseException | None) -> None:
        self._keeper.advance()
        for hooks in self.supervisor.monitors.hooks:
            hooks.finish(error)

    def _release(self) -> None:
        """A monitor or an action may outlive the run, and must not keep its state alive."""
        self.supervisor.take(None, is_checked=True)
        self._ledger.forget()
        self._recovery.end_attempt()
