import collections
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._jaxpr import _channels_last
from tests import parts


class Hooked(jl.FunctionStep):
    def end(self, state, outputs):
        return state, outputs


STEPS = {"fused": parts.adder, "hooked": lambda: Hooked(parts.add), "plain": lambda: parts.add}
every_kind = pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)


def test_fusing_does_not_shift_step_actions():
    before, after, data = parts.Seen(5), parts.Seen(5), iter(parts.numbers(20))
    loop = jl.TrainLoop(parts.adder(begin_actions=[before], end_actions=[after]), steps_per_call=4)
    _, outputs = loop(parts.counter(), data, 10)
    assert (before.steps, after.steps) == ([4, 9], [5, 10])
    assert [seen["loss"] for seen in after.outputs] == [4, 9]
    assert outputs["loss"] == list(range(10))
    assert next(data) == 10


def test_actions_on_an_eval_step_count_batches():
    seen = parts.Seen(2)
    jl.EvalLoop(parts.reader(end_actions=[seen]))(parts.counter(), parts.numbers(5))
    assert [outputs["value"] for outputs in seen.outputs] == [1, 3]


@every_kind
def test_a_loader_may_reuse_its_buffer(make):
    def refilled(buffer=np.zeros(4096, np.float32)):  # noqa: B008
        for value in (1, 2, 3):
            buffer[:] = value
            yield buffer

    assert jl.TrainLoop(make())(parts.counter(), refilled())[1]["loss"] == [1, 2, 3]


@every_kind
def test_a_loop_takes_as_many_batches_as_it_runs_steps(make):
    data, loop, state = iter(parts.numbers(500)), jl.TrainLoop(make()), parts.counter()
    for steps in (0, 1, 7, 0, 130):
        state, outputs = loop(state, data, steps)
        assert outputs.num_steps == steps
    assert (state["step"], next(data), loop.loop_count) == (138, 138, 5)


def test_spent_eval_data():
    loop, state = jl.EvalLoop(parts.reader()), parts.counter()
    for data in ([2, 4], lambda: iter([2, 4])):
        assert [loop(state, data)[1].summary() for _ in range(2)] == [{"value": 3.0}] * 2
    generator = (value for value in [2, 4])
    assert loop(state, generator)[0] is state
    with pytest.raises(ValueError, match="already spent"):
        loop(state, generator)


@pytest.mark.parametrize("where", ["preprocess_batch", "begin", "end", "count_examples", "run", "action"])
def test_a_stray_stop_iteration_is_an_error(where):
    def stray(*arguments):
        raise StopIteration

    step = type("Stray", (jl.FunctionStep,), {where: stray})(parts.add, end_actions=[stray] * (where == "action"))
    with pytest.raises(RuntimeError, match="StopIteration"):
        jl.TrainLoop(step)(parts.counter(), parts.numbers(3))


def test_outputs_are_python_numbers_or_arrays():
    def fn(state, x):
        return {"half": x[0].astype(jnp.bfloat16), "flag": x[0] > 0, "n": {"rows": len(x)}, "x": x}

    _, outputs = jl.EvalLoop(jl.FunctionStep(fn, train=False), name="test")({"step": 7}, [np.ones(3), np.zeros(1)])
    assert [type(outputs[name][0]) for name in ("half", "flag", "n/rows", "x")] == [float, bool, int, np.ndarray]
    assert outputs.summary("a/") == {"a/half": 0.75, "a/flag": 0.75, "a/n/rows": 2.5, "a/x": 0.75}
    assert (outputs.name, outputs.step, outputs.num_steps, outputs.num_examples) == ("test", 7, 2, 4)
    assert 0 < outputs.stats["compile_seconds"] < outputs.stats["seconds"]


def test_end_may_change_the_outputs():
    class Rewriting(jl.TrainLoop):
        def end(self, state, outputs):
            return state, {"loss": outputs["loss"], "twice": [2 * x for x in outputs["loss"]], "one": 1}

    _, outputs = Rewriting(parts.adder())(parts.counter(), jl.data.ArrayLoader(np.arange(10.0), 4))
    assert outputs.summary() == {"loss": 4.5, "twice": 9, "one": 1}


def test_states_stay_valid_unless_donated():
    train, _, state = parts.build()
    seen = parts.Seen()
    kept, _ = jl.OuterLoop(jl.TrainLoop(train, end_actions=[seen]))(state, parts.loader(48, repeat=True), 9, 3)
    assert seen.steps == [3, 6, 9]
    donated, _ = jl.OuterLoop(jl.TrainLoop(train, donate=True))(state, parts.loader(48, repeat=True), 9, 3)
    parts.assert_same(kept, donated)
    assert state.step.is_deleted()


@pytest.mark.parametrize("make", [parts.adder, STEPS["hooked"]])
def test_one_array_twice_in_a_donated_state(make):
    zero = jnp.zeros((), jnp.int32)
    assert jl.TrainLoop(make(), donate=True)({"step": zero, "total": zero}, [np.array([3])] * 2)[0]["total"] == 6


