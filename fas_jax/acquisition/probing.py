"""Active probing: each next port is the one that the belief says is worth most."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Int

from fas_jax.channel.layouts import Mask
from fas_jax.errors import check_choice, check_range
from fas_jax.gaussian.core import Belief
from fas_jax.metrics import Port
from fas_jax.numerics import inverse_peak, magnitude, matmul, power
from fas_jax.pytree import Scalar

GOALS = ("error", "variance", "rate")
ACTIVE_PATTERNS = {"active": "error", "active_rate": "rate"}
# A port's reach is updated by subtraction, so it is computed afresh this often, before rounding builds up.
REFRESH = 16


def _reach(factor: Array) -> Array:
    """For each port, its squared covariance with every port, summed."""
    return jnp.sum(matmul(factor, matmul(factor.conj().T, factor)) * factor.conj(), axis=1).real


def choose_ports(
    belief: Belief,
    count: Int[Array, ""] | int,
    noise_var: Scalar,
    *,
    goal: str = "error",
    probe: Callable[[Port], Complex[Array, ""]] | None = None,
    probed: Mask | None = None,
) -> Mask:
    """A [rows, cols] mask of `count` ports to probe, chosen greedily. `count` may be traced.

    Args:
        noise_var: the power of a pilot's noise, in the belief's units.
        goal: "error" cuts the field's total variance most. "variance" takes the least known port. "rate"
            takes the port that could best be the strongest, by magnitude plus one standard deviation.
        probe: returns the pilot at a port. With it, each pilot informs the next choice as it arrives;
            without it, all ports are chosen before the slot. Only the goal "rate" depends on the values.
        probed: ports not to choose, because they were probed before. They are not in the result.
    """
    check_choice("goal", goal, GOALS)
    shape = belief.mean.shape
    check_range("count", count, 0, belief.mean.size)
    shrink = inverse_peak(belief.mean, belief.factor).astype(jnp.float32)
    noise = jnp.maximum(jnp.float32(noise_var) * shrink * shrink, 1e-7)
    before = jnp.zeros(belief.mean.size, bool) if probed is None else jnp.ravel(probed) != 0

    def add_port(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        taken, mean, factor, reach = state
        variance = jnp.sum(power(factor), axis=1)
        if goal == "error":
            reach = jax.lax.cond(index % REFRESH == 0, _reach, lambda _: reach, factor)
        worth = {"error": reach / (variance + noise), "variance": variance, "rate": magnitude(mean) + variance**0.5}
        port = jnp.argmax(jnp.where(taken, -jnp.inf, worth[goal]))
        row, total = factor[port], variance[port] + noise
        shared = jnp.sum(factor * row.conj(), axis=1)
        if probe is not None:
            mean += shared * (jnp.complex64(probe(Port(*jnp.divmod(port, shape[1])))) * shrink - mean[port]) / total
        if goal == "error":
            onward = jnp.sum(factor * jnp.sum(factor.conj() * shared[:, None], axis=0), axis=1)
            reach += (power(shared) * jnp.sum(power(shared)) / total - 2 * (shared.conj() * onward).real) / total
        # Potter's square-root update, which is the core's for a single pilot.
        factor -= jnp.outer(shared / (total + jnp.sqrt(total * noise)), row)
        return taken.at[port].set(True), mean, factor, reach

    mean = jnp.asarray(belief.mean, jnp.complex64).ravel() * shrink
    factor = belief.factor.reshape(mean.size, -1) * shrink
    factor = factor.astype(jnp.complex64 if jnp.iscomplexobj(factor) else jnp.float32)
    start = (before, mean, factor, jnp.zeros(mean.size, jnp.float32))
    return (jax.lax.fori_loop(0, count, add_port, jax.lax.stop_gradient(start))[0] & ~before).reshape(shape)
