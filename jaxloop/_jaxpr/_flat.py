"""A traced program as one list of operations on numbered values, any part of which can be run."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
from jax.extend import source_info_util
from jax.sharding import Sharding

from jaxloop._jaxpr import _evaluate
from jaxloop._jaxpr._types import AnyJaxpr


class Node(NamedTuple):
    """An equation, with the numbers of its operands and results."""

    equation: core.JaxprEqn
    inputs: list[int]
    outputs: list[int]
    source: source_info_util.SourceInfo

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def bodies(self) -> list["Flat"]:
        """Returns the programs that it runs: its branches, or its one body, or none."""
        params = self.equation.params
        programs = params.get("branches") or [params.get("jaxpr") or params.get("call_jaxpr")]
        return [Flat(program) for program in programs if isinstance(program, core.Jaxpr | core.ClosedJaxpr)]

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Returns the context in which it was traced, with the line that errors and profiles should name."""
        name_stack = source_info_util.current_name_stack() + self.source.name_stack
        with source_info_util.user_context(self.source.traceback, name_stack=name_stack), self.equation.ctx.manager:
            yield


class Operand(NamedTuple):
    """One use of a value: the node's index, and the place among its inputs."""

    node: int
    place: int


class Flat:
    """A jaxpr whose calls of `jit` are inlined, as is a checkpointed ratio of scalars.

    Attributes:
        avals: The type of each value.
        constants: The values that are written into the program. Each use of one has a number of its own.
        nodes: The operations, in order.
        inputs: The numbers of the arguments.
        outputs: Those of the results.
    """

    def __init__(self, jaxpr: AnyJaxpr) -> None:
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.nodes: list[Node] = []
        self.inputs = [self._number(variable) for variable in _evaluate.opened(jaxpr)[0].invars]
        self.outputs = self._inline(jaxpr, self.inputs, None)

    def is_like(self, other: "Flat") -> bool:
        """Whether the two differ only in sizes and constants, so that a number means the same in both."""
        return self._outline() == other._outline()

    def counterparts(self, other: "Flat") -> dict[int, int]:
        """Returns, for a node's index, that of the same node in a trace of the same function on other sizes.

        A size of one makes JAX leave out some operations. So nodes are matched by their order among those of their
        primitive, or else among those that one line makes with it, and not at all if the numbers of those differ too.
        """
        matches: dict[int, int] = {}
        for key in (lambda node: node.name, lambda node: (node.name, source_info_util.summarize(node.source))):
            ours = self._grouped(key, exempt=matches.keys())
            theirs = other._grouped(key, exempt=set(matches.values()))
            for group, indices in ours.items():
                if len(indices) == len(theirs[group]):
                    matches.update(zip(indices, theirs[group], strict=True))
        return matches

    def behind(self, wanted: Iterable[int], is_given: Callable[[int], bool]) -> tuple[list[int], set[int]]:
        """Returns the indices of the nodes that compute `wanted` from what is given, and all values on the way."""
        needed = set(wanted)
        indices = []
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            if any(output in needed and not is_given(output) for output in node.outputs):
                indices.append(index)
                needed.update(node.inputs)
        return indices[::-1], needed

    def run(
        self,
        given: Mapping[int, jax.Array],
        wanted: Collection[int],
        replaced: Mapping[Operand, jax.Array] | None = None,
        *,
        runs_all: bool = False,
    ) -> list[jax.Array]:
        """Returns the `wanted` values.

        Args:
            given: The arguments, and any other values that are not to be computed.
            wanted: The numbers of the values to return.
            replaced: What some nodes get in place of an operand.
            runs_all: Also run the nodes that are not needed, such as those that print.
        """
        values = {**self.constants, **given}
        replaced = replaced or {}
        indices = range(len(self.nodes)) if runs_all else self.behind(wanted, given.__contains__)[0]
        for index in indices:
            node = self.nodes[index]
            operands = [replaced.get(Operand(index, place), values[number]) for place, number in enumerate(node.inputs)]
            with node.context():
                results = _evaluate.bind(node.equation, operands)
            for number, result in zip(node.outputs, results, strict=True):
                values.setdefault(number, result)
        return [values[number] for number in wanted]

    def _number(self, variable: core.Var | core.Literal) -> int:
        self.avals.append(variable.aval)
        return len(self.avals) - 1

    def _inline(self, jaxpr: AnyJaxpr, arguments: list[int], caller: source_info_util.SourceInfo | None) -> list[int]:
        jaxpr, consts = _evaluate.opened(jaxpr)
        constants = dict(zip(jaxpr.constvars, consts, strict=True))
        numbers = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: core.Var | core.Literal) -> int:
            if isinstance(variable, core.Var) and variable in numbers:
                return numbers[variable]
            number = self._number(variable)
            self.constants[number] = variable.val if isinstance(variable, core.Literal) else constants[variable]
            return number

        for equation in jaxpr.eqns:
            inputs = [read(variable) for variable in equation.invars]
            source = equation.source_info
            if caller is not None:  # JAX caches a `jit`, whose own lines may thus be those of another call.
                source = caller.replace(name_stack=caller.name_stack + source.name_stack)
            if _is_plain_jit(equation) or _is_checkpointed_ratio(equation):
                outputs = self._inline(equation.params["jaxpr"], inputs, source)
            else:
                outputs = [self._number(variable) for variable in equation.outvars]
                self.nodes.append(Node(equation, inputs, outputs, source))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _outline(self) -> tuple[object, ...]:
        ranks = [len(getattr(aval, "shape", ())) for aval in self.avals]
        return [(node.name, node.inputs) for node in self.nodes], ranks

    def _grouped(self, key: Callable[[Node], object], exempt: Collection[int]) -> dict[object, list[int]]:
        indices = collections.defaultdict(list)
        for index, node in enumerate(self.nodes):
            if index not in exempt:
                indices[key(node)].append(index)
        return indices


def _is_checkpointed_ratio(equation: core.JaxprEqn) -> bool:
    """Whether it is the end of a loss, such as a masked mean. Its gradient follows at once, so little is saved."""
    if equation.primitive.name not in ("remat2", "checkpoint") or any(_ndim(result) for result in equation.outvars):
        return False
    divisors = [each.invars[1] for each in equation.params["jaxpr"].eqns if each.primitive.name == "div"]
    return any(isinstance(divisor, core.Var) and not _ndim(divisor) for divisor in divisors)


def _ndim(variable: core.Var) -> int:
    return getattr(variable.aval, "ndim", 0)


def _is_plain_jit(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name != "jit":
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return not any(isinstance(sharding, Sharding) for sharding in shardings)
