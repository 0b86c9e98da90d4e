"""Complex arithmetic that stays exact, fast and differentiable in float32."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Complex, Float, PRNGKeyArray

TINY = 1e-12


def power(x: Any) -> Float[Array, "..."]:
    """Squared magnitude of each entry."""
    return jnp.real(x) ** 2 + jnp.imag(x) ** 2 if jnp.iscomplexobj(x) else jnp.square(x)


def magnitude(x: Any) -> Float[Array, "..."]:
    """Magnitude of unit-scale entries, with a finite gradient at zero."""
    return jnp.sqrt(power(x) + TINY)


def inverse_peak(*arrays: Any) -> Float[Array, ""]:
    """One over the largest component, or 1 if all are zero. Multiply by it before squaring raw data."""
    parts = [jnp.max(jnp.maximum(jnp.abs(jnp.real(x)), jnp.abs(jnp.imag(x)))) for x in arrays]
    peak = jax.lax.stop_gradient(jnp.max(jnp.stack(parts)))
    return 1 / jnp.where(peak > 0, peak, 1.0)


def from_db(decibels: ArrayLike) -> Float[Array, "..."]:
    """A power ratio from decibels."""
    return jnp.power(10.0, decibels / 10)


def phasor(angle: Any) -> Complex[Array, "..."]:
    """exp(j angle)."""
    return jax.lax.complex(jnp.cos(angle), jnp.sin(angle))


def real_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Standard normals. On CPU a flat draw compiles over ten times faster than one with several axes."""
    return jax.random.normal(key, (math.prod(shape),), jnp.float32).reshape(shape)


def complex_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Complex[Array, "..."]:
    """Circular Gaussian noise of unit power."""
    real, imag = real_normal(key, (2, *shape)) * 0.5**0.5
    return jax.lax.complex(real, imag)


def matmul(a: Any, b: Any) -> Array:
    """A product at full precision, since GPUs default to TF32. A real operand is not promoted to complex."""
    if jnp.iscomplexobj(a) and not jnp.iscomplexobj(b):
        return jax.lax.complex(matmul(jnp.real(a), b), matmul(jnp.imag(a), b))
    if jnp.iscomplexobj(b) and not jnp.iscomplexobj(a):
        return jax.lax.complex(matmul(a, jnp.real(b)), matmul(a, jnp.imag(b)))
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def adjoint(matrix: Any) -> Array:
    """The conjugate transpose of the last two axes."""
    return jnp.conj(jnp.swapaxes(matrix, -1, -2))
