"""The `jaxloop` command."""

import argparse
import sys
from collections.abc import Sequence

from jaxloop._cli import inspect, plan, results
from jaxloop._util import _text


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("jaxloop", description="Tools for jaxloop runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (inspect, plan, results):
        command.add_to(commands)
    arguments = sys.argv[1:] if arguments is None else arguments
    if "" in arguments:
        parser.error("an argument must not be empty")
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except BrokenPipeError:
        return 1
    except (ImportError, OSError, ValueError) as error:
        lines = map(_text.printable, str(error).splitlines())
        print(f"jaxloop {options.command}:", "\n".join(lines), file=sys.stderr)
        return 1
