import json

import numpy as np
import pytest

from jaxloop.schedule import Clock, Every, Trigger


@pytest.mark.parametrize("seed", range(20))
def test_a_trigger_fires_at_the_same_steps_through_restarts(seed):
    rng = np.random.default_rng(seed)
    amount = int(rng.integers(1, 9))
    steps = np.cumsum(rng.integers(1, 6, 30)).tolist()
    crossings = [b for a, b in zip([0, *steps], steps, strict=False) if a // amount < b // amount]
    for interval, expected in [(Every(steps=amount), crossings), (amount, steps[amount - 1 :: amount])]:
        trigger = Trigger(interval)
        fired = []
        for step in steps:
            for _ in range(3):
                if trigger.is_due(Clock(step)) and (rng.random() < 0.5 or _ == 2):
                    fired.append(step)
                    trigger.done(Clock(step))
                saved = json.loads(json.dumps(trigger.get_state()))
                trigger = Trigger(interval)
                trigger.set_state(saved)
        assert fired == expected


def test_a_start_a_count_and_time():
    assert not Trigger(Every(steps=10), start=Clock(1000)).is_due(Clock(1005))
    assert Trigger(3).is_due(Clock(1), count=6)
    assert Trigger(Every(seconds=5)).is_due(Clock(seconds=6))


def test_mistakes():
    with pytest.raises(TypeError, match=r"Clock\(steps="):
        Trigger(Every(steps=2)).is_due(4)
    with pytest.raises(TypeError, match="whole number or an `Every"):
        Trigger("often")
