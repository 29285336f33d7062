"""python recipes.py DIRECTORY PROCESSES INDEX PORT: runs the loaders of docs/data.md, and trains with each loader."""

import pathlib
import sys

import jax
import jax.numpy as jnp

import jaxloop as jl
from tests import manual

root = pathlib.Path(sys.argv[1])
processes, index, port = map(int, sys.argv[2:])
if processes > 1:
    address = f"127.0.0.1:{port}"
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, processes, index, **options)
page = {}
for block in manual.scripts(pathlib.Path(__file__).parents[2] / "docs/data.md")["loaders.py"]:
    exec(block.code, page)
STEPS_PER_EPOCH = 24 // processes


def note(state, batch):
    return {"step": state["step"] + 1, "seen": state["seen"].at[state["step"]].set(batch["x"])}, None


def fit(directory, recipe, steps):
    loop = jl.TrainLoop(jl.FunctionStep(note, jl.DataParallelPartitioner()))
    first = {"step": 0, "seen": jnp.zeros((3 * STEPS_PER_EPOCH, 4 * processes))}
    epochs = None if recipe == "with_grain" else 3
    outer = jl.OuterLoop(loop, [], jl.CheckpointSpec(root / recipe / directory))
    return jl.distributed.to_host(outer(first, page[recipe](), steps, train_epochs=epochs)[0]["seen"]).reshape(3, -1)


for recipe in ("with_grain", "with_pytorch", "Shuffled", "with_a_stream"):
    straight = fit("straight", recipe, 3 * STEPS_PER_EPOCH)
    assert all(sorted(epoch) == list(range(96)) for epoch in straight.tolist()), recipe
    assert (straight[0] != straight[1]).any() or recipe == "with_a_stream", recipe
    for steps in (5, STEPS_PER_EPOCH, STEPS_PER_EPOCH + 7, 3 * STEPS_PER_EPOCH):
        resumed = fit("cut", recipe, steps)
    assert (resumed == straight).all(), recipe
    print(recipe, "is exact")
