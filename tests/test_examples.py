import functools
import gzip
import json
import re
import runpy
import string

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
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


def test_the_custom_partitioner_passes_the_check():
    partitioner = runpy.run_path(str(parts.ROOT / "examples/custom_partitioner.py"))["TensorParallelFSDP"]
    jl.testing.check_partitioner(partitioner())


def test_multi_process(tmp_path):
    out = parts.python("examples/multi_process.py", "--workdir", tmp_path).stdout
    assert len(re.findall(r"accuracy 0\.9\d+ on 401 examples", out)) == 1
    assert [row["step"] for row in parts.read_log(tmp_path)] == [200, 200, 400, 400]


def test_function_modules():
    accuracy, elbo = map(float, re.findall(r"\d+\.\d+", parts.python("examples/function_modules.py").stdout))
    assert accuracy > 0.95
    assert elbo < 28  # Grey pixels cost 64 ln 2 = 44.


def numbers(example, *arguments):
    """Returns those in the example's last line."""
    last = parts.python(f"examples/{example}.py", *arguments).stdout.splitlines()[-1]
    return list(map(float, re.findall(r"(?<![\w/])\d+(?:\.\d+)?", last)))


def test_fashion_mnist_on_stripes(tmp_path):
    for part, labels in [("train", np.arange(1400) % 4), ("t10k", np.arange(50) % 4)]:
        images = 255 * (np.arange(8)[:, None] == 2 * labels[:, None, None]).repeat(8, -1)
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            content = (
                bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
            )
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    accuracy, best = numbers("fashion_mnist", "--data", tmp_path, "--workdir", tmp_path)
    assert accuracy == 1
    assert parts.read_log(tmp_path)[-1]["step"] == best + 20 < 80


def test_autoencoder(tmp_path):
    error, *shape = numbers("autoencoder", "--workdir", tmp_path, "--epochs=20")
    assert (error < 0.03, shape) == (True, [180, 8])
    assert b"valid/reconstructions" in next(tmp_path.glob("events.*")).read_bytes()


