"""`jaxloop report`: a web page about runs."""

import argparse

from jaxloop import report
from jaxloop._util import _text

HELP = "write one web page about one or more runs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's directory, or its metrics.jsonl or metrics.csv")
    parser.add_argument("--out", default="report.html", metavar="FILE.html", help="the page to write (%(default)s)")


def run(options: argparse.Namespace) -> int:
    report.write_html(options.runs, options.out)
    print(f"Wrote {_text.printable(options.out)}")
    return 0
