"""`jaxloop plot`: the curves of runs, as an image file."""

import argparse

from jaxloop import report
from jaxloop._storage import _files, _paths
from jaxloop._util import _text

HELP = "draw the curves of one or more runs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's directory, or its metrics.jsonl or metrics.csv")
    parser.add_argument("--metric", action="append", metavar="NAME", help="such as loss or eval/loss; may be repeated")
    parser.add_argument("--out", default="metrics.png", metavar="FILE", help="a .png, .svg or .pdf (%(default)s)")
    parser.add_argument("--smooth", type=float, default=0, metavar="DECAY", help="of a moving average, such as 0.9")
    parser.add_argument("--log", action="store_true", help="use a logarithmic scale")


def run(options: argparse.Namespace) -> int:
    path = _paths.resolve("--out", options.out)
    file_format = path.suffix.lower().removeprefix(".")
    if file_format not in ("png", "svg", "pdf"):
        raise ValueError(f"--out must end in .png, .svg or .pdf; got {options.out}.")
    figure = report.plot(options.runs, options.metric, smooth=options.smooth, log=options.log)
    content = report.render(figure, file_format)
    _files.make_directory(path.parent)
    _files.write(path, content)
    print(f"Wrote {_text.printable(options.out)}")
    return 0
