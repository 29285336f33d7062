"""The `jaxloop` command."""

import argparse
import sys
from collections.abc import Sequence

from jaxloop._cli import diff, inspect, plan, plot, report
from jaxloop._util import _text

# Each module has `HELP`, `add_arguments(parser)`, and `run(options)`, which returns the exit status.
_COMMANDS = {"diff": diff, "inspect": inspect, "plan": plan, "plot": plot, "report": report}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default the one on the command line, and returns its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    parser = _make_parser()
    if "" in arguments:
        parser.error("an argument must not be empty")
    options = parser.parse_args(arguments)
    try:
        return _COMMANDS[options.command].run(options)
    except BrokenPipeError:  # The output was piped into something like `head`.
        return 1
    except (ImportError, OSError, ValueError) as error:
        message = "\n".join(_text.printable(line) for line in str(error).splitlines())
        print(f"jaxloop {options.command}: {message}", file=sys.stderr)
        return diff.STATUS_ON_ERROR if options.command == "diff" else 1


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxloop", description="Tools for jaxloop runs.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.HELP))
    return parser
