"""The writer interface."""

import abc
import contextlib
import functools
from collections.abc import Mapping
from typing import Any, Literal, Self

from absl import logging
from jax.typing import ArrayLike

from jaxloop._util import _repr
from jaxloop.errors import Preempted, StopTraining

Scalars = Mapping[str, ArrayLike]
Arrays = Mapping[str, ArrayLike]
Texts = Mapping[str, str]
Hparams = Mapping[str, Any]
BucketCounts = Mapping[str, int]
Outcome = Literal["finished", "failed", "preempted"]


def outcome_of(error: BaseException | None) -> Outcome:
    """Returns what to tell `Writer.set_outcome`.

    Args:
        error: The exception that ended the run, if one did.
    """
    if isinstance(error, Preempted | KeyboardInterrupt):
        return "preempted"
    is_in_good_order = error is None or isinstance(error, StopTraining)
    return "finished" if is_in_good_order or (isinstance(error, SystemExit) and not error.code) else "failed"


class Writer(abc.ABC):
    """A base class for writers. A subclass needs only `write_scalars`.

    Any other kind of value that a subclass has no method for is skipped, with one warning. A writer is a context
    manager, which closes it. `SummaryAction` does not require this class: it takes any object with the methods
    that the run uses.

    Example:
        >>> import jaxloop as jl
        >>> class ListWriter(jl.writers.Writer):
        ...     def __init__(self):
        ...         self.rows = []
        ...
        ...     def write_scalars(self, step, scalars):
        ...         self.rows.append({"step": step, **scalars})
        >>> with ListWriter() as writer:
        ...     writer.write_scalars(10, {"loss": 0.5})
        >>> writer.rows
        [{'step': 10, 'loss': 0.5}]
    """

    def __repr__(self) -> str:
        return _repr.of(self, path=getattr(self, "path", None))

    @abc.abstractmethod
    def write_scalars(self, step: int, scalars: Scalars) -> None:
        """Writes numbers.

        Args:
            step: The training step that they belong to.
            scalars: One real number for each name.
        """

    def write_images(self, step: int, images: Arrays) -> None:
        """Writes images.

        Args:
            step: The training step that they belong to.
            images: For each name, an image shaped HWC or a batch shaped NHWC.
        """
        self._warn_unsupported("images", images)

    def write_videos(self, step: int, videos: Arrays) -> None:
        """Writes videos.

        Args:
            step: The training step that they belong to.
            videos: For each name, a video shaped THWC or a batch shaped NTHWC.
        """
        self._warn_unsupported("videos", videos)

    def write_audios(self, step: int, audios: Arrays, *, sample_rate: int) -> None:
        """Writes audio clips.

        Args:
            step: The training step that they belong to.
            audios: For each name, a batch of clips shaped NTC.
            sample_rate: Samples per second.
        """
        self._warn_unsupported("audio", audios)

    def write_texts(self, step: int, texts: Texts) -> None:
        """Writes text.

        Args:
            step: The training step that it belongs to.
            texts: A string for each name.
        """
        self._warn_unsupported("text", texts)

    def write_histograms(self, step: int, arrays: Arrays, num_buckets: BucketCounts | None = None) -> None:
        """Writes the distribution of the values in each array.

        Args:
            step: The training step that they belong to.
            arrays: An array of any shape for each name.
            num_buckets: The number of buckets, for the names that should not have the default.
        """
        self._warn_unsupported("histograms", arrays)

    def write_summaries(self, step: int, values: Arrays, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes arrays as they are.

        Args:
            step: The training step that they belong to.
            values: An array of any shape for each name.
            metadata: Anything that the writer should store with them, by name.
        """
        self._warn_unsupported("arrays", values)

    def write_hparams(self, hparams: Hparams) -> None:
        """Writes the run's hyperparameters.

        Args:
            hparams: A value for each name. The built-in writers flatten nested ones, joining the names with dots.
        """
        self._warn_unsupported("hyperparameters", hparams)

    def get_state(self) -> Any:
        """Returns plain data for a checkpoint to keep, with which a resumed run continues this log."""
        return None

    def set_state(self, saved: Any) -> None:  # noqa: B027
        """Restores a saved state.

        Args:
            saved: What `get_state` returned.
        """

    def batched(self) -> contextlib.AbstractContextManager[None]:
        """Internal. Returns a block for many writes in a row. A writer may hold them back until its end."""
        return contextlib.nullcontext()

    def last_step(self, prefix: str) -> int | None:
        """Returns the latest step that the log has for some names; None if it has none, or cannot be read.

        Args:
            prefix: How those names begin.
        """
        return None

    def skip_logged(self, step: int) -> None:  # noqa: B027
        """Internal. Has the values that the log already holds for this step not be written again.

        Args:
            step: The step that is about to be written.
        """

    def rewind(self, step: int) -> None:  # noqa: B027
        """Discards what was logged after a step, so that a resumed run does not log it twice.

        `SummaryAction` calls it. If you restore a state by hand, call it yourself.

        Args:
            step: The step from which a run with checkpoints starts.
        """

    def set_outcome(self, outcome: Outcome) -> None:  # noqa: B027
        """Notes how the run has ended. The last call before `close` counts; without any, it has finished.

        Args:
            outcome: "finished", "failed", or "preempted" after SIGTERM or Ctrl-C.
        """

    def flush(self) -> None:  # noqa: B027
        """Waits until everything that was written has left this process."""

    def close(self) -> None:
        """Flushes, and releases the writer's resources."""
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        with contextlib.closing(self):
            error = exception[1] if exception else None
            if error is not None:
                self.set_outcome(outcome_of(error))

    @property
    def _display_name(self) -> str:
        return type(self).__name__

    @functools.cached_property
    def _warned_topics(self) -> set[object]:
        # Made on first use, so that a subclass need not call `super().__init__()`.
        return set()

    def _warn_unsupported(self, kind: str, values: Mapping[str, object]) -> None:
        self._warn_once(kind, f"{self._display_name} cannot show {kind}, and skips {list(values)}.")

    def _warn_once(self, topic: object, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            logging.warning("%s", message)
