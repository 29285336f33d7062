"""What scripts for google/jaxloop do."""

import flax.linen as nn
import flax.struct
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from etils import epath

import jaxloop as jl
from jaxloop import actions, eval_loop, loop, outer_loop, partition, step, train_loop, types, writers
from tests import parts


def evaluator(name=None, **outputs):
    return jl.EvalLoop(jl.FunctionStep(lambda state, x: {"mean": x.mean(), **outputs}, train=False), name=name)


def train_step(kind=jl.Step, **options):
    return kind(jax.random.key(0), 0.0, optax.sgd(0.4), train=True, loss_fn=lambda w, x, ctx: (w - x) ** 2, **options)


ONES = [np.ones(2)]


def test_eval_loops_without_names_are_numbered():
    loops = [evaluator(), evaluator("eval_2"), evaluator()]
    _, outputs = jl.OuterLoop(None, loops)({}, eval_specs=[jl.EvalSpec([np.full(2, index)]) for index in range(3)])
    assert {name: each["mean"] for name, each in outputs.evals.items()} == {"eval": [0], "eval_2": [1], "eval_3": [2]}
    assert outputs["mean"] == [2]
    with pytest.raises(ValueError, match="2 loops are named 'eval'"):
        jl.OuterLoop(None, [evaluator("eval"), evaluator("eval")])


def test_an_eval_loop_that_stops_the_run_shows_in_the_outputs():
    outer = jl.OuterLoop(jl.TrainLoop(train_step()), [evaluator(**{outer_loop.STOP_LOOP: True})])
    _, outputs = outer(train_step().initialize_model((1,)), ONES * 9, 9, 3, [jl.EvalSpec(ONES)])
    assert (outputs[outer_loop.STOP_LOOP], outputs.step) == (True, 3)


def test_a_number_with_metadata_is_logged(tmp_path):
    def report(state, x):
        other = actions.MetricWithMetadata(x, actions.MetricType.OTHER)
        return {"rate": actions.MetricWithMetadata(0.5), "mean": actions.MetricWithMetadata(x.mean()), "other": other}

    writer = jl.writers.JsonlWriter(tmp_path)
    written = []
    writer.write_summaries = lambda step, values, *rest, **options: written.extend(values)
    jl.EvalLoop(jl.FunctionStep(report, train=False), end_actions=[jl.SummaryAction(writer)])({}, ONES)
    assert (parts.read_log(tmp_path), written) == ([{"step": 0, "eval/mean": 1, "eval/rate": 0.5}], ["eval/other"])


def test_a_manager_gets_the_metrics_and_the_count_follows_from_the_step(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], best_mode="min")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        save = jl.CheckpointAction(manager)
        loop = jl.TrainLoop(train_step(), end_actions=[save])
        jl.OuterLoop(loop)(train_step().initialize_model((1,)), ONES * 4 + [9 * ONES[0]] * 2, 6, 2)
        assert (manager.best_step(), save.ckpt_manager, loop.begin_actions, loop.end_actions) == (
            4,
            manager,
            [],
            [save],
        )
    loop = jl.TrainLoop(train_step())
    jl.OuterLoop(loop, [], jl.CheckpointSpec(tmp_path))(train_step().initialize_model((1,)), ONES * 9, 8, 2)
    assert loop.loop_count == 4


def test_an_overridden_restore_model_is_called(tmp_path):
    class WarmStarted(jl.Step):
        def restore_model(self, state, checkpoint_dir, step=None):
            state = super().restore_model(state, checkpoint_dir, step)
            seen.append(int(state.step))
            return state if state.step else state.replace(params=state.params + 1)

    seen = []
    for total in (2, 4):
        outer = jl.OuterLoop(jl.TrainLoop(train_step(WarmStarted)), [], jl.CheckpointSpec(tmp_path))
        _, outputs = outer(train_step().initialize_model((1,)), ONES * 4, total)
        assert outputs["loss"] == [0, 0]
    assert seen == [0, 2]


@pytest.mark.parametrize(
    ("base", "hook"),
    [
        (jl.Step, "shard_batch"),
        (jl.CheckpointAction, "save"),
        (jl.TrainLoop, "_get_next_batch"),
        (jl.Loop, "_run_one_step"),
    ],
)
def test_a_hook_that_would_never_be_called_is_refused(base, hook):
    with pytest.raises(TypeError, match=f"defines `{hook}`, .* never called here. (Override|Wrap)"):
        type("Own", (base,), {hook: lambda self: None})


