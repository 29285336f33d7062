"""`jaxloop plot` and `jaxloop report`."""

import argparse
from typing import Any

from jaxloop import report
from jaxloop._util import _paths, _text
from jaxloop.report._plot import rendered

_RUNS = "a run's directory, or its metrics.jsonl or metrics.csv"


def add_to(commands: Any) -> None:
    parser = commands.add_parser("plot", help="draw the curves of one or more runs")
    parser.add_argument("runs", nargs="+", metavar="RUN", help=_RUNS)
    parser.add_argument("--metric", action="append", metavar="NAME", help="such as loss or eval/loss; may be repeated")
    parser.add_argument("--out", default="metrics.png", metavar="FILE", help="a .png, .svg or .pdf (%(default)s)")
    parser.add_argument("--smooth", type=float, default=0, metavar="WEIGHT", help="of the past, such as 0.9")
    parser.add_argument("--log", action="store_true", help="use a logarithmic scale")
    parser.set_defaults(run=_plot)

    parser = commands.add_parser("report", help="write one web page about one or more runs")
    parser.add_argument("runs", nargs="+", metavar="RUN", help=_RUNS)
    parser.add_argument("--out", default="report.html", metavar="FILE.html", help="(%(default)s)")
    parser.set_defaults(run=_report)


def _plot(options: argparse.Namespace) -> int:
    out = _paths.resolve("--out", options.out)
    if (kind := out.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise ValueError(f"--out must end in .png, .svg or .pdf; got {options.out}.")
    picture = rendered(report.plot(options.runs, options.metric, smooth=options.smooth, log=options.log), kind)
    _paths.make_directory(out.parent)
    _paths.write_atomic(out, picture)
    print(f"Wrote {_text.printable(options.out)}")
    return 0


def _report(options: argparse.Namespace) -> int:
    report.write_html(options.runs, options.out)
    print(f"Wrote {_text.printable(options.out)}")
    return 0
