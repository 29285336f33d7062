"""Every test is in exactly one tier."""

import pytest

from tests import parts, tiers

MATRIX = [f"tests/step/test_optax.py::test_an_optimizer_equals_its_own_loop[{index}]" for index in range(60)]
UNLISTED = "tests/test_new.py::test_new"
IDS = [*MATRIX, UNLISTED, "tests/test_examples.py::test_digits", "tests/test_examples.py::test_plain_functions"]


def test_the_tables_name_tests_that_exist():
    stale = []
    for key in (*tiers.QUICK, *tiers.SAMPLED):
        file, _, function = key.partition("::")
        path = parts.ROOT / "tests" / file
        if not path.exists() or (function and f"def {function}(" not in path.read_text()):
            stale.append(key)
    assert not stale


def test_the_full_tier_is_the_rest():
    quick = tiers.select(IDS, "quick", "0")
    assert quick - set(MATRIX) == {UNLISTED, "tests/test_examples.py::test_plain_functions"}
    assert quick == tiers.select(IDS, "quick", "1") == tiers.select(IDS, "quick", "all")
    assert tiers.select(IDS, "full", "all") == set(IDS) - quick
    assert tiers.select(IDS, None, "0") == set(IDS)


@pytest.mark.parametrize(("tier", "most_cases"), [("full", None), (None, 15)])
def test_samples_come_to_every_case_and_leave_out_no_function(tier, most_cases):
    samples = [tiers.select(IDS, tier, str(seed), most_cases) for seed in range(50)]
    assert all(len(sample) < 20 and "tests/test_examples.py::test_digits" in sample for sample in samples)
    assert set().union(*samples) == tiers.select(IDS, tier, "all")
