"""A loop that does only once what is the same on every pass, which XLA does not arrange on CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Var


def hoisting_scan(step: Callable[[Any, Any], Any], start: Any, inputs: Any = None, length: int | None = None) -> Any:
    """`jax.lax.scan`, with all of `step` that depends on neither of its arguments computed before the loop."""
    first = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), inputs)
    traced, result = jax.make_jaxpr(step, return_shape=True)(start, first)
    jaxpr, once, each_time = traced.jaxpr, [], []
    varying = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if equation.effects or any(isinstance(value, Var) and value in varying for value in equation.invars):
            each_time.append(equation)
            varying.update(equation.outvars)
        else:
            once.append(equation)
    kept = [value for equation in once for value in equation.outvars]
    values = jax.core.eval_jaxpr(jaxpr.replace(invars=[], eqns=once, outvars=kept), traced.consts)
    rest = jaxpr.replace(constvars=[*jaxpr.constvars, *kept], eqns=each_time)

    def lighter_step(*arguments: Any) -> Any:
        leaves = jax.core.eval_jaxpr(rest, [*traced.consts, *values], *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return jax.lax.scan(lighter_step, start, inputs, length)
