"""Where and when a run saves."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Literal

from jaxloop import schedule
from jaxloop._storage import _paths
from jaxloop._util import _checks
from jaxloop.schedule import Every, Interval

Keep = int | Literal["auto"] | None


@dataclasses.dataclass(frozen=True)
class CheckpointSpec:
    """Says where a run saves and resumes, when it saves, and what it keeps.

    Before any training, a run refuses a directory that cannot be written, holds a step past `train_total_steps` or a
    state with other leaves, holds another program's checkpoints, or is a zonal bucket. On a local disk, it also refuses
    one that another process is writing to.

    Besides the latest `keep` checkpoints, these are never deleted:

    - milestones, even if a later launch has no `keep_every`;
    - the best step, the best of an earlier launch with another `best`, and the best of each `EarlyStoppingAction`;
    - the latest `keep` that were not saved on an error, so that a diverged run cannot push out the healthy steps;
    - in a run that may roll back, the newest step that its actions have seen to be good;
    - what `checkpoint.save` wrote, plain Orbax checkpoints, symbolic links, and anything that cannot be read.

    A deletion that fails is a warning, and is tried again after the next save. A checkpoint counts as damaged only if
    storage gives out its files and they are wrong; if they cannot be read, the resume fails and moves nothing. A full
    disk or a missing permission is not retried, nor are Orbax's own writes in a job of several processes. Orbax cannot
    start two saves at once, so to save with it yourself during a run, do so from an end action. A save may take
    up to an hour. If the directory is moved or deleted meanwhile, it is made again, with a warning.

    A resume refuses changed data only on evidence: the values in an `ArrayLoader` or a list, the batches of a dataset
    with `is_fixed`, another order or batch size in mid-epoch, or a saved position that does not fit. Floats may differ
    by rounding, and a list may grow. About a million values of each array are compared, and at most the first thousand
    batches of a list. Frozen weights are compared only on the same devices and libraries.

    If the script changes a constant of `optax.inject_hyperparams`, a resume takes the new value, with a warning. The
    saved value stands if the run had changed it too, or if the checkpoint is from release 0.1.0.

    Attributes:
        checkpoint_dir: The directory.
        interval: An `Every`, or a number of rounds of training. None only restores.
        keep: How many of the latest checkpoints to keep; None keeps all. "auto" is what the last launch in this
            directory kept, and 3 in a new one.
        keep_every: Also save whenever this is due, and never delete those steps.
        start_from: While the directory is empty, start from another run's step: its state, clock and data position.
            It is a step's directory, or a checkpoint directory for its latest step. Nothing is written there.
        item: If `start_from` is another trainer's Orbax checkpoint, the item that holds the state, such as "state".
        save_frozen: With False, the weights that the step never trains are left out, and only their checksums are
            stored. A resume takes them from the state that it is given, and refuses one that differs.
        best: A metric, such as "eval/loss". The step at which it is best is saved, and kept as well.
        best_mode: Whether the best value is the "min" or the "max". Only a loss or an error may do without.
        allow_changes: What a resume may accept although it has changed. With "data", other data is read from the start
            of its epoch. With "model", the checkpoint's weights are used whatever the script's frozen weights are, and
            under another `alpha` of LoRA.
        fast_forward: On resuming, skip batches to bring an iterator that has no `get_state` to its position.
        ignore_stop: Go on with a run that an action stopped.
        iterate_interval_secs: Without a train loop, the seconds between looks for a new checkpoint.
        iterate_stop_fn: Without a train loop, called whenever there is no new checkpoint; True ends the wait.

    Example:
        >>> import jaxloop as jl
        >>> spec = jl.CheckpointSpec("checkpoints", interval=jl.Every(steps=500), keep=2, best="eval/loss")
        >>> spec.checkpoint_dir.is_absolute()
        True
    """

    checkpoint_dir: _paths.PathLike
    _: dataclasses.KW_ONLY
    interval: Interval | None = 1
    keep: Keep = "auto"
    best: str | None = None
    best_mode: str | None = None
    fast_forward: bool = True
    ignore_stop: bool = False
    iterate_interval_secs: float = 1
    iterate_stop_fn: Callable[[], bool] | None = None
    keep_every: Every | None = None
    start_from: _paths.PathLike | None = None
    save_frozen: bool = True
    allow_changes: Collection[str] = ()
    item: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoint_dir", _paths.resolve("checkpoint_dir", self.checkpoint_dir))
        if self.keep != "auto":
            object.__setattr__(self, "keep", _checks.optional_integer("keep", self.keep))
        if self.interval is not None:
            schedule.check_interval("interval", self.interval)
        changes = [self.allow_changes] if isinstance(self.allow_changes, str) else self.allow_changes
        allowed = tuple(_checks.one_of("allow_changes", change, ("data", "model")) for change in changes)
        object.__setattr__(self, "allow_changes", allowed)
        _checks.positive("iterate_interval_secs", self.iterate_interval_secs)
        if not isinstance(self.best, str | None):
            raise TypeError(f'`best` must be the name of a metric, such as "eval/loss"; got {self.best!r}.')
        if self.best or self.best_mode:
            _checks.mode_of("best_mode", self.best_mode, self.best or "")
        if self.iterate_stop_fn is not None and not callable(self.iterate_stop_fn):
            raise TypeError(f"`iterate_stop_fn` must be a function; got {self.iterate_stop_fn!r}.")
        if not isinstance(self.keep_every, Every | None):
            raise TypeError(f"`keep_every` must be an `Every`, such as `Every(steps=1000)`; got {self.keep_every!r}.")
        if self.keep_every and self.interval is None:
            raise ValueError("`keep_every` saves steps, but `interval=None` never saves. Drop one of them.")
        if self.item is not None and self.start_from is None:
            raise ValueError(
                f"`item={self.item!r}` names a part of the checkpoint at `start_from`, but there is none. Pass the "
                "other trainer's directory as `start_from`, and a new one as `checkpoint_dir`."
            )
        if self.start_from is not None:
            source = _paths.resolve("start_from", self.start_from)
            object.__setattr__(self, "start_from", source)
            if self.checkpoint_dir in (source, source.parent if source.name.isdigit() else None):
                raise ValueError(
                    f"`start_from` is {source}, which belongs to the run's own directory. Give the fork a new one."
                )