# A signal from the test's process might come only after the script has finished.
PREEMPT_AT_FIRST_LINE = """
import os, runpy, signal, sys

def write_and_preempt(text):
    del sys.stdout.write
    os.kill(os.getpid(), signal.SIGTERM)
    return sys.stdout.write(text)

sys.stdout.write = write_and_preempt
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_nanogpt_is_preempted_and_goes_on(tmp_path):
    (tmp_path / "text").write_text("\ufeff" + "déjà vu, again\r\n" * 100, encoding="utf-8")
    arguments = ["--text", tmp_path / "text", "--workdir", tmp_path, "--steps=110"]
    preempted = parts.python("-c", PREEMPT_AT_FIRST_LINE, "examples/nanogpt.py", *arguments, check=False)
    assert preempted.returncode == 143, preempted.stderr
    assert preempted.stdout.startswith("step 100")
    assert jl.checkpoint.steps(tmp_path / "checkpoints")[-1] < 110
    assert numbers("nanogpt", *arguments)[0] < 0.2
    log = parts.read_log(tmp_path)
    assert [row["train/total_tokens"] for row in log if "train/loss" in row] == [100 * 768, 110 * 768]
    assert "déjà vu, again\n" in next(row["sample"] for row in log if "sample" in row)


@functools.cache
def names_of_nanogpt():
    """The script defines flags, so it can be loaded only once."""
    return runpy.run_path(str(parts.ROOT / "examples/nanogpt.py"))


def test_nanogpt_has_the_size_and_the_flops_of_gpt2():
    nanogpt = names_of_nanogpt()
    model = nanogpt["GPT"](nanogpt["GPT2_VOCABULARY"], nanogpt["SIZES"]["gpt2"])
    tokens = np.zeros((1, 1025), np.uint16)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens[:, :-1])
    assert jl.stats.count_params(variables) == 124_373_760
    assert jax.eval_shape(model.apply, variables, tokens[:, :-1]).dtype == jnp.bfloat16
    gradient = jax.grad(lambda variables: nanogpt["loss_fn"](model.bind(variables), tokens, None).mean())
    assert 2 * jl.stats.mac(gradient, "M")(variables) / 1024 == pytest.approx(855, abs=1)


def test_nanogpt_keeps_only_narrow_logits_for_the_gradient():
    nanogpt = names_of_nanogpt()
    logits = jax.random.normal(jax.random.key(0), (3, 5, 64), jnp.bfloat16)
    labels = np.arange(15).reshape(3, 5)
    losses, pull_back = jax.vjp(lambda logits: nanogpt["cross_entropy"](logits, labels), logits)
    assert [leaf.dtype for leaf in jax.tree.leaves(pull_back) if leaf.size == logits.size] == [jnp.bfloat16]
    program = jax.make_jaxpr(jax.grad(lambda logits: nanogpt["cross_entropy"](logits, labels).sum()))(logits)
    assert "f32[3,5,64]" not in str(program)
    plain = functools.partial(optax.softmax_cross_entropy_with_integer_labels, labels=labels)
    expected, expected_pull_back = jax.vjp(plain, logits.astype(jnp.float32))
    np.testing.assert_allclose(losses, expected, rtol=1e-6)
    np.testing.assert_allclose(np.float32(pull_back(losses)[0]), expected_pull_back(losses)[0], rtol=1e-2)


def test_nanogpt_reads_a_file_of_tokens(tmp_path):
    np.tile(np.arange(50_200, 50_257, dtype=np.uint16), 30).tofile(tmp_path / "train.bin")
    assert numbers("nanogpt", "--tokens", tmp_path / "train.bin", "--workdir", tmp_path, "--steps=3")[0] < 10.5


def write_tiny_llama(folder):
    vocabulary = {word: i for i, word in enumerate(["?", *string.ascii_letters])}
    tokenizer = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "vocab_size": 53, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, **sizes}
    shapes = {"model.embed_tokens": (53, 16), "lm_head": (53, 16), "model.norm": (16,)}
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 24)}
    layer |= {f"self_attn.{name}_proj": (8 if name in "kv" else 16, 16) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (24, 16) for name in ("gate", "up")}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": (rng.normal(size=shape) / 3).astype(jnp.bfloat16) for name, shape in shapes.items()}
    jl.checkpoint.export_weights(folder, weights, max_shard_bytes=4000)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": tokenizer, "pre_tokenizer": {"type": "WhitespaceSplit"}})
    )


def test_finetune_llama_on_a_tiny_one(tmp_path):
    write_tiny_llama(tmp_path / "tiny")
    out = parts.python("examples/finetune_llama.py", "--model", tmp_path / "tiny", "--workdir", tmp_path).stdout
    (before, after), (untuned, tuned) = [map(float, pair) for pair in re.findall(r"loss: (.*) -> (.*)", out)]
    assert after < before and tuned < untuned == 0.693
    assert jl.checkpoint.weight_shapes(tmp_path / "merged") == jl.checkpoint.weight_shapes(tmp_path / "tiny", "float32")


def test_equinox_task(tmp_path):
    step, error = numbers("equinox_task", "--workdir", tmp_path, "--seconds=3")
    assert jl.checkpoint.steps(tmp_path / "checkpoints") == [step]
    assert error == pytest.approx(parts.read_log(tmp_path)[-1]["valid/loss"], abs=1e-6)
    assert json.loads((tmp_path / "usage.json").read_text())["ending"] == "time_limit"


TERMINATE_AFTER_LOGGING = """
import runpy, signal, sys, jaxloop as jl
log, last = jl.SummaryAction.__call__, int(sys.argv[1])
def log_and_terminate(self, state, outputs):
    log(self, state, outputs)
    if outputs.step == last:
        signal.raise_signal(signal.SIGTERM)
jl.SummaryAction.__call__ = log_and_terminate
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


# The step at which each is terminated.
CUTS = {"gan": 2500, "ppo": 20, "pinn": 1250, "mnist1d_sweep": 500}


def assert_a_cut_changes_nothing(tmp_path, command, cut, printed):
    assert parts.python("-c", TERMINATE_AFTER_LOGGING, cut, *command, tmp_path / "cut", check=False).returncode == 143
    assert parts.python(*command, tmp_path / "cut").stdout == printed
    for straight in (tmp_path / "straight").rglob("checkpoints"):
        resumed = tmp_path / "cut" / straight.relative_to(tmp_path / "straight")
        assert parts.read_log(resumed.parent) == parts.read_log(straight.parent)
        assert (
            jl.checkpoint.Checkpoint.find(resumed).manifest.leaves
            == jl.checkpoint.Checkpoint.find(straight).manifest.leaves
        )


@pytest.fixture
def straight_and_cut(tmp_path, drawn):
    """Gives a function that returns the numbers that an example prints. If it is drawn, it is also cut and resumed."""

    def run(example, picture, *arguments):
        command = [f"examples/{example}.py", *arguments, "--workdir"]
        printed = parts.python(*command, tmp_path / "straight").stdout
        assert (tmp_path / "straight" / picture).stat().st_size > 5000
        if example in drawn(CUTS, 1):
            assert_a_cut_changes_nothing(tmp_path, command, CUTS[example], printed)
        return list(map(float, re.findall(r"\d+\.\d+", printed)))

    return run


