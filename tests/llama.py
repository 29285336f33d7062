"""Compares examples/finetune_llama.py with `transformers`. `make test-llama` installs that, and runs this file."""

import functools
import pathlib
import re

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
import transformers

from examples import finetune_llama
from tests import parts, test_examples


def assert_same_logits(folder):
    config, weights = finetune_llama.load(folder)
    tokens = np.random.default_rng(0).integers(config["vocab_size"], size=(2, 48))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        expected = model(torch.tensor(tokens)).logits.numpy()
    difference = abs(jax.jit(functools.partial(finetune_llama.llama, config))(weights, tokens) - expected).max()
    print(f"{folder.name}: the logits differ by at most {difference:.1e}")
    assert difference < 1e-3


@pytest.mark.parametrize("size", ["tiny", "real"])
def test_the_model_and_its_export_give_the_logits_of_transformers(tmp_path, size):
    folder = tmp_path / "tiny"
    if size == "tiny":
        test_examples.write_tiny_llama(folder)
    else:
        patterns = ["*.json", "model*.safetensors"]
        folder = pathlib.Path(huggingface_hub.snapshot_download(finetune_llama.MODEL.default, allow_patterns=patterns))
    assert_same_logits(folder)
    out = parts.python("examples/finetune_llama.py", "--model", folder, "--workdir", tmp_path, defaults=True).stdout
    print(out)
    assert all(float(after) < float(before) for before, after in re.findall(r"loss: (.*) -> (.*)", out))
    assert_same_logits(tmp_path / "merged")
