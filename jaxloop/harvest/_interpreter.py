"""Runs a traced program again, rebuilding the parts that hold tags so that values can get in and out."""

import functools
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxloop._jaxpr import _evaluate
from jaxloop.harvest import _sites
from jaxloop.harvest._sow import Label, sow_p

Values = dict[Label, Any]


class Interpreter:
    """With `keeps_tags`, the tags stay for a harvest further out."""

    def __init__(self, tag: str, reaps: bool, keeps_tags: bool = True) -> None:
        self._tag, self._reaps, self._keeps_tags = tag, reaps, keeps_tags

    def run(self, jaxpr: Any, arguments: list[Any], planted: Values) -> tuple[list[Any], Values]:
        reaped: Values = {}

        def one(equation: Any, inputs: list[Any]) -> list[Any]:
            outputs, found = self._equation(equation, inputs, planted)
            reaped.update(found)
            return outputs

        return _evaluate.evaluate(jaxpr, arguments, one, lambda constant: constant), reaped

    def _equation(self, equation: Any, inputs: list[Any], planted: Values) -> tuple[list[Any], Values]:
        labels, kind = _sites.labels_in(equation), equation.primitive.name
        planted = {label: planted[label] for label in labels if label in planted}
        wanted = [x for x in dict.fromkeys(labels) if self._reaps and x.tag == self._tag and x.kind != "promise"]
        if equation.primitive is sow_p:
            value = jnp.asarray(planted.get(labels[0], inputs[0])) if planted or wanted else inputs[0]
            return _evaluate.bind(equation, [value]) if self._keeps_tags else [value], dict.fromkeys(wanted, value)
        if planted or wanted or (labels and not self._keeps_tags):
            if kind in _sites.CALLS:
                return self.run(_body(equation), inputs, planted)
            rules = {"scan": self._scan, "cond": self._cond, **dict.fromkeys(_sites.REMATS, self._remat)}
            if rule := {**rules, **dict.fromkeys(_sites.CUSTOM, self._custom)}.get(kind):
                outputs, values = rule(equation, inputs, planted, wanted)
                return list(outputs), {label: x for label, x in zip(wanted, values, strict=True) if x is not None}
        return _evaluate.bind(equation, inputs), {}

    def _listing(self, jaxpr: Any, inputs: list[Any], planted: Values, wanted: list[Label]) -> tuple[Any, Any]:
        outputs, found = self.run(jaxpr, inputs, planted)
        return outputs, [found.get(label) for label in wanted]

    def _scan(self, equation: Any, inputs: list[Any], planted: Values, wanted: list[Label]) -> tuple[Any, Any]:
        consts, first, xs = _evaluate.scan_inputs(equation, inputs)

        def body(carry: list[Any], given: Any) -> Any:
            own = dict(zip(planted, given[1], strict=True))
            outputs, values = self._listing(_body(equation), [*consts, *carry, *given[0]], own, wanted)
            return outputs[: len(carry)], (outputs[len(carry) :], values)

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        last, (ys, values) = jax.lax.scan(body, first, (xs, list(planted.values())), **options)
        return [*last, *ys], values

    def _cond(self, equation: Any, inputs: list[Any], planted: Values, wanted: list[Label]) -> tuple[Any, Any]:
        branches = equation.params["branches"]
        shapes = {k: x for branch in branches for k, x in _sites.shapes_in(branch.jaxpr, self._tag).items()}

        def taken(branch: Any) -> Any:
            outputs, found = self.run(branch, inputs[1:], planted)
            zeros = {label: jnp.zeros(x.shape, x.dtype) for label, x in shapes.items() if label not in found}
            return outputs, [found.get(label, zeros.get(label)) for label in wanted]

        return jax.lax.switch(inputs[0], [functools.partial(taken, branch) for branch in branches])

    def _remat(self, equation: Any, inputs: list[Any], planted: Values, wanted: list[Label]) -> tuple[Any, Any]:
        def body(inputs: list[Any]) -> Any:
            return self._listing(_body(equation), inputs, planted, wanted)

        if _sites.repeats_forward(equation):
            outputs, values = body(inputs)
            return outputs, [x if label.kind == "gradient" else None for label, x in zip(wanted, values, strict=True)]
        return jax.checkpoint(body, policy=equation.params["policy"])(inputs)

    def _custom(self, equation: Any, inputs: list[Any], planted: Values, wanted: list[Label]) -> tuple[Any, Any]:
        if planted:
            raise NotImplementedError(
                f"{next(iter(planted)).name!r} is sown inside a function with a custom derivative, which would not "
                "hold for a planted value. Sow it before or after that function."
            )
        again = Interpreter(self._tag, self._reaps, keeps_tags=False)
        outputs, values = again._listing(_body(equation), jax.lax.stop_gradient(inputs), {}, wanted)
        return _evaluate.bind(equation, inputs) if self._keeps_tags else outputs, values


def _body(equation: Any) -> Any:
    return next(x for x in equation.params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
