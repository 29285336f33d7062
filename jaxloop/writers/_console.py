"""Metrics as lines of text."""

from typing import TextIO

from jaxloop import distributed
from jaxloop._util import _config, _text
from jaxloop.writers._base import Named, Writer, as_numbers


class ConsoleWriter(Writer):
    """Prints a line for each write, to `file` or to standard output."""

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file

    def write_scalars(self, step: int, scalars: Named) -> None:
        self._print(f"step {int(step):,}  {_text.pairs(as_numbers(scalars))}")

    def write_texts(self, step: int, texts: Named) -> None:
        for name, text in texts.items():
            self._print(f"step {int(step):,}  {name}: {text}")

    def write_hparams(self, hparams: Named) -> None:
        self._print("  ".join(f"{name}={value}" for name, value in _config.flat(hparams).items()))

    def _print(self, line: str) -> None:
        if distributed.is_main():
            print(_text.printable(line), file=self._file, flush=True)
