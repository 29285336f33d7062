"""Questions about what a traced program does."""

import zlib

import jax.extend.core as core
import numpy as np
from jax.sharding import Sharding

from jaxloop._jaxpr._types import ClosedJaxpr, Jaxpr


def partly_set_outputs(jaxpr: Jaxpr) -> set[int]:
    """Returns the indices of the results that come from `.at[...].set` or `dynamic_update_slice`."""
    partly_set = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("scatter", "dynamic_update_slice"):
            partly_set.update(equation.outvars)
        elif equation.primitive.name == "jit":
            inner = partly_set_outputs(equation.params["jaxpr"].jaxpr)
            partly_set.update(equation.outvars[i] for i in inner)
    return {i for i, result in enumerate(jaxpr.outvars) if isinstance(result, core.Var) and result in partly_set}


def chooses_devices(jaxpr: Jaxpr) -> bool:
    """Whether it says of any array where that should live."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("sharding_constraint", "shard_map"):
            return True
        if equation.primitive.name == "device_put" and any(to is not None for to in equation.params["devices"]):
            return True
        if any(isinstance(sharding, Sharding) for sharding in equation.params.get("out_shardings", ())):
            return True
        if any(map(chooses_devices, core.jaxprs_in_params(equation.params))):
            return True
    return False


def copied_constants(program: ClosedJaxpr) -> dict[int, object]:
    """Returns the constant behind each result that is only a copy or a cast of one, by the result's index."""
    constants = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    for equation in program.eqns:
        if equation.primitive.name in ("copy", "convert_element_type"):
            (source,) = equation.invars
            if isinstance(source, core.Var) and source in constants:
                constants[equation.outvars[0]] = constants[source]
    results = enumerate(program.jaxpr.outvars)
    return {i: constants[result] for i, result in results if isinstance(result, core.Var) and result in constants}


def only_conjugated(jaxpr: Jaxpr) -> list[int]:
    """Returns the indices of the arguments that are used for nothing but their complex conjugate."""

    def conjugates(equation: core.JaxprEqn) -> bool:
        inner = equation.params["jaxpr"].eqns if equation.primitive.name == "jit" else [equation]
        return [each.primitive.name for each in inner] == ["conj"]

    uses: dict[core.Var, set[bool]] = {argument: set() for argument in jaxpr.invars}
    for equation in jaxpr.eqns:
        for operand in equation.invars:
            if isinstance(operand, core.Var) and operand in uses:
                uses[operand].add(conjugates(equation))
    return [i for i, argument in enumerate(jaxpr.invars) if uses[argument] == {True}]


def checksum(jaxpr: Jaxpr) -> int:
    """Returns a number that stands for the operations, their shapes and the numbers written into them."""
    parts: list[object] = []
    for equation in jaxpr.eqns:
        parts.append(equation.primitive.name)
        parts.extend(getattr(result.aval, "shape", None) for result in equation.outvars)
        literals = [operand.val for operand in equation.invars if isinstance(operand, core.Literal)]
        parts.extend(literal for literal in literals if not np.ndim(literal))
        parts.extend(map(checksum, core.jaxprs_in_params(equation.params)))
    return zlib.crc32(ascii(parts).encode())
