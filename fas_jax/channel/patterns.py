"""Which ports to probe. Every pattern marks exactly `count` ports, and `count` may be traced."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fas_jax.aperture import Aperture
from fas_jax.errors import check_choice, check_range
from fas_jax.pytree import Scalar

Mask = Bool[Array, "rows cols"]
Count = Int[Array, ""]
Shape = tuple[int, int]


def lowest(scores: Float[Array, "rows cols"], count: Count | int) -> Mask:
    """The `count` ports of lowest score."""
    order = jnp.argsort(scores.ravel())
    chosen = jnp.zeros(scores.size, bool).at[order].set(jnp.arange(scores.size) < count, unique_indices=True)
    return chosen.reshape(scores.shape)


def _spread(count: Array, length: int) -> Bool[Array, "... length"]:
    """`count` evenly spaced places out of `length`."""
    passed = (jnp.arange(length + 1) * count[..., None] + length // 2) // length
    return jnp.diff(passed) > 0


def _random(key: PRNGKeyArray, shape: Shape, count: Count) -> Mask:
    return lowest(jax.random.uniform(key, (shape[0] * shape[1],), jnp.float32).reshape(shape), count)


def _grid(key: PRNGKeyArray, shape: Shape, count: Count) -> Mask:
    rows, cols = shape
    square = jnp.round(jnp.sqrt(count * rows / cols)).astype(jnp.int32)
    lines = jnp.clip(jnp.maximum(square, -(-count // cols)), 1, rows)
    filled = jnp.cumsum(_spread(lines, rows)) * count // lines
    return _spread(jnp.diff(filled, prepend=0), cols)


def _rows(key: PRNGKeyArray, shape: Shape, count: Count) -> Mask:
    rows, cols = shape
    filled = jnp.minimum(jnp.cumsum(_spread(-(-count // cols), rows)) * cols, count)
    return _spread(jnp.diff(filled, prepend=0), cols)


def _around_centres(key: PRNGKeyArray, shape: Shape, count: Count, centres: int) -> Mask:
    points = jax.random.uniform(key, (2 * centres,), jnp.float32).reshape(centres, 2, 1, 1)
    points *= np.array(shape)[:, None, None] - 1
    offsets = jnp.abs(np.indices(shape) - points)
    # Squares grow from each centre; the small second term fills each new side from its middle.
    return lowest(jnp.min(offsets.max(axis=1) + 1e-3 * offsets.min(axis=1), axis=0), count)


PATTERNS: dict[str, Callable[[PRNGKeyArray, Shape, Count], Mask]] = {
    "random": _random,
    "grid": _grid,
    "rows": _rows,
    "block": functools.partial(_around_centres, centres=1),
    "clusters": functools.partial(_around_centres, centres=4),
}


def pilot_count(aperture: Aperture, budget: Scalar) -> Count:
    """The number of ports that a `budget`, as a share of all ports, pays for."""
    return jnp.round(jnp.asarray(budget, jnp.float32) * aperture.ports).astype(jnp.int32)


def probing_mask(key: PRNGKeyArray, aperture: Aperture, budget: Scalar, pattern: str = "random") -> Mask:
    """A mask of round(budget x ports) ports, laid out as "random", "grid", "rows", "block" or "clusters"."""
    check_choice("pattern", pattern, PATTERNS)
    check_range("budget", budget, 0, 1)
    return PATTERNS[pattern](key, aperture.shape, pilot_count(aperture, budget))