def test_gan(straight_and_cut):
    radius, spread, emptiest = straight_and_cut("gan", "samples.png")
    assert abs(radius - 2) < 0.2
    assert spread < 0.4
    assert emptiest > 0.04


def test_ppo(straight_and_cut):
    assert straight_and_cut("ppo", "return.png")[0] >= 475


def test_pinn(straight_and_cut):
    after_adam, after_lbfgs = straight_and_cut("pinn", "solution.png")
    assert after_lbfgs <= 1e-3 < after_adam


def test_mnist1d_sweep(straight_and_cut):
    medians = straight_and_cut("mnist1d_sweep", "accuracy.png", "--seeds=1")[::3]
    assert medians == pytest.approx([31.5, 65.1, 92.3], abs=3)


KILL_AFTER_LOGGING = TERMINATE_AFTER_LOGGING.replace("SIGTERM", "SIGKILL")


def test_grpo_learns_and_survives_a_signal_and_a_kill(tmp_path):
    command = ["examples/grpo.py", "--rollouts=100", "--workdir"]
    printed = parts.python(*command, tmp_path / "straight").stdout.splitlines()[-1]
    assert float(printed.split()[-1]) >= 0.9
    for script, step, status in [(TERMINATE_AFTER_LOGGING, 75, 143), (KILL_AFTER_LOGGING, 150, -9)]:
        assert parts.python("-c", script, step, *command, tmp_path / "cut", check=False).returncode == status
    assert parts.python(*command, tmp_path / "cut").stdout.splitlines()[-1] == printed
    assert parts.read_log(tmp_path / "cut") == parts.read_log(tmp_path / "straight")
    cut, straight = (jl.checkpoint.Checkpoint.find(tmp_path / name / "checkpoints") for name in ("cut", "straight"))
    assert cut.manifest.leaves == straight.manifest.leaves


ON_DEVICES = """
import runpy, sys, jax
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_grpo_on_one_device_and_on_four(tmp_path):
    for count in (1, 4):
        parts.python("-c", ON_DEVICES, count, "examples/grpo.py", "--rollouts=5", "--workdir", tmp_path / str(count))
    (one,), (four,) = (parts.read_log(tmp_path / count) for count in "14")
    assert four == pytest.approx(one, rel=1e-3, abs=1e-6)
    assert one["train/kl"] > 0


def test_self_repair(tmp_path):
    assert "800 useful and 100 repeated steps" in parts.python("examples/self_repair.py", "--workdir", tmp_path).stdout
    without_the_bad_batches = """
import sys
from examples import self_repair
batches = [batch for index, batch in enumerate(self_repair.make_batches()) if index not in self_repair.BAD_BATCHES]
self_repair.train(sys.argv[1], batches, guards=[])
"""
    parts.python("-c", without_the_bad_batches, tmp_path / "clean")
    clean, repaired, unwatched = (
        jl.checkpoint.Checkpoint.find(tmp_path / name / "checkpoints").manifest.leaves
        for name in ("clean", "repaired", "unwatched")
    )
    assert repaired == clean != unwatched


def test_embed_step():
    out = parts.python("examples/embed_step.py").stdout
    plain, scan, shard_map, keras, *ensemble = map(float, re.findall(r"\d\.\d+", out))
    assert [scan, shard_map, keras] == pytest.approx([plain] * 3, abs=1e-5)
    assert len(set(ensemble)) > 1
    assert max(plain, *ensemble) < 0.1


def test_plain_functions():
    epoch, *_, accuracy = numbers("plain_functions")
    assert (epoch, accuracy > 0.93) == (10, True)


def test_own_outer_loop(tmp_path):
    code = (parts.ROOT / "examples/own_outer_loop.py").read_text().split('"""')[2]
    assert len(code.splitlines()) <= 90
    assert not re.search(r"OuterLoop|\._[a-z]|import _", code)

    def launch(name, *program, check=True):
        return parts.python(*program, "--steps=1000", "--workdir", tmp_path / name, check=check)

    expected = launch("straight", "examples/own_outer_loop.py").stdout.splitlines()[-1]
    assert re.fullmatch(r"step 1000: test loss 0\.\d+, test accuracy 0\.9[6789]\d\d", expected)
    assert jl.checkpoint.steps(tmp_path / "straight/checkpoints") == [450, 900, 1000]

    assert (
        launch("cut", "-c", TERMINATE_AFTER_LOGGING, 500, "examples/own_outer_loop.py", check=False).returncode == 143
    )
    assert jl.checkpoint.steps(tmp_path / "cut/checkpoints") == [450, 500]
    assert launch("cut", "examples/own_outer_loop.py").stdout.splitlines()[-1] == expected
    assert parts.read_log(tmp_path / "cut") == parts.read_log(tmp_path / "straight")
