"""Keeps the trace of one run with checkpoints, and has its resume checked."""

import dataclasses
import time

import jax
from absl import logging

from jaxloop import distributed
from jaxloop._storage import _paths
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.errors import CheckpointError
from jaxloop.loop import StepsDone
from jaxloop.outputs import Outputs
from jaxloop.run._monitor import RunView
from jaxloop.run._resumer import Resumer
from jaxloop.run._snapshot_store import SnapshotStore
from jaxloop.trace import Fingerprints, ResumeCheck, Setup, Trace, TraceFile, checksums_of_weights, digest

_DEVICES_THAT_REPEAT = ("cpu", "tpu")
_SECONDS_PER_WRITE = 1.0
_SECONDS_PER_UPLOAD = 30.0


class RunTracer:
    """`compare_setup` comes before anything in the directory is changed, and `begin` once it has been taken."""

    def __init__(self, spec: CheckpointSpec, store: SnapshotStore, resumer: Resumer, run: RunView) -> None:
        self._spec = spec
        self._store = store
        self._resumer = resumer
        self._run = run
        self._train_loop = next((loop.info for loop in run.loops if loop.info.trains), None)
        self._is_restored = run.first.restored_step is not None
        self._is_local = _paths.is_local(store.directory)
        self._weights: dict[str, int] = {}
        self._changes: list[str] = []
        self._file: TraceFile | None = None
        self._check: ResumeCheck | None = None
        self._next_write_time = 0.0

    def compare_setup(self) -> None:
        """Refuses a change that would give a wrong result, and says any other."""
        if self._train_loop is None or self._run.recovery.has_rolled_back:
            return
        state = self._run.state()
        self._weights = self._resumer.given_weights if self._is_restored else checksums_of_weights(state)
        paths = sorted(self._weights.keys() & set(self._train_loop.frozen_paths(state)))
        frozen = [digest(paths), digest({path: self._weights[path] for path in paths})] if paths else None
        setup = Setup.of_this_launch(self._train_loop.program.settings(), frozen)
        old = Setup.in_manifest(self._resumer.manifest) if self._is_restored else None
        if old is not None:
            self._changes = setup.changes_since(old)
            if not self._resumer.is_fork:
                self._check_frozen(setup, old)
                setup = dataclasses.replace(setup, frozen=frozen or old.frozen)
        if self._changes and distributed.is_main():
            logging.warning("Since the checkpoint, the script has changed %s.", "; ".join(self._changes))
        self._store.note_setup(dataclasses.asdict(setup))

    def begin(self) -> None:
        if self._train_loop is None:
            return
        run = self._run
        step = run.first.clock.steps
        self._file = file = TraceFile(self._store.directory)
        old = file.read()
        if self._is_restored and self._resumer.is_fork:
            self._inherit(file, step)
        elif not self._is_restored:
            start = digest(self._weights or checksums_of_weights(run.state()))
            if old.start not in (None, start):
                self._changes.append("the first weights")
            file.begin_anew(start, step + 1)
        elif len(old.steps.between(step).step):
            file.cut_after(step)
        self._begin_check(old, step)

    def on_steps(self, done: StepsDone) -> None:
        if self._file is None:
            return
        steps = Fingerprints.of(done.after_step, done.batches(), done.outputs)
        self._file.add(steps)
        if self._check is not None:
            self._check.see(steps)
        if time.monotonic() >= self._next_write_time:
            self.flush()

    def on_loop_end(self, outputs: Outputs) -> None:
        if self._is_local:
            self.flush()

    def flush(self) -> None:
        self._next_write_time = time.monotonic() + (_SECONDS_PER_WRITE if self._is_local else _SECONDS_PER_UPLOAD)
        if self._file is not None:
            self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _check_frozen(self, setup: Setup, old: Setup) -> None:
        if not setup.has_other_frozen_weights(old):
            return
        if "model" not in self._spec.allow_changes:
            raise CheckpointError(
                f"The script gives other frozen weights than those that the run in {self._store.directory} began with, "
                "and a resume would ignore them. To train on those, use a new directory; to go on with the "
                'checkpoint\'s, pass `CheckpointSpec(allow_changes=["model"])`.'
            )
        self._changes.append("the frozen weights, in whose place the checkpoint's are used")

    def _inherit(self, file: TraceFile, step: int) -> None:
        """A fork's trace begins with that of its source."""
        assert self._store.forked_from is not None
        source = TraceFile(_paths.resolve("start_from", self._store.forked_from).parent).read()
        file.begin_anew(source.start, source.first_step)
        file.add(source.steps.between(-1, step))

    def _begin_check(self, old: Trace, step: int) -> None:
        run = self._run
        journal = run.recovery.journal
        attempts = journal.history().attempts
        if run.recovery.has_rolled_back or not (attempts or (self._is_restored and not self._resumer.is_fork)):
            return
        assert self._train_loop is not None
        # The steps after a rollback are meant to differ.
        is_void = bool(attempts) and attempts[-1].ending == "rolled_back"
        self._check = ResumeCheck(
            old.steps.between(step, step if is_void else float("inf")),
            [f"the script has changed {change}" for change in self._changes],
            run.data.take_findings() if run.data is not None else [],
            repeats=jax.default_backend() in _DEVICES_THAT_REPEAT or bool(self._train_loop.program.compiler_options),
            has_trace=bool(len(old.steps.step)),
            read_history=journal.history,
        )
        journal.judge_by(self._check.verdict)
