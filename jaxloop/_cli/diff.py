"""`jaxloop diff`: where two runs part."""

import argparse

from jaxloop import report

HELP = "find the first step at which two runs differ; exits with 0 if there is none, with 1 if there is, or with 2"
STATUS_ON_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run's checkpoint directory")
    parser.add_argument("b", metavar="B", help="that of another run")


def run(options: argparse.Namespace) -> int:
    difference = report.diff(options.a, options.b)
    print(difference or "The runs agree in all the steps that both have made.")
    return 0 if difference is None else 1