def test_batches_of_any_kind_and_no_hidden_transfers():
    pair = collections.namedtuple("Pair", "x y")
    batches = [pair(np.ones(2), 1), pair(jnp.ones(2), 2), pair(jnp.ones(2), 3), pair(np.ones(2, ">f4"), np.int8(4))]
    loop = jl.TrainLoop(jl.FunctionStep(lambda total, b: (total + b.x.sum() * b.y, None)))
    with jax.transfer_guard("disallow"):
        total, _ = loop(0.0, batches)
    assert total == 20


@pytest.mark.parametrize("make", [parts.adder, STEPS["hooked"]])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": "cat"}, "batch/x is a str"),
        ({"x": np.array(["cat"])}, r"batch/x is <U3\[1\]"),
        (np.array([2**40]), "does not fit"),
        (np.zeros(0), "no rows"),
    ],
)
def test_bad_batches(make, batch, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        jl.TrainLoop(make())(parts.counter(), [np.array([1]), batch])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda s: {**s, "extra": 1}, "state/extra is new"),
        (lambda s: {**s, "step": s["step"] + 0.5}, r"state/step went from int32\[\] to float32\[\]"),
        (lambda s: {"step": s["step"]}, "state/total is gone"),
    ],
)
def test_a_step_that_changes_the_states_form(fn, message):
    with pytest.raises(TypeError, match=message):
        jl.TrainLoop(jl.FunctionStep(lambda state, batch: (fn(state), None)))(parts.counter(), parts.numbers(2))


def test_arrays_that_share_no_size_are_reported_once(said):
    class Counting(jl.FunctionStep):
        def count_examples(self, batch):
            return batch["mask"].sum()

    def fn(state, batch):
        return {"mean": batch["table"][0]}

    batches = [{"mask": np.array(mask), "table": np.full(5, v)} for mask, v in [([1, 1, 1], 0.0), ([1, 0, 0], 4.0)]]
    assert jl.EvalLoop(Counting(fn, train=False))({}, batches)[1].summary() == {"mean": 1}
    assert not said()
    jl.EvalLoop(jl.FunctionStep(fn, train=False))({}, batches * 200)
    assert len(said("count_examples")) == 1


def test_lists_of_numbers_are_not_silently_one_example(said):
    jl.EvalLoop(jl.FunctionStep(lambda state, batch: None, train=False))({}, [{"x": [0.0, 1.0]}])
    assert said("batch/x is a list")


@pytest.mark.parametrize(("kind", "steps_per_call"), [("fused", "auto"), ("hooked", 1)])
def test_a_recompile_is_reported_once_and_a_short_batch_is_not(kind, steps_per_call, said):
    loop = jl.TrainLoop(STEPS[kind](), steps_per_call=steps_per_call)
    loop(parts.counter(), [np.ones((4, 3)), np.ones((4, 3)), np.ones((2, 3))])
    assert not said()
    loop(parts.counter(), [np.ones((4, 5)), np.ones((4, 6))])
    assert said() == said("batch went from float32[4, 3] to float32[4, 5]")
    assert len(said()) == 1


def test_one_trace_serves_every_length_and_auto_fuses():
    traces, calls = [], []

    class Progress(parts.Seen):
        def on_progress(self, clock):
            calls.append(clock.steps)

    step = jl.FunctionStep(lambda state, batch: traces.append(1) or parts.add(state, batch))
    for steps in (1, 7, 3000):
        jl.TrainLoop(step, end_actions=[Progress()])(parts.counter(), itertools.repeat(np.ones(1)), steps)
    assert len(traces) == 1
    assert len(calls) < 300


