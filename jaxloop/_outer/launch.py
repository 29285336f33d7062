"""Starts a job in the way that its `CheckpointSpec` asks for."""

import contextlib

from absl import logging

from jaxloop import distributed
from jaxloop._outer import follow, resume
from jaxloop._outer.evaluation import EvalContext
from jaxloop._outer.job import Job
from jaxloop._outer.run import OuterRun
from jaxloop._outer.saver import Saver
from jaxloop._util import _paths, _states
from jaxloop.actions import CheckpointAction
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.checkpoint._store import STOPPED, Store
from jaxloop.distributed import Coordinator
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock, Every
from jaxloop.types import State

# A run that is one loop would never come to a number of loops.
_WITHIN_ONE_LOOP = Every(seconds=300)


def launch(job: Job, state: State) -> tuple[State, Outputs]:
    with Coordinator(job.is_shared(state)).guard():
        if job.spec is None:
            return OuterRun(job, job.start(state)).run()
        return (_follow if job.train_loop is None else _train)(job, job.spec, state)


def _train(job: Job, spec: CheckpointSpec, state: State) -> tuple[State, Outputs]:
    assert job.train_loop is not None
    directory = _paths.resolve("checkpoint_dir", spec.checkpoint_dir)
    actions = [a for listed in job.lists for a in listed.actions if isinstance(a, CheckpointAction)]
    actions = [action for action in actions if action.directory == directory]
    if any(action._keep is not None for action in actions):
        raise ValueError(
            f"The `CheckpointSpec` decides what is kept in {directory}. Move `keep=` from the action to it."
        )
    writes = bool(actions) or spec.interval is not None
    saves = writes and not any(action._manager for action in actions)
    best = {"metric": spec.best, "mode": spec.best_mode} if spec.best else None
    with Store(directory, spec.keep, best) if saves else contextlib.nullcontext() as store:
        with job.meter.timing("save"):
            restored = resume.newest_whole(directory, state, job.limits, writes, job.continues(state))
        session = job.start(state, restored)
        session.facts.update(checkpoint_dir=directory, restored_step=restored and restored.step)
        run = OuterRun(job, session)
        if restored and distributed.is_main():
            logging.warning("Resuming from step %d of %s.", restored.step, directory)
        if store:
            interval = None if actions else spec.interval
            if isinstance(interval, int | float) and not session.loop_ends:
                interval = _WITHIN_ONE_LOOP
            run.saver = Saver(store, interval, spec.best, session, run.capture, job.train_loop._donate, restored)
            session.keeper, session.facts["request_save"] = run.saver, run.saver.request
        if writes and distributed.is_main():
            run.on_training = lambda: (directory / STOPPED).unlink(missing_ok=True)
        state, outputs = run.run()
        if writes and distributed.is_main():
            _paths.write_atomic(directory / STOPPED, f"{outputs.stop_reason} at step {session.clock.steps}\n".encode())
    return state, outputs


def _follow(job: Job, spec: CheckpointSpec, like: State) -> tuple[State, Outputs]:
    session = job.start(like)
    run = OuterRun(job, session)

    def evaluate_each() -> str:
        context = None
        for count, (step, state, manifest) in enumerate(follow.checkpoints(spec, like), 1):
            saved = manifest and manifest.run
            session.set_clock(Clock(**saved["clock"]) if saved else Clock(_states.step_of(state) or step))
            session.state, context = state, EvalContext(session.clock.steps, count, is_continuous_eval=True)
            for evaluation in job.evaluations:
                evaluation.ask(count, session.clock)
            run.evaluate(context)
            session.flush()
            if session.stop:
                return "stopped"
        if context is None:
            logging.warning("No checkpoint of %s was evaluated.", spec.checkpoint_dir)
        else:
            run.finish(context)
        return "completed"

    return run.run(evaluate_each)
