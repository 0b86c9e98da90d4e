"""Cholesky factors and their inverses, safe to batch on CPU.

jaxlib 0.10 splits a batched LAPACK call over XLA's thread pool, and blocks one of the pool's own threads
until the pieces are done. As many such calls at once as there are cores never return. So on CPU these
functions give LAPACK one matrix at a time, also inside a caller's `vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from fas_jax.numerics import adjoint, matmul

Square = Inexact[Array, "size size"]


def _one_at_a_time(operation: Callable[[Array], Any]) -> Any:
    def in_turn(matrices: Array) -> Any:
        results = jax.lax.map(operation, matrices.reshape(-1, *matrices.shape[-2:]))
        return jax.tree.map(lambda result: result.reshape(matrices.shape), results)

    @jax.custom_batching.custom_vmap
    def apply(matrices: Array) -> Any:
        if matrices.ndim == 2:
            return operation(matrices)
        return jax.lax.platform_dependent(matrices, cpu=in_turn, default=operation)

    @apply.def_vmap
    def apply_to_batch(size: int, batched: list[bool], matrices: Array) -> Any:
        results = apply(matrices)
        return results, jax.tree.map(lambda _: batched[0], results)

    return jax.custom_jvp(lambda matrices: apply(matrices))


def _invert(lower: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _root_and_inverse(matrix: Array) -> tuple[Array, Array]:
    root = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return root, _invert(root)


cholesky_and_inverse = _one_at_a_time(_root_and_inverse)
invert_lower = _one_at_a_time(_invert)


@cholesky_and_inverse.defjvp
def _cholesky_tangent(primals: tuple[Square], tangents: tuple[Square]) -> tuple[tuple[Square, Square], ...]:
    root, inverse = cholesky_and_inverse(*primals)
    white = matmul(matmul(inverse, tangents[0]), adjoint(inverse))
    lower = jnp.tril(white) - white * jnp.eye(root.shape[-1], dtype="f4") / 2
    return (root, inverse), (matmul(root, lower), -matmul(lower, inverse))


@invert_lower.defjvp
def _inverse_tangent(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    inverse = invert_lower(*primals)
    return inverse, -matmul(matmul(inverse, jnp.tril(tangents[0])), inverse)
