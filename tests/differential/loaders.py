"""PyTorch's, torchdata's and Hugging Face's loaders. `make test-loaders` installs them and runs this file."""

import concurrent.futures
import json
import socket

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import jaxloop as jl
from jaxloop._util import _json
from tests import parts
from tests.differential import checks, draws, plain, task
from tests.differential.zoo import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:'set_vital' is deprecated")


def generator():
    return torch.Generator().manual_seed(0)


def stateful(size):
    torch.manual_seed(0)
    return StatefulDataLoader(ROWS, size, shuffle=True)


def table():
    return datasets.Dataset.from_dict({"x": ROWS}).with_format("numpy")


EXACT = {
    "sampler": lambda size: DataLoader(ROWS, size, sampler=DistributedSampler(ROWS, 1, 0)),
    "stateful": stateful,
    "stateful with a generator": lambda size: StatefulDataLoader(ROWS, size, shuffle=True, generator=generator()),
    "stateful with a sampler": lambda size: StatefulDataLoader(ROWS, size, sampler=DistributedSampler(ROWS, 1, 0)),
    "table": lambda size: lambda: table().shuffle(0).iter(size),
    "streamed table": lambda size: table().to_iterable_dataset(3).batch(size).with_format("numpy"),
}
INEXACT = {
    "shuffled": lambda size: DataLoader(ROWS, size, shuffle=True, generator=generator()),
    "shuffle buffer": lambda size: StatefulDataLoader(table().to_iterable_dataset(3).shuffle(0, buffer_size=5), size),
}


def test_a_run_equals_the_plain_loop(draw, tmp_path, said):
    checks.compare(draws.Draw.of(draw, EXACT), EXACT, tmp_path, said)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(()).item()


@pytest.mark.parametrize("cut", [2, 3, 4])
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"generator": generator()},
        lambda: {"num_workers": 2},
        lambda: {"num_workers": 2, "persistent_workers": True},
    ],
    ids=["plain", "generator", "workers", "persistent"],
)
def test_a_shuffled_loader_resumes_exactly_whatever_else_draws_numbers(tmp_path, said, options, cut):
    def losses(directory, totals):
        seen = parts.Seen()
        for seed, total in enumerate(totals):
            torch.manual_seed(seed)
            # Workers that persist keep their own random state, which nothing can save.
            examples = ROWS if "persistent_workers" in options() else Noisy()
            loader = DataLoader(examples, 12, shuffle=True, **options())
            loops = jl.TrainLoop(parts.adder(), end_actions=[seen]), [jl.EvalLoop(parts.reader())]
            outer = jl.OuterLoop(*loops, jl.CheckpointSpec(directory))
            outer(parts.counter(), loader, total, 2, [jl.EvalSpec(DataLoader(ROWS, 12))], train_epochs=3)
        return [loss for outputs in seen.outputs for loss in outputs["loss"]]

    straight = losses(tmp_path / "straight", [9])
    assert losses(tmp_path / "cut", [cut, 7, 9]) == straight
    assert len(set(straight)) > 3
    assert not said("not exact")


class Adder(jl.FunctionStep):
    def preprocess_batch(self, batch):
        return task.rows_of(batch)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("cut", [2, 3, 4, 6])
@pytest.mark.parametrize("name", [*EXACT, *INEXACT])
def test_a_resume_is_exact_or_a_warning_says_that_it_is_not(tmp_path, caplog, name, cut, prefetch):
    make = {**EXACT, **INEXACT}[name]
    datasets.logging.enable_propagation()
    seen = parts.Seen()
    for total in (cut, 9):
        outer = jl.OuterLoop(jl.TrainLoop(Adder(parts.add), end_actions=[seen]), [], jl.CheckpointSpec(tmp_path))
        outer(parts.counter(), jl.data.prefetch(make(12)) if prefetch else make(12), total, train_epochs=3)
    losses = [loss for outputs in seen.outputs for loss in outputs["loss"]]
    expected = [batch.mean() for _, batch in zip(range(9), plain.batches_of(make(12)), strict=False)]
    is_exact = losses == pytest.approx(expected, abs=1e-6)
    has_warned = "not exact" in caplog.text or "shuffle buffer" in caplog.text
    must_be_exact = name in EXACT or (name == "shuffled" and not prefetch)
    assert (is_exact and not has_warned) if must_be_exact else (is_exact or has_warned)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float16, torch.bfloat16, torch.complex64])
def test_any_tensor_in_a_state_comes_back(dtype):
    tensor = torch.tensor([[0.0, 1.5], [3, 4]], requires_grad=True).to(dtype).T
    decoded = _json.decode(json.loads(json.dumps(_json.encode(tensor, "state"))))
    assert decoded.dtype == dtype and torch.equal(decoded, tensor)


def test_a_tensor_may_be_refilled():
    buffer = torch.zeros(1)

    def batches():
        for i in range(100):
            yield buffer.fill_(i)

    class Hooked(jl.FunctionStep):
        def end(self, state, outputs):
            return state, outputs

    for step in (parts.adder(), Hooked(parts.add)):
        outer = jl.OuterLoop(jl.TrainLoop(step), [jl.EvalLoop(parts.reader())])
        assert outer(parts.counter(), batches, None, 10, [jl.EvalSpec(batches)], train_epochs=1)[0]["total"] == 4950


def test_a_dataset_of_pairs_is_refused_as_arrays():
    with pytest.raises(TypeError, match="TensorDataset of 36 examples"):
        jl.data.ArrayLoader(torch.utils.data.TensorDataset(torch.tensor(ROWS), torch.tensor(np.arange(36))), 4)


@pytest.mark.parametrize("processes", [1, 2])
def test_the_recipes_in_the_manual(processes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def launch(index):
        return parts.python("tests/differential/recipes.py", tmp_path, processes, index, port, defaults=True).stdout

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert all(printed.count("is exact") == 4 for printed in pool.map(launch, range(processes)))
