"""Metrics as lines of text."""

from typing import TextIO

from jaxloop import distributed
from jaxloop._adapt import _config
from jaxloop._util import _copies, _text
from jaxloop.writers._base import Hparams, Scalars, Texts, Writer
from jaxloop.writers._scalars import to_numbers


class ConsoleWriter(Writer):
    """Prints a line for each write of scalars, text or hyperparameters.

    Args:
        file: Where to print; by default, standard output.

    Example:
        >>> from jaxloop import writers
        >>> writers.ConsoleWriter().write_scalars(1200, {"loss": 0.123456, "tokens": 5000})
        step 1,200  loss 0.1235  tokens 5,000
    """

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file

    __deepcopy__ = _copies.sharing_handles

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        self._print(f"step {int(step):,}  {_text.pairs(to_numbers(scalars))}")

    def write_texts(self, step: int, texts: Texts) -> None:
        for name, text in texts.items():
            self._print(f"step {int(step):,}  {name}: {text}")

    def write_hparams(self, hparams: Hparams) -> None:
        self._print("  ".join(f"{name}={value}" for name, value in _config.flat(hparams).items()))

    def _print(self, line: str) -> None:
        if distributed.is_main():
            print(_text.printable(line), file=self._file, flush=True)
