"""One HTML page that shows some runs, and needs nothing else."""

import base64
import html
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from jaxloop._util import _config, _extras, _launches, _paths, _text
from jaxloop.checkpoint import _reading
from jaxloop.report import _plot
from jaxloop.report._metrics import Runs, Series, labelled, log_of, read_metrics
from jaxloop.types._usage import PURPOSES, Usage

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
h1, h2, td, th, p { overflow-wrap: anywhere } h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc }
img { max-width: 100% } table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .6em 0 }
td, th { padding: .15em 1.4em .15em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eee }
td:first-child { min-width: 7em } meter { width: 16em } summary { cursor: pointer }
pre { background: #f6f6f6; padding: .8em; overflow: auto; font-size: 13px }
</style>"""


class _Markup(str):
    """Text that is HTML already. All other text is escaped."""


def write_html(runs: Runs, path: _paths.PathLike) -> None:
    """Writes a page with the curves, best steps, use of time, records and config differences of `runs`."""
    _extras.require("matplotlib", "plot", "A report")
    paths, target = labelled(runs), _paths.resolve("path", path)
    if target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is a web page, so its name must end in .html; got {target}.")
    found = {label: _read(path) for label, path in paths.items()}
    directories, logs = {label: x[0] for label, x in found.items()}, {label: x[1] for label, x in found.items()}
    parts = [_HEAD, _tag("title", ", ".join(paths)), _tag("h1", ", ".join(paths)), _curves(logs)]
    if len(paths) > 1:
        changes = _config.differences([_config_of(directory) for directory in directories.values()])
        table = _table(["", *paths], [[name, *values] for name, values in changes.items()])
        parts += [_tag("h2", "Config differences"), table if changes else _tag("p", "None.")]
    for label, directory in directories.items():
        parts += [_tag("h2", label), *_results(directory, logs[label]), *_time(directory), *_record(directory)]
    _paths.make_directory(target.parent)
    _paths.write_atomic(target, "\n".join(parts).encode(errors="backslashreplace"))


def _read(path: epath.Path) -> tuple[epath.Path, dict[str, Series]]:
    try:
        return log_of(path).parent, read_metrics(path)
    except FileNotFoundError:
        if not _launches.count(path):
            raise
        return path, {}  # It has begun, and has logged nothing yet.


def _tag(name: str, *children: Any) -> _Markup:
    inner = "".join(child if isinstance(child, _Markup) else html.escape(str(child)) for child in children)
    return _Markup(f"<{name}>{inner}</{name}>")


def _table(header: Sequence[Any], rows: Iterable[Iterable[Any]]) -> _Markup:
    lines = [[_tag("th", cell) for cell in header], *([_tag("td", cell) for cell in row] for row in rows)]
    return _tag("table", *(_tag("tr", *cells) for cells in lines if cells))


def _curves(logs: _plot.Logs) -> _Markup:
    if not any(logs.values()):
        return _tag("p", "No numbers have been logged yet.")
    figure = _plot.draw(logs)
    picture = base64.b64encode(_plot.rendered(figure)).decode()
    return _Markup(
        f'<img alt="Curves" width="{figure.get_figwidth() * 100:.0f}" src="data:image/png;base64,{picture}">'
    )


def _config_of(directory: epath.Path) -> dict[str, Any]:
    found = _launches.read(directory, "run_info", _launches.count(directory)).get("config")
    return _config.flat(found or _launches.read(directory, "hparams", 1))


def _results(directory: epath.Path, log: dict[str, Series]) -> Iterator[_Markup]:
    def at(series: Series, index: Any) -> str:
        return f"{series.values[index]:.5g} at step {series.steps[index]:,}"

    def extreme(series: Series, pick: Any) -> str:
        return "" if np.isnan(series.values).all() else at(series, pick(series.values))

    if best := _best(directory, log):
        yield _tag("p", _tag("b", f"Best step: {best[0]:,}"), f", by {best[1]}.")
    rows = [[name, at(x, -1), extreme(x, np.nanargmin), extreme(x, np.nanargmax)] for name, x in log.items()]
    yield _table(["Metric", "Last", "Lowest", "Highest"], rows)


def _best(directory: epath.Path, log: dict[str, Series]) -> tuple[int, str] | None:
    """Returns the checkpoints' best step; without one, that of the lowest loss, in evaluation if there is any."""
    for place in (directory, *sorted(path for path in directory.iterdir() if path.is_dir())):
        if (step := _reading.best_step(place)) is not None:
            manifest = _reading.readable_manifests(place).get(step)
            if manifest and manifest.best:
                return step, f"{manifest.best['metric']}; its checkpoint is kept"
    losses = [name for name, x in log.items() if name.split("/")[-1] == "loss" and not np.isnan(x.values).all()]
    name = min(losses, key=lambda name: name.startswith("train/"), default=None)
    return None if name is None else (int(log[name].steps[np.nanargmin(log[name].values)]), f"the lowest {name}")


def _time(directory: epath.Path) -> Iterator[_Markup]:
    saved = [_launches.read(directory, "usage", launch + 1) for launch in range(_launches.count(directory))]
    if not (usages := [Usage(**found["usage"]) for found in saved if "usage" in found]):
        return
    usage, ending = sum(usages, Usage()), saved[-1].get("ending")
    status = ending.replace("_", " ") if ending else f"still going, or killed, as of {saved[-1].get('written')}"
    yield _tag("h3", "Where the time went")
    yield _tag("p", str(usage).splitlines()[0], f" Status: {status}. ", _tag("b", usage.verdict or ""))
    shares = {name: seconds / (usage.wall_seconds or 1) for name, seconds in usage.seconds.items()}
    bars = {name: _Markup(f'<meter value="{share:.4f}"></meter>') for name, share in shares.items()}
    yield _table(
        [],
        [[PURPOSES[name], _text.duration(x), f"{shares[name]:.0%}", bars[name]] for name, x in usage.seconds.items()],
    )


def _record(directory: epath.Path) -> Iterator[_Markup]:
    if config := _config_of(directory):
        yield _tag("h3", "Config")
        yield _table([], config.items())
    if not (count := _launches.count(directory)):
        yield _tag("p", "A RunInfoAction would record what was run, and where the time went.")
    for launch in range(1, count + 1):
        record = _launches.read(directory, "run_info", launch)
        git, packages = record.get("git") or {}, record.get("packages") or {}
        facts = {name: record.get(name) for name in ("started", "step", "command", "devices")}
        facts |= {name: git.get(name) for name in ("commit", "remote")}
        texts = {name: record.get(name) for name in ("parameters", "source")} | {"git diff": git.get("diff")}
        texts["packages"] = "\n".join(f"{name} {version}" for name, version in packages.items())
        if count > 1:
            texts["config"] = "\n".join(f"{name} = {x}" for name, x in (record.get("config") or {}).items())
        folded = [_tag("details", _tag("summary", name), _tag("pre", text)) for name, text in texts.items() if text]
        body = _tag("div", _table([], [(name, x) for name, x in facts.items() if x not in (None, "")]), *folded)
        title = f"Launch {launch} of {count}"
        yield _tag("details", _tag("summary", title), body) if launch < count else _tag("div", _tag("h3", title), body)
