import jax.numpy as jnp
import numpy as np
import pytest

from jaxloop import writers
from tests import parts


def test_the_log_stays_valid_json(tmp_path):
    with writers.JsonlWriter(tmp_path / "é a") as writer:
        writer.write_scalars(jnp.int32(1), {"a\n": np.nan, "b": -np.inf, "c": jnp.bfloat16(0.5), "d": 2**40})
    assert parts.read_log(tmp_path / "é a") == [{"step": 1, "a\n": "NaN", "b": "-Infinity", "c": 0.5, "d": 2**40}]


def test_a_torn_line_does_not_swallow_the_next(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "a')
    writers.JsonlWriter(tmp_path).write_scalars(2, {"a": 1})
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == ['{"step": 1, "a', '{"step": 2, "a": 1}']


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match='named "step"'):
        writers.JsonlWriter(tmp_path).write_scalars(1, {"step": 2})
    with pytest.raises(TypeError, match="one real number"):
        writers.JsonlWriter(tmp_path).write_scalars(1, {"a": np.ones(2)})
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        writers.JsonlWriter(tmp_path / "file")


def test_the_console_gets_one_line_of_text(capsys):
    writers.ConsoleWriter().write_scalars(1200, {"a\x1b[2J\n": 0.123456, "n": 5000})
    assert capsys.readouterr().out == "step 1,200  a\\x1b[2J\\n 0.1235  n 5,000\n"