def test_overrides_may_pass_on_their_keywords():
    class OwnStep(jl.Step):
        def __call__(self, state, batch, per_loop_step_number=None, log_num_flops=False, **kwargs):
            return super().__call__(
                state, batch, per_loop_step_number=per_loop_step_number, log_num_flops=log_num_flops
            )

    class OwnLoop(jl.TrainLoop):
        def run(self, state, dataset, num_steps=None, log_num_flops=False, **kwargs):
            return super().run(state, dataset, num_steps, log_num_flops=log_num_flops, **kwargs)

    assert OwnLoop(train_step(OwnStep))(train_step().initialize_model((1,)), ONES * 3)[0].step == 3


@pytest.mark.parametrize("fn", [lambda w, x: {"y": w * x}, lambda w, x: w * x, lambda w, x: ({"y": w * x}, w)])
def test_a_partitioned_function_may_return_anything(fn):
    partitioned = jl.DataParallelPartitioner().partition(fn)
    for _ in range(2):
        parts.assert_close(partitioned(np.float32(2), np.arange(8.0)), fn(2, np.arange(8.0)))


def test_a_state_class_of_ones_own(monkeypatch, tmp_path):
    class MyState(step.State):
        seen: int = flax.struct.field(default=7)

    with monkeypatch.context() as patch, pytest.raises(TypeError, match="state_class=MyState"):
        patch.setattr(step, "State", MyState)
        train_step()
    own = train_step(state_class=MyState)
    for total in (1, 2):
        state, _ = jl.OuterLoop(jl.TrainLoop(own), [], jl.CheckpointSpec(tmp_path))(
            own.initialize_model((1,)), ONES * 2, total
        )
    assert (type(state), state.seen, state.step) == (MyState, 7, 2)


def test_names():
    assert all(hasattr(types, name) for name in ("PRNGType", "BatchSpec", "Array", "Scalar"))
    assert step.get_zeroed_batch({"x": ((2,), np.int32)})["x"].tolist() == [0, 0]
    with pytest.raises(ImportError, match="AsyncActionContext"):
        from jaxloop.actions import AsyncActionContext  # noqa: F401
    with pytest.raises(ImportError, match="pipeline_loop"):
        from jaxloop import pipeline_loop  # noqa: F401
    assert not hasattr(actions, "save")


def test_a_whole_program_in_its_style(tmp_path):
    class MyStep(step.Step):
        def begin(self, state: step.State, batch: step.Batch):
            return state, batch

        def run(self, state: step.State, batch: step.Batch) -> tuple[step.State, step.Output | None]:
            def loss_fn(params):
                predictions = state.apply_fn({"params": params}, batch, rngs=self.prng_key(state.step))
                return ((predictions - 1) ** 2).mean()

            loss, grads = jax.value_and_grad(loss_fn)(state.params)
            if self._train:
                state = state.apply_gradients(grads=grads)
            return state, {"loss": loss}

        def end(self, state, outputs):
            return state, outputs

    class MyLoop(train_loop.TrainLoop):
        def end(self, state, outputs):
            outputs[outer_loop.STOP_LOOP] = state.step >= 20
            return super().end(state, outputs)

    keys = {"params": jax.random.PRNGKey(0)}
    directory = epath.Path(tmp_path)
    partitioner = partition.DataParallelPartitioner(jax.sharding.Mesh(jax.devices(), ("data",)), "data")
    my_step = MyStep(keys, nn.Dense(1), optax.adam(0.01), partitioner, train=True)
    eval_step = MyStep(keys, nn.Dense(1), partitioner=partitioner)
    state = my_step.initialize_model([8, 3], log_num_params=True)

    log = actions.SummaryAction(summary_writer=writers.ConsoleWriter(), interval=1, flush_each_call=True)
    save = actions.CheckpointAction(ckpt_manager=ocp.CheckpointManager(directory), interval=1)
    run = outer_loop.OuterLoop(
        train_loop=MyLoop(my_step, end_actions=[log, save]),
        eval_loops=[eval_loop.EvalLoop(eval_step, end_actions=[log])],
        checkpoint_spec=outer_loop.CheckpointSpec(checkpoint_dir=directory),
    )
    batches = [np.ones((8, 3))] * 100
    state, _ = run(
        state,
        train_dataset=iter(batches),
        train_total_steps=100,
        train_loop_steps=10,
        eval_specs=[outer_loop.EvalSpec(dataset=batches, num_steps=2)],
    )
    loop.Loop(my_step)(state, iter(batches), num_steps=1, log_num_flops=True)
    assert isinstance(state, types.TrainState)
    assert my_step.num_params == 4
    assert my_step.num_flops > 0
    assert eval_step.restore_model(eval_step.initialize_model([8, 3]), directory).step == 20

    finished = outer_loop.OuterLoop(MyLoop(my_step), checkpoint_spec=outer_loop.CheckpointSpec(directory))
    assert not finished(state, iter(batches), train_total_steps=20)[1]