@pytest.mark.parametrize("layer", [nn.Conv, nn.ConvTranspose, nn.remat(nn.Conv)])
def test_convolutions_in_a_loop_are_channels_last_and_give_the_same_update(layer):
    model, x = (
        nn.Sequential([nn.Conv(3, (3, 2)), layer(2, (2, 3), (2, 1))]),
        np.random.default_rng(0).random((2, 6, 5, 2)),
    )
    step = jl.Step(jax.random.key(0), model, optax.sgd(0.1), train=True, loss_fn=lambda m, x, ctx: m(x) ** 2)
    state = step.initialize_model(x)
    parts.assert_close(jl.TrainLoop(step)(state, [x, x])[0], step(step(state, x)[0], x)[0])
    text = jax.jit(jax.extend.core.jaxpr_as_fun(_channels_last.channels_last(jax.make_jaxpr(step.run)(state, x))))
    lines = [line for line in text.lower(*jax.tree.leaves(state), x).as_text().splitlines() if ".convolution" in line]
    assert len(lines) >= 5
    assert all("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line for line in lines)


@every_kind
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_first_bad_step_is_named_before_any_action_sees_it(make, bad):
    data, seen = parts.numbers(300), parts.Seen()
    data[136] = data[140] = np.array([bad], np.float32)
    with pytest.raises(jl.NonFiniteError, match="at step 137") as caught:
        jl.OuterLoop(jl.TrainLoop(make(), end_actions=[seen]))(parts.counter(), data, 300, 50)
    assert (caught.value.step, seen.steps) == (137, [50, 100])


def test_a_loop_over_many_tiny_arrays_is_not_compiled_as_one_kernel():
    def compiled(count):
        def steps(arrays, end):
            return jax.lax.fori_loop(0, end, lambda i, arrays: [x + 1 for x in arrays], arrays)

        arrays = [jnp.zeros(1)] * count
        options = jl._engine._traced.cpu_loop_options(arrays)
        return jax.jit(steps, compiler_options=options).lower(arrays, 3).compile().as_text()

    assert "xla_cpu_small_call" in compiled(2)
    assert "xla_cpu_small_call" not in compiled(65)


def test_nan_parameters_at_the_end_of_a_loop(said):
    step = jl.Step(jax.random.key(0), {"w": 0.0}, optax.adam(1), train=True, loss_fn=lambda m, x, ctx: jnp.sqrt(m["w"]))
    state = step.initialize_model((1,))
    with pytest.raises(jl.NonFiniteError, match="After step 1, there is NaN in w"):
        jl.TrainLoop(step)(state, parts.numbers(1))
    assert jl.OuterLoop(jl.TrainLoop(step, on_nonfinite="warn"))(state, parts.numbers(9), 9, 3)[0].step == 9
    assert len(said("NaN")) == 1


def test_a_stop_reaches_the_caller_of_a_lone_loop_with_the_state():
    def stop(state, outputs):
        raise jl.StopTraining

    stop.interval, seen = 3, parts.Seen()
    with pytest.raises(jl.StopTraining) as caught:
        jl.TrainLoop(parts.adder(end_actions=[stop]), end_actions=[seen])(parts.counter(), parts.numbers(9))
    assert (caught.value.state["step"], caught.value.outputs["loss"], seen.steps) == (3, [0, 1, 2], [3])


def test_a_partitioner_with_only_the_three_methods():
    class Doubling(jl.Partitioner):
        def shard_init_fn(self, init_fn):
            return init_fn

        def shard_batch(self, batch):
            return 2 * batch

        def partition(self, fn, **jit_options):
            return jax.jit(fn, in_shardings=(None, None), **jit_options)

    step = jl.Step(jax.random.key(0), {}, None, Doubling(), loss_fn=lambda m, x, ctx: x + ctx.batch_index)
    assert jl.EvalLoop(step)(step.initialize_model((1,)), parts.numbers(3))[1]["loss"] == [0, 3, 6]


def test_data_that_ends_early_is_reported(said):
    assert jl.TrainLoop(parts.adder())(parts.counter(), parts.numbers(3), 5)[1].num_steps == 3
    assert said("after 3 of 5 steps")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jl.TrainLoop(parts.reader()), "train=True"),
        (lambda: jl.EvalLoop(parts.adder()), "train=False"),
        (lambda: jl.TrainLoop(parts.adder(), steps_per_call=0), "1 or more"),
        (lambda: jl.TrainLoop(parts.adder(), on_nonfinite="ignore"), "'raise', 'warn'"),
        (lambda: jl.TrainLoop(parts.adder(), end_action=[]), "end_action"),
        (lambda: jl.TrainLoop(parts.adder(), end_actions=parts.Seen()), "must be a list"),
        (lambda: jl.TrainLoop(parts.adder(), end_actions=[jl.ProgressAction]), r"ProgressAction\(...\)"),
        (lambda: jl.TrainLoop(parts.adder())(parts.counter(), []), "no batches"),
        (lambda: jl.TrainLoop(parts.adder())(parts.counter(), parts.arrays()), "ArrayLoader"),
        (lambda: jl.TrainLoop(parts.adder())({"step": 0, "total": "a"}, [1]), "state/total is a str"),
        (lambda: jl.TrainLoop(parts.adder())({"step": 0, "total": 3 * 10**9}, [1]), "state/total holds"),
        (lambda: jl.EvalLoop(parts.reader())({}, lambda: parts.loader(repeat=True)), "without end"),
        (lambda: jl.EvalLoop(parts.reader())({}, parts.loader(repeat=True)), "without end"),
        (lambda: jl.TrainLoop(parts.adder(), [lambda state, outputs: state])(parts.counter(), [1]), "override `end`"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        mistake()


def test_batches_in_recycled_memory_are_not_overwritten_in_flight():
    def slow_sum(total, batch):
        busy = jax.lax.fori_loop(0, 2000, lambda i, x: jnp.sin(x), batch[0])
        return total + batch[:, 0].mean(), {"first": batch[0, 0], "busy": busy.sum()}

    batches = (np.full((32, 64), i, np.float32) for i in range(1000))
    total, outputs = jl.TrainLoop(jl.FunctionStep(slow_sum), steps_per_call=20)(0.0, batches)
    assert float(total) == sum(range(1000)) and outputs["first"] == list(range(1000))
