import re

from tests import parts


def test_digits(tmp_path):
    last = parts.python("examples/digits.py", "--workdir", tmp_path).stdout.splitlines()[-1]
    assert re.fullmatch(r"test accuracy 0\.9[789]\d\d", last)
    assert [row["step"] for row in parts.read_log(tmp_path) if "test/loss" in row] == list(range(100, 6001, 100))
    log, again = parts.read_log(tmp_path), parts.python("examples/digits.py", "--workdir", tmp_path)
    assert "Resuming from step 6000" in again.stderr
    assert (again.stdout.splitlines()[-1], parts.read_log(tmp_path)) == (last, log)


def test_custom_partitioner():
    out = parts.python("examples/custom_partitioner.py").stdout
    assert re.search(r"Dense_1/kernel +float32\[256, 32\] +\(model, data\) +4.1 kB", out)
    first, last = map(float, re.search(r"loss (.*) -> (.*)", out).groups())
    assert last < first / 10


def test_multi_process(tmp_path):
    out = parts.python("examples/multi_process.py", "--workdir", tmp_path).stdout
    assert len(re.findall(r"accuracy 0\.9\d+ on 401 examples", out)) == 1
    assert [row["step"] for row in parts.read_log(tmp_path)] == [200, 200, 400, 400]


def test_function_modules():
    accuracy, elbo = map(float, re.findall(r"\d+\.\d+", parts.python("examples/function_modules.py").stdout))
    assert accuracy > 0.95
    assert elbo < 28  # Grey pixels cost 64 ln 2 = 44.


def test_inspect_model():
    out = parts.python("examples/inspect_model.py").stdout
    assert "forward: 8.5 MFLOP" in out
    assert re.search(r"Step 42 .* forward pass .* `log`, at .*inspect_model.py", out)
