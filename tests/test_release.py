"""What earlier versions wrote keeps resuming. What release 0.1.0 named keeps working, or is in the changelog."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import json
import re
import shutil

import numpy as np
import pytest

import jaxloop as jl
from jaxloop._cli import main
from tests import api, parts
from tests.fixtures import released_run, released_tuning, stored_runs

RELEASE = parts.ROOT / "tests/fixtures/release_0.1.0"
STORED = parts.ROOT / "tests/fixtures/commit_c678631"
LATEST = parts.ROOT / "tests/fixtures/release_0.2.0"
API = (RELEASE / "api.txt").read_text().splitlines()


def table(lines):
    """Returns the cells of a CSV log, as numbers where they are."""
    header, *rows = [line.split(",") for line in lines]
    return [header, *([json.loads(cell) if cell else None for cell in row] for row in rows)]


def assert_matches(found, expected, path="result"):
    """Floats may differ in their last digits, since another JAX or CPU wrote them. All else must be equal."""
    assert type(found) is type(expected), path
    if isinstance(expected, dict):
        if "early_stopping" in expected:  # Today's runs also keep its best step.
            best = {expected["early_stopping"]["best_step"]}
            found, expected = (
                {**each, "checkpoints": sorted({*each["checkpoints"]} | best)} for each in (found, expected)
            )
        assert list(found) == list(expected), path
        for key in expected:
            assert_matches(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_matches(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-5), path
    else:
        assert found == expected, path


def assert_ends_like_the_release(result, kind):
    expected = json.loads((RELEASE / f"unbroken_{kind}.json").read_text())
    assert_matches({**result, "csv": table(result["csv"])}, {**expected, "csv": table(expected["csv"])})


@pytest.mark.parametrize("cut", released_run.CUTS)
def test_a_run_that_the_release_began_ends_like_an_unbroken_one(cut, tmp_path, said):
    kind, _, step = released_run.CUTS[cut]
    directory = shutil.copytree(RELEASE / cut, tmp_path / cut)
    assert jl.checkpoint.steps(directory / "checkpoints") == [10, step]
    assert_ends_like_the_release(released_run.run(directory, kind, resuming=True), kind)
    # Falling back to step 10 would give the same result.
    assert not (directory / "checkpoints/damaged").exists()
    assert not said("not saved")


@pytest.mark.parametrize("kind", ["array_loader", "own_iterator", "plain_list"])
def test_an_unbroken_run_ends_as_it_did_in_the_release(kind, tmp_path):
    assert_ends_like_the_release(released_run.run(tmp_path, kind), kind)


@pytest.mark.parametrize("cut", released_run.CUTS)
def test_the_same_cuts_resume_exactly_today(cut, tmp_path):
    kind, cut_in, step = released_run.CUTS[cut]
    with pytest.raises(jl.Preempted):
        released_run.run(tmp_path, kind, cut_in, step)
    assert jl.checkpoint.steps(tmp_path / "checkpoints") == [10, step]
    assert_ends_like_the_release(released_run.run(tmp_path, kind, resuming=True), kind)


@pytest.mark.parametrize("rate", [0.03, 0.5])
def test_lora_factors_and_injected_hyperparameters_resume(tmp_path, said, rate):
    directory = shutil.copytree(RELEASE / "tuning/checkpoints", tmp_path / "checkpoints")
    weights = released_tuning.run(directory, released_tuning.TOTAL_STEPS, rate)
    assert_matches(weights, json.loads((RELEASE / "tuning/unbroken.json").read_text()))
    assert said("from step 4")
    assert len(said("The script sets")) == (rate != 0.03)


def unbroken(kind):
    return json.loads((STORED / f"unbroken_{kind}.json").read_text())


def unbroken_today(kind, stored_until=0):
    """In the stored sweep, the member that diverged at step 2 went on counting. Later rows have that put right."""
    result = unbroken(kind)
    for row in result["log"]:
        if kind == "sweep" and "train/seen" in row and row["step"] > stored_until:
            seen, worst = counted_by_the_diverged_member(row["step"], stored_until)
            others = [row["train/worst/member_0"], row["train/worst/member_1"]]
            row["train/seen/member_2"], row["train/worst/member_2"] = seen, "NaN" if worst is None else worst
            row["train/worst"] = float(np.median(others if worst is None else [*others, worst]))
    return result


def counted_by_the_diverged_member(step, stored_until):
    """Returns its `Sum` and its `Max` in the loop that ends at `step`: of step 1, and of what a checkpoint holds."""
    batches = list(itertools.islice(stored_runs.loader(), stored_runs.TOTAL_STEPS))
    began = (step - 1) // stored_runs.LOOP_STEPS * stored_runs.LOOP_STEPS
    weights = unbroken("sweep")["state"][1][2] if began else stored_runs.linear(False)["w"]
    counted = batches[began : max(1, stored_until)]
    errors = [float((batch["x"] @ weights - batch["y"]).max()) for batch in counted]
    return float(sum(batch["y"].sum() for batch in counted)), max(errors, default=None)


@pytest.mark.parametrize("cut", stored_runs.CUTS)
def test_a_stored_run_opens_whole_and_ends_like_an_unbroken_one(cut, tmp_path, said):
    kind, step = stored_runs.CUTS[cut]
    directory = shutil.copytree(STORED / cut, tmp_path / cut)
    checkpoints = directory / "checkpoints"
    assert jl.checkpoint.steps(checkpoints)[-1] == step
    assert main(["inspect", str(checkpoints), "--verify"]) == 0
    attempts = jl.types.History.read(checkpoints).attempts
    assert (attempts[-1].last_step, attempts[-1].ending) == (step, "preempted")

    assert_matches(stored_runs.run(directory, kind, resuming=True), unbroken_today(kind, step))
    # Going back further, or meeting the bad batch again, would give the same result.
    *earlier, resumed = jl.types.History.read(checkpoints).attempts
    assert (tuple(earlier), resumed.first_step) == (attempts, step)
    assert not (checkpoints / "damaged").exists()
    assert not said("not saved")


@pytest.mark.parametrize("cut", ["actions", "gap_ahead", "stacked_lora"])
def test_a_run_of_format_3_opens_whole_and_ends_like_an_unbroken_one(cut, tmp_path):
    kind, step = stored_runs.CUTS[cut]
    directory = shutil.copytree(LATEST / cut, tmp_path / cut)
    assert main(["inspect", str(directory / "checkpoints"), "--verify"]) == 0
    assert_matches(stored_runs.run(directory, kind, resuming=True), unbroken(kind))
    assert jl.types.History.read(directory / "checkpoints").attempts[-1].first_step == step


@pytest.mark.parametrize("kind", stored_runs.KINDS)
def test_an_unbroken_run_ends_like_the_stored_one(kind, tmp_path):
    assert_matches(stored_runs.run(tmp_path, kind), unbroken_today(kind))


def find(name):
    """Returns what a dotted name in api.txt stands for, by way of its module path."""
    first, *rest = name.split(".")
    if not rest:
        return getattr(jl, first)
    module = importlib.import_module(f"jaxloop.{first}")
    assert getattr(jl, first) is module
    assert rest[0] in module.__all__
    if len(rest) == 2:
        assert not api.is_internal(getattr(module, rest[0]), rest[1])
    return functools.reduce(getattr, rest, module)


def without_brackets(text):
    return text.replace("<factory>", "factory").replace("<lambda>", "function")


def released_signature(arguments):
    """Parses a signature of api.txt. Its defaults come back as their text."""
    source = f"def function({without_brackets(arguments)}): pass"
    tree = ast.parse(source)
    parsed = tree.body[0].args
    parsed.defaults = [ast.Constant(ast.unparse(default)) for default in parsed.defaults]
    parsed.kw_defaults = [default and ast.Constant(ast.unparse(default)) for default in parsed.kw_defaults]
    namespace = {}
    exec(compile(ast.fix_missing_locations(tree), "api.txt", "exec"), namespace)
    return inspect.signature(namespace["function"])


def current_parameters(value):
    function = value.__init__ if inspect.isclass(value) else value
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self" and not parameter.name.startswith("_")]


def default_text(parameter):
    if isinstance(parameter.default, type) or inspect.isfunction(parameter.default):
        return without_brackets(parameter.default.__name__)
    if isinstance(parameter.default, enum.Enum):
        return str(parameter.default)
    return without_brackets(repr(parameter.default))


# Like False, "auto" leaves valid every state that a program holds. `test_in_place.py` shows that.
# The changelog has the others, which differ only where the old default lost checkpoints or ranked them wrongly.
NEW_DEFAULTS = {"keep": "'auto'", "best_mode": "None", "mode": "None", "donate": "'auto'"}


def broken_calls(released, current):
    """Yields each way in which a call that fitted the `released` parameters could fail or change its meaning."""
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    by_name = {parameter.name: parameter for parameter in current}
    for position, old in enumerate(released):
        new = by_name.pop(old.name, None)
        if new is None:
            yield f"`{old.name}` is gone"
            continue
        accepts_more = new.kind is new.POSITIONAL_OR_KEYWORD and old.kind not in variadic
        if new.kind is not old.kind and not accepts_more:
            yield f"`{old.name}` is now {new.kind.description}"
        if old.kind in (*positional, old.VAR_POSITIONAL) and current.index(new) != position:
            yield f"`{old.name}` has moved"
        if old.default is not old.empty and default_text(new) not in (old.default, NEW_DEFAULTS.get(old.name)):
            yield f"`{old.name}` no longer defaults to {old.default}"
    for new in by_name.values():
        if new.default is new.empty and new.kind not in variadic:
            yield f"`{new.name}` is new and required"


def faults_of(line):
    name, arguments = re.fullmatch(r"([\w.]+)(?:\((.*)\))?", line).groups()
    owner, _, member = name.rpartition(".")
    try:
        # A property may have become a field of a dataclass, which the class itself need not have.
        if arguments is None and "." in owner and dataclasses.is_dataclass(find(owner)):
            fields = [field.name for field in dataclasses.fields(find(owner))]
            if member in fields:
                return []
        value = find(name)
    except (AttributeError, ImportError, AssertionError) as error:
        return [f"{name} is not public any more: {error}"]
    if arguments is None:
        return []
    released = list(released_signature(arguments).parameters.values())
    return [f"{name}: {fault}" for fault in broken_calls(released, current_parameters(value))]


def has_left(name):
    return bool(faults_of(name))


def is_announced(name, changelog):
    """Whether a name has left, and the changelog gives it in full. A class that has left stands for its members."""
    owner = name.rpartition(".")[0]
    if "." in owner and is_announced(owner, changelog):
        return True
    return has_left(name) and f"`{name}`" in changelog


def test_every_released_name_and_argument_still_works_or_is_in_the_changelog():
    assert len(API) == 333
    changelog = (parts.ROOT / "CHANGELOG.md").read_text()
    promised = [line for line in API if not is_announced(line.partition("(")[0], changelog)]
    dropped = {f"{name}: `{gone}` is gone" for name, gone in re.findall(r"`(\S+)` has no `(\w+)`", changelog)}
    assert [fault for line in promised for fault in faults_of(line) if fault not in dropped] == []


def test_every_name_and_argument_of_the_latest_release_still_works():
    assert [fault for line in (LATEST / "api.txt").read_text().splitlines() for fault in faults_of(line)] == []


def test_the_changelog_excuses_only_what_it_names_and_has_left():
    changelog = "`checkpoint.Store`, `checkpoint.save`, `writers.Writer`"
    assert is_announced("checkpoint.Store.save", changelog)
    for name in ("checkpoint.Manifest", "checkpoint.save", "writers.Writer.batched"):
        assert not is_announced(name, changelog)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("checkpoint.load(directory)", "not public"),
        ("checkpoint.Store", "not public"),
        ("writers.Writer.batched()", "not public"),
        ("checkpoint.save(directory, state, step=None, force=False)", "`force` is gone"),
        ("checkpoint.save(state, directory, step=None)", "`state` has moved"),
        ("checkpoint.save(directory, state, step=0)", "no longer defaults to 0"),
        ("checkpoint.save(directory)", "`state` is new and required"),
        ("checkpoint.CheckpointSpec(checkpoint_dir, interval=1)", "`interval` is now keyword-only"),
    ],
)
def test_a_break_of_the_api_would_be_found(line, fault):
    assert fault in faults_of(line)[0]


def test_a_top_level_name_is_the_same_class_as_in_its_module():
    names = [line.partition("(")[0] for line in API]
    for name in names:
        if name.count(".") == 1 and name.partition(".")[2] in names and not has_left(name):
            assert find(name) is find(name.partition(".")[2]), name
