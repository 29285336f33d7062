import math

import pytest

import jaxloop as jl
from tests import parts


def stopped_at(action, scores):
    for step, score in enumerate(scores, 1):
        try:
            action(None, jl.Outputs({"score": [score]}, name="eval", step=step))
        except jl.StopTraining:
            return step
    return None


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 3)])
def test_nan_is_never_the_best(mode, best):
    action = jl.EarlyStoppingAction("score", mode)
    assert stopped_at(action, [math.nan, 3, 2, math.nan]) is None
    assert action.best == best


def test_patience_and_min_delta():
    assert stopped_at(jl.EarlyStoppingAction("eval/score", "min", patience=3), [1, 2, 2, 2, 0]) == 4
    assert stopped_at(jl.EarlyStoppingAction("score", "min", patience=2), [3, 4, 2, 4, 1, 4]) is None
    assert stopped_at(jl.EarlyStoppingAction("score", "min", patience=2, min_delta=0.5), [3, 2.9, 2.8, 0]) == 3


def test_it_ends_a_run_and_starts_afresh_with_the_next(said):
    loop = jl.EvalLoop(parts.reader(), end_actions=[jl.EarlyStoppingAction("value", "min", patience=2)])
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder()), [loop])
    for _ in range(2):
        state, outputs = outer(parts.counter(), parts.numbers(50), 50, 5, [jl.EvalSpec([1])])
        assert (state["step"], outputs.stop_reason) == (15, "stopped")
    assert said("the best was 1, at step 5")


def test_a_missing_metric_lists_the_others():
    with pytest.raises(ValueError, match=r"'accuracy'.*only: eval/score"):
        stopped_at(jl.EarlyStoppingAction("accuracy", "max"), [1])
