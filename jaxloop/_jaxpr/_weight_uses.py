"""Questions about what a traced model does with its weights."""

from collections.abc import Mapping

import jax.extend.core as core
from jax.interpreters import partial_eval

from jaxloop._jaxpr._flat import Flat
from jaxloop._jaxpr._types import AnyJaxpr, ClosedJaxpr, Jaxpr

_ONLY_MOVE = {"transpose", "broadcast_in_dim", "copy", "sharding_constraint", "pvary"}


def may_be_stacks(jaxpr: AnyJaxpr, indices: list[int]) -> list[int]:
    """Returns those of the arguments that are used, but never as one layer's kernel.

    A convolution's kernel is that of one layer. So is one whose first axis a product sums over.
    """
    program = Flat(jaxpr)
    used = {number for node in program.nodes for number in node.inputs}
    kernels = _kernels(program, {program.inputs[index]: (index, 0) for index in indices})
    return [index for index in indices if program.inputs[index] in used and index not in kernels]


def _kernels(program: Flat, given: Mapping[int, tuple[int, int]]) -> set[int]:
    """`given` has, for some values, the weight that they stand for, and where its first axis now is."""
    followed = dict(given)
    found = set()
    for node in program.nodes:
        weights = {place: followed[number] for place, number in enumerate(node.inputs) if number in followed}
        for place, (weight, axis) in weights.items():
            shape = program.avals[node.inputs[place]].shape
            if node.name == "conv_general_dilated":
                found |= {weight} if place == 1 else set()
            elif node.name == "dot_general":
                summed, batched = (axes[place] for axes in node.equation.params["dimension_numbers"])
                found |= {weight} if axis in summed and not batched else set()
            elif node.name == "transpose":
                followed[node.outputs[0]] = weight, node.equation.params["permutation"].index(axis)
            else:  # Such as a cast or a mask.
                followed.update({out: (weight, axis) for out in node.outputs if program.avals[out].shape == shape})
        for body in map(Flat, core.jaxprs_in_params(node.equation.params) if weights else ()):
            # A body takes the last operands. One that has lost an axis is scanned over.
            pairs = zip(reversed(node.inputs), reversed(body.inputs), strict=False)
            whole = {
                inner: followed[outer]
                for outer, inner in pairs
                if outer in followed and program.avals[outer].ndim == body.avals[inner].ndim
            }
            found |= _kernels(body, whole)
    return found


def returns_its_arguments(program: ClosedJaxpr) -> bool:
    """Whether the results are all the arguments, which at most passed through transformations such as `scan`."""

    def only_moves(jaxpr: Jaxpr) -> bool:
        for equation in jaxpr.eqns:
            bodies = list(core.jaxprs_in_params(equation.params))
            if not (all(map(only_moves, bodies)) if bodies else equation.primitive.name in _ONLY_MOVE):
                return False
        return True

    needed, is_used = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))
    return all(is_used) and only_moves(needed)
