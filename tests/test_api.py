"""What is promised, and what is not carried over from google/jaxloop."""

import jax
import optax
import pytest

import jaxloop as jl
from docs import make_api
from tests import parts


def public_names():
    yield from (name for name in jl.__all__ if name[0].isupper())
    for module, head, _, members in make_api.entries():
        yield f"{module}.{head}"
        yield from (f"{module}.{head.partition('(')[0]}.{member}" for member, _ in members)


def test_the_public_names_and_signatures_are_those_that_are_pinned():
    """Add new ones to api.txt. A line there may gain an optional argument; any other change breaks programs."""
    assert set(public_names()) == set((parts.ROOT / "tests/api.txt").read_text().splitlines())


def test_the_reference_is_up_to_date():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), "Run: python docs/make_api.py"


@pytest.mark.parametrize(
    "name",
    [
        "stat_names",
        "nnx_model_args",
        "should_shard_batch",
        "return_state_from_step",
        "dataset_iterator",
        "dataset_state",
        "transforms",
        "stop_handler",
        "chkpt_item_name",
        "global_batch_size",
        "log_train_total_steps",
    ],
)
def test_a_keyword_that_is_not_carried_over_is_an_error(name):
    step, _, state = parts.build("pytree")
    calls = [
        lambda **option: jl.Step(jax.random.key(0), 1.0, optax.sgd(1), **option),
        lambda **option: step.initialize_model(parts.arrays(1), **option),
        lambda **option: step.restore_model(state, "nowhere", **option),
        lambda **option: jl.TrainLoop(step, **option),
        lambda **option: jl.TrainLoop(step)(state, [], **option),
        lambda **option: jl.OuterLoop(jl.TrainLoop(step), **option),
        lambda **option: jl.CheckpointAction("nowhere", **option),
        lambda **option: jl.CheckpointSpec("nowhere", **option),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=name):
            call(**{name: True})


def test_a_hook_that_is_not_carried_over_is_an_error():
    with pytest.raises(TypeError, match=r"`update_outputs`.*migrating"):
        type("Own", (jl.TrainLoop,), {"update_outputs": print})
    with pytest.raises(ImportError):
        from jaxloop import trainers  # noqa: F401
