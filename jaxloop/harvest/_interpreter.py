"""Runs a traced program again, rebuilding the parts that hold tags so that values can get in and out."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxloop._jaxpr import _evaluate
from jaxloop.harvest import _sites
from jaxloop.harvest._sow import Label, sow_p

Values = dict[Label, jax.Array]
_Arrays = list[jax.Array]
_Program = core.Jaxpr | core.ClosedJaxpr
_Results = tuple[Sequence[jax.Array], list[jax.Array | None]]
"""A program's outputs, and a value or None for each wanted label. Labels cannot be the keys of a pytree."""


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Collects and replaces the values under one tag.

    Attributes:
        tag: The tag.
        reaps: Whether to collect values.
        keeps_tags: Whether the tags stay in the program, for a harvest further out.
    """

    tag: str
    reaps: bool
    keeps_tags: bool = True

    def run(self, jaxpr: _Program, inputs: _Arrays, planted: Values) -> tuple[_Arrays, Values]:
        """Returns a program's outputs, and the values that it sows."""
        reaped: Values = {}

        def run_equation(equation: core.JaxprEqn, operands: _Arrays) -> _Arrays:
            outputs, values = self._run_equation(equation, operands, planted)
            reaped.update(values)
            return outputs

        outputs = _evaluate.evaluate(jaxpr, inputs, run_equation, lambda constant: constant)
        return outputs, reaped

    def _run_equation(self, equation: core.JaxprEqn, inputs: _Arrays, planted: Values) -> tuple[_Arrays, Values]:
        labels = list(dict.fromkeys(_sites.labels_in(equation)))
        planted = {label: planted[label] for label in labels if label in planted}
        wanted = [label for label in labels if self.reaps and label.is_harvested_by(self.tag)]
        must_drop_tags = bool(labels) and not self.keeps_tags
        if not (planted or wanted or must_drop_tags):
            return _evaluate.bind(equation, inputs), {}

        primitive = equation.primitive.name
        if primitive in _sites.CALLS:
            return self.run(_body(equation), inputs, planted)
        if equation.primitive is sow_p:
            rule = self._sow
        elif primitive == "scan":
            rule = self._scan
        elif primitive == "cond":
            rule = self._cond
        elif primitive in _sites.REMATS:
            rule = self._remat
        elif primitive in _sites.CUSTOM_DERIVATIVES:
            rule = self._custom_derivative
        else:
            return _evaluate.bind(equation, inputs), {}
        outputs, values = rule(equation, inputs, planted, wanted)
        reaped = {label: value for label, value in zip(wanted, values, strict=True) if value is not None}
        return list(outputs), reaped

    def _run_body(self, equation: core.JaxprEqn, inputs: _Arrays, planted: Values, wanted: list[Label]) -> _Results:
        outputs, reaped = self.run(_body(equation), inputs, planted)
        return outputs, [reaped.get(label) for label in wanted]

    def _sow(self, equation: core.JaxprEqn, inputs: _Arrays, planted: Values, wanted: list[Label]) -> _Results:
        value = planted.get(equation.params["label"], inputs[0])
        if planted or wanted:
            value = jnp.asarray(value)  # It may be a Python number.
        outputs = _evaluate.bind(equation, [value]) if self.keeps_tags else [value]
        return outputs, [value for _ in wanted]

    def _scan(self, equation: core.JaxprEqn, inputs: _Arrays, planted: Values, wanted: list[Label]) -> _Results:
        consts, first_carry, xs = _evaluate.scan_inputs(equation, inputs)

        def body(carry: _Arrays, slices: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, _Results]:
            x, planted_slices = slices
            planted_now = dict(zip(planted, planted_slices, strict=True))
            outputs, values = self._run_body(equation, [*consts, *carry, *x], planted_now, wanted)
            next_carry = list(outputs[: len(carry)])
            y = outputs[len(carry) :]
            return next_carry, (y, values)

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        last_carry, stacked = jax.lax.scan(body, first_carry, (xs, list(planted.values())), **options)
        ys, values = stacked
        return [*last_carry, *ys], values

    def _cond(self, equation: core.JaxprEqn, inputs: _Arrays, planted: Values, wanted: list[Label]) -> _Results:
        index, *operands = inputs
        branches = equation.params["branches"]
        shapes: _sites.Shapes = {}
        for branch in branches:
            shapes.update(_sites.shapes_in(branch.jaxpr, self.tag))

        def run_branch(branch: core.ClosedJaxpr) -> _Results:
            outputs, reaped = self.run(branch, operands, planted)
            # All branches must return the same shapes.
            for label, shape in shapes.items():
                if label not in reaped:
                    reaped[label] = jnp.zeros(shape.shape, shape.dtype)
            return outputs, [reaped.get(label) for label in wanted]

        return jax.lax.switch(index, [functools.partial(run_branch, branch) for branch in branches])

    def _remat(self, equation: core.JaxprEqn, inputs: _Arrays, planted: Values, wanted: list[Label]) -> _Results:
        def body(inputs: _Arrays) -> _Results:
            return self._run_body(equation, inputs, planted, wanted)

        if not _sites.is_recomputation(equation):
            return jax.checkpoint(body, policy=equation.params["policy"])(inputs)
        outputs, values = body(inputs)
        gradients = [value if label.kind == "gradient" else None for label, value in zip(wanted, values, strict=True)]
        return outputs, gradients

    def _custom_derivative(
        self, equation: core.JaxprEqn, inputs: _Arrays, planted: Values, wanted: list[Label]
    ) -> _Results:
        if planted:
            raise NotImplementedError(
                f"{next(iter(planted)).name!r} is sown inside a function with a custom derivative, which would not "
                "hold for a planted value. Sow it before or after that function."
            )
        # The derivative rule allows no further outputs, so the values come from a second run, without gradients.
        second_run = dataclasses.replace(self, keeps_tags=False)
        outputs, values = second_run._run_body(equation, jax.lax.stop_gradient(inputs), {}, wanted)
        if self.keeps_tags:
            outputs = _evaluate.bind(equation, inputs)
        return outputs, values


def _body(equation: core.JaxprEqn) -> _Program:
    return next(param for param in equation.params.values() if isinstance(param, _Program))
