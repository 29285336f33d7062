"""What is promised, and what is not carried over from google/jaxloop."""

import collections
import re

import jax
import optax
import pytest

import jaxloop as jl
from tests import api, parts


def test_the_public_names_and_signatures_are_those_that_are_pinned():
    """A line may gain an optional argument. Any other change breaks programs, and belongs in the changelog."""
    pinned = set(api.PINNED.read_text().splitlines())
    assert set(api.public_names()) == pinned, "If that is meant, run: python -m tests.api"


def test_what_is_internal_is_not_pinned():
    names = {name.partition("(")[0] for name in api.public_names()}
    assert {"checkpoint.save", "writers.Writer.rewind", "writers.JsonlWriter.rewind"} <= names
    assert jl.checkpoint.Store and jl.writers.JsonlWriter.batched
    assert not {"checkpoint.Store", "writers.Writer.batched", "writers.JsonlWriter.batched"} & names


def test_the_manual_and_the_examples_use_only_public_names():
    pages = [page for page in parts.ROOT.glob("docs/*.md") if page.stem != "architecture"]
    modules = "|".join(name for name in jl.__all__ if name.islower())
    faults = []
    for path in (parts.ROOT / "README.md", *pages, *parts.ROOT.glob("examples/*.py")):
        for module, name in re.findall(rf"\b(?:jl|jaxloop)\.({modules})\.(\w+)", path.read_text()):
            if name not in getattr(jl, module).__all__:
                faults.append(f"{path.name}: {module}.{name}")
    assert not faults


def test_each_public_name_is_in_the_reference_once():
    """Paths that give one value under one name count as one. The entry is under `jaxloop` itself where it can be."""
    values = api.exports() | {name: getattr(jl, name) for name in jl.__all__ if not name.islower()}
    paths_of = collections.defaultdict(list)
    for path, value in values.items():
        paths_of[path.rpartition(".")[2], id(value)].append(path)
    text = "".join(page.read_text() for page in parts.ROOT.glob("docs/reference/*.md"))
    entries = re.findall(r"^::: jaxloop\.(.*)", text, re.MULTILINE)
    assert set(entries) <= set(values)
    assert not [paths for paths in paths_of.values() if sum(map(entries.count, paths)) != 1], "See docs/reference."
    assert not [name for name in jl.__all__ if not name.islower() and name not in entries]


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
