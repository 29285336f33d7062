"""What microbatches save in memory, and cost in time.

python benchmarks/microbatches.py [--rounds 11]
"""

import dataclasses

import contenders
import jax
import timing
from absl import app, flags, logging
from workloads import MLP, WORKLOADS, Workload, loss_fn

import jaxloop as jl

ROUNDS = flags.DEFINE_integer("rounds", 11, "Timed turns for each loop.", lower_bound=1)


def temporaries(workload, microbatches):
    (batch,) = workload.batches(1)
    step = jl.Step(
        jax.random.key(0), workload.model, contenders.OPTIMIZER, train=True, loss_fn=loss_fn, microbatches=microbatches
    )
    return jax.jit(step.run).lower(step.initialize_model(batch), batch).compile().memory_analysis().temp_size_in_bytes


def main(_):
    deep = Workload("MLP of 12 layers of width 128, batch 8,192", MLP((128,) * 12), (128,), 8192, steps=1)
    whole, cut = temporaries(deep, 1), temporaries(deep, 8)
    print(f"{deep.title}: temporaries {whole / 1e6:.1f} MB, with 8 microbatches {cut / 1e6:.1f} MB: {whole / cut:.1f}x")

    cnn = dataclasses.replace(WORKLOADS["cnn"], batch_size=64)
    trainers = {count: contenders.with_jaxloop(cnn, cnn.batches(), microbatches=count) for count in (1, 4)}
    timing.check_that_they_train(trainers)
    times = timing.seconds_in_turns(trainers, ROUNDS.value)
    print(f"CNN on 28x28, batch 64: 4 microbatches take {timing.ratio(times[4], times[1])} the time")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
