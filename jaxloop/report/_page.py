"""A self-contained HTML page about one or more runs."""

import base64
import datetime
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from jaxloop._adapt import _config, _secrets
from jaxloop._storage import _files, _launches, _paths
from jaxloop._util import _extras, _text
from jaxloop.checkpoint import Checkpoint
from jaxloop.errors import CheckpointError
from jaxloop.report import _figures, _plot
from jaxloop.report._html import Markup, collapsed, table, tag
from jaxloop.report._metrics import Metrics, Series, median_of, read_metrics
from jaxloop.report._runs import Runs, find_log, label_runs
from jaxloop.types import History, Usage

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
h1, h2, td, th, p { overflow-wrap: anywhere } h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc }
img { max-width: 100% } table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .6em 0 }
td, th { padding: .15em 1.4em .15em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eee }
td:first-child { min-width: 7em } meter { width: 16em } summary { cursor: pointer }
.track { width: 16em; margin-top: .4em; background: #eee } .track div { height: .7em; background: #1f77b4 }
pre { background: #f6f6f6; padding: .8em; overflow: auto; font-size: 13px }
</style>"""


class _LoggedRun(NamedTuple):
    directory: epath.Path
    metrics: Metrics


class _BestStep(NamedTuple):
    step: int
    criterion: str


def write_html(runs: Runs, path: _paths.PathLike) -> None:
    """Writes a report as one HTML file. It needs the extra `plot`.

    The page shows the curves, the differences between the runs' configs, and for each run its best step, where its
    time went, its restarts and rollbacks, and what `RunInfoAction` recorded.

    Args:
        runs: A run's directory or log, a list of them, or a dict from labels to them. They may still be going.
        path: The file to write. Its name must end in `.html`.
    """
    _extras.require("matplotlib", "plot", "A report")
    paths = label_runs(runs)
    target = _paths.resolve("path", path)
    if target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is a web page, so its name must end in .html; got {target}.")
    logged_runs = {label: _read_run(run_path) for label, run_path in paths.items()}
    page = "\n".join([_HEAD, *_sections(logged_runs)])
    _files.make_directory(target.parent)
    _files.write(target, page.encode(errors="backslashreplace"))


def _read_run(path: epath.Path) -> _LoggedRun:
    try:
        return _LoggedRun(find_log(path).parent, read_metrics(path))
    except FileNotFoundError:
        if not _launches.count(path):
            raise
        return _LoggedRun(path, {})  # It has begun, but has logged nothing yet.


def _read_config(directory: epath.Path) -> dict[str, Any]:
    """Returns the config of the last launch; without one, the hyperparameters that a writer was given."""
    last_launch = _launches.read(directory, "run_info", _launches.count(directory))
    return _config.flat(last_launch.get("config") or _launches.read(directory, "hparams", 1))


def _sections(runs: dict[str, _LoggedRun]) -> Iterator[Markup]:
    title = ", ".join(runs)
    yield tag("title", title)
    yield tag("h1", title)
    yield _curves(runs)
    if len(runs) > 1:
        yield tag("h2", "Config differences")
        yield _config_differences(runs)
    for label, run in runs.items():
        yield tag("h2", label)
        yield from _results(run)
        yield from _usage(run.directory)
        yield from _goodput(run.directory)
        yield from _records(run.directory)


def _curves(runs: dict[str, _LoggedRun]) -> Markup:
    logs = {label: run.metrics for label, run in runs.items()}
    if not any(logs.values()):
        return tag("p", "No numbers have been logged yet.")
    figure = _plot.draw(logs)
    width = figure.get_figwidth() * 100
    png = base64.b64encode(_figures.render(figure)).decode()
    return Markup(f'<img alt="Curves" width="{width:.0f}" src="data:image/png;base64,{png}">')


def _config_differences(runs: dict[str, _LoggedRun]) -> Markup:
    differences = _config.differences([_read_config(run.directory) for run in runs.values()])
    if not differences:
        return tag("p", "None.")
    rows = [[name, *values] for name, values in differences.items()]
    return table(rows, header=["", *runs])


def _results(run: _LoggedRun) -> Iterator[Markup]:
    best = _best_checkpoint(run.directory) or _lowest_loss(run.metrics)
    if best:
        yield tag("p", tag("b", f"Best step: {best.step:,}"), f", by {best.criterion}.")
    names = [name for name in run.metrics if not median_of(name, run.metrics)]
    rows = [[name, *_last_lowest_highest(run.metrics[name])] for name in names]
    yield table(rows, header=["Metric", "Last", "Lowest", "Highest"])


def _last_lowest_highest(series: Series) -> list[str]:
    def describe(index: int | np.integer) -> str:
        return f"{series.values[index]:.5g} at step {series.steps[index]:,}"

    if _is_all_nan(series):
        return [describe(-1), "", ""]
    return [describe(-1), describe(np.nanargmin(series.values)), describe(np.nanargmax(series.values))]


def _is_all_nan(series: Series) -> bool:
    return bool(np.isnan(series.values).all())


def _best_checkpoint(directory: epath.Path) -> _BestStep | None:
    """Looks for ranked checkpoints in `directory`, and in the directories just below it."""
    subdirectories = [directory / name for name in _files.names(directory)]
    for candidate in (directory, *subdirectories):
        try:
            manifest = Checkpoint.find(candidate, "best").manifest
        except (FileNotFoundError, CheckpointError):
            continue
        if manifest and manifest.best:
            return _BestStep(manifest.step, f"{manifest.best['metric']}; its checkpoint is kept")
    return None


def _lowest_loss(metrics: Metrics) -> _BestStep | None:
    """Prefers an evaluation's loss to that of training."""
    losses = [name for name, series in metrics.items() if name.split("/")[-1] == "loss" and not _is_all_nan(series)]
    if not losses:
        return None
    name = min(losses, key=lambda name: name.startswith("train/"))
    steps, values = metrics[name]
    return _BestStep(int(steps[np.nanargmin(values)]), f"the lowest {name}")


def _usage(directory: epath.Path) -> Iterator[Markup]:
    records = _read_launches(directory, "usage")
    usages = [Usage(**record["usage"]) for record in records if "usage" in record]
    if not usages:
        return
    total = sum(usages, start=Usage())
    headline = str(total).splitlines()[0]
    yield tag("h3", "Where the time went")
    yield tag("p", headline, f" Status: {_status(records[-1])}. ", tag("b", total.verdict or ""))
    rows = []
    for purpose, seconds in total.seconds.items():
        fraction = seconds / (total.wall_seconds or 1)
        bar = Markup(f'<meter value="{fraction:.4f}"></meter>')
        rows.append([Usage.describe(purpose), _text.duration(seconds), f"{fraction:.0%}", bar])
    yield table(rows)


def _goodput(directory: epath.Path) -> Iterator[Markup]:
    """Looks for a history in `directory`, and in the directories just below it."""
    candidates = [directory, *(directory / name for name in _files.names(directory))]
    histories = (History.read(candidate) for candidate in candidates if _files.is_dir(candidate))
    history = next((each for each in histories if _was_restarted(each)), None)
    if history is None:
        return
    yield tag("h3", "Restarts and rollbacks")
    yield tag("p", str(history).splitlines()[0])
    first = min(attempt.first_step for attempt in history.attempts)
    span = max(1, max(attempt.last_step for attempt in history.attempts) - first)
    rows = []
    for attempt, ending in history.events():
        started = datetime.datetime.fromtimestamp(attempt.started, datetime.UTC)
        left = (attempt.first_step - first) / span
        width = (attempt.last_step - attempt.first_step) / span
        bar = Markup(f'<div class="track"><div style="margin-left: {left:.2%}; width: {width:.2%}"></div></div>')
        steps = f"{attempt.first_step:,} to {attempt.last_step:,}"
        resume = f"{attempt.resume}: {attempt.resume_reason}" if attempt.resume else ""
        took = _text.duration(sum(attempt.seconds.values()))
        rows.append([f"{started:%Y-%m-%d %H:%M:%S}", took, steps, bar, ending, resume])
    yield table(rows, header=["Began (UTC)", "Took", "Steps", "", "Ending", "Resume"])
    if history.rollbacks:
        repairs = [[f"{each.step:,}", each.skip_batches, each.reason] for each in history.rollbacks]
        yield table(repairs, header=["Bad step", "Batches left out", "Reason"])


def _was_restarted(history: History) -> bool:
    return len(history.attempts) > 1 or any(attempt.resume for attempt in history.attempts)


def _status(usage_record: Mapping[str, Any]) -> str:
    stop_reason = usage_record.get("ending")
    if stop_reason:
        return stop_reason.replace("_", " ")
    return f"still going, or killed, as of {usage_record.get('written')}"


def _read_launches(directory: epath.Path, kind: str) -> list[dict[str, Any]]:
    return [_launches.read(directory, kind, launch) for launch in range(1, _launches.count(directory) + 1)]


def _records(directory: epath.Path) -> Iterator[Markup]:
    config = _read_config(directory)
    if config:
        yield tag("h3", "Config")
        yield table(config.items())
    records = _read_launches(directory, "run_info")
    if not records:
        yield tag("p", "A RunInfoAction would record what was run, and where the time went.")
    for launch, record in enumerate(records, start=1):
        title = f"Launch {launch} of {len(records)}"
        body = _launch(record, show_config=len(records) > 1)
        if launch < len(records):
            yield collapsed(title, body)
        else:
            yield tag("div", tag("h3", title), body)


def _launch(record: Mapping[str, Any], show_config: bool) -> Markup:
    git = record.get("git") or {}
    packages = record.get("packages") or {}
    facts = {
        "started": record.get("started"),
        "step": record.get("step"),
        "command": _command_in(record),
        "devices": record.get("devices"),
        "commit": git.get("commit"),
        "remote": _secrets.hidden_in(git.get("remote") or ""),
        "script's SHA-256": record.get("source_sha256"),
        "diff's SHA-256": git.get("diff_sha256"),
    }
    texts = {
        "parameters": record.get("parameters"),
        "uncommitted changes": git.get("changes"),
        "packages": "\n".join(f"{name} {version}" for name, version in packages.items()),
    }
    if show_config:
        config = _config.flat(record.get("config"))
        texts["config"] = "\n".join(f"{name} = {value}" for name, value in config.items())
    rows = [(name, value) for name, value in facts.items() if value not in (None, "")]
    sections = [collapsed(name, tag("pre", text)) for name, text in texts.items() if text]
    return tag("div", table(rows), *sections)


def _command_in(record: Mapping[str, Any]) -> str:
    """The records of earlier releases hide less than a page may show."""
    try:
        return _secrets.command_line(shlex.split(record.get("command") or ""))
    except ValueError:
        return _secrets.HIDDEN
